"""The recipe's optimizer, targets, augmentation and length."""

import math
from collections.abc import Mapping
from typing import Any

from mrcnn.config import LOSS_NAMES, Config
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.augmentation import Flip, ScaleJitter, Zoom
from mrcnn.training.checking import Report
from mrcnn.training.recipe.network import is_own_design

EPOCHS = 12
# Unless the number of epochs is given, an epoch repeats a small dataset until it has shown this many images.
LEAST_IMAGES_IN_AN_EPOCH = 128
BATCH_SIZE = 1
LAYERS = "3+"
FLIPS = {"none": None, "horizontal": Flip(), "vertical": Flip(0, 0.5), "both": Flip(0.5, 0.5)}
_MANY_OBJECTS = 25  # in the average image
# For new heads, and up to two images a step.
_RATES = {"sgd": 0.008, "adam": 0.0004, "adamw": 0.0004, "muon": 0.0015}

FINE_TUNING = {
    "NAME": "train",
    "KEEP_CHECKPOINTS": 1,
    "TRAIN_ON_EMPTY_IMAGES": True,
    "USE_GT_ROIS": True,
    "HEAD_INIT": "fine_tuning",
    "OPTIMIZER": "adam",
    "TRAIN_ROIS_PER_IMAGE": 128,
    "ROI_POSITIVE_RATIO": 0.125,
    # The box losses see deltas scaled up five to ten times, and at equal weights they crowd the others out.
    "LOSS_WEIGHTS": dict(zip(LOSS_NAMES, (2.0, 0.3, 2.0, 0.7, 2.0), strict=True)),
    "PRE_NMS_LIMIT": 3000,
    "POST_NMS_ROIS_TRAINING": 1000,
    "POST_NMS_ROIS_INFERENCE": 500,
    "DETECTION_NMS_THRESHOLD": 0.5,
}


def for_design(config: Config, pretrained: bool) -> dict[str, object]:
    """What changes in FINE_TUNING once the network is known."""
    settings: dict[str, object] = {"ROI_POSITIVE_RATIO": 0.25, "MINI_MASK_SHAPE": (112, 112)}
    if is_own_design(config):
        settings |= {"OPTIMIZER": "muon", "POST_NMS_ROIS_TRAINING": 500, "DETECTION_MIN_CONFIDENCE": 0.5}
        # The average of the weights does what a falling rate would, and the rate stays high for longer.
        settings |= {"EMA_DECAY": 0.999, "LR_DECAY_FACTOR": 0.5}
        # A backbone that has learned already stays at Adam's rate.
        settings |= {"BACKBONE_LR_FACTOR": config.BACKBONE_LR_FACTOR / (4 if pretrained else 1)}
    return settings


def augmentation(config: Config, flips: str | None = None) -> list[Flip | ScaleJitter]:
    """`flips` is a key of FLIPS. By default the images are mirrored left to right, unless keypoints prevent that."""
    zoom = Zoom(0.7, 1.4) if is_own_design(config) else ScaleJitter(0.5, 1.25)
    layout = layout_of(config)
    if flips is None and layout and layout.flip_pairs is None and layout.count > 1:
        print("Images are not mirrored, as the keypoints' sides are unknown. Set KEYPOINT_FLIP_PAIRS to turn that on.")
        return [zoom]
    if (flip := FLIPS[flips or "horizontal"]) is None:
        return [zoom]
    return [zoom, flip] if is_own_design(config) else [flip, zoom]


def for_data(report: Report, new_heads: bool, most_in_a_tile: int | None = None) -> dict[str, Any]:
    """Room for crowded images or tiles, and other anchors where a new RPN would miss a tenth of the objects."""
    settings: dict[str, Any] = {}
    most, fit = most_in_a_tile or report.total.most_in_one_image, report.anchors
    if most > Config.MAX_GT_INSTANCES:
        settings |= {"MAX_GT_INSTANCES": most, "DETECTION_MAX_INSTANCES": most * 5 // 4}
        settings |= {"PRE_NMS_LIMIT": max(16 * most, 3000), "POST_NMS_ROIS_INFERENCE": max(4 * most, 500)}
    if report.total.instances > _MANY_OBJECTS * report.total.images:
        settings |= {"ROI_POSITIVE_RATIO": 0.33}
    if new_heads and fit.unmatched - fit.unmatched_with_suggested > fit.objects / 10:
        settings |= {"RPN_ANCHOR_SCALES": fit.suggested_scales}
    return settings


def for_length(images: Mapping[str, int], batch_size: int, config: Config, new_heads: bool) -> dict[str, Any]:
    """An epoch of one pass. `images` has the counts by split, and `batch_size` counts all machines."""
    step_size = batch_size * config.GRADIENT_ACCUMULATION_STEPS
    rate = _RATES[config.OPTIMIZER] / (1 if new_heads else 4)
    return {
        "STEPS_PER_EPOCH": math.ceil(images["train"] / step_size),
        "VALIDATION_STEPS": min(math.ceil(images["val"] / batch_size), 50),
        "LEARNING_RATE": rate * math.sqrt(max(step_size / 2, 1)),
    }


def schedule(steps: int) -> dict[str, Any]:
    return {"LR_WARMUP_STEPS": min(steps // 10, 500), "LR_DECAY_STEPS": [steps * 4 // 5]}
