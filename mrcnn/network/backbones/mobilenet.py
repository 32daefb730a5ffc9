"""MobileNetV3-Large as timm defines it, with symmetric padding."""

import keras
import tensorflow as tf

from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.layers.convolution import Add, Conv2D, DepthwiseConv
from mrcnn.weights.foreign.mobilenet import STEM_NAME, STEM_WIDTH, InvertedResidual, named_blocks

Shape = tuple[int | None, ...]


def _hard_sigmoid(features: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu6(features + 3) * (1 / 6)


class HardSwish(keras.layers.Layer):
    """Computes x * hard_sigmoid(x). Keras 2 has no such activation, and its hard sigmoid has another slope."""

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return features * _hard_sigmoid(features)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class Gate(keras.layers.Layer):
    """Multiplies a map [batch, H, W, C] by the hard sigmoid of logits [batch, 1, 1, C]."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        features, logits = inputs
        return features * _hard_sigmoid(logits)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]


def _conv_bn(
    x: tf.Tensor, kind: type[Conv2D], width: int, size: int, stride: int, name: str, train_bn: bool | None
) -> tf.Tensor:
    # "same" would pad a strided convolution on one side only.
    if stride > 1:
        x = keras.layers.ZeroPadding2D(size // 2)(x)
    conv = kind(width, size, stride, "valid" if stride > 1 else "same", use_bias=False, name=name)
    return conv.feeding(BatchNorm(epsilon=1e-5, name=f"{name}_bn"))(conv(x), training=train_bn)


def _squeeze_and_excite(x: tf.Tensor, squeezed: int, name: str) -> tf.Tensor:
    means = keras.layers.GlobalAveragePooling2D(keepdims=True)(x)
    hidden = keras.layers.Conv2D(squeezed, 1, activation="relu", name=f"{name}_squeeze")(means)
    return Gate()([x, keras.layers.Conv2D(x.shape[-1], 1, name=f"{name}_excite")(hidden)])


def _block(source: tf.Tensor, block: InvertedResidual, name: str, train_bn: bool | None) -> tf.Tensor:
    def activate(x: tf.Tensor) -> tf.Tensor:
        return (HardSwish() if block.hard_swish else keras.layers.Activation("relu"))(x)

    x, inputs = source, source.shape[-1]
    if block.inner != inputs:
        x = activate(_conv_bn(x, Conv2D, block.inner, 1, 1, f"{name}_expand", train_bn))
    x = activate(_conv_bn(x, DepthwiseConv, block.inner, block.size, block.stride, f"{name}_depthwise", train_bn))
    if block.squeezed:
        x = _squeeze_and_excite(x, block.squeezed, name)
    x = _conv_bn(x, Conv2D, block.outputs, 1, 1, f"{name}_project", train_bn)
    return Add(name=f"{name}_out")([x, source]) if block.stride == 1 and block.outputs == inputs else x


def mobilenet_graph(image: tf.Tensor, train_bn: bool | None) -> list[tf.Tensor]:
    """Return the stages C2 to C5 of a standardised image. They have 24, 40, 112 and 160 channels."""
    x, stages = HardSwish()(_conv_bn(image, Conv2D, STEM_WIDTH, 3, 2, STEM_NAME, train_bn)), {}
    for stage, name, block in named_blocks():
        x = stages[stage] = _block(x, block, name, train_bn)
    return list(stages.values())
