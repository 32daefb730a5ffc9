"""Pascal VOC's XML, one file for each photo, with masks from SegmentationObject/ where there are any."""

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mrcnn.datasets import polygons
from mrcnn.datasets.formats.mask_images import objects_in, read_labels
from mrcnn.datasets.photos import child, contents, fold, split_named, with_suffix
from mrcnn.datasets.records import Annotations, Instance, Photo, as_text, stated_size
from mrcnn.datasets.regions import Outline, Regions, at_full_size
from mrcnn.datasets.text import read_text
from mrcnn.geometry.boxes import compute_overlaps

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(file: Path) -> ElementTree.Element | None:
    """Return the root, or None if it is another kind of XML."""
    text = read_text(file)
    if "<!ENTITY" in text:
        raise ValueError(f"{file} defines XML entities, which can expand without limit. Remove its DOCTYPE.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"{file} is not valid XML: {error}. Export the annotations again.") from None
    return root if root.tag == "annotation" else None


def listed_splits(root: Path) -> dict[str, set[str]]:
    """The stems that ImageSets/ lists for each split. The segmentation task's lists come first."""
    sets = child(root, "ImageSets")
    folder = sets and (child(sets, "Segmentation", "Main") or sets)
    # The lists for single classes have names such as cat_train.txt.
    lists = [file for file in with_suffix(contents(folder), ".txt") if file.stem.isalpha()] if folder else []
    files = {"train": child(folder, "trainval.txt") if folder else None} | {split_named(x.stem): x for x in lists}
    lines = {split: read_text(file).splitlines() for split, file in files.items() if split and file}
    return {split: {fold(line.strip()) for line in listed if line.strip()} for split, listed in lines.items()}


def read(source: Path, documents: Iterable[tuple[Path, ElementTree.Element]], root: Path) -> Annotations:
    result, boxes = Annotations("voc", source, child(root, "JPEGImages") or root, "object"), 0
    mask_folder = child(root, "SegmentationObject")
    mask_files = {fold(file.stem): file for file in contents(mask_folder)} if mask_folder else {}
    for file, document in documents:
        with result.surviving(file):
            written = (document.findtext("filename") or "").strip()
            # Files get renamed, and the name inside stays.
            name = written if fold(Path(written.replace("\\", "/")).stem) == fold(file.stem) else file.stem
            size = stated_size(document.findtext("size/height"), document.findtext("size/width"), name)
            entries = document.findall("object")
            photo = Photo(name, [_instance(number, entry) for number, entry in enumerate(entries, 1)], size)
            boxes += sum(entry.find("polygon") is None for entry in entries)
            if fold(file.stem) in mask_files:
                boxes -= _give_masks(photo, mask_files[fold(file.stem)], result)
            result.photos.append(photo)
    result.report_boxes(max(boxes, 0))
    return result


def _instance(number: int, entry: ElementTree.Element) -> Instance:
    if not (name := as_text(entry.findtext("name") or "")):
        raise ValueError(f"object {number} should have a <name>")
    try:
        if (polygon := entry.find("polygon")) is not None:
            values = [each.text for each in polygon.iter() if re.fullmatch(r"[xy]\d*", each.tag)]
            return Instance(number, name, [Outline(values)])
        x1, y1, x2, y2 = Outline([entry.findtext(f"bndbox/{corner}") or "" for corner in _CORNERS]).points
    except ValueError as error:
        raise ValueError(f"the <bndbox> or <polygon> of object {number} {error}") from None
    # VOC counts pixels from 1, and includes both corners.
    return Instance(number, name, [Outline.through(polygons.rectangle(x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1))])


def _give_masks(photo: Photo, file: Path, result: Annotations) -> int:
    """Replace each box by the mask that fills it best, as the order of the two can differ. Returns how many."""
    labels = read_labels(file)
    if labels.shape != (photo.size or labels.shape):
        raise ValueError(f"its height and width are {photo.size}, but those of {file.name} are {labels.shape}")
    photo.size, objects = (labels.shape[0], labels.shape[1]), objects_in(labels)
    extents = at_full_size(Regions(photo.size, [[runs] for runs in objects.values()])).boxes
    boxes = at_full_size(Regions(photo.size, [instance.parts for instance in photo.instances])).boxes
    overlaps, unmatched = compute_overlaps(extents, boxes), dict(enumerate(objects))
    while overlaps.size and overlaps.max() > 0:
        mask, box = np.unravel_index(overlaps.argmax(), overlaps.shape)
        photo.instances[box].parts = [objects[unmatched.pop(int(mask))]]
        overlaps[mask], overlaps[:, box] = 0, 0
    for value in unmatched.values():
        result.report("orphan", file, f"the mask of value {value} in {file.name}")
    return len(objects) - len(unmatched)
