"""Reading and writing COCO's JSON.

The reader takes it as COCO, CVAT, Roboflow, Label Studio, LabelMe and VIA write it. The writer gives polygons, in the
folder layout of COCO's own download, which CVAT imports too.
"""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from mrcnn.datasets import regions
from mrcnn.datasets.box_faults import are_corners
from mrcnn.datasets.dataset import checked_points
from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format, Priority
from mrcnn.datasets.formats.compound_shapes import cut_holes
from mrcnn.datasets.formats.cvat import EXPORT_ADVICE, HOLE_LABELS
from mrcnn.datasets.records import Annotations, Instance, Photo, as_text, errors_naming, stated_size
from mrcnn.datasets.regions import CocoBox, CocoOutline, CocoRuns, Holed, MaskPart, Outline, extent_of
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import Writer, json_list, json_text, write_text
from mrcnn.io import limits
from mrcnn.io.text import LazyList
from mrcnn.keypoint_layout import KeypointLayout, make_layout
from mrcnn.structures.patches import run_lengths

_BACKGROUND_NAMES = ("_background_", "__background__", "background", "bg")
_HOLE_NAMES = ("_background_", "__background__")  # LabelMe and ISAT draw holes as shapes of these classes.
_CORNERS_MODE = 0  # Detectron2's "bbox_mode" for (x1, y1, x2, y2) in pixels

_NO_SPLIT = "default"  # CVAT's name for the subset of images that have no split


class _KeypointReader:
    """Reads the keypoints of a COCO file into one layout, which has a place for each name that any category uses."""

    def __init__(self, categories: Mapping[Any, dict[str, Any]]) -> None:
        """`categories` maps the file's category ids to their entries."""
        self._names: list[str] = []
        self._places: dict[Any, list[int]] = {}
        self._bones: list[tuple[int, int]] = []
        self._unnamed = 0
        for key, entry in categories.items():
            if isinstance(names := entry.get("keypoints"), list) and names:
                self._add_category(key, list(map(as_text, names)), entry.get("skeleton"))

    def _add_category(self, key: Any, names: list[str], skeleton: Any) -> None:
        if len({*names, *self._names}) > limits.MOST_KEYPOINTS or len(names) > limits.MOST_KEYPOINTS:
            raise ValueError(f"the categories have more keypoints than the limit of {limits.MOST_KEYPOINTS:,}")
        names = [name if names.count(name) == 1 else f"{name} {index}" for index, name in enumerate(names, 1)]
        self._names += [name for name in names if name not in self._names]
        places = self._places[key] = [self._names.index(name) for name in names]
        bones = [x for x in skeleton if isinstance(x, list) and len(x) == 2] if isinstance(skeleton, list) else []
        # COCO counts from 1, and some tools from 0.
        numbered = dict(enumerate(places, 0 if any(0 in bone for bone in bones) else 1))
        known = list(numbered)
        self._bones += [(numbered[a], numbered[b]) for a, b in bones if a in known and b in known]

    def layout(self) -> KeypointLayout | None:
        if self._names:
            return make_layout(len(self._names), self._names, skeleton=list(dict.fromkeys(self._bones)) or None)
        return KeypointLayout(self._unnamed) if self._unnamed else None

    def read(self, values: Any, category: Any) -> np.ndarray:
        """Return an object's keypoints as float32 [K, 3] in the common layout.

        Raises ValueError if they are malformed.
        """
        try:
            given = np.array(values, np.float32).reshape(-1, 3)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f'should have triples of numbers as its "keypoints", not {reprlib.repr(values)}') from None
        if len(given) > limits.MOST_KEYPOINTS:
            raise ValueError(f"has {len(given):,} keypoints, and the limit is {limits.MOST_KEYPOINTS:,}")
        if not self._names:
            self._unnamed = self._unnamed or len(given)
        places = self._places.get(category, range(self._unnamed))
        points = np.zeros((len(self._names) or self._unnamed, 3), np.float32)
        # Some tools write a row of zeros for every object.
        if given[:, 2].any():
            if len(given) != len(places):
                raise ValueError(f"has {len(given)} keypoints, and its category has {len(places)}")
            points[places] = checked_points(given)
        return points


class Coco(Format):
    name, title, noun, priority = "coco", "COCO", "annotation", Priority.COMMON
    suffixes = (".json",)

    def recognises(self, document: AnnotationFile) -> bool:
        keys = document.json.keys() if isinstance(document.json, dict) else set()
        return "images" in keys and bool({"annotations", "categories"} & keys)

    def read(self, document: AnnotationFile) -> None:
        result = self.annotations(document.file)
        _read(document.file, cast(dict[str, Any], document.json), result)
        self.found.append((split_named(document.file.stem), result))


def _read(file: Path, document: dict[str, Any], result: Annotations) -> None:
    with errors_naming(file):
        photos, categories = _photos(_entries(document, "images")), list(_entries(document, "categories"))
        names, painted, used, holes = _category_names(categories), 0, set(), set(_HOLE_NAMES)
        boxes: list[tuple[Instance, Photo]] = []  # the objects without an outline
        points = _KeypointReader({_key(entry["id"]): entry for entry in categories})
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
                # VIA writes no categories and no "category_id" when no attribute gives the class.
                if category not in names and (names or category is not None):
                    raise ValueError(f'has the "category_id" {category!r}, which is not among the "categories"')
                parts = _segmentation(entry.get("segmentation"), photo)
                if is_box := not parts:
                    parts = [_box(_bbox(entry), _attributes(entry).get("rotation"))]
            except ValueError as error:
                with result.collecting_errors(file):
                    raise ValueError(f"annotation {number} of {photo.name} {error}") from None
                continue
            used.add(category)
            crowd = entry.get("iscrowd") in (1, "1")
            if "occluded" in _attributes(entry):  # CVAT wrote it.
                crowd, painted = False, painted + crowd
                holes.update(HOLE_LABELS)
            photo.instances.append(instance := Instance(number, names.get(category), parts, crowd))
            _add_box_and_area(instance, entry)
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
    result.report_boxes()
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
    """Return an id in a form that is the same whether it is written 7, 7.0 or "7"."""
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


def _segmentation(value: Any, photo: Photo) -> list[MaskPart]:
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
    """Return the "attributes" that CVAT adds to an annotation."""
    return entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}


def _bbox(entry: dict[str, Any]) -> object:
    match entry.get("bbox"):
        case [x1, y1, x2, y2] as box if entry.get("bbox_mode") == _CORNERS_MODE and {*map(type, box)} <= {int, float}:
            return [x1, y1, x2 - x1, y2 - y1]
    return entry.get("bbox")


def _add_box_and_area(instance: Instance, entry: dict[str, Any]) -> None:
    """Copy the file's box and area to `instance`, if they are valid.

    A rotated box is not copied, since CVAT states the box from before the rotation.
    """
    box, area, furthest = cast(list[float], _bbox(entry)), entry.get("area"), limits.FURTHEST_VERTEX
    is_box = type(box) is list and len(box) == 4 and all(type(x) in (int, float) and abs(x) <= furthest for x in box)
    if box and is_box and not _attributes(entry).get("rotation"):
        instance.box = box[0], box[1], box[2], box[3]
    if isinstance(area, int | float) and 0 < area <= limits.most_pixels():
        instance.area = area


def _box(value: Any, degrees: Any) -> Outline:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f'should have a "segmentation", or four numbers as its "bbox", not {reprlib.repr(value)}')
    corners = regions.rectangle(*Outline(value).points)
    if degrees and isinstance(degrees, int | float) and abs(degrees) <= 360:
        corners = regions.rotated(corners, degrees, corners.mean(0))
    return CocoBox.through(corners)


class CocoWriter(Writer):
    any_pixels = holds_crowds = holds_keypoints = True
    reserved_names = _HOLE_NAMES

    def start(self) -> None:
        self._images, self._annotations = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        self._image_id = self._annotation_id = self._crowds = 0

    def photo_folder(self, split: str) -> Path:
        return super().photo_folder(split or _NO_SPLIT)

    def add(self, image: LabelledImage) -> None:
        self._image_id += 1
        entry = {"id": self._image_id, "file_name": image.name, "height": image.size[0], "width": image.size[1]}
        self._images[image.split].append(json_text(entry))
        for each in image.objects:
            self._annotation_id += 1
            ids = {"id": self._annotation_id, "image_id": self._image_id, "category_id": each.class_id}
            self._annotations[image.split].append(json_text(ids | self._annotation(each)))

    def _annotation(self, each: LabelledObject) -> dict[str, object]:
        x1, y1, x2, y2 = each.box
        entry: dict[str, object] = {"bbox": numbers(np.array([x1, y1, x2 - x1, y2 - y1])), "area": each.area}
        entry["iscrowd"] = int(each.crowd)
        if each.crowd:
            self._crowds += 1
            entry["segmentation"] = run_lengths(each.image_size, *each.mask)
        else:
            entry["segmentation"] = [] if each.only_box else list(map(numbers, self.outlines(each)))
        if self.layout:
            points = np.zeros((self.layout.count, 3)) if each.keypoints is None else each.keypoints
            entry |= {"keypoints": numbers(points), "num_keypoints": int(np.count_nonzero(points[:, 2]))}
        return entry if each.score is None else entry | {"score": each.score}

    def finish(self) -> str:
        points: dict[str, object] = {}
        if self.layout:
            points["keypoints"] = list(self.layout.names or map(str, range(self.layout.count)))
            points["skeleton"] = [[a + 1, b + 1] for a, b in self.layout.skeleton or ()]
        categories = [{"id": n, "name": name, "supercategory": "", **points} for n, name in enumerate(self.classes, 1)]
        for split, images in self._images.items():
            text = f'{{"info":{{}},"licenses":[],\n"categories":{json_list(map(json_text, categories))},\n'
            text += f'"images":{json_list(images)},\n"annotations":{json_list(self._annotations[split])}}}\n'
            write_text(self.folder / "annotations" / f"instances_{split or _NO_SPLIT}.json", text)
        if self._crowds or self.layout:
            return "The COCO files are in annotations/. Do not correct them in CVAT, which loses crowds and keypoints."
        return (
            'The COCO files are in annotations/. For CVAT, zip annotations/ and images/, and import "COCO 1.0". '
            + EXPORT_ADVICE
        )
