"""QuPath's GeoJSON, one file for each image, in pixels of the image at its full size."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from mrcnn.datasets.formats.base import AnnotationFile, FilePerPhoto
from mrcnn.datasets.formats.pairing import NamedLabels, NearbyImages, Plane, TalliedAnnotations, bounds_of
from mrcnn.datasets.records import Annotations, Instance, SplitAnnotations, as_text, converted
from mrcnn.datasets.regions import MaskPart, Outline, Rings

_UNCLASSIFIED = "Unclassified"
# Version 0.2 wrote the kind of object as its "id".
_OLD_KINDS = {
    "PathAnnotationObject": "annotation",
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "PathRootObject": "root",
    "TMACoreObject": "tmaCore",
    "tma_core": "tmaCore",
}
_Ring = list[Annotated[list[float], msgspec.Meta(min_length=2)]]


class _GeometryPlane(msgspec.Struct, frozen=True):
    z: int = 0
    t: int = 0


class _Geometry(msgspec.Struct):
    type: str = ""
    coordinates: object = None
    geometries: list[_Geometry] = []
    plane: _GeometryPlane = _GeometryPlane()


class _Class(msgspec.Struct, rename="camel"):
    name: str | int | None = None
    names: list[str] = []
    parent_class: _Class | None = None


class _Properties(msgspec.Struct, rename="camel"):
    object_type: str | None = None
    old_object_type: str | None = msgspec.field(default=None, name="object_type")
    classification: _Class | str | None = None
    child_objects: list[_Feature] = []


class _Feature(msgspec.Struct, rename="camel"):
    geometry: _Geometry | None
    id: object = None
    nucleus_geometry: object = None
    properties: _Properties | None = None


class _ObjectInfo(NamedTuple):
    """An object's label until `name_classes` replaces it."""

    name: str | None
    kind: str | None  # None where the file is not QuPath's own
    plane: Plane


class QuPath(FilePerPhoto):
    name, title = "qupath", "QuPath GeoJSON"
    suffixes, folders = (".geojson", ".json"), ("geojson", "geojsons")
    _nuclei = 0

    @cached_property
    def result(self) -> TalliedAnnotations:
        self.found.append(
            (None, result := TalliedAnnotations(self.name, self.source, self.root, self.noun, listing=self.listing))
        )
        return result

    @cached_property
    def _files(self) -> list[NamedLabels]:
        return []

    @cached_property
    def _tallies(self) -> dict[str, str]:
        """A summary of the shapes in each file, by the file's name."""
        return {}

    def recognises(self, document: AnnotationFile) -> bool:
        first = document.json[0] if isinstance(document.json, list) and document.json else document.json
        kind = first.get("type") if isinstance(first, dict) else None
        return document.suffix == ".geojson" or kind in ("FeatureCollection", "Feature")

    def read_photo(self, document: AnnotationFile) -> None:
        file, instances, shapes = document.file, list[Instance](), Counter[str]()
        features = [(feature, _info_of(feature)) for feature in _features(document.json)]
        # GIS libraries add a "crs" to whatever they save, so a file with QuPath's own fields is never taken for a map.
        is_foreign = not any(info.kind for _, info in features)
        a_map = ValueError(
            f"{file} is a map, in degrees or metres, and not in pixels as QuPath's GeoJSON is. "
            "Convert its coordinates to pixels of the image, or draw it as a label image."
        )
        if is_foreign and isinstance(document.json, dict) and document.json.get("crs"):
            raise a_map
        for number, (feature, info) in enumerate(features, 1):
            if info.kind == "root":
                continue
            try:
                parts, others = _parts(feature.geometry)
            except ValueError as error:
                raise ValueError(f"object {number} {error}") from None
            shapes["polygon" if parts else others[0] if others else "empty object"] += 1
            instances.append(Instance(number, info, parts))
            if parts and others:
                instances.append(Instance(f"{number} (its {others[0]}s)", info, []))
            self._nuclei += bool(feature.nucleus_geometry)
        if is_foreign and _are_in_degrees(instances):
            raise a_map
        counts = [f"{count} {shape}{'s' * (count > 1)}" for shape, count in shapes.items()]
        self._tallies[file.name] = " and ".join(counts) or "no objects"
        self._files.append(NamedLabels(file, file.stem, list(self._objects_among(instances, file.name))))

    def _objects_among(self, instances: Sequence[Instance], file: str) -> Iterator[Instance]:
        """Yield the instances that are objects. QuPath also saves the regions that it worked in, which are reported."""
        detected = [box[0] for x in instances if x.label.kind in ("detection", "cell") and (box := bounds_of(x))]
        boxes = np.array(sorted(detected)).reshape(-1, 4)
        for instance in instances:
            (name, kind, _), where = instance.label, f"{self.noun} {instance.number} of {file}"
            if name and name.endswith("*"):  # QuPath's mark for classes that are not measured
                self.result.report("not_an_object", file, f"{where} (of the ignored class {name})")
            elif kind in ("tile", "tmaCore"):
                self.result.report("not_an_object", file, f"{where} (a {'tile' if kind == 'tile' else 'TMA core'})")
            elif kind == "annotation" and not name and detected and _encloses_several(instance, boxes):
                self.result.report("not_an_object", file, f"{where} (an unclassified region around detections)")
            else:
                yield instance

    def finish(self) -> SplitAnnotations:
        if not self._files:
            return self.found
        images = NearbyImages(self.root, self.result)
        for labels in images.pair(self._files):
            photos = images.photos(labels, [instance.label.plane for instance in labels.instances])
            self.result.tallies[photos[0].name] = self._tallies[labels.path.name]
            self.result.photos += photos
        if self._nuclei:
            detail = f"{self._nuclei} cell(s) have a nucleus too, and the outline of the whole cell was taken"
            self.result.report("assumed", self.source, detail)
        return self.found

    def name_classes(self, files: list[Annotations]) -> None:
        instances = [instance for file in files for photo in file.photos for instance in photo.instances]
        unnamed = sum(not instance.label.name for instance in instances)
        if mixed := 0 < unnamed < len(instances):
            detail = f"{unnamed} object(s) without a classification are of the class {_UNCLASSIFIED!r}"
            files[0].report("assumed", files[0].source, detail)
        for instance in instances:
            instance.label = instance.label.name or (_UNCLASSIFIED if mixed else None)


def _features(content: object) -> Iterator[_Feature]:
    """Yield the features of a GeoJSON file, each followed by its children."""
    listed = content.get("features", [content]) if isinstance(content, dict) else content
    try:
        waiting = converted(listed, list[_Feature], "the list of features")[::-1]
    except RecursionError:
        raise ValueError("its objects are nested deeper than Python's limit") from None
    while waiting:
        yield (feature := waiting.pop())
        waiting += feature.properties.child_objects[::-1] if feature.properties else []


def _info_of(feature: _Feature) -> _ObjectInfo:
    properties = feature.properties or _Properties()
    kind = properties.object_type or properties.old_object_type or _OLD_KINDS.get(str(feature.id))
    each = properties.classification
    each, names = _Class(each) if isinstance(each, str) else each, list[str]()
    while each:
        names, each = (each.names or ([] if each.name is None else [str(each.name)])) + names, each.parent_class
    plane = feature.geometry.plane if feature.geometry else _GeometryPlane()
    # A derived class is named as QuPath shows it.
    name = ": ".join(filter(None, map(as_text, names))) or None
    return _ObjectInfo(name, _OLD_KINDS.get(kind or "", kind), (plane.z, plane.t))


def _parts(geometry: _Geometry | None) -> tuple[list[MaskPart], list[str]]:
    """Return a geometry's polygons, and the word "point" or "line" for each of its other pieces."""
    parts, others, waiting = list[MaskPart](), list[str](), [geometry] if geometry else []
    while waiting:
        each = waiting.pop()
        kind = each.type.lower()
        if kind in ("polygon", "multipolygon"):
            listed = [each.coordinates] if kind == "polygon" else each.coordinates
            for rings in converted(listed, list[list[_Ring]], "has an outline that"):
                outlines = [Outline([value for point in ring for value in point[:2]]) for ring in rings]
                parts += [Rings(outlines)] if len(outlines) > 1 else outlines
        elif kind in ("point", "multipoint", "linestring", "multilinestring"):
            others.append("point" if kind.endswith("point") else "line")
        elif kind == "geometrycollection":
            waiting += each.geometries
        elif kind or each.coordinates:
            raise ValueError(f"should have one of GeoJSON's geometries, not {each.type[:40]!r}")
    return parts, others


def _encloses_several(instance: Instance, boxes: np.ndarray) -> bool:
    """Return whether the box of one of its outlines holds two of `boxes`, which are sorted by x1."""
    for x1, y1, x2, y2 in bounds_of(instance):
        near = boxes[np.searchsorted(boxes[:, 0], x1) : np.searchsorted(boxes[:, 0], x2)]
        if ((near[:, 1] >= y1) & (near[:, 2] <= x2) & (near[:, 3] <= y2)).sum() > 1:
            return True
    return False


def _are_in_degrees(instances: Sequence[Instance]) -> bool:
    boxes = [box for instance in instances for box in bounds_of(instance)]
    if not boxes or any(max(-x1, x2) > 180 or max(-y1, y2) > 90 for x1, y1, x2, y2 in boxes):
        return False
    # The corner of an image has such coordinates too, but its objects are in the image and larger than a pixel.
    return statistics.median(max(x2 - x1, y2 - y1) < 1 or min(x2, y2) < 0 for x1, y1, x2, y2 in boxes) > 0.5
