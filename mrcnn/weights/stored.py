"""Weights as a file holds them, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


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
    """

    source: str
    groups: dict[str, dict[str, np.ndarray]]
    config: dict[str, Any] | None = None
    class_names: list[str] | None = None
    backbone: str | None = None


def by_layer(group: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Turn key -> value into layer -> role -> value, in order."""
    layers: dict[str, dict[str, T]] = {}
    for key, value in group.items():
        # From the right, because Keras 2 allows a slash in a layer's name.
        layer, _, role = key.rpartition("/")
        layers.setdefault(layer, {})[role] = value
    return layers
