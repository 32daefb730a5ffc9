"""Fetching timm's ResNets from huggingface.co."""

import json
from pathlib import Path

import numpy as np

from mrcnn.weights.backbones import TORCH_RESNETS
from mrcnn.weights.torch_resnet import SUPPORTED

# The input scaling that the torch-style backbones apply.
_SCALING = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def fetch_resnet(name: str) -> Path:
    """Return the cached safetensors file of a hub model such as "timm/resnet18.a1_in1k", downloading it if need be."""
    # The description comes first: it is small, and some variants (anti-aliased ones) differ in nothing else.
    description = json.loads(_fetch(name, "config.json").read_text(encoding="utf-8"))
    architecture = description.get("architecture")
    if f"torch_{architecture}" not in TORCH_RESNETS:
        raise ValueError(f"{name} is {f'a {architecture}' if architecture else 'not a timm model'}. Use {SUPPORTED}.")
    for setting, expected in _SCALING.items():
        found = description.get("pretrained_cfg", {}).get(setting, expected)
        if np.shape(found) != (3,) or not np.allclose(found, expected):
            raise ValueError(
                f"{name} expects the input {setting} {found}; the backbone applies {expected}. Use {SUPPORTED}."
            )
    return _fetch(name, "model.safetensors")


def _fetch(name: str, filename: str) -> Path:
    # Imported late: it is slow to import, and most loads are local.
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # Its errors have no common base, and change with its HTTP client.
        raise OSError(
            f"Could not get {filename} of {name} from the Hugging Face hub. Check the name and the connection, or "
            f"download model.safetensors elsewhere and pass its path. The hub's client said: {error}"
        ) from error
