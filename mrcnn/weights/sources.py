"""Finding and reading the file behind any path or name that a user passes to `load_weights`."""

import os
import re
from pathlib import Path

from mrcnn.weights.foreign.backbones import convert_backbone
from mrcnn.weights.foreign.tensor_files import read_tensor_file
from mrcnn.weights.foreign.torchvision import convert_detector, is_detector
from mrcnn.weights.hub import HUB_NAME, fetch_backbone
from mrcnn.weights.published import (
    COCO,
    COCO_MIN_SCORE,
    PUBLISHED,
    fetch_published,
    published_name,
    recognise_published,
)
from mrcnn.weights.sniffing import TENSOR_FILES, sniff
from mrcnn.weights.stored import StoredWeights

_FILE_SUFFIXES = (".h5", ".hdf5", ".keras", ".safetensors", ".pt", ".pth", ".bin", ".pkl", ".ckpt", ".npz")


def is_local(name: str, folder: str | os.PathLike[str] = "") -> bool:
    """Whether `name` is an existing path, relative to `folder`. Such a path wins over a name to download."""
    path = os.path.join(folder, name)
    # A folder called coco is the dataset.
    return os.path.exists(path) and not (name == COCO and os.path.isdir(path))


def locate_weights(source: str | os.PathLike[str]) -> Path:
    """Return the file for a path, a hub name or a published name, downloading it if need be. A local path wins."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'Expected the path of a weights file, or a name like "timm/resnet18.a1_in1k", got {source!r}.')
    name = os.fspath(source)
    if len(name) == 1 and not os.path.isfile(name):
        raise FileNotFoundError(
            f"Expected the path of a weights file, got the single character {name!r}. That is what find_last()[1] "
            "gives: find_last() returns the path itself, so drop the [1]."
        )
    if not is_local(name):
        remote = name.replace(os.sep, "/")
        if known := published_name(remote):
            return fetch_published(known)
        if HUB_NAME.fullmatch(remote) and not remote.lower().endswith(_FILE_SUFFIXES):
            return fetch_backbone(remote)
        if re.fullmatch(r"resnet\d+(\.\w+_\w+)?|(torchvision|detectron2?)/[\w-]+|(?i:coco)", remote):
            raise FileNotFoundError(
                f'There is no weights file {name}. A hub model needs its whole name: "timm/resnet18.a1_in1k". '
                f"The other known names are {', '.join([COCO, *PUBLISHED])}."
            )
    sniff(name)
    return Path(name)


def open_weights(
    source: str | os.PathLike[str], *, epsilon: float | None = None, family: str | None = None
) -> StoredWeights:
    """Read a checkpoint, a foreign ResNet or a torchvision detector. The content tells the format, not the name.

    `epsilon` is a torchvision detector's batch-norm epsilon, which its file does not record. `family`, one of
    "torch", "detectron" and "detectron2", takes the ResNet alone, and overrides what its keys suggest.
    """
    from mrcnn.weights.h5 import read_h5  # The installation for exports lacks h5py.

    path, name = locate_weights(source), os.fspath(source)
    if (kind := sniff(path)) not in TENSOR_FILES:
        if epsilon is not None or family:
            raise ValueError(f"{name} is converted already, so an epsilon or a family has no effect. Use the original.")
        return read_h5(name if is_local(name) else path)
    file = read_tensor_file(path, kind)
    if is_detector(file.arrays) and not family:
        record = recognise_published(path)
        stored = convert_detector(file.arrays, name, record.epsilon if record and epsilon is None else epsilon)
        stored.class_names = list(record.class_names) if record and record.class_names else None
        if record and record.keypoints and stored.config:
            stored.config |= record.keypoints.as_settings()
        if name == COCO and not is_local(name) and stored.config:
            stored.config["DETECTION_MIN_CONFIDENCE"] = COCO_MIN_SCORE
    else:
        stored = convert_backbone(file.arrays, name, file.author, family)
    stored.dropped += file.others
    return stored


def settings_in(source: str | os.PathLike[str]) -> dict[str, object]:
    """Return the settings that `open_weights` finds, quickly if the file is a checkpoint. matterport's have none."""
    from mrcnn.weights.h5 import read_settings

    is_checkpoint = sniff(path := locate_weights(source)) not in TENSOR_FILES
    return (read_settings(path) if is_checkpoint else open_weights(source).config) or {}
