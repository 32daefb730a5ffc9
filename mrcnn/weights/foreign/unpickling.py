"""Reading pickles of tensors and arrays without running them.

Nothing that a file names is imported. Each name on the allow-list gets a stand-in that only builds data, so neither
PyTorch's code nor NumPy's ever sees a file's own idea of a pointer, a dtype or a size.
"""

import collections
import io
import pickle
import re
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TORCH_TYPES = {
    **{"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "bfloat16", "Bool": "?"},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1"},
}
_TORCH_CLASS = re.compile(rf"torch(?:\.cuda)?\.({'|'.join(_TORCH_TYPES)})(Storage|Tensor)")
# Training checkpoints keep such things beside the weights.
_IGNORED_TYPES = re.compile(
    r"argparse\.Namespace|torch\.(device|Size|b?float\d+|u?int\d+|bool)|pathlib(\._local)?\.\w*Path|"
    r"(builtins|__builtin__)\.(set|frozenset|range|slice|object|list|dict|int|long|float)|datetime\.\w+|collections\.Counter"
)


class RefusedError(ValueError):
    """A pickle asked for something that is not on the allow-list, which is this error's text."""


def numbers_from(data: Any, number_type: str) -> np.ndarray:
    """Return a flat array over little-endian `data`. bfloat16, which NumPy lacks, becomes float32."""
    if number_type == "bfloat16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, number_type)


class Storage:
    """PyTorch's flat memory. In the older format its bytes follow the pickle, so `values` is set late."""

    number_type = "<f4"

    def __init__(self, values: Sequence[float] = ()) -> None:
        if not isinstance(values, list | tuple):
            raise ValueError("a storage is not a list of numbers")
        self.values = np.array(values, "<f4" if self.number_type == "bfloat16" else self.number_type)


class Tensor:
    """A view of a Storage."""

    def __init__(self, *state: Any) -> None:
        self.__setstate__(state)

    def __setstate__(self, state: Any) -> None:
        self.state = state[:4]

    def array(self) -> np.ndarray:
        storage, offset, shape, strides = self.state
        values = storage.values
        if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
            raise ValueError("a tensor has a negative size or stride")
        # The constructor refuses a view that reaches past the buffer.
        steps = [stride * values.itemsize for stride in strides]
        return np.ndarray(shape, values.dtype, np.ascontiguousarray(values), offset * values.itemsize, steps)


class _NumpyType:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: Any) -> None:
        self.order = state[1]

    def of_numbers(self) -> np.dtype | None:
        return np.dtype(self.order + self.code) if re.fullmatch(r"[biuf]\d", self.code) else None


class NumpyArray:
    """Stands in for a pickled NumPy array. `array` gives None unless the array holds numbers."""

    def __init__(self, data: Any = b"", kind: Any = None, shape: Any = (), order: str = "C", axes: Any = None) -> None:
        self.data, self.kind, self.shape, self.order, self.axes = data, kind, shape, order, axes

    def __setstate__(self, state: Any) -> None:
        self.shape, self.kind, fortran, self.data = state[-4:]
        self.order = "F" if fortran else "C"

    def array(self) -> np.ndarray | None:
        if (dtype := self.kind.of_numbers()) is None:
            return None
        data = self.data.encode("latin-1") if isinstance(self.data, str) else self.data
        array = np.frombuffer(data, dtype).reshape(self.shape, order="F" if self.order == "F" else "C")
        return array if self.axes is None else array.transpose(self.axes)


class _IgnoredObject:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stand_in(name: str) -> Any:
    """Return a stand-in for `name`. It is new each time, since a pickle can set attributes on what it is given."""
    if torch_class := _TORCH_CLASS.fullmatch(name):
        base = Storage if torch_class[2] == "Storage" else Tensor
        return type(base.__name__, (base,), {"number_type": _TORCH_TYPES[torch_class[1]]})
    if _IGNORED_TYPES.fullmatch(name):
        return type("IgnoredObject", (_IgnoredObject,), {})
    functions: dict[str, Callable[..., Any]] = {
        "collections.OrderedDict": lambda items=(): collections.OrderedDict(items),
        "collections.defaultdict": lambda *_: {},
        "_codecs.encode": lambda text, _: text.encode("latin-1"),
        "builtins.bytes": lambda: b"",
        "torch._utils._rebuild_tensor": lambda *state: Tensor(*state),
        "torch._utils._rebuild_tensor_v2": lambda *state: Tensor(*state),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        "torch.nn.parameter.Parameter": lambda tensor, *_: tensor,
        "torch.storage._load_from_bytes": lambda data: load_stream(io.BytesIO(data)),
        "numpy.ndarray": lambda *_: NumpyArray(),
        "numpy.dtype": lambda *state: _NumpyType(*state),
        "numpy.core.multiarray._reconstruct": lambda *_: NumpyArray(),
        "numpy.core.multiarray.scalar": lambda kind, data: NumpyArray(data, kind),
        "numpy.core.numeric._frombuffer": lambda *state: NumpyArray(*state),
    }
    if (known := name.replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")) not in functions:
        raise RefusedError(name)
    return functions[known]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        if isinstance(identity, str):  # In a tar file, a string is the key of a tensor.
            return self.storages[identity]
        if identity[0] == "module":  # This is a class, saved with its source.
            return identity[1]
        _, kind, key, _, _, *view = identity
        if any(view):
            raise NotImplementedError("it has views of storages, as PyTorch wrote them before 0.4")
        if key not in self.storages:
            self.storages[key] = kind()
        return self.storages[key]


def load_pickle(file: IO[bytes], storages: dict[str, Any]) -> Any:
    """Load the next pickle in `file`. The storages that it refers to are added to `storages` for the caller to fill."""
    return _Unpickler(file, storages).load()


def load_stream(file: IO[bytes]) -> Any:
    """Load a plain pickle, or the older `torch.save` format: five pickles, then each storage's length and bytes."""
    storages: dict[str, Any] = {}
    first = load_pickle(file, storages)
    if type(first) is not int or first != _LEGACY_MAGIC:
        return first
    _, _, content, keys = (load_pickle(file, storages) for _ in range(4))
    for key in keys:
        _fill(storages[key], file)
    return content


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError("it ends inside a tensor")
    return data


def _fill(storage: Storage, file: IO[bytes]) -> Storage:
    width = 2 if storage.number_type == "bfloat16" else np.dtype(storage.number_type).itemsize
    length = int.from_bytes(_read_exactly(file, 8), "little")
    storage.values = numbers_from(_read_exactly(file, length * width), storage.number_type)
    return storage


def load_tar_members(storages: IO[bytes], tensors: IO[bytes], content: IO[bytes]) -> Any:
    """Load PyTorch's first format, which torchvision's oldest ResNet files have."""
    known: dict[str, Any] = {}
    for _ in range(load_pickle(storages, {})):
        key, _, kind = load_pickle(storages, {})
        known[str(key)] = _fill(kind(), storages)
    for key, whole, offset, length in load_pickle(storages, {}):
        known[str(key)] = Storage()
        known[str(key)].values = known[str(whole)].values[offset : offset + length]
    for _ in range(load_pickle(tensors, {})):
        key, storage, _ = load_pickle(tensors, {})
        rank = int.from_bytes(_read_exactly(tensors, 8)[:4], "little")
        *numbers, offset = np.frombuffer(_read_exactly(tensors, 16 * rank + 8), "<i8").tolist()
        known[str(key)] = Tensor(known[str(storage)], offset, numbers[:rank], numbers[rank:])
    return load_pickle(content, known)
