"""Train a keypoint model, and draw what it finds.

    python keypoints.py train --dataset coco/annotations/person_keypoints_train2017.json --weights imagenet
    python keypoints.py detect --weights last --image people.jpg

Without --dataset it learns the corners of generated shapes.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from mrcnn import Model, datasets
from mrcnn.config import Config
from mrcnn.loader.augmentation import Flip
from mrcnn.scripting import samples
from mrcnn.scripting.printing import write_results
from mrcnn.training import recipe

ROOT_DIR = os.getcwd()
COCO_WEIGHTS_PATH = os.path.join(ROOT_DIR, "mask_rcnn_coco.h5")
DEFAULT_LOGS_DIR = os.path.join(ROOT_DIR, "logs")

STAGES = [
    samples.Stage("heads", until_epoch=10),
    samples.Stage("3+", until_epoch=40),
    samples.Stage("3+", 50, rate=0.1),
]


class KeypointConfig(Config):
    """The classes and the keypoints come from the data. For COCO's people, there is also CocoKeypointConfig."""

    NAME = "keypoints"
    USE_MASKS = False
    USE_GT_ROIS = True
    IMAGE_RESIZE_MODE = "fit"


def load_data(path: str | None) -> tuple[datasets.Dataset, datasets.Dataset]:
    if path is None:
        return datasets.ShapeCorners(range(50, 2050)), datasets.ShapeCorners(range(50))
    splits = datasets.load_splits(path)
    return datasets.choose_split(splits, "train"), datasets.choose_split(splits, "val")


def train(args: argparse.Namespace) -> None:
    config, (training, validation) = KeypointConfig(), load_data(args.dataset)
    if training.keypoint_layout is None:
        raise ValueError(f"{args.dataset} has no keypoints. Pass a COCO keypoints file or a YOLO pose dataset.")
    vars(config).update(training.keypoint_layout.as_settings(), NUM_CLASSES=training.num_classes)
    model = samples.build_model(args, config, COCO_WEIGHTS_PATH)
    flip = [step for step in recipe.augmentation(config) if isinstance(step, Flip)]
    samples.train_in_stages(model, training, validation, STAGES, args.epochs, args.layers, flip)
    write_results(model, validation, Path(model.log_dir))


def detect(args: argparse.Namespace) -> None:
    found = Model(samples.open_model(args, KeypointConfig.NAME))(args.image)
    print(f"Drew {len(found)} object(s) in {found.save(samples.stamped_path('.', 'keypoints_', '.png'))}")


def main() -> None:
    parser = samples.make_parser(__doc__, ["train", "detect"], DEFAULT_LOGS_DIR)
    parser.add_argument("--dataset", metavar="PATH", help="a COCO keypoints file or a YOLO pose dataset")
    parser.add_argument("--image", metavar="FILE", help="for detect")
    args = parser.parse_args()
    if args.command == "detect" and not args.image:
        parser.error("detect needs --image")
    (train if args.command == "train" else detect)(args)


if __name__ == "__main__":
    sys.exit(samples.run(main))
