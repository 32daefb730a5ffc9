"""Converting the ResNet in a foreign file to the weights of one of RESNET_DESIGNS.

The keys of transformers, Detectron and detectron2 are first renamed to torchvision's, so one plan serves them all.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mrcnn.weights.foreign.key_plans import Plan, describe_faults, find_faults, follow_plan
from mrcnn.weights.foreign.resnet_designs import RESNET_DESIGNS, Convolution
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import StoredWeights, in_groups

Arrays = Mapping[str, np.ndarray]

EPSILON = 1e-5
_CAFFE_ROLES = {
    **{"s": "weight", "b": "bias", "rm": "running_mean", "riv": "running_var"},
    **{"gamma": "weight", "beta": "bias", "running_mean": "running_mean", "running_var": "running_var"},
}
# detectron2 pickles by these authors hold a PyTorch ResNet under detectron2's keys.
_TORCH_AUTHORS = ("torchvision", "moco")

SUPPORTED = "a plain ResNet-18, 34, 50 or 101, ResNeXt-50 32x4d or ResNeXt-101 32x8d, such as timm/resnet50.a1_in1k"

_NORM_ROLES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
# Classifiers, batch counters and an optimiser's state are dropped. In Detectron's flat keys, so are a detector's heads.
_UNWANTED = re.compile(r"(fc|head|classifier|(last_)?linear)\..*|.*\.num_batches_tracked|.*_momentum")
_UNWANTED_IN_CAFFE2 = re.compile(
    r"(fc\d+|pred|cls_score|bbox_pred|conv_rpn|rpn|fpn|_\[mask\]|conv5_mask|mask|kps|conv_fcn\d)_.*"
)


class FoundResNet(NamedTuple):
    family: str  # This is "torch", "detectron" or "detectron2".
    arrays: dict[str, np.ndarray]  # These are the arrays under the ResNet's prefix, by torchvision's keys.
    outside: list[str]  # These are the file's other keys, unchanged.


def _from_transformers(key: str) -> str:
    key = re.sub(r"^encoder\.stages\.(\d)\.layers", lambda x: f"layer{int(x[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.(conv)?\w+", lambda x: f"{x[2] or 'bn'}{int(x[1]) + 1}", key)
    key = re.sub(r"shortcut\.(conv)?\w+", lambda x: f"downsample.{0 if x[1] else 1}", key)
    return re.sub(r"^embedder\.embedder\.(conv)?\w+", lambda x: f"{x[1] or 'bn'}1", key)


def _from_detectron2(key: str) -> str:
    key = re.sub(r"^res(\d)\.", lambda x: f"layer{int(x[1]) - 1}.", key).removeprefix("stem.")
    key = re.sub(r"conv(\d)\.norm", r"bn\1", key)
    return key.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")


def _from_caffe2(key: str) -> str:
    if not (parts := re.fullmatch(r"(?:res(\d)_(\d+)_branch(1|2[abc])|(?:res_)?conv1)_(?:bn_(\w+)|([wb]))", key)):
        return key
    stage, block, branch, norm_role, own_role = parts.groups()
    number = "abc".index(branch[1]) + 1 if branch and branch != "1" else 1
    layer = f"downsample.{int(bool(norm_role))}" if branch == "1" else f"{'bn' if norm_role else 'conv'}{number}"
    role = _CAFFE_ROLES.get(norm_role, norm_role) if norm_role else {"w": "weight", "b": "bias"}[own_role]
    return f"{f'layer{int(stage) - 1}.{block}.' if stage else ''}{layer}.{role}"


# Each library's ResNet is recognised by one key, after any prefix, and has a function that renames its keys.
_FORMS: dict[str, Callable[[str], str]] = {
    "layer1.0.conv1.weight": str,
    "encoder.stages.0.layers.0.layer.0.convolution.weight": _from_transformers,
    "res2.0.conv1.weight": _from_detectron2,
    "res2_0_branch2a_w": _from_caffe2,
}


def holds_resnet(arrays: Arrays) -> bool:
    return any(key.endswith(tuple(_FORMS)) for key in arrays)


def find_resnet(arrays: Arrays, source: str, author: str | None = None, family: str | None = None) -> FoundResNet:
    """Find the file's only ResNet. `family` overrides the family that the keys and the `author` suggest."""
    found = [
        (key.removesuffix(mark), rename) for mark, rename in _FORMS.items() for key in arrays if key.endswith(mark)
    ]
    if not found:
        raise ValueError(
            f"{source} holds no ResNet of PyTorch, transformers, Detectron or detectron2: its keys are "
            f"[{abbreviate(list(arrays))}]. docs/foreign-weights.md lists what can be read."
        )
    if len(found) > 1:
        raise ValueError(
            f"{source} holds {len(found)} ResNets, under {abbreviate([repr(prefix) for prefix, _ in found])}. "
            "Save the one that you mean in a file of its own."
        )
    prefix, rename = found[0]
    inside = {key: rename(key.removeprefix(prefix)) for key in arrays if key.startswith(prefix)}
    if len(set(inside.values())) < len(inside):
        raise ValueError(f"{source} has a weight of its ResNet under two names. Keep one of each.")
    renamed = {new: arrays[old] for old, new in inside.items()}
    return FoundResNet(
        family or _family(rename, arrays, source, author), renamed, [key for key in arrays if key not in inside]
    )


def _family(rename: Callable[[str], str], arrays: Arrays, source: str, author: str | None) -> str:
    if rename is _from_caffe2:
        return "detectron" if any(key.endswith("_bn_s") for key in arrays) else "detectron2"
    if rename is not _from_detectron2 or (author or "").lower() in _TORCH_AUTHORS:
        return "torch"
    if "detectron" not in (author or "").lower():
        warnings.warn(
            f"{source} has detectron2's keys, and the author {author!r} does not tell how it was trained. It is read "
            "with detectron2's defaults: BGR input, and the stride in the first 1x1. If it began as a PyTorch ResNet, "
            "say so: `mrcnn convert --family torch`.",
            stacklevel=2,
        )
    return "detectron2"


def convert_torch_resnet(
    state: Mapping[str, np.ndarray], source: str, author: str | None = None, family: str | None = None
) -> StoredWeights:
    """Rename the ResNet in a state dict, and turn its kernels from [out, in, h, w] into float32 [h, w, in, out].

    Its classifier, and whatever lies outside its prefix, is listed as dropped. Any other key or shape that no design
    has, and any that is missing, is a ValueError.
    """
    found = find_resnet(state, source, author, family)
    arrays, dropped = _without_extras(found, source)
    plans = {name: _plan(name) for name in RESNET_DESIGNS if name.startswith(f"{found.family}_")}
    faults = {name: find_faults(arrays, plan) for name, plan in plans.items()}
    backbone = min(plans, key=lambda name: sum(map(len, faults[name].values())))
    if faults[backbone]:
        listed = describe_faults(faults[backbone])
        raise ValueError(
            f"{source} is not a supported ResNet. Compared with the nearest, {backbone}, it has {listed}. "
            f'The "d", wide and group-norm variants are other architectures. Use {SUPPORTED}.'
        )
    converted = follow_plan(arrays, plans[backbone])
    if found.family != "torch":  # Detectron's ResNets were trained on BGR images.
        converted["res1_stem/kernel"] = converted["res1_stem/kernel"][:, :, ::-1].copy()
    return StoredWeights(source, in_groups(converted), backbone=backbone, dropped=dropped + found.outside)


def _without_extras(found: FoundResNet, source: str) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the arrays that belong to the ResNet itself, and the keys of the others."""
    dropped = [key for key in found.arrays if _UNWANTED.fullmatch(key)]
    arrays = dict(found.arrays)
    if found.family != "torch":
        biases = [key for key in arrays if re.fullmatch(r"(.*\.)?(conv\d|downsample\.0)\.bias", key)]
        if used := [key for key in biases if np.abs(arrays[key]).max(initial=0) > 1e-3]:
            warnings.warn(
                f"{source} has convolution biases ({abbreviate(used, 3)}). They are left out, as Detectron does.",
                stacklevel=2,
            )
        dropped += biases + [key for key in arrays if _UNWANTED_IN_CAFFE2.fullmatch(key) and key not in dropped]
        if not any(".running_" in key for key in arrays):
            # The statistics are folded into the scale and the shift, so the stand-ins for them must change nothing.
            for key in [key for key in arrays if re.fullmatch(r"(.*\.)?(bn\d|downsample\.1)\.weight", key)]:
                arrays[key.replace("weight", "running_mean")] = np.zeros(arrays[key].shape)
                arrays[key.replace("weight", "running_var")] = np.full(arrays[key].shape, 1 - EPSILON)
    return {key: array for key, array in arrays.items() if key not in dropped}, dropped


def _their_names(convolution: Convolution) -> tuple[str, str]:
    """Return PyTorch's names for a convolution and its batch norm."""
    if convolution.label == "1_stem":
        return "conv1", "bn1"
    stage, number, part = convolution.label.split("_")
    block = f"layer{int(stage) - 1}.{number}"
    if part == "shortcut":
        return f"{block}.downsample.0", f"{block}.downsample.1"
    return f"{block}.{part}", f"{block}.bn{part[-1]}"


def _plan(backbone: str) -> Plan:
    plan: Plan = {}
    for each in RESNET_DESIGNS[backbone].convolutions():
        convolution, norm = _their_names(each)
        shape = each.outputs, each.inputs // each.groups, each.size, each.size
        plan[f"{convolution}.weight"] = (f"res{each.label}/kernel", shape)
        for theirs, role in _NORM_ROLES.items():
            plan[f"{norm}.{theirs}"] = (f"bn{each.label}/{role}", shape[:1])
    return plan
