"""Weights as a file holds them, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")

# Layers whose last axis grows with NUM_CLASSES, and by how much a class.
OUTPUTS_PER_CLASS = {"mrcnn_class_logits": 1, "mrcnn_bbox_fc": 4, "mrcnn_mask": 1}


class Provenance(msgspec.Struct, frozen=True):
    """How a model's weights came about.

    Attributes:
        images: a fingerprint of each image that trained them, in this run and in those that it started from.
        given_settings: the names of the settings that the user gave to `mrcnn.train`, which chose the others.
        longest_side: that of the run's training images in pixels, if their dataset states their sizes.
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
        class_names: One name a class, the background first.
        backbone: The BACKBONE that the weights need, where known.
        dropped: The keys of a foreign file that have no place here, such as a classifier's.
        provenance: None unless `mrcnn.train` wrote the file, in a release that stores it.
    """

    source: str
    groups: dict[str, dict[str, np.ndarray]]
    config: dict[str, Any] | None = None
    class_names: list[str] | None = None
    backbone: str | None = None
    dropped: list[str] = field(default_factory=list)
    provenance: Provenance | None = None

    def layers_by_class(self) -> list[str]:
        """The layers whose shapes depend on NUM_CLASSES."""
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
        # From the right, because Keras 2 allows a slash in a layer's name.
        layer, _, role = key.rpartition("/")
        layers.setdefault(layer, {})[role] = value
    return layers
