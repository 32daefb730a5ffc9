"""Pascal VOC: an XML file for each photo, pictures of its objects and their classes, or both."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mrcnn.datasets.format import Document, Format, Rank
from mrcnn.datasets.grouping import subsets_joining_train
from mrcnn.datasets.photos import child, contents, files_under, fold, split_named, with_suffix
from mrcnn.datasets.records import Annotations, Found, Instance, Listing, Photo, as_text, coordinates, stated_size
from mrcnn.datasets.regions import Box, Outline, Regions, at_full_size
from mrcnn.datasets.text import read_text
from mrcnn.datasets.voc_masks import Segmentations, key_of
from mrcnn.geometry.boxes import compute_overlaps

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LABELME_TAGS = ("imagesize", "object/segm", "object/deleted", "source/sourceAnnotation")
# CVAT writes its boxes only to the XML and its masks only to the pictures, so a mere overlap means nothing there.
_SAME_OBJECT_IN_CVAT = 0.8  # IoU of the boxes


class Voc(Format):
    name, title, rank = "voc", "Pascal VOC", Rank.COMMON
    suffixes = (".xml",)

    @cached_property
    def _masks(self) -> Segmentations:
        return Segmentations(self.root)

    @cached_property
    def _photos(self) -> dict[str, Photo | None]:
        """By `key_of`. None where the file is malformed."""
        return {}

    @cached_property
    def _whole(self) -> Annotations:
        """Collects the problems of all splits."""
        return self.annotations()

    def recognises(self, document: Document) -> bool:
        return document.xml.tag == "annotation" and not is_labelme(document.xml)

    def read(self, document: Document) -> None:
        self._read_xml(document, key_of(document.file, document.file.parent))

    def _read_xml(self, document: Document, key: str) -> None:
        self._photos[key] = None
        with self._whole.surviving(document.file):
            root, written = document.xml, (document.xml.findtext("filename") or "").strip()
            # Files get renamed, and the name inside stays.
            name = written if fold(Path(written.replace("\\", "/")).stem) == fold(document.file.stem) else None
            name = name or document.file.stem
            size = stated_size(root.findtext("size/height"), root.findtext("size/width"), name)
            objects = [_instance(number, entry) for number, entry in enumerate(root.findall("object"), 1)]
            for instance, entry in zip(objects, root.findall("object"), strict=True):
                instance.difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            self._photos[key] = Photo(name, objects, size)

    def read_layout(self) -> Found:
        """Masks without XML, or with XML in subfolders."""
        if child(self.root, "SegmentationObject", "SegmentationClass") is None or not self._masks.files:
            return []
        self._read_remaining_xml()
        return self._by_split(with_unlisted_masks=True)

    def _read_remaining_xml(self) -> None:
        if folder := child(self.root, "Annotations"):
            for file in files_under(folder, ".xml"):
                if (key := key_of(file, folder)) not in self._photos and (
                    file.parent != folder or self.source != folder
                ):
                    self._whole.files.add(file)
                    self._read_xml(Document(file), key)

    def finish(self) -> Found:
        # CVAT keeps the folders in which the photos were.
        if self._photos and self._masks.from_cvat and self.source == child(self.root, "Annotations"):
            self._read_remaining_xml()
        return self._by_split(with_unlisted_masks=self.source.is_dir()) if self._photos else []

    def _by_split(self, with_unlisted_masks: bool) -> Found:
        # Outside CVAT, the XML is the list of photos, and pictures without one are leftovers.
        with_unlisted_masks &= self._masks.from_cvat or not self._photos
        for key, files in self._masks.files.items():
            # Beside XML, a picture of classes alone says less about the objects than their boxes do.
            if (key in self._photos and files[0]) or (key not in self._photos and with_unlisted_masks):
                self._add_masks(key, files[0] or files[1] or self.root)
        listed: dict[str | None, dict[str, None]] = {}
        if self.source.is_dir():
            listed = self._cvat_splits() if self._masks.from_cvat else _listed_splits(self.root)
        found: Found = []
        for split, keys in ({**listed} or {None: dict.fromkeys(self._photos)}).items():
            result = self.annotations()
            # Lists of the splits leave photos out on purpose, but CVAT's have every photo of its task.
            result.listing = (
                Listing.PROJECT if self._masks.from_cvat else Listing.CHOSEN if listed else Listing.FILE_EACH
            )
            result.image_folder = child(self.root, "JPEGImages") or self.root
            result.mask_files = {str(file) for files in self._masks.files.values() for file in files if file}
            result.photos = [photo for key, photo in self._photos.items() if photo and key in keys]
            for key in sorted(keys.keys() - self._photos.keys()):
                result.report("missing", key, f"{key}.xml")
            result.report_boxes()
            if result.photos or result.problems:
                found.append((split, result))
        found = found or [(None, self.annotations())]
        found[0][1].problems += self._whole.problems
        found[0][1].files = self._whole.files
        return found

    def _cvat_splits(self) -> dict[str | None, dict[str, None]]:
        """Segmentation/ omits the photos that have only boxes, and a subset can have any name."""
        subsets, sets = defaultdict[str, dict[str, None]](dict), child(self.root, "ImageSets")
        has_xml = child(self.root, "Annotations") is not None
        for task in filter(None, (sets and child(sets, name) for name in ("Main", "Segmentation"))):
            lists = with_suffix(contents(task), ".txt") if task.is_dir() else []
            of_one_class = tuple(f"_{file.stem}" for file in lists)
            for file in (file for file in lists if not file.stem.endswith(of_one_class)):
                for name in filter(None, map(str.strip, read_text(file).splitlines())):
                    subsets[file.stem][fold(name)] = None
                    if not has_xml:  # a photo without objects gets no pictures
                        self._photos.setdefault(fold(name), Photo(name, []))
        splits = {subset: split_named(subset) for subset in subsets}
        joining, listed = subsets_joining_train(splits), defaultdict[str | None, dict[str, None]](dict)
        named = set[str]().union(*(keys for subset, keys in subsets.items() if splits[subset]))
        for subset, keys in subsets.items():
            if own := keys if splits[subset] else {key: None for key in keys if key not in named}:
                listed["train" if subset in joining else splits[subset]] |= own
                if subset in joining:
                    detail = f"the subset {subset!r} is part of train, as its name is of no split"
                    self._whole.report("assumed", subset, detail)
        return listed if named else {}

    def _add_masks(self, key: str, file: Path) -> None:
        # Then the pictures' classes are needed for any object, and an error in them is one in the labels.
        needs_classes = self._masks.from_cvat or key not in self._photos
        if (photo := self._photos.setdefault(key, Photo(key, []))) is None:
            return
        try:
            with self._whole.surviving(file):
                masks, size = self._masks.read(key, needs_classes)
                if size != (photo.size or size):
                    raise ValueError(f"its height and width are {size}, but those in the XML are {photo.size}")
                photo.size = size
                least = _SAME_OBJECT_IN_CVAT if self._masks.from_cvat else 0
                others = _give_masks(photo, masks, least, by_class=needs_classes)
                names = {} if needs_classes or not others else self._class_names_of_masks(key)
                for mask in others:
                    mask.label = mask.label or names.get(mask.number)
                    if mask.label or (needs_classes and not self._masks.files[key][1]):
                        photo.instances.append(mask)
                    else:
                        self._whole.report("classless_mask", file, f"the mask of value {mask.number} in {file.name}")
        except OSError as error:
            self._photos[key] = None
            self._whole.report("unreadable", file, str(error))

    def _class_names_of_masks(self, key: str) -> dict[int, str | None]:
        """By their values, as far as the pictures and the list of classes allow."""
        try:
            return {x.number: x.label for x in self._masks.read(key, True)[0]} if self._masks.names else {}
        except (OSError, ValueError):
            return {}


def is_labelme(root: ElementTree.Element) -> bool:
    """Whether an <annotation> is LabelMe's. Converters to VOC keep some of its tags, and add boxes."""
    return root.find("object/bndbox") is None and any(root.find(tag) is not None for tag in _LABELME_TAGS)


def _listed_splits(root: Path) -> dict[str | None, dict[str, None]]:
    """The photos that ImageSets/ lists for each split. The segmentation task's lists come first."""
    sets = child(root, "ImageSets")
    folder = sets and (child(sets, "Segmentation", "Main") or sets)
    if folder is None or not folder.is_dir():
        return {}
    # The lists for single classes have names such as cat_train.txt.
    lists = [file for file in with_suffix(contents(folder), ".txt") if file.stem.isalpha()]
    files = {"train": child(folder, "trainval.txt")} | {split_named(x.stem): x for x in lists}
    lines = {split: read_text(file).splitlines() for split, file in files.items() if split and file}
    return {split: dict.fromkeys(fold(x.strip()) for x in listed if x.strip()) for split, listed in lines.items()}


def _instance(number: int, entry: ElementTree.Element) -> Instance:
    if not (name := as_text(entry.findtext("name") or "")):
        raise ValueError(f"object {number} should have a <name>")
    try:
        if (polygon := entry.find("polygon")) is not None:
            values = [each.text for each in polygon.iter() if re.fullmatch(r"[xy]\d*", each.tag)]
            return Instance(number, name, [Outline(values)])
        x1, y1, x2, y2 = Outline([entry.findtext(f"bndbox/{corner}") or "" for corner in _CORNERS]).points
        # CVAT gives every box a rotation, and its true corners.
        if (degrees := entry.findtext("attributes/attribute[name='rotation']/value")) is not None:
            return Instance(number, name, [Box.between(x1, y1, x2, y2, *coordinates({"rotation": degrees}))])
        # VOC counts pixels from 1, and includes both corners.
        return Instance(number, name, [Box.between(x1 - 1, y1 - 1, x2, y2)])
    except ValueError as error:
        raise ValueError(f"the <bndbox> or <polygon> of object {number} {error}") from None


def _give_masks(photo: Photo, masks: list[Instance], least_overlap: float, by_class: bool) -> list[Instance]:
    """Replace each box by the mask that fills it best, as the order of the two can differ. Returns the other masks."""
    if not photo.instances or not masks or photo.size is None:
        return masks
    extents, boxes = (
        at_full_size(Regions(photo.size, [x.parts for x in own])).boxes for own in (masks, photo.instances)
    )
    overlaps, unmatched = compute_overlaps(extents, boxes), dict(enumerate(masks))
    if by_class:
        overlaps *= [[mask.label in (None, box.label) for box in photo.instances] for mask in masks]
    pairs, given = np.argwhere(overlaps > least_overlap), set[int]()
    for mask, box in pairs[np.argsort(-overlaps[tuple(pairs.T)], kind="stable")].tolist():
        if mask in unmatched and box not in given:
            photo.instances[box].parts = unmatched.pop(mask).parts
            given.add(box)
    return list(unmatched.values())
