"""Caffe's LMDB and LevelDB databases of Datum messages, which hold images and no masks."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.formats.base import Format, Priority
from mrcnn.datasets.records import SplitAnnotations
from mrcnn.io import limits
from mrcnn.io.images import decode_image

# Datum's fields are listed in the order of their numbers in caffe.proto.
_FIELDS = {
    **dict.fromkeys(("channels", "height", "width"), "TYPE_INT32"),
    **{"data": "TYPE_BYTES", "label": "TYPE_INT32", "float_data": "TYPE_FLOAT", "encoded": "TYPE_BOOL"},
}


def is_database(folder: Path) -> bool:
    return (folder / "data.mdb").is_file() or ((folder / "CURRENT").is_file() and any(folder.glob("MANIFEST-*")))


@functools.cache
def _datum_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    proto = descriptor_pb2.FileDescriptorProto(name="datum.proto")
    message = proto.message_type.add(name="Datum")
    for number, (name, kind) in enumerate(_FIELDS.items(), 1):
        label = "LABEL_REPEATED" if name == "float_data" else "LABEL_OPTIONAL"
        message.field.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(proto)
    make = getattr(message_factory, "GetMessageClass", None) or message_factory.MessageFactory(pool).GetPrototype
    return make(pool.FindMessageTypeByName("Datum"))


@functools.cache
def _environment(folder: str, identity: tuple[int, ...]) -> Any:
    """Open each LMDB only once, as a process may not open it twice.

    It is not locked, so nothing is written beside it.
    """
    import lmdb

    return lmdb.open(folder, readonly=True, lock=False, readahead=False)


class _Lmdb:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        environment = self._open()
        # Reading a page that is not in the file would crash the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > (folder / "data.mdb").stat().st_size:
            raise ValueError("data.mdb is cut off")

    def _open(self) -> Any:
        return _environment(os.path.realpath(self.folder), (os.stat(self.folder / "data.mdb").st_ino,))

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        with self._open().begin() as transaction:
            yield from transaction.cursor()

    def get(self, key: bytes) -> bytes:
        with self._open().begin() as transaction:
            return transaction.get(key)


def _open(folder: Path) -> Any:
    if (folder / "data.mdb").is_file():
        return _Lmdb(folder)
    from mrcnn.datasets.formats.leveldb import LevelDb

    return LevelDb(folder)


def _parse(key: bytes, value: bytes) -> Any:
    datum = _datum_class().FromString(value)
    shape = datum.channels, datum.height, datum.width
    if datum.encoded:
        return datum
    if min(shape) < 1 or (len(datum.data) or len(datum.float_data)) != shape[0] * shape[1] * shape[2]:
        raise ValueError(f"the record {key!r} is no Datum with pixels for its channels, height and width {shape}")
    if shape[1] * shape[2] > limits.most_pixels():
        raise ValueError(f"the record {key!r} has more than the limit of {limits.most_pixels():,} pixels")
    return datum


class CaffeDataset(Dataset):
    """The images of one or more databases, which are never changed. They hold no masks: add `load_mask` in a subclass.

    Each entry of `image_info` has the record's key as "id", its "label", and as "float_data" the float32 values that
    are stored beside byte pixels. Classes go under the source "caffe".
    """

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        super().__init__()
        for folder in map(Path, folders):
            if not is_database(folder):
                raise FileNotFoundError(f"Expected data.mdb, or CURRENT and a MANIFEST, in {folder}. Check the path.")
            try:
                self._add_records(folder.absolute())
            except ImportError as error:
                raise ImportError(
                    f"Reading {folder} needs {error.name}: pip install lmdb cramjam google-crc32c"
                ) from None
            except Exception as error:  # LMDB, protobuf and Snappy each raise their own kind of error.
                raise OSError(
                    f"Cannot read the database {folder}: {error}. If it is damaged, copy it again."
                ) from error
        self.prepare()

    def _add_records(self, folder: Path) -> None:
        database, before = _open(folder), len(self.image_info)
        for key, value in database.items():
            datum, name = _parse(key, value), key.decode(errors="backslashreplace")
            labels = {"label": datum.label, "float_data": np.array(datum.float_data if datum.data else (), np.float32)}
            self.add_image("caffe", name, f"{folder}#{name}", key=key, database=database, **labels)
        if len(self.image_info) == before:
            raise ValueError("it holds no records")

    def image_reference(self, image_id: int) -> str:
        return self.image_info[image_id]["path"]

    def load_image(self, image_id: int) -> np.ndarray:
        """Return RGB [H, W, 3] from one channel or from BGR, and other channels as they are. Floats stay float32."""
        info = self.image_info[image_id]
        datum = _parse(info["key"], info["database"].get(info["key"]))
        if datum.encoded:
            return decode_image(datum.data, info["path"])
        values = np.frombuffer(datum.data, np.uint8) if datum.data else np.array(datum.float_data, np.float32)
        planes = values.reshape(datum.channels, datum.height, datum.width)
        order = {1: [0, 0, 0], 3: [2, 1, 0]}.get(datum.channels, list(range(datum.channels)))
        return np.ascontiguousarray(planes[order].transpose(1, 2, 0))

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((0, 0, 0), bool), np.zeros(0, np.int32)


class Caffe(Format):
    name, title, noun, priority = "caffe", "a Caffe database", "record", Priority.COMMON

    def read_declared(self) -> SplitAnnotations:
        is_its_file = self.source.suffix.lower() not in (".json", ".csv", ".xml", ".yaml", ".yml")
        return [(None, self.annotations(self.root))] if is_its_file and is_database(self.root) else []
