"""Annotation files as text, JSON and XML."""

import codecs
import contextlib
import json
import locale
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

# Bytes. Files beyond it are not merged by hand, and go unchecked for repeated keys.
_LARGE_FILE = 2**25
_LAZY = {"annotations"}


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding: Unicode if the bytes are that, else this computer's code page or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # late, as detecting on photos reads no text

    candidates = [json.detect_encoding(data), locale.getpreferredencoding(False), "cp1252"]
    decoded = UnicodeDammit(data or b" ", user_encodings=candidates)
    return (decoded.unicode_markup or "") if data else "", decoded.original_encoding or ""


def read_text(file: Path) -> str:
    """A code page is a guess, which a warning names."""
    text, encoding = decode(file.read_bytes())
    if not encoding.startswith("utf"):
        warnings.warn(
            f"{file} is not UTF-8 or UTF-16 text, and was read as {encoding}. If names look wrong, save it as UTF-8.",
            stacklevel=2,
        )
    return text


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


def read_xml(file: Path) -> ElementTree.Element:
    text = read_text(file)
    if "<!ENTITY" in text:
        raise ValueError(f"{file} defines XML entities, which can expand without limit. Remove its DOCTYPE.")
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"{file} is not valid XML: {error}. Export the annotations again.") from None
