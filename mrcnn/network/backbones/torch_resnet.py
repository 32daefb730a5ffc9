"""ResNets as PyTorch and Detectron define them, with no biases and with symmetric padding.

Their layer names differ from matterport's, so that the weights of one kind never load into the other.
"""

from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.layers.convolution import Add, Conv2D
from mrcnn.weights.foreign.resnet_designs import STEM, Convolution, ResNetDesign

_PIECES = 4


class GroupedConv(keras.layers.Layer):
    """A grouped convolution with "valid" padding. Its kernel has the same shape as that of a grouped Conv2D.

    TensorFlow has no gradient for a grouped convolution on a CPU. This layer runs four plain convolutions with block-
    diagonal kernels instead, so a ResNeXt-50 block costs as much as a ResNet-50 block.
    """

    def __init__(self, size: int, stride: int, groups: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.stride, self.groups = size, stride, groups

    def build(self, input_shape: Any) -> None:
        shape = self.size, self.size, input_shape[-1] // self.groups, input_shape[-1]
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="he_normal")

    def call(self, features: tf.Tensor) -> tf.Tensor:
        kernel = tf.cast(tf.convert_to_tensor(self.kernel), features.dtype)
        group = tf.range(kernel.shape[3] // _PIECES) // kernel.shape[2]
        on_diagonal = tf.cast(group[:, None] == group, features.dtype)
        kernels = tf.split(tf.tile(kernel, [1, 1, self.groups // _PIECES, 1]), _PIECES, 3)
        pieces = tf.split(features, _PIECES, 3)
        convolved = [tf.nn.conv2d(pieces[i], kernels[i] * on_diagonal, self.stride, "VALID") for i in range(_PIECES)]
        return tf.concat(convolved, 3)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        sides = (side and (side - self.size) // self.stride + 1 for side in input_shape[1:3])
        return (input_shape[0], *sides, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "stride": self.stride, "groups": self.groups}


def _conv_bn(x: Any, step: Convolution, train_bn: bool | None) -> Any:
    name = f"res{step.label}"
    # "same" would pad a strided convolution on one side only.
    if padded := step.size > 1 and (step.stride > 1 or step.groups > 1):
        x = keras.layers.ZeroPadding2D(step.size // 2)(x)
    norm = BatchNorm(epsilon=1e-5, name=f"bn{step.label}")
    if step.groups > 1:
        return norm(GroupedConv(step.size, step.stride, step.groups, name=name)(x), training=train_bn)
    options = {"use_bias": False, "map_stride": 2 ** int(step.label[0]), "name": name}
    conv = Conv2D(step.outputs, step.size, step.stride, "valid" if padded else "same", **options)
    return conv.feeding(norm)(conv(x), training=train_bn)


def designed_resnet_graph(image: Any, design: ResNetDesign, train_bn: bool | None) -> list[Any]:
    """Return the stages C2 to C5 of a standardised image."""
    x = keras.layers.Activation("relu")(_conv_bn(image, STEM, train_bn))
    # PyTorch pads with minus infinity before pooling. After a ReLU, padding with zeros gives the same result.
    x, stages = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x)), {}
    for block in design.blocks():
        source = x
        for step in block.path[:-1]:
            x = keras.layers.Activation("relu")(_conv_bn(x, step, train_bn))
        x = _conv_bn(x, block.path[-1], train_bn)
        x = Add()([x, _conv_bn(source, block.shortcut, train_bn) if block.shortcut else source])
        x = stages[block.stage] = keras.layers.Activation("relu", name=f"res{block.stage}_{block.number}_out")(x)
    return list(stages.values())
