"""The name map from timm's and torchvision's plain ResNets to the "torch_resnet*" backbones."""

from collections.abc import Iterator, Mapping

import numpy as np

from mrcnn.weights.backbones import TORCH_RESNETS
from mrcnn.weights.report import abbreviate
from mrcnn.weights.stored import StoredWeights

SUPPORTED = "a plain ResNet-18, 34, 50 or 101, such as timm/resnet18.a1_in1k or timm/resnet50.a1_in1k"

_NORM_ROLES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_CLASSIFIER = ("fc.weight", "fc.bias")


def convert_torch_resnet(state: Mapping[str, np.ndarray], source: str) -> StoredWeights:
    """Rename a ResNet's state dict, and turn its kernels from [out, in, h, w] into float32 [h, w, in, out].

    The ImageNet classifier and the batch counters are dropped. Any other key or shape that the plain
    architecture does not have, and any that is missing, is a ValueError.
    """
    arrays = {
        name: array
        for name, array in state.items()
        if name not in _CLASSIFIER and not name.endswith(".num_batches_tracked")
    }
    plans = {backbone: _plan(backbone) for backbone in TORCH_RESNETS}
    backbone = min(plans, key=lambda name: len(plans[name].keys() ^ arrays.keys()))
    _check(arrays, plans[backbone], backbone, source)

    groups: dict[str, dict[str, np.ndarray]] = {}
    for name, (key, shape) in plans[backbone].items():
        array = arrays[name].transpose(2, 3, 1, 0) if len(shape) == 4 else arrays[name]
        groups.setdefault(key.partition("/")[0], {})[key] = np.ascontiguousarray(array, np.float32)
    return StoredWeights(source, groups, backbone=backbone)


def _convolutions(backbone: str) -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
    """Yield torch's names for a convolution and its batch norm, ours after "res" or "bn", and [out, in, h, w]."""
    yield "conv1", "bn1", "1_stem", (64, 3, 7, 7)
    per_block, depths = TORCH_RESNETS[backbone]
    block_input = 64
    for stage, depth in enumerate(depths, 1):
        width = 32 * 2**stage
        steps = [(width, 3), (width, 3)] if per_block == 2 else [(width, 1), (width, 3), (4 * width, 1)]
        for block in range(depth):
            theirs, ours = f"layer{stage}.{block}", f"{stage + 1}_{block}"
            channels = block_input
            for i, (filters, size) in enumerate(steps, 1):
                yield f"{theirs}.conv{i}", f"{theirs}.bn{i}", f"{ours}_conv{i}", (filters, channels, size, size)
                channels = filters
            if channels != block_input:
                shape = (channels, block_input, 1, 1)
                yield f"{theirs}.downsample.0", f"{theirs}.downsample.1", f"{ours}_shortcut", shape
            block_input = channels


def _plan(backbone: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return torch's key -> (our key, torch's shape) for every weight of a backbone."""
    plan = {}
    for convolution, norm, ours, shape in _convolutions(backbone):
        plan[f"{convolution}.weight"] = (f"res{ours}/kernel", shape)
        for theirs, role in _NORM_ROLES.items():
            plan[f"{norm}.{theirs}"] = (f"bn{ours}/{role}", shape[:1])
    return plan


def _check(
    arrays: dict[str, np.ndarray], plan: dict[str, tuple[str, tuple[int, ...]]], backbone: str, source: str
) -> None:
    faults = {
        "unknown keys": [name for name in arrays if name not in plan],
        "missing keys": [name for name in plan if name not in arrays],
        "other shapes": [
            f"{name} {arrays[name].shape} for {shape}"
            for name, (_, shape) in plan.items()
            if name in arrays and arrays[name].shape != shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {abbreviate(names, 4)}" for fault, names in faults.items() if names)
        raise ValueError(
            f"{source} is not a supported ResNet. Compared with the nearest, {backbone}, it has {found}. "
            f'The "d" variants, ResNeXt and wide ResNets are other architectures. Use {SUPPORTED}.'
        )
