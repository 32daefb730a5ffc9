"""Reading annotation files as text, JSON and XML."""

import codecs
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

# A JSON file of more bytes than this is parsed lazily. Nobody merges one by hand, so repeated keys are not looked for.
_LARGE_FILE = 2**25
_LAZY = {"annotations"}
# A phrase is a run of bytes between quotes, tags, commas, colons, slashes or line ends.
_PHRASE = re.compile(rb'[^"<>,:/\r\n]+')


def decode(data: bytes) -> tuple[str, str]:
    """Return the text and the name of its encoding. The code page of text that is not Unicode is chardet's guess."""
    encoding: str = json.detect_encoding(data)
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode(encoding), encoding
    import chardet  # Imported late, since nearly all files are Unicode.

    # chardet guesses the language too, and English keys and tags would mislead it.
    phrases = dict.fromkeys(match[0].strip() for match in _PHRASE.finditer(data) if not match[0].isascii())
    guess = chardet.detect(b"\n".join(phrases), encoding_era=chardet.EncodingEra.MODERN_WEB)
    encoding = codecs.lookup(guess["encoding"] or "utf-8").name
    return data.decode(encoding, "replace"), encoding


def read_text(file: Path) -> str:
    """Read a text file in any encoding, and warn if the encoding had to be guessed."""
    text, encoding = decode(file.read_bytes())
    if not encoding.startswith("utf") or "\N{REPLACEMENT CHARACTER}" in text:
        warnings.warn(
            f"{file} is not UTF-8 or UTF-16 text, and was read as {encoding}. If names look wrong, save it as UTF-8.",
            stacklevel=2,
        )
    return text


class LazyList(Sequence[Any]):
    """A JSON array whose items are parsed one at a time. All of them together would take six times the file's size."""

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
    except msgspec.DecodeError:  # json accepts a number too large for a float, and the readers then explain it.
        return parse_json(bytes(part).decode())


def _read_large(data: bytes) -> dict[str, Any]:
    if not data.isascii():
        data.decode()  # This raises an error unless the file is UTF-8.
    document: dict[str, Any] = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    lazy = {key: LazyList(msgspec.json.decode(document[key], type=list[msgspec.Raw])) for key in _LAZY & set(document)}
    return {key: lazy[key] if key in lazy else _parse_part(part) for key, part in document.items()}


def read_json(file: Path) -> Any:
    """Parse a JSON file. In a large file, COCO's "annotations" come as a LazyList."""
    if file.stat().st_size > _LARGE_FILE:
        # A file that msgspec refuses, such as one in another encoding, is read or explained by the code below.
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
