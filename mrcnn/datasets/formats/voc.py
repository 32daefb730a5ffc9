"""Pascal VOC, as VOC, CVAT and LabelMe write it.

A dataset has an XML file for each photo, pictures in SegmentationObject/ and SegmentationClass/, or both.
"""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mrcnn.datasets.file_search import (
    IMAGE_SUFFIXES,
    child,
    contents,
    files_under,
    fold,
    names_listed_in,
    split_named,
    with_suffix,
)
from mrcnn.datasets.formats.base import AnnotationFile, Format, Priority, subsets_joining_train
from mrcnn.datasets.formats.label_pictures import BACKGROUND_NAME, VOID, connected_areas, objects_in, read_labels
from mrcnn.datasets.mask_pixels import read_mask
from mrcnn.datasets.records import (
    Annotations,
    Instance,
    Listing,
    Photo,
    SplitAnnotations,
    as_text,
    coordinates,
    stated_size,
)
from mrcnn.datasets.regions import Box, Outline, Regions, at_full_size
from mrcnn.io.text import read_text
from mrcnn.structures.boxes import compute_overlaps

_LABELMAP_LINE = re.compile(r"(.+?):\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3}))?\s*(:|$)")

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LABELME_TAGS = ("imagesize", "object/segm", "object/deleted", "source/sourceAnnotation")
# CVAT writes its boxes only to the XML and its masks only to the pictures, so a mere overlap means nothing there.
_SAME_OBJECT_IN_CVAT = 0.8  # IoU of the boxes


def _palette_colour(index: int) -> int:
    """Return VOC's colour for an index, as 0xRRGGBB.

    The index's bits go to red, green and blue in turn, and fill each channel from its highest bit down.
    """
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


_INDEX_OF_COLOUR = {_palette_colour(index): index for index in range(256)}


def key_of(file: Path, folder: Path) -> str:
    """Return the key that a photo's files share: their path below their own folder, without the suffix."""
    return fold("/".join([*file.parts[len(folder.parts) : -1], file.stem]))


class Segmentations:
    """The masks under a dataset's `root`.

    Attributes:
        files: each photo's picture of objects and picture of classes, by `key_of`.
    """

    def __init__(self, root: Path) -> None:
        self._by_colour: dict[int, str] = {}
        self.labelmap = child(root, "labelmap.txt")
        # CVAT writes this word in the heading.
        self.from_cvat = bool(self.labelmap and b"color_rgb" in AnnotationFile(self.labelmap).start)
        objects, classes = (self._files_in(child(root, x)) for x in ("SegmentationObject", "SegmentationClass"))
        self.files = {key: (objects.get(key), classes.get(key)) for key in objects | classes}
        self._root = root

    @cached_property
    def names(self) -> dict[int, str]:
        """The declared classes by index, the background included."""
        names = self._read_labelmap(self.labelmap) if self.labelmap else names_listed_in(self._root)
        names = [name for name in names if name != "__ignore__"]
        has_background = self.labelmap or not names or BACKGROUND_NAME.fullmatch(names[0])
        return dict(enumerate(names, 0 if has_background else 1))

    @staticmethod
    def _files_in(folder: Path | None) -> dict[str, Path]:
        return {key_of(file, folder): file for file in files_under(folder, *IMAGE_SUFFIXES)} if folder else {}

    def _read_labelmap(self, file: Path) -> list[str]:
        """Return the class names in CVAT's labelmap, whose lines are name:red,green,blue:parts:actions."""
        names = []
        for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
            if line and not line.startswith("#"):
                if not (fields := _LABELMAP_LINE.match(line)):
                    raise ValueError(f"{file}: line {number} should be name:red,green,blue::. Export it again.")
                names.append(name := as_text(fields[1]))
                if fields[2]:
                    colour = int(fields[2]) << 16 | int(fields[3]) << 8 | int(fields[4])
                    if self._by_colour.setdefault(colour, name) != name:
                        self._by_colour[colour] = ""
        return names

    def read(self, key: str, with_classes: bool) -> tuple[list[Instance], tuple[int, int]]:
        """Return a photo's objects, each with its class if the pictures give one, and the pictures' (height, width)."""
        object_file, class_file = self.files[key]
        classes, names = self._read_classes(class_file) if class_file and with_classes else (None, {})
        if object_file:
            labels = read_labels(object_file)
            # The colour of VOC's borders is also that of CVAT's 255th object.
            if not (labels == _palette_colour(VOID - 1)).any():
                labels = np.where(labels == _palette_colour(VOID), 0, labels)
        else:
            assert classes is not None  # A photo has at least one of the two pictures.
            labels = connected_areas(classes)
        if classes is not None and classes.shape != labels.shape:
            raise ValueError(f"{object_file} and {class_file} differ in size. Export them again.")
        instances = []
        for value, runs in objects_in(labels).items():
            # An object takes the commonest class at the starts of its runs, as the two pictures' borders can differ.
            at_starts = np.zeros(0, int) if classes is None else classes.flat[runs.known[::2]]
            found, counts = np.unique(np.trim_zeros(np.sort(at_starts)), return_counts=True)
            instances.append(Instance(value, names[found[counts.argmax()]] if found.size else None, [runs]))
        return instances, (labels.shape[0], labels.shape[1])

    def _read_classes(self, file: Path) -> tuple[np.ndarray, dict[int, str]]:
        """Return int [H, W] that is 0 outside the objects, and the class name of each other value."""
        declared, values, (pixels, palette) = self.names, read_labels(file), read_mask(file)
        # Every value starts a run, and there are far fewer runs than pixels.
        starts = np.flatnonzero(np.append(True, values.ravel()[1:] != values.ravel()[:-1]))
        distinct, first = np.unique(values.flat[starts], return_index=True)
        samples = pixels.reshape(-1, pixels.shape[2])[starts[first]]
        colours = (samples if palette is None else palette[samples[:, 0]]).astype(np.int64) @ [1 << 16, 1 << 8, 1]
        is_grey = palette is None and not np.array_equal(distinct, colours)
        names = {}
        for value, colour in zip(distinct.tolist(), colours.tolist(), strict=True):
            index = _INDEX_OF_COLOUR.get(colour) if palette is None and not is_grey else value
            # In a palette, two classes may share a colour. In a grey picture, only CVAT's own greys are colours.
            by_colour = self._by_colour.get(colour)
            is_unclear = index is None or (by_colour == "" and palette is None)
            name = by_colour or (None if is_unclear else declared.get(index or 0))
            if name is None and index != VOID and colour:
                if declared:
                    shown = f"value {value}" if index == value else f"colour #{colour:06x}"
                    raise ValueError(f"{file} has the {shown}, of no class or of two. Correct the list of classes.")
                name = str(index) if index is not None else f"#{colour:06x}"
            if name and value and not (BACKGROUND_NAME.fullmatch(name) and name == declared.get(0)):
                names[value] = name
        others = [value for value in distinct.tolist() if value and value not in names]
        return np.where(np.isin(values, others), 0, values) if others else values, names


class Voc(Format):
    name, title, priority = "voc", "Pascal VOC", Priority.COMMON
    suffixes = (".xml",)

    @cached_property
    def _masks(self) -> Segmentations:
        return Segmentations(self.root)

    @cached_property
    def _photos(self) -> dict[str, Photo | None]:
        """The photos by `key_of`. The value is None where the file is malformed."""
        return {}

    @cached_property
    def _whole(self) -> Annotations:
        """The Annotations that collect the problems of all splits."""
        return self.annotations()

    def recognises(self, document: AnnotationFile) -> bool:
        return document.xml.tag == "annotation" and not is_labelme(document.xml)

    def read(self, document: AnnotationFile) -> None:
        self._read_xml(document, key_of(document.file, document.file.parent))

    def _read_xml(self, document: AnnotationFile, key: str) -> None:
        self._photos[key] = None
        with self._whole.collecting_errors(document.file):
            root, written = document.xml, (document.xml.findtext("filename") or "").strip()
            # The name inside is outdated if the files were renamed.
            name = written if fold(Path(written.replace("\\", "/")).stem) == fold(document.file.stem) else None
            name = name or document.file.stem
            size = stated_size(root.findtext("size/height"), root.findtext("size/width"), name)
            objects = [_instance(number, entry) for number, entry in enumerate(root.findall("object"), 1)]
            for instance, entry in zip(objects, root.findall("object"), strict=True):
                instance.difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
            self._photos[key] = Photo(name, objects, size)

    def read_layout(self) -> SplitAnnotations:
        """Read a dataset that has masks without XML, or has its XML in subfolders."""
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
                    self._read_xml(AnnotationFile(file), key)

    def finish(self) -> SplitAnnotations:
        # CVAT keeps the folders in which the photos were.
        if self._photos and self._masks.from_cvat and self.source == child(self.root, "Annotations"):
            self._read_remaining_xml()
        return self._by_split(with_unlisted_masks=self.source.is_dir()) if self._photos else []

    def _by_split(self, with_unlisted_masks: bool) -> SplitAnnotations:
        # Outside CVAT, the XML is the list of photos, and pictures without one are leftovers.
        with_unlisted_masks &= self._masks.from_cvat or not self._photos
        for key, files in self._masks.files.items():
            # Beside XML, a picture of classes alone says less about the objects than their boxes do.
            if (key in self._photos and files[0]) or (key not in self._photos and with_unlisted_masks):
                self._add_masks(key, files[0] or files[1] or self.root)
        listed: dict[str | None, dict[str, None]] = {}
        if self.source.is_dir():
            listed = self._cvat_splits() if self._masks.from_cvat else _listed_splits(self.root)
        found: SplitAnnotations = []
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
        """Return the photos of each split in CVAT's export.

        Both Main/ and Segmentation/ are read, since the second omits photos that have only boxes. A subset can have any
        name.
        """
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
        # In these cases the objects get their classes from the picture of classes, so a fault in it is an error.
        needs_classes = self._masks.from_cvat or key not in self._photos
        if (photo := self._photos.setdefault(key, Photo(key, []))) is None:
            return
        try:
            with self._whole.collecting_errors(file):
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
        """Return the class of each mask by its value, as far as the pictures and the list of classes tell."""
        try:
            return {x.number: x.label for x in self._masks.read(key, True)[0]} if self._masks.names else {}
        except (OSError, ValueError):
            return {}


def is_labelme(root: ElementTree.Element) -> bool:
    """Return whether an <annotation> is LabelMe's. Converters to VOC keep some of its tags, and add boxes."""
    return root.find("object/bndbox") is None and any(root.find(tag) is not None for tag in _LABELME_TAGS)


def _listed_splits(root: Path) -> dict[str | None, dict[str, None]]:
    """Return the photos that ImageSets/ lists for each split. The segmentation task's lists are preferred."""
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
