"""Parse the JSON that the VGG Image Annotator (VIA) writes: version 1 and 2 exports, and version 2 projects."""

from __future__ import annotations

import json
import reprlib
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.datasets import polygons

_EXPORT_AGAIN = "In VIA 1 or 2, export the annotations as JSON again."
_LARGEST_COORDINATE = 1e9


@dataclass
class Region:
    where: str  # for messages: "region 2 of a.jpg"
    outline: np.ndarray | None  # float [V, (x, y)] in pixels; None for a point
    attributes: dict[str, tuple[str, ...]]  # the filled ones; only a checkbox has several values


@dataclass
class Entry:
    filename: str
    byte_size: int | None
    regions: list[Region]


def read_annotations(folder: Path) -> tuple[Path, list[Entry]]:
    """Find the one VIA file in a folder, and return it with an entry per image."""
    files = sorted(f for f in folder.iterdir() if f.suffix.lower() == ".json" and not f.name.startswith("."))
    if not files:
        raise FileNotFoundError(f"Expected a VIA .json file in {folder}, found none. {_EXPORT_AGAIN} Save it there.")
    found = {file: records for file in files if (records := _records(_load(file)))}
    if not found:
        raise ValueError(
            f'Expected VIA annotations, with a "filename" and "regions" for each image, in '
            f"{' or '.join(map(str, files))}; found none. COCO and VIA 3 files are not read. {_EXPORT_AGAIN}"
        )
    (file, records), *others = found.items()
    # A project saved beside its own export is no conflict.
    if any(other != records for _, other in others):
        names = ", ".join(file.name for file in found)
        raise ValueError(f"Expected one VIA file in {folder}, found several that differ: {names}. Keep only one there.")
    try:
        return file, [_entry(key, record) for key, record in records.items()]
    except ValueError as error:
        raise ValueError(f"{file}: {error}. Correct or delete it, in VIA or in the file.") from None


def _load(file: Path) -> Any:
    try:
        # From bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}. {_EXPORT_AGAIN}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Files merged by hand repeat keys, and json would keep only the last."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return merged


def _records(document: Any) -> dict[str, Any]:
    """Return the records of the images by key, or nothing if this is another kind of JSON."""
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    if isinstance(document, list):
        document = {f"number {number}": record for number, record in enumerate(document, 1)}
    if isinstance(document, dict) and any(isinstance(r, dict) and "regions" in r for r in document.values()):
        return document
    return {}


def _entry(key: str, record: Any) -> Entry:
    filename = record.get("filename") if isinstance(record, dict) else None
    if not isinstance(filename, str) or not filename.strip() or "regions" not in record:
        raise ValueError(f'the entry {key!r} should have a "filename" and "regions", but is {reprlib.repr(record)}')
    regions = record["regions"] or []
    if isinstance(regions, dict):  # VIA 1
        regions = list(regions.values())
    if not isinstance(regions, list):
        raise ValueError(f'the "regions" of {filename} should be a list, but are {reprlib.repr(regions)}')
    size = str(record.get("size"))
    return Entry(
        filename,
        int(size) or None if size.isdecimal() else None,  # VIA writes -1 or 0 when it does not know
        [_region(f"region {number} of {filename}", region) for number, region in enumerate(regions, 1)],
    )


def _region(where: str, region: Any) -> Region:
    if not isinstance(region, dict) or not isinstance(region.get("shape_attributes"), dict):
        raise ValueError(f'{where} should have "shape_attributes", but is {reprlib.repr(region)}')
    attributes = region.get("region_attributes") or {}
    if not isinstance(attributes, dict):
        raise ValueError(f'the "region_attributes" of {where} should have names, but are {reprlib.repr(attributes)}')
    filled = {_text(name): values for name, value in attributes.items() if (values := _values(value))}
    return Region(where, _outline(where, region["shape_attributes"]), filled)


def _values(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):  # a checkbox
        value = [option for option, ticked in value.items() if ticked and str(ticked).lower() != "false"]
    values = value if isinstance(value, list) else [value]
    return tuple(text for item in values if item is not None and (text := _text(item)))


def _text(value: Any) -> str:
    """VIA's text boxes keep stray spaces and newlines, which would split a class in two."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def _outline(where: str, shape: dict[str, Any]) -> np.ndarray | None:
    def numbers(key: str, ndim: int = 0) -> Any:
        try:
            values = np.array(shape[key], np.float64)
            if values.ndim == ndim and (np.abs(values) < _LARGEST_COORDINATE).all():
                return values
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        expected = "a list of numbers" if ndim else "a number"
        received = reprlib.repr(shape[key]) if key in shape else "missing"
        raise ValueError(f'the "{key}" of {where} should be {expected} in pixels, but is {received}')

    kind = _text(shape.get("name")).lower()
    if kind in ("polygon", "polyline"):
        xs, ys = numbers("all_points_x", 1), numbers("all_points_y", 1)
        if len(xs) != len(ys):
            raise ValueError(f"{where} should have as many x as y values, but has {len(xs)} and {len(ys)}")
        return np.column_stack([xs, ys])
    if kind == "rect":
        return polygons.rectangle(*map(numbers, ("x", "y", "width", "height")))
    if kind == "circle":
        return polygons.ellipse(*map(numbers, ("cx", "cy", "r", "r")))
    if kind == "ellipse":
        angle = 0.0 if shape.get("theta") is None else numbers("theta")
        return polygons.ellipse(numbers("cx"), numbers("cy"), numbers("rx"), numbers("ry"), angle)
    if kind == "point":
        return None
    raise ValueError(f"{where} should be a polygon, polyline, rect, circle or ellipse, but is {shape.get('name')!r}")
