"""Make the weights and the labels that every implementation is timed with: `python prepare.py SHARED FOLDER SIZE`.

made_up.h5 is the reference's 81-class model. trained.h5 has its backbone, and heads that are trained briefly on the
balloons, unless that file is there already. The JSON has the real outlines, and others that fill all ROI slots.
With a fourth argument, `untrained`, it makes only what the loader and detection need.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from mrcnn import datasets, utils
from mrcnn.config import Config
from mrcnn.model import Flip, MaskRCNN
from mrcnn.network.ops.sampling import POSITIVE_IOU, positive_slots
from mrcnn.training import recipe

TIMED_PHOTOS, STEPS = 4, 100


def configure(size, **settings):
    config = Config()
    sizes = {"IMAGE_MAX_DIM": size, "IMAGE_MIN_DIM": size * 800 // 1024}
    vars(config).update(sizes, BACKBONE="resnet50", NUM_CLASSES=2, IMAGES_PER_GPU=1, SEED=0, **settings)
    return config


def train_briefly(balloons, folder):
    config = configure(512, **recipe.FINE_TUNING, **recipe.schedule(STEPS), STEPS_PER_EPOCH=STEPS)
    config.IMAGE_RESIZE_MODE = "fit"
    model = MaskRCNN("training", config, folder)
    heads = [
        layer.name
        for layer in model.keras_model.layers
        if layer.weights and layer.name.startswith(("fpn", "rpn", "mrcnn"))
    ]
    model.load_weights(folder / "made_up.h5", exclude=heads)
    model.train(balloons, None, 0.0004, 1, "heads", Flip())
    model.keras_model.save_weights(folder / "trained.h5")


def with_positive_rois(model, photo):
    """The photo with its count of positive ROIs; and with rectangles on enough of its proposals to fill every slot."""
    image, slots = datasets.read_image(photo["path"]), positive_slots(model.config)
    rois = model.run_graph([image], [("rois", model.keras_model.get_layer("ROI").output)])["rois"][0]
    _, meta, windows = model.mold_inputs([image])
    boxes = (utils.denorm_boxes(rois, meta[0, 4:6]) - np.tile(windows[0, :2], 2)) / meta[0, 11]
    objects = np.array([[*np.min(x, 0)[::-1], *np.max(x, 0)[::-1]] for x in photo["outlines"]])
    positives = int((utils.compute_overlaps(boxes, objects).max(1) >= POSITIVE_IOU).sum())
    inside = boxes[
        (boxes >= 0).all(1) & (boxes[:, 2:] < image.shape[:2]).all(1) & (boxes[:, 2:] > boxes[:, :2] + 16).all(1)
    ]
    for count in range(1, len(inside) + 1):
        if (utils.compute_overlaps(boxes, inside[:count]).max(1) >= POSITIVE_IOU + 0.05).sum() >= slots:
            rectangles = [[[x1, y1], [x2, y1], [x2, y2], [x1, y2]] for y1, x1, y2, x2 in inside[:count].tolist()]
            return photo | {"positives": min(positives, slots)}, photo | {"outlines": rectangles, "positives": slots}
    raise ValueError(f"{photo['path']} has too few proposals to fill {slots} slots.")


if __name__ == "__main__":
    shared, folder, size = Path(sys.argv[1]).resolve(), Path(sys.argv[2]), int(sys.argv[3])
    sys.path.append(str(shared / "reference"))
    import scenes

    scenes.write_made_up_weights(folder / "made_up.h5", "resnet50", 3)
    balloons = datasets.load(shared / "data/balloon/train")
    photos = [
        {
            "path": info["path"],
            "size": Image.open(info["path"]).size,
            "outlines": [each.parts[0].vertices().tolist() for each in info["photo"].instances],
        }
        for info in balloons.image_info
    ]
    trained = filled = ()
    if sys.argv[4:] != ["untrained"]:
        if not (folder / "trained.h5").exists():
            train_briefly(balloons, folder)
        detector = MaskRCNN("inference", configure(size, POST_NMS_ROIS_INFERENCE=2000), folder)
        detector.load_weights(folder / "trained.h5")
        trained, filled = zip(*(with_positive_rois(detector, photo) for photo in photos[:TIMED_PHOTOS]), strict=True)
    (folder / f"photos{size}.json").write_text(json.dumps({"all": photos, "trained": trained, "filled": filled}))
