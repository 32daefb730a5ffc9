"""The ResNets of PyTorch and Detectron, described once for the network and for the readers of their files."""

from collections.abc import Iterator
from typing import NamedTuple

Colour = tuple[float, float, float]

IMAGENET_MEAN: Colour = (123.675, 116.28, 103.53)
IMAGENET_STD: Colour = (58.395, 57.12, 57.375)


class Convolution(NamedTuple):
    """A convolution with its batch norm. Their layers are named "res" and "bn", followed by `label`."""

    label: str
    inputs: int
    outputs: int
    size: int
    stride: int = 1
    groups: int = 1


class BlockDesign(NamedTuple):
    stage: int  # Stages are numbered from 2 to 5.
    number: int  # A stage's blocks are numbered from 0.
    path: list[Convolution]
    shortcut: Convolution | None


STEM = Convolution("1_stem", 3, 64, 7, 2)


class ResNetDesign(NamedTuple):
    depths: tuple[int, int, int, int]  # Each stage has this many blocks.
    imagenet: str  # load_weights fetches the ImageNet weights by this name.
    bottleneck: bool = True
    groups: int = 1
    inner_width: int = 64  # This is the width inside the first stage's blocks.
    stride_in_1x1: bool = False
    mean: Colour = IMAGENET_MEAN  # The mean and the deviation are RGB, on the scale of 0 to 255.
    std: Colour = IMAGENET_STD

    def blocks(self) -> Iterator[BlockDesign]:
        inputs = STEM.outputs
        for stage, depth in enumerate(self.depths, 2):
            inner, outputs = self.inner_width * 2 ** (stage - 2), (64 if self.bottleneck else 16) * 2**stage
            for number in range(depth):
                label, stride = f"{stage}_{number}", 2 if number == 0 and stage > 2 else 1
                first, second = (stride, 1) if self.stride_in_1x1 else (1, stride)
                steps = [(inputs, inner, 1, first), (inner, inner, 3, second, self.groups), (inner, outputs, 1)]
                if not self.bottleneck:
                    steps = [(inputs, inner, 3, stride), (inner, outputs, 3)]
                path = [Convolution(f"{label}_conv{index}", *step) for index, step in enumerate(steps, 1)]
                shortcut = Convolution(f"{label}_shortcut", inputs, outputs, 1, stride) if inputs != outputs else None
                yield BlockDesign(stage, number, path, shortcut)
                inputs = outputs

    def convolutions(self) -> list[Convolution]:
        return [STEM, *(each for block in self.blocks() for each in (*block.path, block.shortcut) if each)]


_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_CAFFE_MEANS: dict[str, Colour] = {"detectron": (122.7717, 115.9465, 102.9801), "detectron2": (123.675, 116.28, 103.53)}

RESNET_DESIGNS = {
    **{f"torch_resnet{n}": ResNetDesign(_DEPTHS[n], f"timm/resnet{n}.a1_in1k", n >= 50) for n in _DEPTHS},
    "torch_resnext50_32x4d": ResNetDesign(_DEPTHS[50], "timm/resnext50_32x4d.a1_in1k", groups=32, inner_width=128),
    "torch_resnext101_32x8d": ResNetDesign(_DEPTHS[101], "timm/resnext101_32x8d.tv2_in1k", groups=32, inner_width=256),
    **{
        f"{family}_resnet{n}": ResNetDesign(_DEPTHS[n], f"{family}/R-{n}", stride_in_1x1=True, mean=mean, std=(1, 1, 1))
        for family, mean in _CAFFE_MEANS.items()
        for n in (50, 101)
    },
}
