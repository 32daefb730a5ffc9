"""A Keras model's weights by name."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.network.compat import synchronise, tf_variable, weight_role


class LayerGroup(keras.layers.Layer):
    """Makes `members`, which no Keras graph calls, part of a model. It passes its input on."""

    def __init__(self, members: Sequence[keras.layers.Layer], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.members = list(members)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.identity(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


def top_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return `model.layers`, with a LayerGroup's members in its place."""
    return [x for layer in model.layers for x in (layer.members if isinstance(layer, LayerGroup) else [layer])]


def leaf_layers(layer: Any) -> Iterator[Any]:
    """Yield `layer` itself or, for a model, the layers inside it at any depth."""
    if isinstance(layer, keras.Model):
        for inner in top_layers(layer):
            yield from leaf_layers(inner)
    else:
        yield layer


def own_weights(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield ("layer/role", weight), such as "conv1/kernel". A role that occurs again in the layer gets a number."""
    seen: dict[str, int] = {}
    for weight in layer.weights:
        role = weight_role(layer, weight)
        seen[role] = seen.get(role, 0) + 1
        yield f"{layer.name}/{role}" + (f"_{seen[role]}" if seen[role] > 1 else ""), weight


def named_variables(model: Any, trainable: bool | None = None) -> dict[str, dict[str, tf.Variable]]:
    """Return {top-level layer name: {"layer/role": variable}}.

    With `trainable` True or False, only the trainable or only the other variables are included.
    """
    trained = {id(weight) for weight in model.trainable_weights}
    groups = {
        group.name: {
            key: tf_variable(weight)
            for layer in leaf_layers(group)
            for key, weight in own_weights(layer)
            if trainable is None or trainable == (id(weight) in trained)
        }
        for group in top_layers(model)
    }
    return {name: variables for name, variables in groups.items() if variables}


def flat_variables(model: Any, trainable: bool | None = None) -> dict[str, tf.Variable]:
    """Return {"layer/role": variable}, which is `named_variables` without the grouping."""
    flat: dict[str, tf.Variable] = {}
    for variables in named_variables(model, trainable).values():
        for key, variable in variables.items():
            if flat.setdefault(key, variable) is not variable:
                raise ValueError(
                    f"Two layers are named {key.split('/')[0]!r}, and weights are stored by name. Rename one of them."
                )
    return flat


def first_copy(variable: tf.Variable) -> tf.Variable:
    """Return a mirrored variable's copy on this machine's first replica, or a plain variable itself."""
    return getattr(variable, "values", [variable])[0]


def read_variable(variable: tf.Variable) -> np.ndarray:
    """Return the value on this machine's first replica. Reading a distributed variable may wait for other machines."""
    return first_copy(variable).numpy()


def synchronise_batch_norm(model: Any) -> None:
    """Make Keras's own batch norm layers in `model` take their statistics over all replicas, as BatchNorm does."""
    for layer in leaf_layers(model):
        if type(layer) is keras.layers.BatchNormalization:
            synchronise(layer)


def copy_weights(source: Any, target: Any) -> None:
    """Give the model `target` the weights of the same names in `source`."""
    values = flat_variables(source)
    for key, variable in flat_variables(target).items():
        variable.assign(read_variable(values[key]))
