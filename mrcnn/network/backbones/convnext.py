"""ConvNeXt as timm defines it, and the layers that it shares with the vision transformer.

The shared layers act on the last axis, so they take both feature maps and tokens.
"""

from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.layers.convolution import Add
from mrcnn.network.ops.tensors import shape_of
from mrcnn.weights.foreign.key_plans import ConvNeXtDesign

Shape = tuple[int | None, ...]


def small_normal() -> keras.initializers.Initializer:
    return keras.initializers.TruncatedNormal(stddev=0.02)


def layer_norm(name: str) -> keras.layers.Layer:
    return keras.layers.LayerNormalization(epsilon=1e-6, name=name)


class Linear(keras.layers.Layer):
    """A dense layer. Keras's Dense makes a GPU wait for the host at each call if the input's size is not static."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], self.units), initializer=small_normal())
        self.bias = self.add_weight(name="bias", shape=(self.units,), initializer="zeros")

    def call(self, features: tf.Tensor) -> tf.Tensor:
        kernel, bias = (tf.cast(tf.convert_to_tensor(x), features.dtype) for x in (self.kernel, self.bias))
        rows = tf.nn.bias_add(tf.matmul(tf.reshape(features, [-1, features.shape[-1]]), kernel), bias)
        return tf.reshape(rows, [*shape_of(features)[:-1], self.units])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "units": self.units}


class ChannelScale(keras.layers.Layer):
    """Layer scale: a learnt factor for each channel. Keras's version names its weight differently in each build."""

    def __init__(self, start: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start = start

    def build(self, input_shape: Shape) -> None:
        start = keras.initializers.Constant(self.start)
        self.gamma = self.add_weight(name="gamma", shape=(input_shape[-1],), initializer=start)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return features * tf.cast(tf.convert_to_tensor(self.gamma), features.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "start": self.start}


def mlp(features: tf.Tensor, name: str) -> tf.Tensor:
    """Apply a dense layer of four times the width, a GELU, and a dense layer back to the input's width."""
    width = features.shape[-1]
    hidden = keras.layers.Activation("gelu")(Linear(4 * width, name=f"{name}_fc1")(features))
    return Linear(width, name=f"{name}_fc2")(hidden)


def _downsample(x: tf.Tensor, width: int, stride: int, name: str) -> tf.Tensor:
    return keras.layers.Conv2D(width, stride, stride, kernel_initializer=small_normal(), name=name)(x)


def _block(source: tf.Tensor, name: str) -> tf.Tensor:
    depthwise = keras.layers.DepthwiseConv2D(
        7, padding="same", depthwise_initializer=small_normal(), name=f"{name}_depthwise"
    )
    x = mlp(layer_norm(f"{name}_norm")(depthwise(source)), name)
    return Add(name=f"{name}_out")([source, ChannelScale(name=f"{name}_scale")(x)])


def convnext_graph(image: tf.Tensor, design: ConvNeXtDesign, train_bn: bool | None) -> list[tf.Tensor]:
    """Return the stages C2 to C5 of a standardised image. `train_bn` is unused, since there is no batch norm."""
    x = layer_norm("convnext_stem_norm")(_downsample(image, design.widths[0], 4, "convnext_stem"))
    stages = []
    for stage, (depth, width) in enumerate(zip(design.depths, design.widths, strict=True), 2):
        if stage > 2:
            name = f"convnext{stage}_downsample"
            x = _downsample(layer_norm(f"{name}_norm")(x), width, 2, name)
        for block in range(depth):
            x = _block(x, f"convnext{stage}_{block}")
        stages.append(x)
    return stages
