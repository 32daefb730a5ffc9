"""Reading and writing CVAT's own XML, "CVAT for images 1.1", of a job, a task or a project."""

import reprlib
from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from mrcnn.datasets import regions
from mrcnn.datasets.file_search import child, split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format, subsets_joining_train
from mrcnn.datasets.formats.compound_shapes import add_grouped, cut_holes
from mrcnn.datasets.records import Annotations, Instance, Listing, Photo, as_text, coordinates, stated_size
from mrcnn.datasets.regions import Bitmap, Box, MaskPart, Outline
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import GROUPED, Writer, class_colour, json_list, json_text, write_text
from mrcnn.io import limits

# CVAT leaves the pixels of a shape with this label out of the shapes below it.
HOLE_LABELS = ("background", "Background", "BACKGROUND")
_WITHOUT_AREA = ("points", "polyline")
_WITH_AREA = ("polygon", "box", "ellipse", "mask")
_LABEL_TYPES_WITHOUT_MASKS = (*_WITHOUT_AREA, "skeleton", "cuboid", "tag")

_PAINTED = "object(s) have holes, which a polygon cannot hold. They are masks, to correct with the brush"
EXPORT_ADVICE = 'When you are done, export "CVAT for images 1.1" with the images, since other formats lose shapes.'


class Cvat(Format):
    name, title, noun = "cvat", "CVAT for images", "shape"
    suffixes = (".xml",)
    listing = Listing.PROJECT

    def recognises(self, document: AnnotationFile) -> bool:
        return document.xml.tag == "annotations" and any(x.tag in ("meta", "image", "track") for x in document.xml)

    def read(self, document: AnnotationFile) -> None:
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
                with result.collecting_errors(file):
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
    return [name for name in dict.fromkeys(names) if name and name not in HOLE_LABELS]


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
    objects = cut_holes(photo, shapes, HOLE_LABELS, result, layers)
    add_grouped(photo, [(image[x.number - 1].get("group_id", "").lstrip("0"), x) for x in objects], result)
    return photo


def _part(element: Element) -> MaskPart:
    def numbers(*names: str) -> list[float]:
        return coordinates({name: element.get(name, "0" if name == "rotation" else None) for name in names})

    if element.tag == "polygon":
        return Outline(element.get("points", "").replace(";", ",").split(","))
    if element.tag == "box":
        return Box.between(*numbers("xtl", "ytl", "xbr", "ybr", "rotation"))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y, degrees = numbers("cx", "cy", "rx", "ry", "rotation")
        return Outline.through(regions.ellipse(x, y, radius_x, radius_y, np.radians(degrees)))
    return _mask(element.get("rle", ""), *map(int, numbers("top", "left", "height", "width")))


def _mask(text: str, top: int, left: int, height: int, width: int) -> Bitmap:
    """Decode a painted mask. Its runs go along the rows of its own box, and the first run is outside the object."""
    try:
        lengths = [int(length) for length in text.split(",")]
    except ValueError:
        raise ValueError(f"should have whole numbers as its rle, not {reprlib.repr(text)}") from None
    # CVAT's first releases with masks stated a width and a height that were one too small.
    if sum(lengths) == (height + 1) * (width + 1):
        height, width = height + 1, width + 1
    if min(lengths) < 0 or min(height, width) < 1 or sum(lengths) != height * width:
        raise ValueError(f"has run lengths that do not add up to the {width} x {height} pixels of its mask")
    if max(height, width) > limits.LONGEST_MASK_SIDE:
        raise ValueError(
            f"has a mask of {width} x {height} pixels, and the limit is {limits.LONGEST_MASK_SIDE:,} a side"
        )
    # A Bitmap's runs must not cross the end of a row. Cutting them there spares drawing the mask.
    run_bounds, row_starts = np.cumsum(lengths)[: len(lengths) // 2 * 2], np.arange(1, height) * width
    cuts = row_starts[np.searchsorted(run_bounds, row_starts, "right") % 2 == 1]
    runs = np.sort(np.concatenate([run_bounds, cuts, cuts])).reshape(-1, 2)
    runs = runs[runs[:, 1] > runs[:, 0]]
    return Bitmap(top, left, width + 1, (runs + runs[:, :1] // width).ravel())


class CvatWriter(Writer):
    reserved_names = HOLE_LABELS

    def start(self) -> None:
        self._images: list[str] = []
        self._splits: dict[str, None] = {}

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split] = None
        subset = {"subset": image.split} if image.split else {}
        height, width = map(str, image.size)
        element = Element(
            "image", {"id": str(len(self._images)), "name": image.name} | subset, width=width, height=height
        )
        for each in image.objects:
            # Data with splits goes into a project, and CVAT's importer for projects passes over masks.
            shapes = self._shapes(each, holds_masks=not image.split)
            common = {"label": self.class_of(each), "source": "manual" if each.score is None else "auto"}
            common |= {"occluded": "0", "z_order": "0"} | ({"group_id": str(each.number)} if shapes[1:] else {})
            for tag, attributes in shapes:
                SubElement(element, tag, common | attributes)
        self._images.append(_xml(element))

    def _shapes(self, each: LabelledObject, holds_masks: bool) -> list[tuple[str, dict[str, str]]]:
        if each.only_box:
            return [("box", dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, each.box), strict=True)))]
        if each.has_holes and holds_masks:
            self.notes[_PAINTED] += 1
            top, left, pixels = each.mask
            # The runs go along the rows of the mask's own box, and the first run is outside the object.
            run_bounds = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
            runs = ", ".join(map(str, np.diff(run_bounds, prepend=0, append=pixels.size)))
            frame = {"left": left, "top": top, "width": pixels.shape[1], "height": pixels.shape[0]}
            return [("mask", {"rle": runs} | {name: str(value) for name, value in frame.items()})]
        outlines = self.outlines(each)
        self.notes[GROUPED] += len(outlines) > 1
        return [("polygon", {"points": ";".join("{},{}".format(*numbers(x)) for x in own)}) for own in outlines]

    def finish(self) -> str:
        labels = [{"name": name, "color": class_colour(n), "type": "any"} for n, name in enumerate(self.classes)]
        meta, is_project = Element("meta"), "" not in self._splits
        owner = SubElement(meta, "project" if is_project else "task")
        facts = {"subsets": "\n".join(self._splits)} if is_project else {"size": str(len(self._images))}
        for tag, text in (facts if is_project else facts | {"mode": "annotation"}).items():
            SubElement(owner, tag).text = text
        listed = SubElement(owner, "labels")
        for label in labels:
            element = SubElement(listed, "label")
            for tag, text in (label | {"attributes": ""}).items():
                SubElement(element, tag).text = text
        head = '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        write_text(self.folder / "annotations.xml", f"{head}{_xml(meta)}{''.join(self._images)}</annotations>\n")
        write_text(self.folder / "labels.json", json_list(json_text(x | {"attributes": []}) for x in labels) + "\n")
        if is_project:
            return (
                'Zip annotations.xml and images/. In a CVAT project, choose Import dataset and "CVAT 1.1". '
                + EXPORT_ADVICE
            )
        return (
            "Make a CVAT task of the files in images/, with the text of labels.json as its raw labels. "
            f'Then choose Upload annotations, "CVAT 1.1" and annotations.xml. {EXPORT_ADVICE}'
        )


def _xml(element: Element) -> str:
    ElementTree.indent(element, level=1)
    return f"  {ElementTree.tostring(element, 'unicode')}\n"
