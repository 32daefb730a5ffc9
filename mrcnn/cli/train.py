"""Fine-tune on a folder of VIA annotations, and score the model on its validation photos."""

import argparse
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING

from mrcnn.cli.options import add_training_options, apply_training_options, positive_int
from mrcnn.cli.results import write_results
from mrcnn.config import ARCHITECTURE_NAMES, LOSS_NAMES, SIZE_MULTIPLE, Config

if TYPE_CHECKING:
    from mrcnn.weights.stored import StoredWeights

_BATCH_SIZE = 2
# The box losses see deltas scaled up five to ten times, and at equal weights they crowd the others out of a short run.
_LOSS_WEIGHTS = dict(zip(LOSS_NAMES, (2.0, 0.3, 2.0, 0.7, 2.0), strict=True))
_BY_CLASS = ["mrcnn_class_logits", "mrcnn_bbox_fc", "mrcnn_mask"]


def _size(text: str) -> int:
    if positive_int(text) % SIZE_MULTIPLE:
        raise argparse.ArgumentTypeError(f"expected a multiple of {SIZE_MULTIPLE}, such as 384 or 512, received {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="a folder with train/ and val/, each with photos and a VIA JSON file"
    )
    parser.add_argument(
        "--weights", required=True, metavar="W", help="a .h5 checkpoint, or a backbone such as timm/resnet18.a1_in1k"
    )
    parser.add_argument("--size", type=_size, default=512, metavar="N", help="the long side in pixels (default: 512)")
    parser.add_argument(
        "--epochs", type=positive_int, default=12, metavar="N", help="passes over the data (default: 12)"
    )
    parser.add_argument(
        "--class-attribute", metavar="NAME", help="the region attribute that holds the class, if there are several"
    )
    add_training_options(parser, "runs/train")


def _model_settings(weights: "StoredWeights", size: int) -> Config:
    """The network that `weights` belong to or, for a backbone alone, one that suits it and the image size."""
    if weights.backbone is None:
        raise ValueError(
            f"Cannot tell the backbone of {weights.source}: it is not one of the built-in ones. "
            "Train it from Python, with your own BACKBONE function."
        )
    config = Config()
    config.BACKBONE = weights.backbone
    config.IMAGE_MIN_DIM = config.IMAGE_MAX_DIM = size
    if weights.config:
        for name in ARCHITECTURE_NAMES:
            setattr(config, name, weights.config[name])
    elif "rpn_model" not in weights.groups:
        # matterport's 32 to 512 at 1024 pixels, and in proportion below.
        config.RPN_ANCHOR_SCALES = [min(size, 1024) // 32 * 2**level for level in range(5)]
        if weights.backbone in ("torch_resnet18", "torch_resnet34"):
            config.TOP_DOWN_PYRAMID_SIZE, config.FPN_CLASSIF_FC_LAYERS_SIZE = 128, 512
            config.RPN_HEAD_WIDTH = config.MASK_HEAD_WIDTH = 128
    return config


def run(arguments: argparse.Namespace) -> int:
    from mrcnn.datasets import load_via_splits
    from mrcnn.weights.sources import open_weights

    training, validation = load_via_splits(arguments.data, class_attribute=arguments.class_attribute)
    classes = ", ".join(training.class_names[1:])
    print(f"{training.num_images} training and {validation.num_images} validation images. Classes: {classes}")
    weights = open_weights(arguments.weights)
    config = _model_settings(weights, arguments.size)
    config.NAME, config.NUM_CLASSES = "train", training.num_classes
    apply_training_options(config, arguments, _BATCH_SIZE)
    config.TRAIN_ON_EMPTY_IMAGES = config.USE_GT_ROIS = True
    config.HEAD_INIT, config.OPTIMIZER = "fine_tuning", "adam"
    config.TRAIN_ROIS_PER_IMAGE, config.ROI_POSITIVE_RATIO = 128, 0.125
    config.LOSS_WEIGHTS = _LOSS_WEIGHTS
    config.PRE_NMS_LIMIT, config.POST_NMS_ROIS_TRAINING, config.POST_NMS_ROIS_INFERENCE = 3000, 1000, 500
    config.DETECTION_NMS_THRESHOLD = 0.5

    from mrcnn.engine.mask_rcnn import MaskRCNN
    from mrcnn.pipeline.augmentation import Flip, ScaleJitter

    model = MaskRCNN("training", config, arguments.out)
    has_heads = "mrcnn_class_logits" in weights.groups
    other_classes = has_heads and weights.class_names != training.class_names
    # Not load_weights: a checkpoint from a run folder is a starting point here, not a run to continue.
    model.inner_model.assign(weights, _BY_CLASS if other_classes else None)

    batch_size = config.BATCH_SIZE * model.inner_model.parts.replicas.machines
    config.STEPS_PER_EPOCH = math.ceil(training.num_images / batch_size)
    config.VALIDATION_STEPS = min(math.ceil(validation.num_images / batch_size), 50)
    steps = config.STEPS_PER_EPOCH * arguments.epochs
    config.LR_WARMUP_STEPS, config.LR_DECAY_STEPS = min(steps // 10, 500), [steps * 4 // 5]
    config.LEARNING_RATE = (0.0001 if has_heads else 0.0004) * math.sqrt(batch_size / _BATCH_SIZE)

    started = time.perf_counter()
    model.train(training, validation, config.LEARNING_RATE, arguments.epochs, "3+", [Flip(), ScaleJitter(0.5, 1.25)])
    print(f"Trained in {time.perf_counter() - started:.0f} s.")
    write_results(model, validation, arguments.out)
    return 0
