"""The named arrays in a file of PyTorch, Detectron or safetensors, whichever form it has."""

import io
import os
import tarfile
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mrcnn.weights.foreign import unpickling

# Training code keeps the weights under one of these keys. The likeliest comes first.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "blobs", "net", "module")
_DEEPEST_WRAPPER = 4
_SAFETENSORS_TYPES = {"BF16": "bfloat16", "BOOL": "?"}


@dataclass
class TensorFile:
    arrays: dict[str, np.ndarray]
    # These are the names of the other entries, such as an optimiser's state or an epoch.
    others: list[str] = field(default_factory=list)
    author: str | None = None  # This is detectron2's "__author__".


def read_tensor_file(path: str | os.PathLike[str], kind: str) -> TensorFile:
    """Read a file whose `kind` is in TENSOR_FILES. A file that is damaged or asks for code raises a ValueError."""
    source = os.fspath(path)
    try:
        if kind == "safetensors":
            return _read_safetensors(source)
        with open(source, "rb") as file:
            found = _unwrap({"zip": _read_zip, "tar": _read_tar}.get(kind, unpickling.load_stream)(file))
    except unpickling.RefusedError as asked:
        raise ValueError(
            f"{source} asks for {asked}, which is not on the list of what a weights file may hold, and could run code. "
            "Nothing was run. If you trust the file, load it where it was made, and save the weights alone: "
            "torch.save(model.state_dict(), path)."
        ) from None
    except NotImplementedError as cause:
        raise ValueError(f"{source} cannot be read: {cause}. Load it where it was made, and save it again.") from None
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise any type of error.
        raise ValueError(
            f"{source} is damaged or cut off ({type(error).__name__}: {error}). Delete it and fetch it again."
        ) from error
    if not found.arrays:
        raise ValueError(
            f"{source} holds no named tensors, at its top or under {', '.join(_WRAPPERS)}. It has "
            f"[{', '.join(found.others[:8])}]. Pass a state dict, or an .h5 checkpoint."
        )
    return found


def _read_safetensors(source: str) -> TensorFile:
    import safetensors  # The installation for exports lacks it.

    arrays = {}
    with open(source, "rb") as file:
        for name, entry in safetensors.deserialize(file.read()):
            written = entry["dtype"]
            if written not in _SAFETENSORS_TYPES and not written[1:].isdecimal():
                raise NotImplementedError(f"it holds numbers of the type {written}, and not float32 or float16")
            number_type = _SAFETENSORS_TYPES.get(written) or f"<{written[0].lower()}{int(written[1:]) // 8}"
            arrays[name] = unpickling.numbers_from(entry["data"], number_type).reshape(entry["shape"])
    return TensorFile(dict(sorted(arrays.items())))


def _read_zip(file: Any) -> Any:
    """Return the unpickled content, or the archive's listing if PyTorch did not write the archive."""
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if (main := next((name for name in names if name.endswith("/data.pkl")), None)) is None:
            if "model.weights.h5" in names:
                raise NotImplementedError("it is a .keras file, which stores weights by position; expected an .h5 file")
            return dict.fromkeys(names)
        folder, storages = main.removesuffix("data.pkl"), dict[str, unpickling.Storage]()
        if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
            raise NotImplementedError("it was written on a big-endian machine")
        with archive.open(main) as pickled:
            content = unpickling.load_pickle(pickled, storages)
        for key, storage in storages.items():
            storage.values = unpickling.numbers_from(archive.read(f"{folder}data/{key}"), storage.number_type)
    return content


def _read_tar(file: Any) -> Any:
    """Return the unpickled content, or the archive's listing if PyTorch did not write the archive."""
    with tarfile.open(fileobj=file) as archive:
        if not set(members := ("storages", "tensors", "pickle")) <= set(names := archive.getnames()):
            return dict.fromkeys(names)
        streams: list[Any] = [archive.extractfile(name) for name in members]
        return unpickling.load_tar_members(*(io.BytesIO(stream.read()) for stream in streams))


def _holds_tensors(content: Any, depth: int = _DEEPEST_WRAPPER) -> bool:
    if not isinstance(content, dict) or not depth:
        return False
    direct = any(isinstance(value, unpickling.Tensor | unpickling.NumpyArray) for value in content.values())
    return direct or any(_holds_tensors(content.get(key), depth - 1) for key in _WRAPPERS)


def _unwrap(content: Any) -> TensorFile:
    found = TensorFile({})
    for _ in range(_DEEPEST_WRAPPER):
        if not isinstance(content, dict):
            return TensorFile({}, [f"a {type(content).__name__}"])
        if (wrapper := next((key for key in _WRAPPERS if _holds_tensors(content.get(key))), None)) is None:
            break
        found.others += [str(key) for key in content if key != wrapper]
        found.author = content["__author__"] if isinstance(content.get("__author__"), str) else found.author
        content = content[wrapper]
    for key, value in content.items():
        array = value.array() if isinstance(value, unpickling.Tensor | unpickling.NumpyArray) else None
        if array is None:
            found.others.append(str(key))
        else:
            found.arrays[str(key)] = array
    return found
