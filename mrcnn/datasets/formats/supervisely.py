"""Supervisely's image projects.

A project has meta.json and a folder for each dataset, which holds ann/, img/, and datasets/ for nested datasets. A
coordinate is the index of a pixel, and a shape includes the pixels on its outline.
"""

import base64
import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import cv2
import msgspec
import numpy as np

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, child, contents, subfolders, with_suffix
from mrcnn.datasets.formats.base import AnnotationFile, FilePerPhoto, results_for_folders
from mrcnn.datasets.formats.compound_shapes import add_grouped
from mrcnn.datasets.formats.label_pictures import PNG_SIGNATURE, opaque_pixels
from mrcnn.datasets.records import (
    Instance,
    Listing,
    Photo,
    SplitAnnotations,
    as_text,
    converted,
    coordinates,
    errors_naming,
    stated_size,
)
from mrcnn.datasets.regions import Bitmap, Box, MaskPart, Outline

_WITHOUT_AREA = ("point", "line")
_WITH_AREA = ("polygon", "multipolygon", "rectangle", "oriented_bbox", "bitmap", "alpha_mask")
_SUFFIXES = sorted(IMAGE_SUFFIXES)
_Point = tuple[float, float]


class _Class(msgspec.Struct):
    title: str
    shape: str = "any"


class _Meta(msgspec.Struct, rename="camel"):
    classes: list[_Class] = []
    project_type: str | None = None


class _Polygon(msgspec.Struct):
    exterior: list[_Point]
    interior: list[list[_Point]] = []


class _Picture(msgspec.Struct):
    data: str
    origin: _Point


class _Object(msgspec.Struct, rename="camel"):
    class_title: str
    geometry_type: str | None = None  # older projects have it only in meta.json
    instance: str | None = None  # shared by the shapes that are bound into one object
    points: object = None
    parts: object = None
    bitmap: _Picture | None = None
    angle: float | None = None


class _Size(msgspec.Struct):
    height: float
    width: float


class _File(msgspec.Struct):
    size: _Size
    objects: list[_Object]
    tags: list[object] | None = None


class Supervisely(FilePerPhoto):
    name, title = "supervisely", "Supervisely"
    suffixes, folders = (".json",), ("ann",)
    listing = Listing.PROJECT

    def read_declared(self) -> SplitAnnotations:
        """Read a whole project at once, since the folder search would stop at the first dataset that it finds."""
        meta = child(self.root, "meta.json")
        if not meta or self.source not in (self.root, meta) or b'"classes"' not in AnnotationFile(meta).start:
            return []
        folders = {"/".join(x.parent.relative_to(self.root).parts): x for x in _annotation_folders(self.root)}
        if folders and (kind := self._meta.project_type or "images") != "images":
            raise _not_of_images(meta, kind)
        files = {name: own for name, x in folders.items() if (own := with_suffix(contents(x), ".json"))}
        for result, own in results_for_folders(self, files):
            self.result = result
            for file in filter(Path.is_file, own):
                self.read(AnnotationFile(file))
        return self.finish()

    def recognises(self, document: AnnotationFile) -> bool:
        return isinstance(document.json, dict) and "size" in document.json and "objects" in document.json

    @cached_property
    def _meta(self) -> _Meta:
        """The meta.json of the project that `root` is, or lies in."""
        folder = self.root
        while not child(folder, "meta.json") and folder.parent.name.lower() == "datasets":
            folder = folder.parent.parent
        file = child(folder, "meta.json") or child(folder.parent, "meta.json")
        if file is None or b'"classes"' not in (document := AnnotationFile(file)).start:
            return _Meta()
        with errors_naming(file):
            return converted(document.json, _Meta, "it")

    @cached_property
    def _shapes(self) -> dict[str, str]:
        """The kind of shape of each declared class."""
        return {as_text(each.title): each.shape for each in self._meta.classes}

    @cached_property
    def _has_photos(self) -> dict[Path, bool]:
        return {}

    def read_photo(self, document: AnnotationFile) -> None:
        file, result = document.file, self.result
        if isinstance(document.json, dict) and "frames" in document.json:
            raise _not_of_images(file, "videos")
        content, dataset = converted(document.json, _File, "it"), file.parent.parent
        name = "/".join([*dataset.parts[len(self.root.parts) :], file.stem])
        if not (size := stated_size(content.size.height, content.size.width, "the image")):
            raise ValueError('"size" should be that of the image, not 0')
        photo, shapes = Photo(name, [], size), []
        if folder := child(dataset, "img"):
            # Older projects have a.json for a.jpg, and newer ones a.jpg.json.
            photo.path = child(folder, file.stem) or child(folder, *(file.stem + suffix for suffix in _SUFFIXES))
            if folder not in self._has_photos:
                self._has_photos[folder] = folder.is_dir() and bool(contents(folder))
            # A file of that name in another dataset is not the photo.
            if photo.path is None and self._has_photos[folder]:
                result.report("missing", name)
                return
        if content.tags:
            result.report("unsupported_shape", name, f"the {len(content.tags)} tag(s) of {name}")
        for number, entry in enumerate(content.objects, 1):
            shape = Instance(number, as_text(entry.class_title), [])
            kind = entry.geometry_type or ("bitmap" if entry.bitmap else self._shapes.get(shape.label))
            if not shape.label or kind in (None, "any"):
                raise ValueError(f'object {number} should have a "classTitle" and a "geometryType"')
            if kind not in _WITH_AREA + _WITHOUT_AREA:
                result.report("unsupported_shape", name, f"the {kind} {shape.label!r} of {name}")
                continue
            try:
                shape.parts = _parts(entry, kind, size[0] * size[1]) if kind in _WITH_AREA else []
            except ValueError as error:
                raise ValueError(f"object {number} {error}") from None
            if kind == "alpha_mask":
                result.report("assumed", name, f"the alpha mask {number} of {name} covers all that is not transparent")
            shapes.append((entry.instance, shape))
        add_grouped(photo, shapes, result)
        result.photos.append(photo)

    def finish(self) -> SplitAnnotations:
        for _, result in self.found:
            names = (name for name, shape in self._shapes.items() if name and shape in (*_WITH_AREA, "any"))
            result.classes = dict(enumerate(names, 1))
            result.report_boxes()
        return self.found


def _not_of_images(file: Path, kind: str) -> ValueError:
    return ValueError(
        f"{file} is of a Supervisely project of {kind:.40}, which is not read. "
        "Convert it to a project of images in Supervisely, and download that."
    )


def _annotation_folders(project: Path) -> Iterator[Path]:
    waiting, seen = subfolders(project), set()
    for dataset in waiting:
        if (real := dataset.resolve()) in seen:  # links can make a circle
            continue
        seen.add(real)
        if (own := child(dataset, "ann")) and own.is_dir():
            yield own
        if (nested := child(dataset, "datasets")) and nested.is_dir():
            waiting += subfolders(nested)


class _Filled(Outline):
    """A polygon less its holes, covering exactly the pixels that Supervisely gives it. Both draw with OpenCV."""

    __slots__ = ("holes",)

    def __init__(self, polygon: _Polygon) -> None:
        super().__init__(_flat(polygon.exterior))
        self.holes = [Outline(_flat(hole)) for hole in polygon.interior if hole]

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        x1, y1, x2, y2 = map(math.floor, self.bounds)
        left, top = max(x1, 0), max(y1, 0)
        canvas = np.zeros((max(min(y2 + 1, height) - top, 0), max(min(x2 + 1, width) - left, 0)), np.uint8)
        if not canvas.size or len(self.points) < 6:
            return np.zeros(0, np.int64)
        for value, outlines in ((1, [self]), (0, self.holes)):
            cv2.fillPoly(canvas, [(np.floor(x.vertices()) - (left, top)).astype(np.int32) for x in outlines], [value])
        return Bitmap.of(canvas.view(bool), top, left).run_bounds(height, width)


def _flat(points: Sequence[_Point]) -> list[float]:
    return [value for point in points for value in point]


def _parts(entry: _Object, kind: str, pixels: int) -> list[MaskPart]:
    if kind == "polygon":
        return [_Filled(converted(entry.points, _Polygon, 'has a "points" that'))]
    if kind == "multipolygon":
        return [_Filled(each) for each in converted(entry.parts, list[_Polygon], 'has a "parts" that')]
    if kind in ("rectangle", "oriented_bbox"):
        corners = entry.points.get("exterior") if isinstance(entry.points, dict) else entry.points
        bounds = Outline(_flat(converted(corners, tuple[_Point, _Point], "has a pair of corners that"))).bounds
        (x1, y1, x2, y2), (radians,) = map(math.floor, bounds), coordinates({"angle": entry.angle or 0})
        return [Box.between(x1, y1, x2 + 1, y2 + 1, math.degrees(radians))]
    if entry.bitmap is None:
        raise ValueError('should have a "bitmap"')
    left, top = map(math.floor, coordinates(dict(zip(("origin's x", "origin's y"), entry.bitmap.origin, strict=True))))
    try:
        data = base64.b64decode(entry.bitmap.data)
        # No valid mask of this photo is longer than this limit. A PNG that the limit cuts off is refused below.
        data = data if data.startswith(PNG_SIGNATURE) else zlib.decompressobj().decompress(data, 8 * pixels + 2**16)
    except (ValueError, zlib.error):
        raise ValueError('should have a compressed PNG in base64 as its "data"') from None
    # A mask may reach past the border.
    return [Bitmap.of(opaque_pixels(data, 4 * pixels), top, left)]
