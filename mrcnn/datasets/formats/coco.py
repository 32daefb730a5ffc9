"""COCO's JSON, as COCO, CVAT, Roboflow, Label Studio, LabelMe and VIA write it."""

import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from mrcnn.datasets import limits, polygons
from mrcnn.datasets.box_faults import are_corners
from mrcnn.datasets.coco_keypoints import PointReader
from mrcnn.datasets.format import Document, Format, Rank
from mrcnn.datasets.formats import cvat
from mrcnn.datasets.holes import cut_holes
from mrcnn.datasets.photos import split_named
from mrcnn.datasets.records import Annotations, Instance, Photo, as_text, blaming, stated_size
from mrcnn.datasets.regions import CocoOutline, CocoRuns, Holed, Outline, Part, extent_of
from mrcnn.datasets.text import LazyList

_BACKGROUND_NAMES = ("_background_", "__background__", "background", "bg")
HOLE_NAMES = ("_background_", "__background__")  # LabelMe and ISAT draw holes as shapes of these classes.
_CORNERS_MODE = 0  # Detectron2's "bbox_mode" for (x1, y1, x2, y2) in pixels


class Coco(Format):
    name, title, noun, rank = "coco", "COCO", "annotation", Rank.COMMON
    suffixes = (".json",)

    def recognises(self, document: Document) -> bool:
        keys = document.json.keys() if isinstance(document.json, dict) else set()
        return "images" in keys and bool({"annotations", "categories"} & keys)

    def read(self, document: Document) -> None:
        result = self.annotations(document.file)
        _read(document.file, cast(dict[str, Any], document.json), result)
        self.found.append((split_named(document.file.stem), result))


def _read(file: Path, document: dict[str, Any], result: Annotations) -> None:
    with blaming(file):
        photos, categories = _photos(_entries(document, "images")), list(_entries(document, "categories"))
        names, painted, used, holes = _category_names(categories), 0, set(), set(HOLE_NAMES)
        boxes: list[tuple[Instance, Photo]] = []  # the objects without an outline
        points = PointReader({_key(entry["id"]): entry for entry in categories})
        for position, entry in enumerate(_entries(document, "annotations"), 1):
            number, category = entry.get("id", position), _key(entry.get("category_id"))
            if "segments_info" in entry:
                raise ValueError(
                    f"{file} is in COCO's panoptic format, which is not read. Export COCO's instances instead."
                )
            if (photo := photos.get(_key(entry.get("image_id")))) is None:
                result.report("orphan", file, f"annotation {number} for image {reprlib.repr(entry.get('image_id'))}")
                continue
            try:
                # VIA writes neither when no attribute gives the class.
                if category not in names and (names or category is not None):
                    raise ValueError(f'has the "category_id" {category!r}, which is not among the "categories"')
                parts = _segmentation(entry.get("segmentation"), photo)
                if is_box := not parts:
                    parts = [_box(_bbox(entry), _attributes(entry).get("rotation"))]
            except ValueError as error:
                with result.surviving(file):
                    raise ValueError(f"annotation {number} of {photo.name} {error}") from None
                continue
            used.add(category)
            crowd = entry.get("iscrowd") in (1, "1")
            if "occluded" in _attributes(entry):  # CVAT wrote it.
                crowd, painted = False, painted + crowd
                holes.update(cvat.BACKGROUND)
            photo.instances.append(instance := Instance(number, names.get(category), parts, crowd))
            _add_stated(instance, entry)
            boxes += [(instance, photo)] if is_box else []
            if type(entry.get("score")) in (int, float):
                instance.score = entry["score"]
            if entry.get("keypoints"):
                try:
                    instance.keypoints = points.read(entry["keypoints"], category)
                except ValueError as error:
                    result.report("bad_keypoints", file, f"{result.where(photo, instance)} {error}")
    if painted:
        result.report("assumed", file, f"CVAT marks every painted mask as a crowd, so {painted} were read as objects")
    result.photos = list({id(photo): photo for photo in photos.values()}.values())
    _refuse_corners(file, boxes, result)
    result.report_boxes(len(boxes))
    holes &= {names.get(category) for category in used}
    for photo in result.photos if holes else ():
        photo.instances = cut_holes(photo, photo.instances, holes, result, None)
        for instance in photo.instances:
            instance.area = None if any(isinstance(part, Holed) for part in instance.parts) else instance.area
    result.keypoint_layout = points.layout()
    # Roboflow lists the group of all classes as a class, and others list the background.
    groups = {as_text(entry.get("supercategory")) for entry in categories if _key(entry["id"]) != 0}
    placeholder = 0 in names and 0 not in used and (names[0] in groups or names[0].lower() in _BACKGROUND_NAMES)
    keys = sorted(names) if all(type(key) is int for key in names) else names
    result.classes = {key: names[key] for key in keys if (key != 0 or not placeholder) and names[key] not in holes}


def _refuse_corners(file: Path, boxes: list[tuple[Instance, Photo]], result: Annotations) -> None:
    stated = [(x.box, extent_of(x.parts[0], photo.size), photo.size) for x, photo in boxes if x.box and photo.size]
    if are_corners(stated):
        result.report(
            "malformed",
            file,
            f'{file}: each "bbox" fits its image as two corners, and many reach far past the border as COCO\'s '
            "[x, y, width, height]. Write the width and the height in place of the second corner.",
        )


def _entries(document: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    entries = document.get(name) or []
    if not isinstance(entries, list | LazyList):
        raise ValueError(f'"{name}" should be a list of objects, but is {reprlib.repr(entries)}')
    for entry in filter(None, entries):
        if not isinstance(entry, dict):
            raise ValueError(f'"{name}" should be a list of objects, but holds {reprlib.repr(entry)}')
        yield entry


def _key(value: Any) -> Any:
    """An id, the same whether it is written 7, 7.0 or "7"."""
    if value is None or type(value) is int:
        return value
    text = as_text(value)
    return int(text) if text.isdecimal() and text == str(int(text)) else text


def _photos(entries: Iterable[dict[str, Any]]) -> dict[Any, Photo]:
    photos: dict[Any, Photo] = {}
    for entry in entries:
        name, key = entry.get("file_name") or entry.get("coco_url"), _key(entry.get("id"))
        if not isinstance(name, str) or key is None:
            raise ValueError(f'each image should have an "id" and a "file_name", but one is {reprlib.repr(entry)}')
        photo = photos.setdefault(key, Photo(name, [], stated_size(entry.get("height"), entry.get("width"), name)))
        photo.source_path, photo.number = entry.get("source_path"), key if type(key) is int else None
        if photo.name != name:
            raise ValueError(f"the images {photo.name} and {name} both have the id {key!r}")
    return photos


def _category_names(entries: list[dict[str, Any]]) -> dict[Any, str]:
    names: dict[Any, str] = {}
    for entry in entries:
        if (key := _key(entry.get("id"))) is None:
            raise ValueError(f'each category should have an "id", but one is {reprlib.repr(entry)}')
        name = as_text(key if entry.get("name") in (None, "") else entry["name"])
        if names.setdefault(key, name) != name:
            raise ValueError(f"the categories {names[key]!r} and {name!r} both have the id {key!r}")
    return names


def _segmentation(value: Any, photo: Photo) -> list[Part]:
    if not value:
        return []
    if isinstance(value, dict):
        return [_runs(value, photo)]
    if not isinstance(value, list):
        raise ValueError(f'should have polygons or run lengths as its "segmentation", not {reprlib.repr(value)}')
    # VIA writes its one polygon without the outer list.
    if not isinstance(value[0], (list, dict)):
        return [CocoOutline(value)]
    return [_runs(part, photo) if isinstance(part, dict) else CocoOutline(part) for part in value if part]


def _runs(value: dict[str, Any], photo: Photo) -> CocoRuns:
    counts, size = value.get("counts"), value.get("size")
    if isinstance(counts, list) and all(type(count) in (int, float) and abs(count) < 2**32 for count in counts):
        runs = CocoRuns(np.array(counts, np.int64))
    elif isinstance(counts, str):
        runs = CocoRuns(counts.encode(errors="replace"))
    else:
        raise ValueError(f'should have numbers or text as its "counts", not {reprlib.repr(counts)}')
    if not isinstance(size, list) or len(size) != 2 or not (size := stated_size(size[0], size[1], "its mask")):
        raise ValueError(f'should have [height, width] as its "size", not {reprlib.repr(value.get("size"))}')
    photo.size = photo.size or size
    if size != photo.size:
        raise ValueError(f"has a mask of height and width {size}, but the image is listed with {photo.size}")
    lengths = runs.lengths()
    if lengths.sum() != size[0] * size[1] or lengths.min() < 0:
        raise ValueError(f"has run lengths that do not add up to the {size[1]} x {size[0]} pixels of its mask")
    return runs


def _attributes(entry: dict[str, Any]) -> dict[str, Any]:
    """CVAT's own additions."""
    return entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}


def _bbox(entry: dict[str, Any]) -> object:
    match entry.get("bbox"):
        case [x1, y1, x2, y2] as box if entry.get("bbox_mode") == _CORNERS_MODE and {*map(type, box)} <= {int, float}:
            return [x1, y1, x2 - x1, y2 - y1]
    return entry.get("bbox")


def _add_stated(instance: Instance, entry: dict[str, Any]) -> None:
    """The file's own box and area, where they are sound. CVAT's box is the one from before its rotation."""
    box, area, furthest = cast(list[float], _bbox(entry)), entry.get("area"), limits.FURTHEST_VERTEX
    is_box = type(box) is list and len(box) == 4 and all(type(x) in (int, float) and abs(x) <= furthest for x in box)
    if box and is_box and not _attributes(entry).get("rotation"):
        instance.box = box[0], box[1], box[2], box[3]
    if isinstance(area, int | float) and 0 < area <= limits.most_pixels():
        instance.area = area


def _box(value: Any, degrees: Any) -> Outline:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f'should have a "segmentation", or four numbers as its "bbox", not {reprlib.repr(value)}')
    corners = polygons.rectangle(*Outline(value).points)
    if degrees and isinstance(degrees, int | float) and abs(degrees) <= 360:
        corners = polygons.rotated(corners, degrees, corners.mean(0))
    return CocoOutline.through(corners)
