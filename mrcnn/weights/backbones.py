"""Which built-in backbone a set of layer names belongs to."""

import re
from collections.abc import Collection

_MATTERPORT_LAYER = re.compile(r"conv1|bn_conv1|(res|bn)[2-5][a-z]_branch(1|2[abc])")
_TORCH_LAYER = re.compile(r"(res|bn)(1_stem|[2-5]_\d+_(conv[123]|shortcut))")

MATTERPORT_RESNETS = ("resnet50", "resnet101")
# Convolutions in a block, and blocks in each stage.
TORCH_RESNETS = {
    "torch_resnet18": (2, (2, 2, 2, 2)),
    "torch_resnet34": (2, (3, 4, 6, 3)),
    "torch_resnet50": (3, (3, 4, 6, 3)),
    "torch_resnet101": (3, (3, 4, 23, 3)),
}


def is_backbone_layer(layer: str, backbone: str) -> bool:
    """Say whether a layer is named as those of a built-in backbone's family are."""
    return bool((_TORCH_LAYER if backbone in TORCH_RESNETS else _MATTERPORT_LAYER).fullmatch(layer))


def recognise_backbone(layers: Collection[str]) -> str | None:
    """Return the BACKBONE that has these layers, or None if it is no built-in one."""
    if "conv1" in layers and "res5c_branch2c" in layers:
        blocks = sum(bool(re.fullmatch(r"res4[a-z]_branch2a", layer)) for layer in layers)
        return {6: "resnet50", 23: "resnet101"}.get(blocks)
    depths = tuple(
        sum(bool(re.fullmatch(rf"res{stage}_\d+_conv1", layer)) for layer in layers) for stage in range(2, 6)
    )
    design = (3 if "res2_0_conv3" in layers else 2, depths)
    return next((name for name, known in TORCH_RESNETS.items() if known == design), None)
