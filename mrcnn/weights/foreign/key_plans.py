"""Converting a PyTorch state dict by a plan that lists every key, so that none can be missed or misread.

The plans here are for timm's ConvNeXt and transformers' DINOv2. `resnet` and `mobilenet` have the other plans.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mrcnn.weights.matching import abbreviate

# A plan maps PyTorch's key to (our key, PyTorch's shape).
Plan = dict[str, tuple[str, tuple[int, ...]]]

# These transpositions turn PyTorch's axes into Keras's, by a weight's role and rank.
_AXES = {("kernel", 2): (1, 0), ("kernel", 4): (2, 3, 1, 0), ("depthwise_kernel", 4): (2, 3, 0, 1)}

_PROJECTIONS = {"q": "attention.query", "k": "attention.key", "v": "attention.value", "o": "output.dense"}


def kernel_and_bias(theirs: str, ours: str, *shape: int, role: str = "kernel") -> Plan:
    """Plan a linear layer or a convolution. `shape` is PyTorch's: outputs, inputs, and any height and width."""
    return {f"{theirs}.weight": (f"{ours}/{role}", shape), f"{theirs}.bias": (f"{ours}/bias", shape[:1])}


def layer_norm(theirs: str, ours: str, width: int) -> Plan:
    return {f"{theirs}.weight": (f"{ours}/gamma", (width,)), f"{theirs}.bias": (f"{ours}/beta", (width,))}


def find_faults(arrays: Mapping[str, np.ndarray], plan: Plan) -> dict[str, list[str]]:
    """Return the keys that do not fit the plan, by the kind of fault. The result is empty if all keys fit."""
    faults = {
        "unknown keys": [name for name in arrays if name not in plan],
        "missing keys": [name for name in plan if name not in arrays],
        "other shapes": [
            f"{name} {arrays[name].shape} for {shape}"
            for name, (_, shape) in plan.items()
            if name in arrays and arrays[name].shape != shape
        ],
    }
    return {fault: keys for fault, keys in faults.items() if keys}


def describe_faults(faults: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{fault}: {abbreviate(keys, 4)}" for fault, keys in faults.items())


def follow_plan(arrays: Mapping[str, np.ndarray], plan: Plan) -> dict[str, np.ndarray]:
    """Return our key -> float32 array with Keras's axes, in the plan's order."""
    converted = {}
    for theirs, (ours, shape) in plan.items():
        axes = _AXES.get((ours.rpartition("/")[2], len(shape)), range(len(shape)))
        converted[ours] = np.ascontiguousarray(arrays[theirs].transpose(*axes), np.float32)
    return converted


class ConvNeXtDesign(NamedTuple):
    depths: tuple[int, int, int, int]  # Each stage has this many blocks.
    widths: tuple[int, int, int, int]


CONVNEXT_TINY = ConvNeXtDesign((3, 3, 9, 3), (96, 192, 384, 768))


def convnext_plan(design: ConvNeXtDesign) -> Plan:
    """timm counts the stages from 0, and our layers' names from 2."""
    plan = kernel_and_bias("stem.0", "convnext_stem", design.widths[0], 3, 4, 4)
    plan |= layer_norm("stem.1", "convnext_stem_norm", design.widths[0])
    for index, (depth, width) in enumerate(zip(design.depths, design.widths, strict=True)):
        if index:
            theirs, ours = f"stages.{index}.downsample", f"convnext{index + 2}_downsample"
            plan |= layer_norm(f"{theirs}.0", f"{ours}_norm", design.widths[index - 1])
            plan |= kernel_and_bias(f"{theirs}.1", ours, width, design.widths[index - 1], 2, 2)
        for block in range(depth):
            theirs, ours = f"stages.{index}.blocks.{block}", f"convnext{index + 2}_{block}"
            plan |= kernel_and_bias(f"{theirs}.conv_dw", f"{ours}_depthwise", width, 1, 7, 7, role="depthwise_kernel")
            plan |= layer_norm(f"{theirs}.norm", f"{ours}_norm", width)
            plan |= kernel_and_bias(f"{theirs}.mlp.fc1", f"{ours}_fc1", 4 * width, width)
            plan |= kernel_and_bias(f"{theirs}.mlp.fc2", f"{ours}_fc2", width, 4 * width)
            plan[f"{theirs}.gamma"] = (f"{ours}_scale/gamma", (width,))
    return plan


class ViTDesign(NamedTuple):
    depth: int  # This is the number of blocks, a multiple of 4.
    width: int
    heads: int
    patch: int = 14  # This is a patch's side in pixels.
    grid: int = 37  # This is the position embedding's side in patches.


DINOV2_SMALL = ViTDesign(12, 384, 6)


def published_key(key: str) -> str:
    """Rename an attention key from a `state_dict()` of transformers 5 to the key that its saved files have."""
    return re.sub(r"(?<=\.attention\.)([qkvo])_proj", lambda found: _PROJECTIONS[found[1]], key)


def dinov2_plan(design: ViTDesign) -> Plan:
    width, patch = design.width, design.patch
    plan = kernel_and_bias("embeddings.patch_embeddings.projection", "vit_patches", width, 3, patch, patch)
    plan["embeddings.cls_token"] = ("vit_tokens/class_token", (1, 1, width))
    plan["embeddings.position_embeddings"] = ("vit_tokens/positions", (1, 1 + design.grid**2, width))
    for block in range(design.depth):
        theirs, ours = f"encoder.layer.{block}", f"vit{block}"
        for number in (1, 2):
            plan |= layer_norm(f"{theirs}.norm{number}", f"{ours}_norm{number}", width)
            plan[f"{theirs}.layer_scale{number}.lambda1"] = (f"{ours}_scale{number}/gamma", (width,))
        for part in ("query", "key", "value"):
            plan |= kernel_and_bias(f"{theirs}.attention.attention.{part}", f"{ours}_{part}", width, width)
        plan |= kernel_and_bias(f"{theirs}.attention.output.dense", f"{ours}_output", width, width)
        plan |= kernel_and_bias(f"{theirs}.mlp.fc1", f"{ours}_fc1", 4 * width, width)
        plan |= kernel_and_bias(f"{theirs}.mlp.fc2", f"{ours}_fc2", width, 4 * width)
    return plan | layer_norm("layernorm", "vit_norm", width)
