"""The compiled detection step, and the conversions between users' images and the network's units."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.distribute.replicas import Replicas
from mrcnn.geometry.boxes import denorm_boxes, norm_boxes
from mrcnn.geometry.image_meta import compose_image_meta, mold_image
from mrcnn.geometry.masks import unmold_masks, unmold_masks_as_pytorch
from mrcnn.network.assembly import Network
from mrcnn.pipeline.contract import conform_image
from mrcnn.pipeline.placement import resize_for


class Predictor:
    """Runs Network.detect over the replicas. It is traced once for all sizes, and threads may share it."""

    def __init__(self, network: Network, replicas: Replicas) -> None:
        self.network, self.replicas = network, replicas
        self._anchors = functools.lru_cache(8)(self._placed_anchors)
        self._lock = threading.Lock()
        self._traced: Any = None

    def _placed_anchors(self, size: tuple[int, int]) -> list[tf.Tensor]:
        return self.replicas.place([self.network.anchors(size)] * self.replicas.count)

    def traced(self) -> Any:
        config = self.network.config
        shapes = [None, None, None, config.IMAGE_CHANNEL_COUNT], [None, config.IMAGE_META_SIZE], [None, 4]
        with self._lock:
            if self._traced is None:
                function = tf.function(lambda *args: self.replicas.run(self.network.detect, *args), autograph=False)
                specs = ([tf.TensorSpec(shape)] * self.replicas.count for shape in shapes)
                self._traced = function.get_concrete_function(*specs)
        return self._traced

    def __call__(self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Network.detect's results for molded `images` of one size."""
        if not tf.executing_eagerly():
            # Web back ends wrap detect() in `with graph.as_default()`, which holds for their own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(self._predict, images, metas).result()
        return self._predict(images, metas)

    def _predict(self, images: Sequence[np.ndarray], metas: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        # A replica with nothing to do repeats the first image: no convolution may see an empty batch.
        shares = np.array_split(np.arange(max(len(images), self.replicas.count)), self.replicas.count)
        anchors = self._anchors(images[0].shape[:2])
        arguments = (
            self.replicas.place([np.array([items[i % len(items)] for i in share], np.float32) for share in shares])
            for items in (images, metas)
        )
        detections, masks = zip(*self.traced()(*arguments, anchors), strict=True)
        return np.concatenate(detections)[: len(images)], np.concatenate(masks)[: len(images)]


def is_one_image(array: np.ndarray) -> bool:
    """Whether `array` is [H, W] or [H, W, up to 4 channels], and so not a stack of images."""
    return array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)


def mold_inputs(images: Sequence[Any], config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Molded images [N, H, W, C], metas [N, meta size] and pixel windows [N, 4]."""
    molded, metas, windows = [], [], []
    for index, image in enumerate(images):
        image = conform_image(image, config, f"image {index}")
        if image.dtype.kind == "f" and not np.isfinite(image).all():
            raise ValueError(f"Image {index} has NaN or infinite pixels. Replace them, as np.nan_to_num does.")
        unrounded = conventions_of(config).pytorch_resizing
        resized, window, scale, _, _ = resize_for(config, image.astype(np.float32) if unrounded else image)
        molded.append(mold_image(resized, config))
        metas.append(
            compose_image_meta(0, image.shape, resized.shape, window, scale, np.zeros(config.NUM_CLASSES, int))
        )
        windows.append(window)
    if len(sizes := {image.shape[:2] for image in molded}) != 1:
        raise ValueError(f"Expected images that resize to one size, received {sorted(sizes)}. Mold them one by one.")
    return np.stack(molded), np.stack(metas), np.stack(windows)


def unmold_detections(
    detections: np.ndarray,
    class_masks: np.ndarray,
    original_shape: Any,
    molded_shape: Any,
    window: Any,
    continuous: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """One image's pixel boxes [N, 4], class ids [N], scores [N] and masks bool [H, W, N], at its original size.

    Takes the network's padded detections [slots, 6] and masks [slots, height, width, classes], and the pixel
    `window` that the image fills in the molded one.
    """
    count = int(np.cumprod(detections[:, 4] > 0).sum())
    corners = norm_boxes(np.asarray(window), molded_shape[:2], continuous=continuous).reshape(2, 2)
    within = (detections[:count, :4] - np.tile(corners[0], 2)) / np.tile(corners[1] - corners[0], 2)
    if continuous:
        size = np.tile(original_shape[:2], 2)
        exact, class_ids = within * size.astype(np.float32), detections[:count, 4].astype(np.int32)
        near = np.minimum(np.rint(exact[:, :2]), size[:2] - 1)
        boxes = np.hstack([near, np.maximum(np.rint(exact[:, 2:]), near + 1)]).astype(np.int32)
        masks = unmold_masks_as_pytorch(class_masks[np.arange(count), :, :, class_ids], exact, original_shape)
        return boxes, class_ids, detections[:count, 5], masks
    boxes = denorm_boxes(within, original_shape[:2])
    rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    class_ids = detections[rows, 4].astype(np.int32)
    masks = unmold_masks(class_masks[rows, :, :, class_ids], boxes[rows], original_shape)
    return boxes[rows], class_ids, detections[rows, 5], masks
