"""The JSON of ISAT, an editor that is built on Segment Anything. It saves one file for each photo."""

from pathlib import PureWindowsPath

import msgspec

from mrcnn.datasets.file_search import fold
from mrcnn.datasets.formats.base import AnnotationFile, FilePerPhoto
from mrcnn.datasets.formats.compound_shapes import cut_holes
from mrcnn.datasets.records import Instance, Photo, as_text, converted, coordinates, stated_size
from mrcnn.datasets.regions import Outline

_BACKGROUND = ("__background__",)


class _Info(msgspec.Struct):
    name: str = ""
    height: float | None = None
    width: float | None = None


class _Polygon(msgspec.Struct):
    category: str | int
    segmentation: list[tuple[float, float]]
    group: int | str | None = None  # shared by the pieces of one object, and 0 or blank where there is none
    layer: float | None = None
    iscrowd: bool | int = False


class _File(msgspec.Struct):
    info: _Info
    objects: list[_Polygon] = []


class Isat(FilePerPhoto):
    name, title, noun = "isat", "ISAT", "polygon"
    suffixes = (".json",)

    def recognises(self, document: AnnotationFile) -> bool:
        match document.json:
            case {"info": {"description": "ISAT"}}:
                return True
        return False

    def read_photo(self, document: AnnotationFile) -> None:
        content, stem = converted(document.json, _File, "it"), document.file.stem
        # ISAT pairs a photo with the file of its name, so the name inside is outdated if both were renamed.
        name = content.info.name if fold(PureWindowsPath(content.info.name).stem) == fold(stem) else stem
        photo = Photo(name, [], stated_size(content.info.height, content.info.width, "the image"))
        shapes = [_shape(number, polygon) for number, polygon in enumerate(content.objects, 1)]
        layers = [polygon.layer or 0 for polygon in content.objects]
        objects: dict[object, Instance] = {}
        for shape in cut_holes(photo, shapes, _BACKGROUND, self.result, layers):
            group = as_text(content.objects[shape.number - 1].group or "").lstrip("0")
            first = objects.setdefault((group, shape.label, shape.crowd) if group else shape.number, shape)
            if first is not shape:
                first.parts = [*first.parts, *shape.parts]
        photo.instances = list(objects.values())
        self.result.photos.append(photo)


def _shape(number: int, polygon: _Polygon) -> Instance:
    if not (label := as_text(polygon.category)):
        raise ValueError(f'polygon {number} should have a "category"')
    try:
        coordinates({"layer": polygon.layer or 0})
        outline = Outline([value for vertex in polygon.segmentation for value in vertex])
    except ValueError as error:
        raise ValueError(f"polygon {number} {error}") from None
    return Instance(number, label, [outline], bool(polygon.iscrowd))
