"""Fetching backbones from huggingface.co: timm's, transformers', and the ResNet inside DETR."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.weights.foreign.backbones import CONVNEXT, DINOV2, MOBILENET
from mrcnn.weights.foreign.key_plans import DINOV2_SMALL
from mrcnn.weights.foreign.resnet import SUPPORTED as SUPPORTED_RESNETS
from mrcnn.weights.foreign.resnet_designs import IMAGENET_MEAN, IMAGENET_STD, RESNET_DESIGNS

# Only these names are fetched. Any "folder/file" looks like a hub name, and a mistyped path must not reach the network.
HUB_NAME = re.compile(r"(timm/\w|microsoft/resnet-|facebook/detr-resnet-|facebook/dinov2-)[\w.-]*")
SUPPORTED = f"{CONVNEXT.hub_name}, {DINOV2.hub_name}, {MOBILENET.hub_name}, or {SUPPORTED_RESNETS}"

# These settings of transformers' models change what the weights compute. The values are those of our backbones.
_PLAIN_RESNET = {
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "hidden_act": "relu",
    "dilation": False,
}
_PLAIN_DINOV2 = {
    "model_type": "dinov2",
    "hidden_size": DINOV2_SMALL.width,
    "num_hidden_layers": DINOV2_SMALL.depth,
    "num_attention_heads": DINOV2_SMALL.heads,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}


def fetch_backbone(name: str) -> Path:
    """Return the cached safetensors file of a hub model such as "timm/resnet18.a1_in1k", downloading it if need be."""
    # config.json is checked first, since it is small. Anti-aliased variants, for example, differ only there.
    description = json.loads(fetch_file(name, "config.json").read_text(encoding="utf-8"))
    if name.startswith("timm/"):
        _check_timm(name, description)
    plain = _PLAIN_DINOV2 if name.startswith("facebook/dinov2-") else _PLAIN_RESNET
    for setting, expected in plain.items():
        if (found := description.get(setting, expected)) != expected:
            raise ValueError(f"{name} has {setting} = {found!r}; the backbone has {expected!r}. Use {SUPPORTED}.")
    return fetch_file(name, "model.safetensors")


def _check_timm(name: str, description: dict[str, Any]) -> None:
    architecture = description.get("architecture")
    if f"torch_{architecture}" not in (*RESNET_DESIGNS, CONVNEXT.backbone, MOBILENET.backbone):
        raise ValueError(f"{name} is {f'a {architecture}' if architecture else 'not a timm model'}. Use {SUPPORTED}.")
    for setting, in_levels in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
        expected = tuple(round(level / 255, 3) for level in in_levels)
        found = description.get("pretrained_cfg", {}).get(setting, expected)
        if np.shape(found) != (3,) or not np.allclose(found, expected):
            raise ValueError(
                f"{name} expects the input {setting} {found}; the backbone applies {expected}. Use {SUPPORTED}."
            )


def fetch_file(name: str, filename: str, then: str = "pass its path") -> Path:
    """Return a cached file of a hub model. `then` tells a user who is offline what to do with their own copy."""
    # Imported late: it is slow to import, and most loads are local.
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # Its errors have no common base, and change with its HTTP client.
        raise OSError(
            f"Could not get {filename} of {name} from the Hugging Face hub. Check the name and the connection, or "
            f"download model.safetensors elsewhere and {then}. The hub's client said: {error}"
        ) from error
