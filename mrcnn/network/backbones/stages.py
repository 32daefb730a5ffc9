"""Which stage of a backbone each layer belongs to."""

from collections.abc import Sequence
from typing import Any

import keras

from mrcnn.network.variables import leaf_layers


def layers_from_stage(image: Any, stages: Sequence[Any], first: int) -> set[str]:
    """The names of the layers that C`first` to C5 depend on, and the earlier of `stages` (C2 to C5) do not."""
    earlier, whole = (keras.Model(image, list(part)) for part in (stages[: first - 2], stages))
    names = {layer.name for layer in leaf_layers(whole)} - {layer.name for layer in leaf_layers(earlier)}
    for nested in earlier.layers:
        # A model that gives all the stages at once is looked into.
        if isinstance(nested, keras.Model) and len(getattr(nested, "outputs", None) or ()) >= 4:
            names |= layers_from_stage(nested.inputs, nested.outputs[-4:], first)
    return names
