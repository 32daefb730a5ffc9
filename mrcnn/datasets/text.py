"""Annotation files as text and as JSON."""

import contextlib
import json
import locale
import re
import warnings
from pathlib import Path
from typing import Any

import orjson

# Bytes. Files beyond it are not merged by hand, and go unchecked for repeated keys.
_LARGE_FILE = 2**25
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


def read_json(file: Path) -> Any:
    if file.stat().st_size > _LARGE_FILE:
        # Several times as fast. What it refuses, such as another encoding, is read or explained below.
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(file.read_bytes())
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
