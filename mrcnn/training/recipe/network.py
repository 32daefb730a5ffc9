"""The recipe's network, from the weights that it starts with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mrcnn.config import ARCHITECTURE_NAMES, Config
from mrcnn.conventions import MATTERPORT, SUBPIXEL, as_conventions, conventions_of
from mrcnn.training.recipe.keypoints import keypoint_layers_to_restart
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_of

WEIGHTS = "timm/resnet18.a1_in1k"
BACKBONE = "torch_resnet18"
# In place of a file: the network starts as it is built.
NO_WEIGHTS = "none"
# The weights that each preset starts from.
MODELS = {"fast": WEIGHTS, "accurate": "timm/convnext_tiny.fb_in22k"}
BOX_STAGE, MASK_HEAD = "two_pass_box", "fine_mask"
# As shares of the heads' rate, at which these would lose what they have learned.
_BACKBONE_RATES = {"torch_convnext_tiny": 0.25, "dinov2_small": 0.05}


def has_heads(weights: StoredWeights) -> bool:
    return "mrcnn_class_logits" in weights.groups


def for_weights(weights: StoredWeights, backbone: object = None) -> dict[str, Any]:
    """The network that `weights` belong to or, for a backbone alone, one that suits it. `backbone` is the user's."""
    if (weights.backbone or backbone) is None:
        raise ValueError(
            f"Cannot tell the backbone of {weights.source}: it is not one of the built-in ones. "
            "Pass your own as BACKBONE, a function or a registered name."
        )
    settings: dict[str, Any] = {"BACKBONE": weights.backbone or backbone}
    if not weights.groups:  # frozen batch norm would normalise nothing
        settings["TRAIN_BN"] = None
    elif weights.backbone in _BACKBONE_RATES:
        settings["BACKBONE_LR_FACTOR"] = _BACKBONE_RATES[weights.backbone]
    if weights.config:
        config_of(weights, {"BACKBONE": settings["BACKBONE"]})  # refuses absurd settings
        settings |= {name: weights.config[name] for name in ARCHITECTURE_NAMES if name in weights.config}
        settings |= {
            name: np.array(settings[name]) for name in settings if isinstance(getattr(Config, name), np.ndarray)
        }
        settings["CONVENTIONS"] = as_conventions(settings.get("CONVENTIONS", MATTERPORT))
        return settings
    if has_heads(weights):
        return settings | {"RPN_ANCHOR_SCALES": Config.RPN_ANCHOR_SCALES}
    if weights.backbone in ("torch_resnet18", "torch_resnet34", *_BACKBONE_RATES):
        settings |= dict.fromkeys(("TOP_DOWN_PYRAMID_SIZE", "RPN_HEAD_WIDTH", "MASK_HEAD_WIDTH"), 128)
        settings |= {"FPN_CLASSIF_FC_LAYERS_SIZE": 512, "KEYPOINT_HEAD_WIDTH": 128, "KEYPOINT_HEAD_DEPTH": 4}
    return settings


def for_new_heads(config: Config, asked: Mapping[str, object]) -> dict[str, object]:
    """The parts that learn most from few images, but for those that were `asked` for.

    With other conventions the heads stay matterport's, so that the weights still suit that code.
    """
    if as_conventions(asked.get("CONVENTIONS", SUBPIXEL)) != SUBPIXEL:
        return {}
    settings: dict[str, object] = {"CONVENTIONS": SUBPIXEL}
    if "BOX_STAGE" not in asked:
        settings |= {"BOX_STAGE": BOX_STAGE, "FPN_CLASSIF_FC_LAYERS_SIZE": config.FPN_CLASSIF_FC_LAYERS_SIZE // 2}
    if "MASK_HEAD" not in asked and config.USE_MASKS:
        settings |= {"MASK_HEAD": MASK_HEAD, "MASK_HEAD_WIDTH": config.MASK_HEAD_WIDTH * 3 // 4}
        settings |= {"MASK_SHAPE": [4 * config.MASK_POOL_SIZE] * 2}
    return settings


def is_own_design(config: Config) -> bool:
    """Whether the network is one that `for_new_heads` made, in this run or an earlier one."""
    return conventions_of(config) == SUBPIXEL


def layers_to_restart(weights: StoredWeights, class_names: list[str], config: Config) -> list[str]:
    """What `load_weights` has to exclude: the layers whose outputs mean something else in `weights`.

    `mrcnn train` does better for the classes, and keeps the outputs of those whose names match.
    """
    if not has_heads(weights):
        return []
    by_class = weights.layers_by_class() if weights.class_names != class_names else []
    return [*by_class, *keypoint_layers_to_restart(weights, config)]
