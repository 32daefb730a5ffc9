"""ResNets as torchvision and timm define them: no biases, even padding, the stride in the 3x3.

Their layers are named unlike matterport's, so that one kind's weights never load into the other.
"""

from typing import Any

import keras
import numpy as np

from mrcnn.config import RGB_MEAN
from mrcnn.network.batch_norm import BatchNorm

# name: (blocks in each stage, whether they are bottlenecks)
TORCH_RESNETS = {
    "torch_resnet18": ((2, 2, 2, 2), False),
    "torch_resnet34": ((3, 4, 6, 3), False),
    "torch_resnet50": ((3, 4, 6, 3), True),
    "torch_resnet101": ((3, 4, 23, 3), True),
}
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406]) * 255
IMAGENET_STD = np.array([0.229, 0.224, 0.225]) * 255


def _standardise(image: Any) -> Any:
    """From matterport's input to PyTorch's: exact with the default MEAN_PIXEL, and another mean still centres."""
    if image.shape[-1] == 3:
        scale, offset = (1 / IMAGENET_STD).tolist(), ((RGB_MEAN - IMAGENET_MEAN) / IMAGENET_STD).tolist()
    else:
        scale, offset = float(1 / IMAGENET_STD.mean()), 0.0
    return keras.layers.Rescaling(scale, offset, name="input_scaling")(image)


def _conv_bn(x: Any, label: str, width: int, size: int, stride: int, train_bn: bool | None) -> Any:
    # "same" would pad a strided convolution on one side only.
    if stride > 1 and size > 1:
        x = keras.layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    x = keras.layers.Conv2D(width, size, stride, padding, use_bias=False, name=f"res{label}")(x)
    return BatchNorm(epsilon=1e-5, name=f"bn{label}")(x, training=train_bn)


def _block(source: Any, label: str, width: int, stride: int, bottleneck: bool, train_bn: bool | None) -> Any:
    convs = (
        [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else [(width, 3, stride), (width, 3, 1)]
    )
    x = source
    for number, conv in enumerate(convs, 1):
        x = _conv_bn(x, f"{label}_conv{number}", *conv, train_bn)
        if number < len(convs):
            x = keras.layers.Activation("relu")(x)
    if stride > 1 or source.shape[-1] != x.shape[-1]:
        source = _conv_bn(source, f"{label}_shortcut", x.shape[-1], 1, stride, train_bn)
    return keras.layers.Activation("relu", name=f"res{label}_out")(keras.layers.Add()([x, source]))


def torch_resnet_graph(image: Any, architecture: str, train_bn: bool | None) -> list[Any]:
    """Stages C1 to C5 of one of TORCH_RESNETS."""
    blocks_per_stage, bottleneck = TORCH_RESNETS[architecture]
    x = keras.layers.Activation("relu")(_conv_bn(_standardise(image), "1_stem", 64, 7, 2, train_bn))
    stages = [x]
    # After a ReLU, zeros pool as PyTorch's padding of minus infinity does.
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    for stage, blocks in enumerate(blocks_per_stage, 2):
        for block in range(blocks):
            stride = 2 if block == 0 and stage > 2 else 1
            x = _block(x, f"{stage}_{block}", 16 * 2**stage, stride, bottleneck, train_bn)
        stages.append(x)
    return stages
