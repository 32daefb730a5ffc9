"""The recipe by which `mrcnn train` fine-tunes. `choose` makes every choice, and defaults.py has the fixed values."""

from mrcnn.training.recipe.choosing import Request, allow_for_own_labels, augmentation, choose
from mrcnn.training.recipe.data import RunData
from mrcnn.training.recipe.defaults import (
    DEFAULTS,
    EPOCHS,
    FINE_TUNING,
    FLIPS,
    LAYERS,
    LEAST_IMAGES_IN_AN_EPOCH,
    MODELS,
    NO_WEIGHTS,
    REFINED_MODEL,
    TUNED_NAMES,
    WEIGHTS,
    Defaults,
    Recipe,
    schedule,
)
from mrcnn.training.recipe.keypoints import for_keypoint_classes, keypoint_layers_to_restart
from mrcnn.training.recipe.mirroring import reason_not_to_mirror
from mrcnn.training.recipe.network import has_heads
from mrcnn.training.recipe.pixels import for_pixels
from mrcnn.training.recipe.scale import for_objects, is_scale_given, measure, sized_config

__all__ = [
    "DEFAULTS",
    "EPOCHS",
    "FINE_TUNING",
    "FLIPS",
    "LAYERS",
    "LEAST_IMAGES_IN_AN_EPOCH",
    "MODELS",
    "NO_WEIGHTS",
    "REFINED_MODEL",
    "TUNED_NAMES",
    "WEIGHTS",
    "Defaults",
    "Recipe",
    "Request",
    "RunData",
    "allow_for_own_labels",
    "augmentation",
    "choose",
    "for_keypoint_classes",
    "for_objects",
    "for_pixels",
    "has_heads",
    "is_scale_given",
    "keypoint_layers_to_restart",
    "measure",
    "reason_not_to_mirror",
    "schedule",
    "sized_config",
]
