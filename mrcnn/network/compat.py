"""The only module that knows how Keras 2 and Keras 3 differ."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

KERAS_3 = int(keras.__version__.split(".")[0]) >= 3

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"mask-rcnn needs Keras's TensorFlow backend, and Keras is set to {keras.backend.backend()}. "
        "Set the environment variable KERAS_BACKEND=tensorflow before Python starts."
    )

if KERAS_3 and np.__version__.startswith("1."):
    # Keras 3.16 passes NumPy 2's copy=None here, so its own callbacks fail to read a learning rate on NumPy 1.
    keras.Variable.__array__ = lambda self, dtype=None, copy=None: np.array(self.numpy(), dtype)


def is_symbolic(value: Any) -> bool:
    """Return whether `value` is a placeholder of a functional model under construction."""
    if KERAS_3:
        return isinstance(value, keras.KerasTensor)
    try:
        return tf.keras.backend.is_keras_tensor(value)
    except ValueError:  # Keras 2 raises this for a value that is not a tensor
        return False


def tf_variable(weight: Any) -> tf.Variable:
    """Return the TensorFlow variable behind a layer's weight."""
    return weight.value if KERAS_3 else weight


def all_variables(model: keras.Model) -> list[tf.Variable]:
    """Return the variables behind a model's weights, and behind its random layers' states."""
    return [tf_variable(variable) for variable in model.variables]


def plain_copy(weight: Any) -> Any:
    """Return a new weight with the same value and constraint, which belongs to no distribution strategy."""
    if not KERAS_3:
        return tf.Variable(weight.numpy(), constraint=weight.constraint)
    copy = keras.Variable(weight.numpy(), dtype=weight.dtype, name=weight.name)
    copy.constraint = weight.constraint
    return copy


def weight_role(layer: Any, weight: Any) -> str:
    """Return a weight's name within its layer, such as "kernel", as Keras 2 files spell it."""
    role = weight.name.split("/")[-1].split(":")[0]
    if isinstance(layer, keras.layers.DepthwiseConv2D) and role == "kernel":
        return "depthwise_kernel"
    return role


@functools.cache
def with_lr_alias(optimizer_class: Any) -> Any:
    """Return `optimizer_class` with Keras 2's attribute `lr`, which users' callbacks read and set."""
    if not KERAS_3:
        return optimizer_class
    return type(optimizer_class.__name__, (optimizer_class,), {"lr": optimizer_class.learning_rate})


def tell_direction(callback: Any) -> None:
    """Tell a callback that monitors one of the losses that lower is better.

    Keras 3 knows this only of "loss" and "val_loss", and refuses to guess for a name such as "rpn_class_loss".
    """
    monitor = str(getattr(callback, "monitor", ""))
    if KERAS_3 and getattr(callback, "mode", None) == "auto" and monitor.endswith("_loss"):
        callback.mode = "min"


def synchronise(batch_norm: Any) -> None:
    """Make one of Keras's own BatchNormalization layers take its statistics over all replicas."""
    if not hasattr(batch_norm, "synchronized"):
        warnings.warn(
            f"Keras {keras.__version__} cannot synchronise the layer {batch_norm.name}, so each replica normalises "
            "on its own. Build the backbone with mrcnn.model.BatchNorm instead.",
            stacklevel=2,
        )
        return
    batch_norm.synchronized = True
    if not KERAS_3:
        batch_norm.fused = False


@contextlib.contextmanager
def updating_statistics_once(model: Any, replicas: int) -> Iterator[None]:
    """Within this block, move the statistics of Keras 2's batch norm by one update a step.

    Replicas that share a variable each update it, so each uses momentum ** (1 / replicas).
    """
    shared = not KERAS_3 and model.distribute_strategy.num_replicas_in_sync == 1
    layers = [x for x in model.submodules if type(x) is keras.layers.BatchNormalization] if shared else []
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.momentum **= 1 / replicas
    try:
        yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
