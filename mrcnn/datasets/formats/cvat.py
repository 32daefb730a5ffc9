"""CVAT's own XML, "CVAT for images", of a job, a task or a project."""

import reprlib
from collections import defaultdict
from xml.etree.ElementTree import Element

import numpy as np

from mrcnn.datasets import limits, polygons
from mrcnn.datasets.format import Document, Format
from mrcnn.datasets.grouping import add_grouped, subsets_joining_train
from mrcnn.datasets.holes import cut_holes
from mrcnn.datasets.photos import child, split_named
from mrcnn.datasets.records import Annotations, Instance, Listing, Photo, as_text, coordinates, stated_size
from mrcnn.datasets.regions import Bitmap, Box, Outline, Part

# CVAT leaves the pixels of a shape with this label out of the shapes below it.
BACKGROUND = ("background", "Background", "BACKGROUND")
_WITHOUT_AREA = ("points", "polyline")
_WITH_AREA = ("polygon", "box", "ellipse", "mask")
_LABEL_TYPES_WITHOUT_MASKS = (*_WITHOUT_AREA, "skeleton", "cuboid", "tag")


class Cvat(Format):
    name, title, noun = "cvat", "CVAT for images", "shape"
    suffixes = (".xml",)
    listing = Listing.PROJECT

    def recognises(self, document: Document) -> bool:
        return document.xml.tag == "annotations" and any(x.tag in ("meta", "image", "track") for x in document.xml)

    def read(self, document: Document) -> None:
        root, file = document.xml, document.file
        if root.find("track") is not None:
            raise ValueError(
                f'{file} is in the format "CVAT for video", whose tracks are not read. '
                'Export it as "CVAT for images 1.1", with the images.'
            )
        subsets = defaultdict[str, list[Element]](list)
        for image in root.iterfind("image"):
            subsets[image.get("subset", "")].append(image)
        # Only a project names a subset for each image.
        whole = split_named(file.stem) or split_named(root.findtext("meta/*/subset") or "")
        splits = {subset: split_named(subset) if subset else whole for subset in subsets or [""]}
        joining = subsets_joining_train(splits)
        results: dict[str | None, Annotations] = {}
        for subset, split in splits.items():
            result = results.setdefault("train" if subset in joining else split, self.annotations(file))
            if subset in joining:
                result.report("assumed", file, f"the subset {subset!r} is part of train, as its name is of no split")
            for image in subsets[subset]:
                with result.surviving(file):
                    result.photos.append(_photo(image, subset, result))
        for result in results.values():
            result.image_folder = folder if (folder := child(self.root, "images")) and folder.is_dir() else self.root
            result.classes = dict(enumerate(_declared_classes(root), 1))
            result.report_boxes()
        self.found += results.items()


def _declared_classes(root: Element) -> list[str]:
    # The points of a skeleton are labels too, which have a parent.
    labels = (x for x in root.iterfind("meta/*/labels/label") if not x.findtext("parent"))
    names = (as_text(x.findtext("name") or "") for x in labels if x.findtext("type") not in _LABEL_TYPES_WITHOUT_MASKS)
    return [name for name in dict.fromkeys(names) if name and name not in BACKGROUND]


def _photo(image: Element, subset: str, result: Annotations) -> Photo:
    if not (name := image.get("name", "").strip()):
        raise ValueError(f"the image with the id {reprlib.repr(image.get('id'))} should have a name")
    # Each subset has its own folder, and may repeat the names of another.
    name = f"{subset}/{name}" if subset else name
    photo, shapes, layers = Photo(name, [], stated_size(image.get("height"), image.get("width"), name)), [], []
    for number, element in enumerate(image, 1):
        shape = Instance(number, as_text(element.get("label", "")), [])
        if element.tag not in _WITH_AREA + _WITHOUT_AREA:
            result.report("unsupported_shape", name, f"the {element.tag} {shape.label!r} of {name}")
            continue
        try:
            if not shape.label:
                raise ValueError("should have a label")
            shape.parts = [_part(element)] if element.tag in _WITH_AREA else []
            layers += coordinates({"z_order": element.get("z_order") or 0})
        except ValueError as error:
            raise ValueError(f"{result.where(photo, shape)} {error}") from None
        shapes.append(shape)
    objects = cut_holes(photo, shapes, BACKGROUND, result, layers)
    add_grouped(photo, [(image[x.number - 1].get("group_id", "").lstrip("0"), x) for x in objects], result)
    return photo


def _part(element: Element) -> Part:
    def numbers(*names: str) -> list[float]:
        return coordinates({name: element.get(name, "0" if name == "rotation" else None) for name in names})

    if element.tag == "polygon":
        return Outline(element.get("points", "").replace(";", ",").split(","))
    if element.tag == "box":
        return Box.between(*numbers("xtl", "ytl", "xbr", "ybr", "rotation"))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y, degrees = numbers("cx", "cy", "rx", "ry", "rotation")
        return Outline.through(polygons.ellipse(x, y, radius_x, radius_y, np.radians(degrees)))
    return _mask(element.get("rle", ""), *map(int, numbers("top", "left", "height", "width")))


def _mask(text: str, top: int, left: int, height: int, width: int) -> Bitmap:
    """The runs go along the rows of the mask's own frame, and the first is outside the object."""
    try:
        lengths = [int(length) for length in text.split(",")]
    except ValueError:
        raise ValueError(f"should have whole numbers as its rle, not {reprlib.repr(text)}") from None
    # The first releases with masks stated the distance from the first pixel to the last.
    if sum(lengths) == (height + 1) * (width + 1):
        height, width = height + 1, width + 1
    if min(lengths) < 0 or min(height, width) < 1 or sum(lengths) != height * width:
        raise ValueError(f"has run lengths that do not add up to the {width} x {height} pixels of its mask")
    if max(height, width) > limits.LONGEST_MASK_SIDE:
        raise ValueError(
            f"has a mask of {width} x {height} pixels, and the limit is {limits.LONGEST_MASK_SIDE:,} a side"
        )
    # A Bitmap's runs end on their own rows. Cutting them there spares drawing the mask.
    switches, row_starts = np.cumsum(lengths)[: len(lengths) // 2 * 2], np.arange(1, height) * width
    cuts = row_starts[np.searchsorted(switches, row_starts, "right") % 2 == 1]
    runs = np.sort(np.concatenate([switches, cuts, cuts])).reshape(-1, 2)
    runs = runs[runs[:, 1] > runs[:, 0]]
    return Bitmap(top, left, width + 1, (runs + runs[:, :1] // width).ravel())
