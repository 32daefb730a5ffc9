"""Weights as a file holds them, whatever its format, and the built-in backbone that their layers belong to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np

from mrcnn.weights.foreign.resnet_designs import RESNET_DESIGNS

T = TypeVar("T")

# The last axis of each of these layers has this many outputs for each class.
OUTPUTS_PER_CLASS = {"mrcnn_class_logits": 1, "mrcnn_bbox_fc": 4, "mrcnn_mask": 1}

_MATTERPORT_LAYER = re.compile(r"conv1|bn_conv1|(res|bn)[2-5][a-z]_branch(1|2[abc])")
_TORCH_LAYER = re.compile(r"(res|bn)(1_stem|[2-5]_\d+_(conv[123]|shortcut))")

MATTERPORT_RESNETS = ("resnet50", "resnet101")
HEAD_LAYERS = "(mrcnn|rpn|fpn)_.*"


class Provenance(msgspec.Struct, frozen=True):
    """How a model's weights came about.

    Attributes:
        images: a fingerprint of each image that trained them, in this run and in those that it started from.
        given_settings: the names of the settings that the user gave to `mrcnn.train`, which chose the others.
        longest_side: the longest side of any training image in pixels, if the dataset states the images' sizes.
    """

    images: tuple[str, ...] = ()
    given_settings: tuple[str, ...] = ()
    longest_side: int | None = None


@dataclass
class StoredWeights:
    """Named arrays, and what is known of the model that they belong to.

    Attributes:
        source: The path or hub name, for messages.
        groups: group -> key -> array, in order. A key is "<layer>/<role>", such as "conv1/kernel". A group is
            the top-level Keras layer that holds the weight: the layer itself, or a nested model such as "rpn_model".
        config: The model's settings, as JSON values.
        class_names: The name of each class, the background first.
        backbone: The BACKBONE that the weights need, where known.
        dropped: The keys of a foreign file that have no place here, such as a classifier's.
        provenance: How the weights were trained. It is None unless a recent `mrcnn.train` wrote the file.
    """

    source: str
    groups: dict[str, dict[str, np.ndarray]]
    config: dict[str, Any] | None = None
    class_names: list[str] | None = None
    backbone: str | None = None
    dropped: list[str] = field(default_factory=list)
    provenance: Provenance | None = None

    def layers_by_class(self) -> list[str]:
        """Return the layers whose shapes depend on NUM_CLASSES."""
        return [name for name in OUTPUTS_PER_CLASS if name in self.groups]


def in_groups(arrays: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    """Sort key -> array into the groups of a model whose only nested part is the RPN."""
    groups: dict[str, dict[str, np.ndarray]] = {}
    for key, array in arrays.items():
        groups.setdefault("rpn_model" if key.startswith("rpn_") else key.partition("/")[0], {})[key] = array
    return groups


def by_layer(group: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Turn key -> value into layer -> role -> value, in order."""
    layers: dict[str, dict[str, T]] = {}
    for key, value in group.items():
        # The key is split from the right, because Keras 2 allows a slash in a layer's name.
        layer, _, role = key.rpartition("/")
        layers.setdefault(layer, {})[role] = value
    return layers


def is_backbone_layer(layer: str, backbone: str) -> bool:
    """Whether `layer` has the name of a layer in `backbone`, or in another size of that network."""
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
    # Detectron's ResNets have the same layers as PyTorch's, which match first. Our own files name their backbone.
    designs = RESNET_DESIGNS.items()
    return next((name for name, x in designs if widths == {f"res{c.label}": c.outputs for c in x.convolutions()}), None)
