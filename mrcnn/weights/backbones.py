"""Which built-in backbone a set of layers belongs to."""

import re
from collections.abc import Mapping

import numpy as np

from mrcnn.resnet_designs import RESNET_DESIGNS

_MATTERPORT_LAYER = re.compile(r"conv1|bn_conv1|(res|bn)[2-5][a-z]_branch(1|2[abc])")
_TORCH_LAYER = re.compile(r"(res|bn)(1_stem|[2-5]_\d+_(conv[123]|shortcut))")

MATTERPORT_RESNETS = ("resnet50", "resnet101")
HEAD_LAYERS = "(mrcnn|rpn|fpn)_.*"


def is_backbone_layer(layer: str, backbone: str) -> bool:
    """Say whether a layer is named as those of a backbone's family are."""
    if backbone in RESNET_DESIGNS or backbone in MATTERPORT_RESNETS:
        return bool((_TORCH_LAYER if backbone in RESNET_DESIGNS else _MATTERPORT_LAYER).fullmatch(layer))
    return not re.fullmatch(HEAD_LAYERS, layer)


def recognise_backbone(layers: Mapping[str, Mapping[str, np.ndarray]]) -> str | None:
    """Return the BACKBONE that has these layers (name -> role -> array), or None if they do not tell."""
    if "conv1" in layers and "res5c_branch2c" in layers:
        blocks = sum(bool(re.fullmatch(r"res4[a-z]_branch2a", layer)) for layer in layers)
        return {6: "resnet50", 23: "resnet101"}.get(blocks)
    widths = {name: arrays["kernel"].shape[-1] for name, arrays in layers.items() if "kernel" in arrays}
    widths = {name: width for name, width in widths.items() if _TORCH_LAYER.fullmatch(name)}
    # Detectron's have the layers of PyTorch's, which come first. A file that we wrote names its backbone.
    designs = RESNET_DESIGNS.items()
    return next((name for name, x in designs if widths == {f"res{c.label}": c.outputs for c in x.convolutions()}), None)
