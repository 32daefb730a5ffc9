"""The seeded inputs on which matterport's results in recorded/ were computed."""

import zlib

import numpy as np

from mrcnn import utils
from mrcnn.config import Config

CLASS_NAMES = ["square", "disc", "wedge"]


def draw_scene(seed, height=128, width=128):
    """Return (image uint8 [H, W, 3], masks bool [H, W, N], class_ids int32 [N])."""
    rng = np.random.RandomState(seed)
    image = np.empty((height, width, 3), np.float64)
    image[:] = rng.randint(0, 110, 3)
    y, x = np.mgrid[:height, :width]
    taken = np.zeros((height, width), bool)
    masks, class_ids = [], []
    side = min(height, width)
    for _ in range(rng.randint(2, 6)):
        r = rng.randint(side // 11, side // 5)
        dy, dx = y - rng.randint(r, height - r), x - rng.randint(r, width - r)
        kind = rng.randint(3)
        mask = [
            (abs(dy) <= r) & (abs(dx) <= r),
            dy**2 + dx**2 <= r**2,
            (abs(dy) <= r) & (2 * abs(dx) <= dy + r),
        ][kind]
        colour = rng.randint(130, 256, 3)
        if (mask & taken).any():
            continue
        image[mask] = colour
        taken |= mask
        masks.append(mask)
        class_ids.append(kind + 1)
    image += rng.normal(0, 4, image.shape)
    return image.clip(0, 255).astype(np.uint8), np.stack(masks, -1), np.array(class_ids, np.int32)


class Scenes(utils.Dataset):
    """One drawn scene per seed."""

    def __init__(self, seeds, height=128, width=128):
        super().__init__()
        for class_id, name in enumerate(CLASS_NAMES, 1):
            self.add_class("scenes", class_id, name)
        for seed in seeds:
            self.add_image("scenes", image_id=seed, path=None, height=height, width=width)
        self.prepare()

    def _scene(self, image_id):
        info = self.image_info[image_id]
        return draw_scene(info["id"], info["height"], info["width"])

    def load_image(self, image_id):
        return self._scene(image_id)[0]

    def load_mask(self, image_id):
        return self._scene(image_id)[1:]


class SmallConfig(Config):
    NAME = "scenes"
    NUM_CLASSES = 1 + len(CLASS_NAMES)
    IMAGES_PER_GPU = 1
    TOP_DOWN_PYRAMID_SIZE = 32
    FPN_CLASSIF_FC_LAYERS_SIZE = 128
    IMAGE_MIN_DIM = 128
    IMAGE_MAX_DIM = 128
    RPN_ANCHOR_SCALES = (16, 32, 48, 64, 128)
    MASK_POOL_SIZE = 7
    MASK_SHAPE = [14, 14]
    TRAIN_ROIS_PER_IMAGE = 24
    PRE_NMS_LIMIT = 1000
    POST_NMS_ROIS_TRAINING = 200
    POST_NMS_ROIS_INFERENCE = 100
    DETECTION_MAX_INSTANCES = 20


def configure(base, **settings):
    return type("Settings", (base,), settings)()


def _made_up(rng, layer, name, shape):
    if "kernel" in name:
        fan_in = shape[-1] if layer == "mrcnn_mask_deconv" else np.prod(shape[:-1])
        gain = {"conv1": 0.02, "rpn_model": 0.6, "mrcnn_class_logits": 2.5, "mrcnn_bbox_fc": 0.5}.get(layer, 1.2)
        gain *= 0.5 if layer.startswith("fpn") else 1
        return rng.normal(0, gain / np.sqrt(fan_in), shape)
    if "gamma" in name:
        return rng.uniform(0.7, 1.3, shape) * (0.25 if layer.endswith("2c") else 1)
    if "variance" in name:
        return rng.uniform(0.5, 1.5, shape)
    return rng.normal(0, 0.05, shape)


def made_up_weights(layout, seed):
    """group -> key -> array, for a `layout` of group -> key -> shape."""

    def values(group, key, shape):
        rng = np.random.RandomState(zlib.crc32(f"{seed}/{key}:0".encode()))
        return _made_up(rng, group, key, shape).astype(np.float32)

    return {group: {key: values(group, key, shape) for key, shape in keys.items()} for group, keys in layout.items()}
