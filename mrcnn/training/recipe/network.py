"""The recipe's network, which follows from the weights that it starts with."""

from collections.abc import Mapping

import numpy as np

from mrcnn.config import ARCHITECTURE_NAMES, Config
from mrcnn.conventions import MATTERPORT, SUBPIXEL, as_conventions, conventions_of
from mrcnn.training.recipe.defaults import Defaults
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_of


def has_heads(weights: StoredWeights) -> bool:
    return "mrcnn_class_logits" in weights.groups


def is_subpixel(config: Config) -> bool:
    """Tell whether `for_new_heads` designed the network, in this run or in an earlier one."""
    return conventions_of(config) == SUBPIXEL


def for_weights(weights: StoredWeights, defaults: Defaults, backbone: object = None) -> dict[str, object]:
    """Return the settings of the network that `weights` belong to or, for a backbone alone, of one that suits it.

    `backbone` is the user's BACKBONE, which counts if the weights do not name theirs.
    """
    if (weights.backbone or backbone) is None:
        raise ValueError(
            f"Cannot tell the backbone of {weights.source}: it is not one of the built-in ones. "
            "Pass your own as BACKBONE, a function or a registered name."
        )
    settings: dict[str, object] = {"BACKBONE": weights.backbone or backbone}
    if not weights.groups:  # From scratch, a frozen batch norm would normalise nothing.
        settings["TRAIN_BN"] = None
    elif weights.backbone in defaults.backbone_rates:
        settings["BACKBONE_LR_FACTOR"] = defaults.backbone_rates[weights.backbone]
    if weights.config:
        config_of(weights, {"BACKBONE": settings["BACKBONE"]})  # This refuses absurd settings.
        settings |= {name: weights.config[name] for name in ARCHITECTURE_NAMES if name in weights.config}
        settings |= {
            name: np.array(settings[name]) for name in settings if isinstance(getattr(Config, name), np.ndarray)
        }
        return settings | {"CONVENTIONS": as_conventions(settings.get("CONVENTIONS", MATTERPORT))}
    if has_heads(weights):
        return settings | {"RPN_ANCHOR_SCALES": Config.RPN_ANCHOR_SCALES}
    return settings | next((x.settings for x in defaults.head_sizes if weights.backbone in x.backbones), {})


def for_new_heads(config: Config, defaults: Defaults, asked: Mapping[str, object]) -> dict[str, object]:
    """Return the parts that learn most from few images, except where the user `asked` for others.

    If the user asked for other conventions, the heads stay matterport's, so that the weights still suit that code.
    """
    if as_conventions(asked.get("CONVENTIONS", SUBPIXEL)) != SUBPIXEL:
        return {}
    settings: dict[str, object] = {"CONVENTIONS": SUBPIXEL}
    if "BOX_STAGE" not in asked:
        settings["BOX_STAGE"] = defaults.box_stage
        settings["FPN_CLASSIF_FC_LAYERS_SIZE"] = config.FPN_CLASSIF_FC_LAYERS_SIZE // 2
    if "MASK_HEAD" not in asked and config.USE_MASKS:
        settings |= {"MASK_HEAD": defaults.mask_head, "MASK_HEAD_WIDTH": config.MASK_HEAD_WIDTH * 3 // 4}
        settings |= {"MASK_SHAPE": [4 * config.MASK_POOL_SIZE] * 2}
    return settings
