"""Annotation files as text and as JSON."""

import codecs
import contextlib
import json
import locale
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

# Bytes. Files beyond it are not merged by hand, and go unchecked for repeated keys.
_LARGE_FILE = 2**25
_LAZY = {"annotations"}
# Western European text has its accents one or two at a time. Other scripts fill whole words with such bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")


def read_text(file: Path) -> str:
    """UTF-8, UTF-16 and UTF-32 are read for certain. A code page is a guess, which a warning names."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        fault = f"{file} is not UTF-8 or UTF-16 text (see byte {error.start})"
    # Detectors of encodings go wrong on a few names amid numbers. A user's own computer is the better hint.
    for encoding in [locale.getpreferredencoding(False)] + ([] if _NOT_WESTERN.search(data) else ["cp1252"]):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            warnings.warn(f"{fault}, and was read as {encoding}. If names look wrong, save it as UTF-8.", stacklevel=2)
            return text
    raise ValueError(f"{fault}, and its code page cannot be told. Save it as UTF-8.")


class LazyList(Sequence[Any]):
    """A JSON array whose items are parsed when they are read. As objects, all at once, they take six times the file."""

    def __init__(self, items: list[msgspec.Raw]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return _parse_part(self._items[index])

    def __iter__(self) -> Iterator[Any]:
        return map(_parse_part, self._items)


def _parse_part(part: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(part)
    except msgspec.DecodeError:  # such as a number too large for a float, which the readers explain
        return parse_json(bytes(part).decode())


def _read_large(data: bytes) -> dict[str, Any]:
    if not data.isascii():
        data.decode()
    document: dict[str, Any] = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    lazy = {key: LazyList(msgspec.json.decode(document[key], type=list[msgspec.Raw])) for key in _LAZY & set(document)}
    return {key: lazy[key] if key in lazy else _parse_part(part) for key, part in document.items()}


def read_json(file: Path) -> Any:
    """The document. In a large file, COCO's "annotations" come as a LazyList."""
    if file.stat().st_size > _LARGE_FILE:
        # What this refuses, such as another encoding, is read or explained below.
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            return _read_large(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    text = read_text(file)
    try:
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}. Export the annotations again.") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested deeper than Python's limit") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Files merged by hand repeat keys, and json would keep only the last."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return merged
