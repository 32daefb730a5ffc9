"""Telling which backbone a foreign file holds, and converting it."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mrcnn.weights.foreign.key_plans import (
    CONVNEXT_TINY,
    DINOV2_SMALL,
    Plan,
    convnext_plan,
    describe_faults,
    dinov2_plan,
    find_faults,
    follow_plan,
    published_key,
)
from mrcnn.weights.foreign.mobilenet import mobilenet_plan
from mrcnn.weights.foreign.resnet import convert_torch_resnet, holds_resnet
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import StoredWeights, in_groups


class Architecture(NamedTuple):
    """A backbone other than the ResNets, and how its library stores it."""

    title: str
    backbone: str
    hub_name: str  # This names the default weights.
    marker_key: str  # The backbone and its variants have this key, after any prefix.
    plan: Plan
    unwanted: str  # This regular expression matches the keys that have no place in a backbone.
    rename: Callable[[str], str] = str


CONVNEXT = Architecture(
    "ConvNeXt-T",
    "torch_convnext_tiny",
    "timm/convnext_tiny.fb_in22k",
    "stages.0.blocks.0.conv_dw.weight",
    convnext_plan(CONVNEXT_TINY),
    r"head\..*",
)
DINOV2 = Architecture(
    "DINOv2 ViT-S/14",
    "dinov2_small",
    "facebook/dinov2-small",
    "encoder.layer.0.layer_scale1.lambda1",
    dinov2_plan(DINOV2_SMALL),
    r"embeddings\.mask_token",
    published_key,
)
MOBILENET = Architecture(
    "MobileNetV3-Large",
    "torch_mobilenetv3_large_100",
    "timm/mobilenetv3_large_100.ra_in1k",
    "blocks.2.0.se.conv_reduce.weight",
    mobilenet_plan(),
    r"(blocks\.6|conv_head|classifier)\..*|.*\.num_batches_tracked",
)
_ARCHITECTURES = (CONVNEXT, DINOV2, MOBILENET)


def convert_backbone(
    state: Mapping[str, np.ndarray], source: str, author: str | None = None, family: str | None = None
) -> StoredWeights:
    """Convert the backbone in a state dict. A ResNet is looked for first. `author` and `family` concern only ResNets.

    A classifier, and whatever lies outside the backbone's prefix, is listed as dropped. Any other key or shape that
    the backbone lacks, and any that is missing, is a ValueError.
    """
    if family or holds_resnet(state):
        return convert_torch_resnet(state, source, author, family)
    found = [(x, key.removesuffix(x.marker_key)) for x in _ARCHITECTURES for key in state if key.endswith(x.marker_key)]
    if not found:
        raise ValueError(
            f"{source} holds no ResNet of PyTorch, transformers, Detectron or detectron2, no ConvNeXt or MobileNetV3 "
            f"with timm's keys and no DINOv2 with transformers': its keys are [{abbreviate(list(state))}]. "
            "docs/foreign-weights.md lists what can be read."
        )
    if len(found) > 1:
        raise ValueError(
            f"{source} holds {len(found)} backbones, under {abbreviate([repr(prefix) for _, prefix in found])}. "
            "Save the one that you mean in a file of its own."
        )
    return _convert(state, source, *found[0])


def _convert(state: Mapping[str, np.ndarray], source: str, kind: Architecture, prefix: str) -> StoredWeights:
    inside = {key: kind.rename(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
    kept = {key: renamed for key, renamed in inside.items() if not re.fullmatch(kind.unwanted, renamed)}
    arrays = {renamed: state[key] for key, renamed in kept.items()}
    if len(arrays) < len(kept):
        raise ValueError(f"{source} has a weight of its {kind.title} under two names. Keep one of each.")
    if faults := find_faults(arrays, kind.plan):
        raise ValueError(
            f"{source} is not a plain {kind.title}: it has {describe_faults(faults)}. Other sizes and variants are "
            f"not built in. Use {kind.hub_name}, or weights of the same architecture."
        )
    dropped = [key for key in state if key not in kept]
    return StoredWeights(source, in_groups(follow_plan(arrays, kind.plan)), backbone=kind.backbone, dropped=dropped)
