"""timm's MobileNetV3-Large, described once for the network and for the reader of its files."""

from collections.abc import Iterator
from typing import NamedTuple

from mrcnn.weights.foreign.key_plans import Plan, kernel_and_bias

STEM_NAME, STEM_WIDTH = "mobilenet_stem", 16

_NORM_ROLES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}


class InvertedResidual(NamedTuple):
    """A block that widens its input, filters each channel, weighs the channels, and narrows the result."""

    place: str  # timm stores the block under "blocks." and this.
    size: int  # This is the depthwise kernel's side.
    stride: int
    inner: int  # The widening is left out if the input already has this width.
    squeezed: int  # This is the hidden width of squeeze-and-excitation, or 0 if the block has none.
    outputs: int
    hard_swish: bool  # The activation is otherwise a ReLU.


# These are the blocks of stages 2 to 5. timm's last layer, which only widens C5 to 960 channels, is left out.
_STAGES = {
    2: [
        InvertedResidual("0.0", 3, 1, 16, 0, 16, False),
        InvertedResidual("1.0", 3, 2, 64, 0, 24, False),
        InvertedResidual("1.1", 3, 1, 72, 0, 24, False),
    ],
    3: [
        InvertedResidual("2.0", 5, 2, 72, 24, 40, False),
        InvertedResidual("2.1", 5, 1, 120, 32, 40, False),
        InvertedResidual("2.2", 5, 1, 120, 32, 40, False),
    ],
    4: [
        InvertedResidual("3.0", 3, 2, 240, 0, 80, True),
        InvertedResidual("3.1", 3, 1, 200, 0, 80, True),
        InvertedResidual("3.2", 3, 1, 184, 0, 80, True),
        InvertedResidual("3.3", 3, 1, 184, 0, 80, True),
        InvertedResidual("4.0", 3, 1, 480, 120, 112, True),
        InvertedResidual("4.1", 3, 1, 672, 168, 112, True),
    ],
    5: [
        InvertedResidual("5.0", 5, 2, 672, 168, 160, True),
        InvertedResidual("5.1", 5, 1, 960, 240, 160, True),
        InvertedResidual("5.2", 5, 1, 960, 240, 160, True),
    ],
}


def named_blocks() -> Iterator[tuple[int, str, InvertedResidual]]:
    """Yield each block in order, after its stage and the start of its layers' names."""
    for stage, blocks in _STAGES.items():
        for number, block in enumerate(blocks):
            yield stage, f"mobilenet{stage}_{number}", block


def _convolution_and_norm(convolution: str, norm: str, ours: str, *shape: int) -> Plan:
    plan = {f"{norm}.{theirs}": (f"{ours}_bn/{role}", shape[:1]) for theirs, role in _NORM_ROLES.items()}
    return {f"{convolution}.weight": (f"{ours}/kernel", shape), **plan}


def mobilenet_plan() -> Plan:
    plan, inputs = _convolution_and_norm("conv_stem", "bn1", STEM_NAME, STEM_WIDTH, 3, 3, 3), STEM_WIDTH
    for _, ours, block in named_blocks():
        theirs, inner, widens = f"blocks.{block.place}", block.inner, block.inner != inputs
        steps = [("conv_pw", "expand", (inner, inputs, 1, 1))] if widens else []
        steps.append(("conv_dw", "depthwise", (inner, 1, block.size, block.size)))
        steps.append(("conv_pwl" if widens else "conv_pw", "project", (block.outputs, inner, 1, 1)))
        for number, (key, name, shape) in enumerate(steps, 1):
            plan |= _convolution_and_norm(f"{theirs}.{key}", f"{theirs}.bn{number}", f"{ours}_{name}", *shape)
        if block.squeezed:
            plan |= kernel_and_bias(f"{theirs}.se.conv_reduce", f"{ours}_squeeze", block.squeezed, inner, 1, 1)
            plan |= kernel_and_bias(f"{theirs}.se.conv_expand", f"{ours}_excite", inner, block.squeezed, 1, 1)
        inputs = block.outputs
    return plan
