"""Annotation files as text and as JSON."""

import json
import warnings
from pathlib import Path
from typing import Any

import charset_normalizer

# What Windows saves "ANSI" text as, around the world.
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "gb18030", "cp950", "cp932", "cp949"]


def read_text(file: Path) -> str:
    """UTF-8, UTF-16 and UTF-32 are read for certain. Anything else is a guess, which a warning names."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        fault = f"{file} is not UTF-8 or UTF-16 text (see byte {error.start})"
    guess = charset_normalizer.from_bytes(data, cp_isolation=_CODE_PAGES).best()
    if guess is None:
        raise ValueError(f"{fault}. Save it as UTF-8.")
    warnings.warn(f"{fault}, and was read as {guess.encoding}. If names look wrong, save it as UTF-8.", stacklevel=2)
    return str(guess)


def read_json(file: Path) -> Any:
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
