"""Reading and writing LabelMe's JSON, one file beside each photo. AnyLabeling and X-AnyLabeling write it too."""

import base64
import json
import reprlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from mrcnn.datasets import regions
from mrcnn.datasets.box_faults import BORDER_SLACK
from mrcnn.datasets.file_search import IMAGE_SUFFIXES, names_listed_in
from mrcnn.datasets.formats.base import AnnotationFile, FilePerPhoto, Priority
from mrcnn.datasets.formats.compound_shapes import cut_holes
from mrcnn.datasets.records import Annotations, Instance, Photo, SplitAnnotations, as_text, stated_size
from mrcnn.datasets.regions import Bitmap, Box, MaskPart, Outline, extent_of
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import GROUPED, Writer, write_text
from mrcnn.io.images import decode_image
from mrcnn.io.text import read_json

_IGNORED, _BACKGROUND = _NOT_OBJECTS = ("__ignore__", "_background_")
_BOXES = ("rectangle", "rotation", "oriented_rectangle")

_VERSION = "5.0.1"  # the version of LabelMe whose file layout is written


class LabelMe(FilePerPhoto):
    name, title, noun, priority = "labelme", "LabelMe", "shape", Priority.COMMON
    suffixes = (".json",)

    def recognises(self, document: AnnotationFile) -> bool:
        return isinstance(document.json, dict) and "shapes" in document.json

    def read_photo(self, document: AnnotationFile) -> None:
        content = cast(dict[str, Any], document.json)
        photo, shapes = _photo(document.file, content), content["shapes"] or []
        _add_shapes(photo, shapes, self.result)
        self.result.photos.append(photo)

    def finish(self) -> SplitAnnotations:
        if self.found:
            names = names_listed_in(self.source if self.source.is_dir() else self.source.parent, numbered=False)
            self.result.classes = dict(enumerate((name for name in names if name not in _NOT_OBJECTS), 1))
            self.result.report_boxes()
        return self.found


@dataclass(frozen=True)
class _Embedded:
    file: Path

    def __call__(self) -> np.ndarray:
        return _decode(read_json(self.file)["imageData"], f"embedded in {self.file}")


def _decode(text: Any, name: str) -> np.ndarray:
    try:
        data = base64.b64decode(text)
    except (TypeError, ValueError):
        raise OSError(f"The image {name} is not base64 text. Save the file again in LabelMe.") from None
    return decode_image(data, name)


def _photo(file: Path, document: dict[str, Any]) -> Photo:
    size = stated_size(document.get("imageHeight"), document.get("imageWidth"), "the image")
    written = str(document.get("imagePath") or file.stem)
    photo = Photo(written, [], size)
    # If the photo and its JSON were renamed together, the JSON still holds the old name.
    suffixes = (suffix for each in sorted(IMAGE_SUFFIXES) for suffix in (each, each.upper()))
    if Path(written.replace("\\", "/")).stem != file.stem:
        photo.path = next((path for suffix in suffixes if (path := file.with_suffix(suffix)).is_file()), None)
    if photo.path is None and (named := file.parent / written.replace("\\", "/")) != file and named.is_file():
        photo.path = named
    if document.get("imageData"):
        photo.name, photo.path, photo.embedded = file.name, file, _Embedded(file)
    return photo


def _add_shapes(photo: Photo, shapes: Any, result: Annotations) -> None:
    if not isinstance(shapes, list):
        raise ValueError(f'"shapes" should be a list, but is {reprlib.repr(shapes)}')
    drawn = []
    for number, shape in enumerate(shapes, 1):
        if not isinstance(shape, dict) or shape.get("label") is None or not as_text(shape["label"]):
            raise ValueError(f'shape {number} should have a "label" and "points", but is {reprlib.repr(shape)}')
        if shape.get("shape_type") == "cuboid":
            result.report("unsupported_shape", photo.name, f"the cuboid {as_text(shape['label'])!r} of {photo.name}")
            continue
        try:
            parts = _parts(shape, photo)
        except ValueError as error:
            raise ValueError(f"shape {number} {error}") from None
        instance = Instance(number, as_text(shape["label"]), parts, difficult=shape.get("difficult") is True)
        if instance.label == _IGNORED:
            result.report("ignored", photo.name, f"{result.where(photo, instance)} ({_IGNORED})")
        else:
            drawn.append(instance)
    groups = defaultdict[Hashable, list[Instance]](list)
    # LabelMe paints the shapes in their order.
    for instance in cut_holes(photo, drawn, [_BACKGROUND], result, [0] * len(drawn)):
        group = shapes[instance.number - 1].get("group_id")
        is_alone = group in (None, "") or not instance.parts
        groups[instance.number if is_alone else (instance.label, as_text(group))].append(instance)
    for first, *others in groups.values():
        if others:
            rectangles = [x for x in (first, *others) if shapes[x.number - 1].get("shape_type") == "rectangle"]
            first.parts = _without_frame([first, *others], rectangles, photo)
        photo.instances.append(first)


def _without_frame(members: list[Instance], rectangles: list[Instance], photo: Photo) -> list[MaskPart]:
    """Return the parts of a group. A single rectangle around all the other shapes is the box, and is left out."""
    parts = [part for member in members for part in member.parts]
    if len(rectangles) != 1:
        return parts
    (frame,) = rectangles[0].parts
    inner, around = [part for part in parts if part is not frame], np.array(extent_of(frame, photo.size))
    margins = (np.array([extent_of(part, photo.size) for part in inner]) - around) * [1, 1, -1, -1]
    return inner if margins.min() >= -BORDER_SLACK else parts


def _parts(shape: dict[str, Any], photo: Photo) -> list[MaskPart]:
    kind, points = shape.get("shape_type") or "polygon", shape.get("points")
    if kind in ("point", "points", "line", "linestrip"):
        return []
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise ValueError(f'should have [x, y] pairs as its "points", not {reprlib.repr(points)}')
    outline = Outline([value for point in points for value in point])
    # X-AnyLabeling stores all four corners of a rectangle, turned or not.
    if kind in _BOXES and len(points) == 4:
        return [Box.through(outline.vertices())]
    if kind == "polygon" or (kind == "quadrilateral" and len(points) == 4):
        return [outline]
    if kind == "ellipse" and len(points) == 4:  # These are the corners of the turned rectangle around it.
        corners = outline.vertices()
        (x, y), across, down = corners.mean(0), corners[1] - corners[0], corners[3] - corners[0]
        radii, angle = (np.hypot(*across) / 2, np.hypot(*down) / 2), np.arctan2(across[1], across[0])
        return [Outline.through(regions.ellipse(x, y, *radii, angle))]
    if kind not in ("rectangle", "circle", "mask") or len(points) != 2:
        raise ValueError(f"should be a polygon, or a rectangle, circle or mask of two points, not this {kind!r}")
    first, second = outline.vertices()
    if kind == "mask":
        patch = _decode(shape.get("mask"), f"of a mask in {photo.name}").max(2) > 0
        return [Bitmap.of(patch, int(first[1]), int(first[0]))]
    if kind == "circle":
        radius = float(np.hypot(*(second - first)))
        return [Outline.through(regions.ellipse(first[0], first[1], radius, radius))]
    return [Box.through(regions.rectangle(*first, *(second - first)))]


class LabelMeWriter(Writer):
    reserved_names = _NOT_OBJECTS

    def start(self) -> None:
        self._splits: dict[str, None] = {}

    def photo_folder(self, split: str) -> Path:
        return self.folder / split

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split] = None
        document: dict[str, object] = {
            "version": _VERSION,
            "flags": {},
            "shapes": [shape for each in image.objects for shape in self._shapes(each)],
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        write_text(self.photo_folder(image.split) / f"{image.stem}.json", json.dumps(document, indent=2) + "\n")

    def _shapes(self, each: LabelledObject) -> list[dict[str, object]]:
        outlines = [np.reshape(each.box, (2, 2))] if each.only_box else self.outlines(each)
        self.notes[GROUPED] += len(outlines) > 1
        return [
            {
                "label": self.class_of(each),
                "points": list(map(numbers, outline)),
                "group_id": each.number if len(outlines) > 1 else None,
                "description": "" if each.score is None else f"score {each.score:.2f}",
                "shape_type": "rectangle" if each.only_box else "polygon",
                "flags": {},
            }
            for outline in outlines
        ]

    def finish(self) -> str:
        for split in self._splits:
            write_text(self.photo_folder(split) / "labels.txt", "".join(f"{name}\n" for name in self.classes))
        where = "that folder" if "" in self._splits else "a split's folder"
        return f"In {where}, run `labelme . --labels labels.txt`. It saves your corrections in place."
