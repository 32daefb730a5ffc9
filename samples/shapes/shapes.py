"""Learn squares, circles and triangles from generated pictures, and score the model on unseen ones.

    python shapes.py train --weights coco

`mrcnn demo` does the same from scratch, with a network small enough for a CPU.
"""

from __future__ import annotations

import os
import random
import sys
from pathlib import Path

import numpy as np

from mrcnn import utils
from mrcnn.config import Config
from mrcnn.datasets import Shapes
from mrcnn.scripting import samples
from mrcnn.scripting.options import positive_int
from mrcnn.scripting.printing import write_results

ROOT_DIR = os.getcwd()
COCO_WEIGHTS_PATH = os.path.join(ROOT_DIR, "mask_rcnn_coco.h5")
DEFAULT_LOGS_DIR = os.path.join(ROOT_DIR, "logs")

STAGES = [samples.Stage("heads", until_epoch=1), samples.Stage("all", until_epoch=2, rate=0.1)]


class ShapesConfig(Config):
    NAME = "shapes"
    NUM_CLASSES = 4  # This includes the background.
    IMAGES_PER_GPU = 8
    IMAGE_MIN_DIM = IMAGE_MAX_DIM = 128
    RPN_ANCHOR_SCALES = (8, 16, 32, 64, 128)
    TRAIN_ROIS_PER_IMAGE = 32
    STEPS_PER_EPOCH = 100
    VALIDATION_STEPS = 5


class ShapesDataset(utils.Dataset):
    """Pictures from `mrcnn.datasets.Shapes`. Only their seeds are kept, and each is drawn when it is asked for."""

    def load_shapes(self, count: int, height: int, width: int) -> None:
        """Add `count` new pictures, which `random.seed` makes repeatable. An oblong one is a square on black."""
        for entry in Shapes([], min(height, width)).class_info[1:]:
            self.add_class("shapes", entry["id"], entry["name"])
        for number in range(len(self.image_info), len(self.image_info) + count):
            self.add_image("shapes", number, None, height=height, width=width, seed=random.getrandbits(63))

    def load_image(self, image_id: int) -> np.ndarray:
        """Return uint8 RGB [height, width, 3]."""
        if self.image_info[image_id]["source"] != "shapes":
            return super().load_image(image_id)
        square, margins = self._square(image_id)
        return np.pad(square.load_image(0), margins)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the shapes' visible parts, bool [height, width, N], and class ids int32 [N]."""
        if self.image_info[image_id]["source"] != "shapes":
            return super().load_mask(image_id)
        square, margins = self._square(image_id)
        masks, kinds = square.load_mask(0)
        class_ids = [self.map_source_class_id(f"shapes.{kind}") for kind in kinds]
        return np.pad(masks, margins), np.array(class_ids, np.int32)

    def image_reference(self, image_id: int) -> list[str]:
        """Return the class names of the objects in the picture."""
        return [self.class_names[class_id] for class_id in self.load_mask(image_id)[1]]

    def _square(self, image_id: int) -> tuple[Shapes, list[tuple[int, int]]]:
        """Return the dataset of this one picture, and the padding that centres it."""
        picture = self.image_info[image_id]
        side = min(picture["height"], picture["width"])
        spare = [picture["height"] - side, picture["width"] - side, 0]
        return Shapes([picture["seed"]], side), [(length // 2, length - length // 2) for length in spare]


def main() -> None:
    parser = samples.make_parser(__doc__, ["train"], DEFAULT_LOGS_DIR, weights="coco")
    parser.add_argument(
        "--images", type=positive_int, default=500, metavar="N", help="to train on; a tenth as many validate"
    )
    args, config = parser.parse_args(), ShapesConfig()
    model = samples.build_model(args, config, COCO_WEIGHTS_PATH)

    # A resumed run has to meet the same pictures.
    random.seed(config.SEED or 0)
    training, validation = ShapesDataset(), ShapesDataset()
    for dataset, count in ((training, args.images), (validation, max(args.images // 10, 1))):
        dataset.load_shapes(count, *config.IMAGE_SHAPE[:2].tolist())
        dataset.prepare()
    samples.train_in_stages(model, training, validation, STAGES, args.epochs, args.layers)
    write_results(model, validation, Path(model.log_dir))


if __name__ == "__main__":
    sys.exit(samples.run(main))
