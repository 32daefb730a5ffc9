"""matterport's ResNets, and the "tiny" backbone.

The ResNets' convolutions have biases, and a block's stride is in its first 1x1 convolution. The tiny backbone has ten
layers, and learns simple data from scratch in minutes on a CPU.
"""

import string
from collections.abc import Sequence
from typing import Any

import keras

from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.layers.convolution import Add, Conv2D

RESNET_BLOCKS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}


def _conv_bn(
    x: Any, shape: Sequence[Any], names: Sequence[str], use_bias: bool, train_bn: bool | None, map_stride: int | None
) -> Any:
    """Apply a convolution and a batch norm.

    If `map_stride` is None, the convolution is Keras's own and is never fused, because users rewire, clone and
    serialise what the public functions build.
    """
    norm = BatchNorm(name=names[1])
    if map_stride is None:
        return norm(keras.layers.Conv2D(*shape, use_bias=use_bias, name=names[0])(x), training=train_bn)
    conv = Conv2D(*shape, use_bias=use_bias, map_stride=map_stride, name=names[0])
    return conv.feeding(norm)(conv(x), training=train_bn)


def _bottleneck(
    source: Any,
    kernel_size: int,
    filters: Sequence[int],
    label: str,
    shortcut_strides: Any,
    use_bias: bool,
    train_bn: bool | None,
    map_stride: int | None = None,
) -> Any:
    """Apply one residual block. Without `shortcut_strides`, the shortcut is the identity."""

    def branch(x: Any, name: str, width: int, size: int, strides: Any = 1) -> Any:
        names, shape = (f"res{label}_branch{name}", f"bn{label}_branch{name}"), (width, size, strides, "same")
        return _conv_bn(x, shape, names, use_bias, train_bn, map_stride)

    x = keras.layers.Activation("relu")(branch(source, "2a", filters[0], 1, shortcut_strides or 1))
    x = keras.layers.Activation("relu")(branch(x, "2b", filters[1], kernel_size))
    x = branch(x, "2c", filters[2], 1)
    shortcut = branch(source, "1", filters[2], 1, shortcut_strides) if shortcut_strides else source
    add = keras.layers.Add() if map_stride is None else Add()
    return keras.layers.Activation("relu", name=f"res{label}_out")(add([x, shortcut]))


def identity_block(
    input_tensor: Any,
    kernel_size: int,
    filters: Sequence[int],
    stage: int,
    block: str,
    use_bias: bool = True,
    train_bn: bool | None = True,
) -> Any:
    """Apply a bottleneck that keeps the shape. `stage` and `block` name its layers, as in res4b_branch2a."""
    return _bottleneck(input_tensor, kernel_size, filters, f"{stage}{block}", None, use_bias, train_bn)


def conv_block(
    input_tensor: Any,
    kernel_size: int,
    filters: Sequence[int],
    stage: int,
    block: str,
    strides: tuple[int, int] = (2, 2),
    use_bias: bool = True,
    train_bn: bool | None = True,
) -> Any:
    """Apply a bottleneck with a convolution on its shortcut. Each stage starts with such a block."""
    return _bottleneck(input_tensor, kernel_size, filters, f"{stage}{block}", strides, use_bias, train_bn)


def resnet_graph(input_image: Any, architecture: str, stage5: bool = False, train_bn: bool | None = True) -> list[Any]:
    """Return C1 to C5 of "resnet50" or "resnet101". C1 is taken after pooling; C5 is None without `stage5`."""
    return resnet_stages(input_image, architecture, stage5, train_bn, fusable=False)


def resnet_stages(image: Any, architecture: str, stage5: bool, train_bn: bool | None, fusable: bool) -> list[Any]:
    if architecture not in RESNET_BLOCKS:
        raise ValueError(f"Expected the architecture 'resnet50' or 'resnet101', received {architecture!r}.")
    x = keras.layers.ZeroPadding2D(3)(image)
    x = _conv_bn(x, (64, 7, 2), ("conv1", "bn_conv1"), True, train_bn, 2 if fusable else None)
    stages = [x := keras.layers.MaxPooling2D(3, 2, "same")(keras.layers.Activation("relu")(x))]
    for stage, blocks in enumerate(RESNET_BLOCKS[architecture][: 4 if stage5 else 3], 2):
        width, map_stride = 16 * 2**stage, 2**stage if fusable else None
        for letter in string.ascii_lowercase[:blocks]:
            strides = None if letter != "a" else 1 if stage == 2 else 2
            x = _bottleneck(x, 3, (width, width, 4 * width), f"{stage}{letter}", strides, True, train_bn, map_stride)
        stages.append(x)
    return stages if stage5 else [*stages, None]


def tiny_graph(image: Any, train_bn: bool | None) -> list[Any]:
    """Return the stages C1 to C5. Each is a convolution of stride 2 followed by one of stride 1."""
    stages = []
    x = keras.layers.Rescaling(1 / 64, name="input_scaling")(image)
    for stage, width in enumerate((16, 32, 48, 64, 64), 1):
        for number, stride in ((1, 2), (2, 1)):
            label = f"{stage}_conv{number}"
            x = keras.layers.Conv2D(
                width, 3, stride, "same", use_bias=False, kernel_initializer="he_normal", name=f"res{label}"
            )(x)
            x = BatchNorm(momentum=0.9, name=f"bn{label}")(x, training=train_bn)
            x = keras.layers.Activation("relu", name=f"res{label}_out")(x)
        stages.append(x)
    return stages
