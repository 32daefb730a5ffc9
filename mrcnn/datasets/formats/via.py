"""Reading the VGG Image Annotator's (VIA's) exports and projects, and writing a project of VIA 2.

The reader takes JSON and CSV, from VIA's versions 1 and 2.
"""

import csv
import io
import reprlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format, Priority
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Instance, Listing, Photo, argument, as_text, errors_naming
from mrcnn.datasets.regions import Box, Outline, ellipse, rectangle
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import Writer, json_text, write_text
from mrcnn.io import limits
from mrcnn.io.text import parse_json, read_text

_ARGUMENT = argument("class_attribute")
_SHAPE_COLUMN = "region_shape_attributes"
# VIA's demo project, from which many people start, fills in these values on every region.
_STOCK = {"name": {"not_defined"}, "type": {"unknown"}, "image_quality": {"good", "frontal", "good_illumination"}}

_PROJECT, _ATTRIBUTE = "via_project.json", "class"


class Via(Format):
    name, title, noun, priority = "via", "VIA", "region", Priority.COMMON
    suffixes = (".json", ".csv")
    options_used = ("class_attribute",)
    listing = Listing.PROJECT

    def recognises(self, document: AnnotationFile) -> bool:
        if document.suffix == ".csv":
            return _SHAPE_COLUMN.encode() in document.start[:8192].lower()
        return bool(_records(document.json))

    def read(self, document: AnnotationFile) -> None:
        """Read one file. Each label is a dict of the region's attributes, until `name_classes` chooses one of them."""
        file, result = document.file, self.annotations(document.file)
        result.is_original = True
        records: dict[str, Any] = {}
        with result.collecting_errors(file):
            records = _read_csv(file) if document.suffix == ".csv" else _records(document.json)
        for key, record in records.items():
            with result.collecting_errors(file):
                result.photos += [_photo(key, record)] if record else []
        result.report_boxes()
        self.found.append((split_named(file.stem), result))

    def name_classes(self, files: list[Annotations]) -> None:
        _name_classes(self.source, files, self.options.class_attribute)


def _read_csv(file: Path) -> dict[str, Any]:
    """Return the records that the same annotations would have as JSON."""
    text = read_text(file)
    # A spreadsheet may have added lines above the header, and changed the delimiter.
    column = max(text[:8192].lower().find(_SHAPE_COLUMN), 0)
    start = max(text.rfind("\n", 0, column), text.rfind("\r", 0, column)) + 1
    csv.field_size_limit(max(csv.field_size_limit(), 40 * limits.MOST_VERTICES))
    delimiter = max(",;\t|", key=text[start:column].count)
    rows = csv.reader(io.StringIO(text[start:], newline=""), delimiter=delimiter, skipinitialspace=True)
    header, records = [name.strip(" #").lower() for name in next(rows)], dict[str, Any]()
    with errors_naming(file):
        try:
            for values in rows:
                row = dict(zip(header, map(str.strip, values), strict=False))
                if not any(row.values()) or row.get(_SHAPE_COLUMN, "").lower() == _SHAPE_COLUMN:
                    continue
                name, size = row["filename"], row.get("file_size")
                record = records.setdefault(f"{name}{size}", {"filename": name, "size": size, "regions": []})
                shape, attributes = (parse_json(row[key] or "{}") for key in (_SHAPE_COLUMN, "region_attributes"))
                if shape:
                    record["regions"].append({"shape_attributes": shape, "region_attributes": attributes})
        except (KeyError, ValueError, csv.Error) as error:
            cause = f"has no column {error}" if isinstance(error, KeyError) else f"is not as VIA writes it ({error})"
            raise ValueError(f"line {rows.line_num + text.count(chr(10), 0, start)} {cause}") from None
    return records


def _records(document: Any) -> dict[str, Any]:
    """Return the records of the images by key, or nothing if this is another kind of JSON."""
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    if isinstance(document, list):
        document = {f"number {number}": record for number, record in enumerate(document, 1)}
    if isinstance(document, dict) and any(isinstance(r, dict) and "regions" in r for r in document.values()):
        return document
    return {}


def _photo(key: str, record: Any) -> Photo:
    filename = record.get("filename") if isinstance(record, dict) else None
    if not isinstance(filename, str) or not filename.strip() or "regions" not in record:
        raise ValueError(f'the entry {key!r} should have a "filename" and "regions", but is {reprlib.repr(record)}')
    regions = record["regions"] or []
    if isinstance(regions, dict):  # VIA 1
        regions = list(regions.values())
    if not isinstance(regions, list):
        raise ValueError(f'the "regions" of {filename} should be a list, but are {reprlib.repr(regions)}')
    size = str(record.get("size"))
    instances = [_instance(number, filename, region) for number, region in enumerate(regions, 1) if region]
    # VIA writes -1 or 0 when it does not know the size.
    return Photo(filename, instances, byte_size=int(size) or None if size.isdecimal() else None)


def _instance(number: int, filename: str, region: Any) -> Instance:
    where = f"region {number} of {filename}"
    if not isinstance(region, dict) or not isinstance(region.get("shape_attributes"), dict):
        raise ValueError(f'{where} should have "shape_attributes", but is {reprlib.repr(region)}')
    attributes = region.get("region_attributes") or {}
    if not isinstance(attributes, dict):
        raise ValueError(f'the "region_attributes" of {where} should have names, but are {reprlib.repr(attributes)}')
    filled = {as_text(name): values for name, value in attributes.items() if (values := _values(value))}
    vertices = _outline(where, region["shape_attributes"])
    kind = Box if as_text(region["shape_attributes"].get("name")).lower() == "rect" else Outline
    try:
        return Instance(number, filled, [] if vertices is None else [kind.through(vertices)])
    except ValueError as error:
        raise ValueError(f"{where} {error}") from None


def _values(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):  # a checkbox
        value = [option for option, ticked in value.items() if ticked and str(ticked).lower() != "false"]
    values = value if isinstance(value, list) else [value]
    return tuple(text for item in values if item is not None and (text := as_text(item)))


def _outline(where: str, shape: dict[str, Any]) -> np.ndarray | None:
    def numbers(key: str, ndim: int = 0) -> Any:
        try:
            values = np.array(shape[key], np.float64)
            if values.ndim == ndim and np.isfinite(values).all():
                return values
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        expected = "a list of numbers" if ndim else "a number"
        received = reprlib.repr(shape[key]) if key in shape else "missing"
        raise ValueError(f'the "{key}" of {where} should be {expected} in pixels, but is {received}')

    kind = as_text(shape.get("name")).lower()
    if kind in ("polygon", "polyline"):
        xs, ys = numbers("all_points_x", 1), numbers("all_points_y", 1)
        if len(xs) != len(ys):
            raise ValueError(f"{where} should have as many x as y values, but has {len(xs)} and {len(ys)}")
        return np.column_stack([xs, ys])
    if kind == "rect":
        return rectangle(*map(numbers, ("x", "y", "width", "height")))
    if kind == "circle":
        return ellipse(*map(numbers, ("cx", "cy", "r", "r")))
    if kind == "ellipse":
        angle = 0.0 if shape.get("theta") is None else numbers("theta")
        return ellipse(numbers("cx"), numbers("cy"), numbers("rx"), numbers("ry"), angle)
    if kind == "point":
        return None
    raise ValueError(f"{where} should be a polygon, polyline, rect, circle or ellipse, but is {shape.get('name')!r}")


def _name_classes(root: Path, files: Sequence[Annotations], asked: str | None) -> None:
    """Replace every label by the value of one attribute, the same in all `files`, or by None."""
    attribute = _choose_attribute(root, files, asked)
    for file in files:
        unclear = []
        for photo in file.photos:
            for instance in photo.instances:
                values = (None,) if attribute is None else instance.label.get(attribute, ())
                if len(values) == 1:
                    instance.label = values[0]
                else:
                    unclear.append(f"{file.where(photo, instance)} has {' and '.join(map(str, values)) or 'none'}")
        if unclear:
            raise ValueError(
                f"{file.source}: expected one class in the attribute {attribute!r} of every region, but "
                f'{some(unclear)}. Set it in VIA, or give {_ARGUMENT} another attribute, or "" for a single class.'
            )


def _choose_attribute(root: Path, files: Sequence[Annotations], asked: str | None) -> str | None:
    """Return the attribute that names the classes, or None when there is a single class."""
    if asked == "":
        return None
    instances = [instance for file in files for photo in file.photos for instance in photo.instances]
    names = sorted({name for instance in instances for name in instance.label})
    if asked in names:
        return asked
    columns = {name: [instance.label.get(name, ()) for instance in instances] for name in names}
    # Attributes that agree on every region leave nothing to choose.
    if asked is None and all(column == columns[names[0]] for column in columns.values()):
        return names[0] if names else None
    varying = [name for name, column in columns.items() if len(set(column)) > 1]
    candidates = varying or [name for name in names if not set(columns[name][0]) <= _STOCK.get(name, set())]
    if asked is None and len(candidates) <= 1 and all(all(columns[name]) for name in candidates):
        reason = "varies" if varying else "differs from VIA's stock values"
        taken = f"the class is {candidates[0]!r}, the only attribute that" if candidates else "no attribute"
        files[0].report("assumed", files[0].source, f"{taken} {reason}; see {_ARGUMENT}")
        return candidates[0] if candidates else None
    values = {name: sorted({value for values in column for value in values}) for name, column in columns.items()}
    choices = "; ".join(f"{name!r} ({some(values[name], 3)})" for name in names[:20])
    if asked is None:
        raise ValueError(
            f"Several region attributes in {root} could be the class: {choices}. Name one with {_ARGUMENT}."
        )
    raise ValueError(
        f"No region in {root} has a value for {asked!r}. The attributes filled in are: {choices or 'none'}. "
        f'Give {_ARGUMENT} one of them, or "" for a single class.'
    )


class ViaWriter(Writer):
    def start(self) -> None:
        self._records = defaultdict[str, dict[str, str]](dict)

    def photo_folder(self, split: str) -> Path:
        return self.folder / split

    def add(self, image: LabelledImage) -> None:
        size = (self.photo_folder(image.split) / image.name).stat().st_size
        regions = [
            {"shape_attributes": self._shape(each), "region_attributes": {_ATTRIBUTE: self.class_of(each)}}
            for each in image.objects
        ]
        record = {"filename": image.name, "size": size, "regions": regions, "file_attributes": {}}
        # VIA matches a photo that the user adds by this key.
        self._records[image.split][f"{image.name}{size}"] = json_text(record)

    def _shape(self, each: LabelledObject) -> dict[str, object]:
        if each.only_box:
            x1, y1, x2, y2 = each.box
            return {"name": "rect", "x": x1, "y": y1, "width": round(x2 - x1, 2), "height": round(y2 - y1, 2)}
        xs, ys = map(numbers, self.outline(each).T)
        return {"name": "polygon", "all_points_x": xs, "all_points_y": ys}

    def finish(self) -> str:
        options = dict.fromkeys(self.classes, "")
        # A region that the user draws gets the class by itself, if there is only one.
        default = dict.fromkeys(self.classes, True) if len(self.classes) == 1 else {}
        attribute = {"type": "dropdown", "description": "", "options": options, "default_options": default}
        for split, records in self._records.items():
            project = {
                "_via_settings": {
                    "ui": {"image": {"region_label": _ATTRIBUTE, "region_color": _ATTRIBUTE}},
                    "core": {"filepath": {}, "default_filepath": f"{(self.destination / split).as_uri()}/"},
                    "project": {"name": Path(_PROJECT).stem},
                },
                "_via_attributes": {"region": {_ATTRIBUTE: attribute}, "file": {}},
                "_via_data_format_version": "2.0.10",
                "_via_image_id_list": list(records),
            }
            entries = ",\n".join(f"{json_text(key)}:{record}" for key, record in records.items())
            text = f'{json_text(project)[:-1]},\n"_via_img_metadata":{{\n{entries}\n}}}}\n'
            write_text(self.photo_folder(split) / _PROJECT, text)
        return f"In a downloaded copy of VIA 2, choose Project > Load and open {_PROJECT}. Save the project over it."
