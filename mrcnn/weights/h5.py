"""Matterport's .h5 layout (Keras 2's `save_weights`), plus metadata that other loaders ignore."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from mrcnn.config import PRUNING_NAMES, REFINING_NAMES
from mrcnn.io.files import atomic_path
from mrcnn.setting import brief
from mrcnn.weights.keras_names import RPN_LAYERS, keys_for
from mrcnn.weights.sniffing import describe, sniff
from mrcnn.weights.stored import Provenance, StoredWeights, by_layer, recognise_backbone

# Version 2 changed the training state and added settings. Version 3 added the settings of REFINING_NAMES and
# PRUNING_NAMES, which an older reader would pass over, and the training state of WHITENING. A file that uses none of
# those is written as version 2. All versions are read.
FORMAT_VERSION = 3

_VERSION = "mrcnn_format_version"
_CONFIG = "mrcnn_config"
_CLASS_NAMES = "mrcnn_class_names"
_BACKBONE = "mrcnn_backbone"
_PROVENANCE = "mrcnn_provenance"
_TRAINING_STATE = "mrcnn_training_state"
# HDF5 keeps an array attribute in a 64 KiB header message. A longer list of names is split over several attributes.
_NAME_LIST_BYTES = 60_000


def write_h5(
    path: str | os.PathLike[str],
    weights: StoredWeights,
    training_state: tuple[dict[str, Any], np.ndarray] | None = None,
) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The file; its folder is made if need be.
        weights: The arrays and their metadata.
        training_state: A JSON object and a float32 vector [N].

    Raises:
        OSError: The file could not be written. An older one of that name is untouched.
    """
    # HDF5 can crash the process when it closes a file after a failed write, so it only ever writes to memory.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        _write_weights(file, weights)
        if training_state is not None:
            _write_training_state(file, *training_state)
        file.attrs[_VERSION] = _version_for(weights.config, file)
    _store(path, image)


def copy_with_config(source: Path, target: Path, config: Mapping[str, object]) -> None:
    """Copy one of this package's checkpoints atomically, with other settings. The two paths may be the same."""
    image = io.BytesIO(source.read_bytes())
    with h5py.File(image, "r+") as file:
        file.attrs[_VERSION], file.attrs[_CONFIG] = _version_for(config, file), json.dumps(config, default=_plain)
    _store(target, image)


def _version_for(config: Mapping[str, object] | None, file: h5py.File) -> int:
    names = (*REFINING_NAMES, *PRUNING_NAMES, *(["WHITENING"] if _TRAINING_STATE in file else []))
    return FORMAT_VERSION if any(map((config or {}).get, names)) else 2


def _store(path: str | os.PathLike[str], image: io.BytesIO) -> None:
    try:
        with atomic_path(path) as scratch:
            scratch.write_bytes(image.getbuffer())
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write the checkpoint {os.fspath(path)} ({image.getbuffer().nbytes / 1e6:.1f} MB): "
            f"{error.strerror or error}. Any older file of that name is unchanged. Check the folder's free space "
            "and permissions, or save elsewhere.",
        ) from error


def read_h5(path: str | os.PathLike[str]) -> StoredWeights:
    """Read a checkpoint of this package, of matterport's code or of its forks. Layers without weights are left out.

    Raises:
        OSError: The path is missing, unreadable or a folder.
        ValueError: The file is damaged, in another format, or from a newer version.
    """
    with _opened(path) as file:
        root = file["model_weights"] if "model_weights" in file and not _read_names(file, "layer_names") else file
        names = _read_names(root, "layer_names")
        keras3 = "vars" in file or "layers" in file
        groups = {name: _read_group(root[name], name, exact=_VERSION in file.attrs) for name in names}
        config, class_names, backbone = (_read_json(file, name) for name in (_CONFIG, _CLASS_NAMES, _BACKBONE))
        provenance = msgspec.convert(_read_json(file, _PROVENANCE), Provenance | None)
    source = os.fspath(path)
    _check_metadata(source, config, class_names, backbone)
    if not names and keras3:
        raise ValueError(
            f"{source} is a Keras 3 .weights.h5 file, which stores weights by position; expected matterport's "
            "layout, which names them. Load it into the model that wrote it with "
            "keras.Model.load_weights(model.keras_model, path), then save it with "
            'model.keras_model.save_weights("name.h5").'
        )
    if not names:
        raise ValueError(
            f"{source} is an HDF5 file but lists no layers; expected a checkpoint with a `layer_names` attribute. "
            "Pass a file that training or keras_model.save_weights wrote."
        )
    groups = {name: group for name, group in groups.items() if group}
    backbone = backbone or recognise_backbone({k: v for group in groups.values() for k, v in by_layer(group).items()})
    return StoredWeights(source, groups, config, class_names, backbone, provenance=provenance)


def read_settings(path: str | os.PathLike[str]) -> dict[str, object] | None:
    """Return the `config` that `read_h5` gives, without reading the weights."""
    with _opened(path) as file:
        config = _read_json(file, _CONFIG)
    _check_metadata(os.fspath(path), config, None, None)
    return config


def read_training_state(path: str | os.PathLike[str]) -> tuple[dict[str, Any], np.ndarray] | None:
    """Return the JSON object and the float32 vector [N] given to `write_h5`, or None if the file has none."""
    with _opened(path) as file:
        if _TRAINING_STATE not in file:
            return None
        return json.loads(file[_TRAINING_STATE].attrs["state"]), file[_TRAINING_STATE]["vector"][()]


def _write_weights(file: h5py.File, weights: StoredWeights) -> None:
    # Keras 2.2.4 calls .decode() on these attributes, and h5py 3 returns bytes only for strings of fixed length.
    file.attrs["backend"] = np.bytes_(b"tensorflow")
    file.attrs["keras_version"] = np.bytes_(b"2.2.4")
    for name, value in [(_CONFIG, weights.config), (_CLASS_NAMES, weights.class_names), (_BACKBONE, weights.backbone)]:
        if value is not None:
            file.attrs[name] = json.dumps(value, default=_plain)
    if weights.provenance:
        file.attrs[_PROVENANCE] = json.dumps(msgspec.structs.asdict(weights.provenance))
    _write_names(file, "layer_names", list(weights.groups))
    for name, arrays in weights.groups.items():
        group = file.require_group(name)
        keys = sorted(arrays, key=_keras_position)
        _write_names(group, "weight_names", [f"{key}:0" for key in keys])
        for key in keys:
            group[f"{key}:0"] = arrays[key]


def _keras_position(key: str) -> tuple[bool, int]:
    """Return a sort key. Keras fills a group by position, with trainable weights before the moving statistics."""
    layer, _, role = key.rpartition("/")
    return role.startswith("moving_"), RPN_LAYERS.index(layer) if layer in RPN_LAYERS else 0


def _write_training_state(file: h5py.File, state: dict[str, Any], vector: np.ndarray) -> None:
    if np.ndim(vector) != 1:
        raise ValueError(f"Expected the training state as a flat vector, got shape {np.shape(vector)}. Ravel it.")
    group = file.create_group(_TRAINING_STATE)
    group.attrs["state"] = json.dumps(state, default=_plain)
    group["vector"] = np.asarray(vector, np.float32)


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"Checkpoint metadata must be JSON values or NumPy arrays, got {value!r}. Convert or drop it.")


def _write_names(group: h5py.Group, attribute: str, names: Sequence[str]) -> None:
    encoded = np.array([name.encode() for name in names], dtype="S")
    step = _NAME_LIST_BYTES // encoded.itemsize
    if len(encoded) <= step:
        group.attrs[attribute] = encoded
        return
    for part, start in enumerate(range(0, len(encoded), step)):
        group.attrs[f"{attribute}{part}"] = encoded[start : start + step]


def _read_names(group: h5py.Group, attribute: str) -> list[str]:
    """Read a list of names, whole or split into `attribute`0, `attribute`1 and so on."""
    parts = []
    if attribute in group.attrs:
        parts.append(group.attrs[attribute])
    else:
        while (numbered := f"{attribute}{len(parts)}") in group.attrs:
            parts.append(group.attrs[numbered])
    return [name.decode() if isinstance(name, bytes) else str(name) for part in parts for name in part]


def _read_json(file: h5py.File, attribute: str) -> Any:
    return json.loads(file.attrs[attribute]) if attribute in file.attrs else None


def _check_metadata(source: str, config: object, class_names: object, backbone: object) -> None:
    are_names = isinstance(class_names, list) and not any(isinstance(name, list | dict) for name in class_names)
    for attribute, value, sound, expected in [
        (_CONFIG, config, isinstance(config, dict), "a JSON object of settings"),
        (_CLASS_NAMES, class_names, are_names, "a list of names"),
        (_BACKBONE, backbone, isinstance(backbone, str), "a name"),
    ]:
        if value is not None and not sound:
            raise ValueError(
                f"{source} is damaged: its {attribute} is {brief(value)}; expected {expected}. "
                "Download or copy it again, or use an earlier checkpoint."
            )


def _read_group(group: h5py.Group, name: str, exact: bool) -> dict[str, np.ndarray]:
    """Read one group; `exact` says that its weight names are keys already, so that nothing need be guessed."""
    names = _read_names(group, "weight_names")
    keys = [weight.removesuffix(":0") for weight in names] if exact else keys_for(name, names)
    if len(set(keys)) < len(keys):
        # Dropping Keras's counters merged two names, such as a custom layer's own `kernel` and `kernel_1`.
        keys = [weight.removesuffix(":0") for weight in names]
    return {key: np.asarray(group[weight]) for key, weight in zip(keys, names, strict=True)}


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[h5py.File]:
    """Open a file of a known version, and report whatever goes wrong while reading it as damage."""
    source = os.fspath(path)
    kind = sniff(path)
    if kind != "hdf5":
        raise ValueError(f"Expected an HDF5 checkpoint, but {source} is {describe(kind)}")
    # Network drives often refuse HDF5's lock, and HDF5 takes no lock on a Python file object.
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                version = int(file.attrs.get(_VERSION, FORMAT_VERSION))
                if version <= FORMAT_VERSION:
                    yield file
                    return
        except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"{source} is damaged or cut off ({os.path.getsize(path):,} bytes; reading it gave: {error}). "
                "Delete it, then download or copy it again, or use an earlier checkpoint."
            ) from error
    raise ValueError(
        f"{source} has checkpoint format version {version}; this mask-rcnn reads up to version {FORMAT_VERSION}. "
        "Upgrade mask-rcnn to load it."
    )
