"""Finding and reading the weights of SAM 2.1, which draws outlines from boxes."""

import os
from pathlib import Path

import numpy as np

from mrcnn.weights.foreign.tensor_files import read_tensor_file
from mrcnn.weights.hub import fetch_file
from mrcnn.weights.sniffing import describe, sniff

SAM = "facebook/sam2.1-hiera-tiny"
_FILE = "model.safetensors"
_VARIABLE = "MRCNN_SAM_WEIGHTS"
# The rest of the file is for video.
_FOR_IMAGES = ("vision_encoder.", "prompt_encoder.", "mask_decoder.", "shared_image_embedding.", "no_memory_embedding")
# Larger models have more blocks, and so begin their last stage at a later one.
_TINY_KEY, _TINY_SHAPE = "vision_encoder.backbone.blocks.10.proj.weight", (768, 384)


def _locate() -> Path:
    """Return the weights' file. As with other hub models, a local path wins over a download."""
    given = os.environ.get(_VARIABLE)
    if not given and not os.path.exists(SAM):
        return fetch_file(SAM, _FILE, f"set {_VARIABLE} to its path")
    path = Path(given or SAM).expanduser()
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Set {_VARIABLE} to the {_FILE} of {SAM}, or to its folder.")
    return path


def read_sam() -> dict[str, np.ndarray]:
    """Return the arrays that serve single images, by transformers' names, downloading them if need be."""
    path = _locate()
    expected = f"Expected the {_FILE} of {SAM}, but {path} is"
    if (kind := sniff(path)) in ("empty", "page", "lfs"):
        raise ValueError(f"{expected} {describe(kind)}")
    arrays = read_tensor_file(path, kind).arrays if kind == "safetensors" else {}
    if _TINY_KEY not in arrays or arrays[_TINY_KEY].shape != _TINY_SHAPE:
        raise ValueError(f"{expected} another model or format. Set {_VARIABLE} to that file, or to its folder.")
    return {name: array for name, array in arrays.items() if name.startswith(_FOR_IMAGES)}
