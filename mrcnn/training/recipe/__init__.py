"""The settings with which `mrcnn train` fine-tunes, from the weights and the data."""

from mrcnn.training.recipe.keypoints import for_keypoint_classes, for_keypoints, keypoint_layers_to_restart
from mrcnn.training.recipe.mirroring import reason_not_to_mirror
from mrcnn.training.recipe.network import (
    BACKBONE,
    MODELS,
    NO_WEIGHTS,
    WEIGHTS,
    for_new_heads,
    for_weights,
    has_heads,
    layers_to_restart,
)
from mrcnn.training.recipe.pixels import describe_pixels, for_pixels
from mrcnn.training.recipe.scale import (
    SIZE,
    describe_scale,
    for_objects,
    images_in_an_epoch,
    is_scale_given,
    measure,
    most_in_a_tile,
    sized_config,
)
from mrcnn.training.recipe.training import (
    BATCH_SIZE,
    EPOCHS,
    FINE_TUNING,
    FLIPS,
    LAYERS,
    LEAST_IMAGES_IN_AN_EPOCH,
    augmentation,
    for_data,
    for_design,
    for_length,
    schedule,
)

__all__ = [
    "BACKBONE",
    "BATCH_SIZE",
    "EPOCHS",
    "FINE_TUNING",
    "FLIPS",
    "LAYERS",
    "LEAST_IMAGES_IN_AN_EPOCH",
    "MODELS",
    "NO_WEIGHTS",
    "SIZE",
    "WEIGHTS",
    "augmentation",
    "describe_pixels",
    "describe_scale",
    "for_data",
    "for_design",
    "for_keypoint_classes",
    "for_keypoints",
    "for_length",
    "for_new_heads",
    "for_objects",
    "for_pixels",
    "for_weights",
    "has_heads",
    "images_in_an_epoch",
    "is_scale_given",
    "keypoint_layers_to_restart",
    "layers_to_restart",
    "measure",
    "most_in_a_tile",
    "reason_not_to_mirror",
    "schedule",
    "sized_config",
]
