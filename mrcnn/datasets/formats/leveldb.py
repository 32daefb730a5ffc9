"""Reading a LevelDB from its files.

The library itself cannot open one read-only: it rewrites files, and locks out a second process.
The layout is that of doc/log_format.md and doc/table_format.md in its source.
"""

import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cramjam
import google_crc32c

_LOG_BLOCK, _FOOTER = 32768, 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
# The fields of each kind of manifest entry: "n" is a number, and "s" a string.
_EDIT_FIELDS = {1: "s", 2: "n", 3: "n", 4: "n", 5: "ns", 6: "nn", 7: "nnnss", 9: "n"}
_LOG_NUMBER, _DELETED_FILE, _NEW_FILE, _PREVIOUS_LOG_NUMBER = 2, 6, 7, 9


class _ValueLocation(NamedTuple):
    table: Path
    block: bytes  # its offset and size, as the table's index has them
    position: int


class _ByteReader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                break
        return value

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > len(self.data):
            raise ValueError("an entry is cut off")
        return self.data[self.at - count : self.at]

    def string(self) -> bytes:
        return self.take(self.number())


def _verify(data: bytes, stored: bytes, file: Path) -> None:
    checksum = google_crc32c.value(data)
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(stored, "little"):
        raise ValueError(f"a checksum in {file.name} is wrong")


def _log_records(file: Path) -> Iterator[bytes]:
    data, at, pieces = file.read_bytes(), 0, list[bytes]()
    while at + 7 <= len(data):
        room = _LOG_BLOCK - at % _LOG_BLOCK
        if room < 7 or data[at : at + 7] == bytes(7):  # padding
            at += room
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        if at + 7 + length > len(data):
            break
        _verify(data[at + 6 : at + 7 + length], data[at : at + 4], file)
        pieces.append(data[at + 7 : at + 7 + length])
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield b"".join(pieces)
            pieces.clear()
    if pieces or any(data[at:]):
        warnings.warn(f"{file} ends in an unfinished write, which was left out, as LevelDB does.", stacklevel=2)


def _block(table: Path, handle: bytes) -> list[tuple[bytes, bytes]]:
    """Return the keys and values of one block of a table."""
    reader = _ByteReader(handle)
    offset, size = reader.number(), reader.number()
    if offset + size > table.stat().st_size:
        raise ValueError(f"{table.name} is cut off")
    with open(table, "rb") as file:
        file.seek(offset)
        data, checksum = file.read(size + 1), file.read(4)
    _verify(data, checksum, table)
    if data[-1] > 1:
        raise ValueError(f"{table.name} has a compression other than Snappy")
    data = bytes(cramjam.snappy.decompress_raw(data[:-1])) if data[-1] else data[:-1]
    reader, end, key, entries = _ByteReader(data), len(data) - 4 - 4 * int.from_bytes(data[-4:], "little"), b"", []
    while reader.at < end:
        shared, own, length = reader.number(), reader.number(), reader.number()
        key = key[:shared] + reader.take(own)
        entries.append((key, reader.take(length)))
    return entries


def _table_entries(table: Path) -> Iterator[tuple[bytes, int, _ValueLocation | None]]:
    """Yield each entry's key, its sequence number, and where its value is. The place is None for a deletion."""
    with open(table, "rb") as file:
        file.seek(max(table.stat().st_size - _FOOTER, 0))
        footer = _ByteReader(file.read())
    if not footer.data.endswith(_MAGIC):
        raise ValueError(f"{table.name} is cut off")
    footer.number(), footer.number()
    for _, handle in _block(table, footer.data[footer.at :]):
        for position, (key, _) in enumerate(_block(table, handle)):
            yield (
                key[:-8],
                int.from_bytes(key[-7:], "little"),
                _ValueLocation(table, handle, position) if key[-8] else None,
            )


def _log_entries(log: Path) -> Iterator[tuple[bytes, int, bytes | None]]:
    for batch in _log_records(log):
        (first, count), reader = struct.unpack_from("<QI", batch), _ByteReader(batch, 12)
        for sequence in range(first, first + count):
            is_put, key = reader.take(1)[0], reader.string()
            yield key, sequence, reader.string() if is_put else None


def _live_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the tables and the logs that the manifest counts. Other files may be left over from a compaction."""
    tables, numbers = set(), {_LOG_NUMBER: 0, _PREVIOUS_LOG_NUMBER: 0}
    for edit in _log_records(folder / Path((folder / "CURRENT").read_text().strip()).name):
        reader = _ByteReader(edit)
        while reader.at < len(edit):
            if (kind := reader.number()) not in _EDIT_FIELDS:
                raise ValueError("its manifest is of another kind, such as RocksDB's")
            fields = [reader.number() if field == "n" else len(reader.string()) for field in _EDIT_FIELDS[kind]]
            if kind == _NEW_FILE:
                tables.add((fields[0], fields[1]))
            elif kind == _DELETED_FILE:
                tables.discard((fields[0], fields[1]))
            numbers[kind] = fields[0]
    paths = [folder / f"{number:06}.ldb" for _, number in sorted(tables)]
    logs = {int(log.stem): log for log in folder.glob("*.log") if log.stem.isdecimal()}
    current = [log for n, log in logs.items() if n >= numbers[_LOG_NUMBER] or n == numbers[_PREVIOUS_LOG_NUMBER]]
    return [old if (old := path.with_suffix(".sst")).exists() else path for path in paths], current


class LevelDb:
    """An index of the keys, which any number of processes can use. Damage raises ValueError or OSError."""

    def __init__(self, folder: Path) -> None:
        tables, logs = _live_files(folder)
        newest: dict[bytes, tuple[int, _ValueLocation | bytes | None]] = {}
        for entries in (*map(_table_entries, tables), *map(_log_entries, logs)):
            for key, sequence, value in entries:
                if sequence >= newest.get(key, (0,))[0]:
                    newest[key] = sequence, value
        self._values = {key: value for key, (_, value) in sorted(newest.items()) if value is not None}

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        return ((key, self.get(key)) for key in self._values)

    def get(self, key: bytes) -> bytes:
        value = self._values[key]
        return _block(value.table, value.block)[value.position][1] if isinstance(value, _ValueLocation) else value
