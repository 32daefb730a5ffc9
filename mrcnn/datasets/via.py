"""Datasets from photos annotated with the VGG Image Annotator (VIA)."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.datasets import polygons
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.images import read_header
from mrcnn.datasets.photos import PhotoFolder
from mrcnn.datasets.via_json import Entry, Region, read_annotations

_SOURCE = "via"
_ARGUMENT = "class_attribute= (--class-attribute on the command line)"
_BORDER_SLACK = 2  # pixels; clicks on the border land just past it

# Each problem, with its fix, is reported once per annotation file and followed by the cases.
_MISSING = "listed images are missing and were left out. Copy them into the folder, or remove them in VIA"
_UNLISTED = "images in the folder are not listed and were left out. Add them in VIA, or move them away"
_CHANGED = (
    "images differ in file size from the ones annotated. "
    "If they were resized or rotated since, their masks are misplaced: restore the originals"
)
_SIDEWAYS = (
    "images have regions that fit only if EXIF rotation is ignored, as browsers did before 2020. "
    "It is applied here, so their masks are misplaced: remove the EXIF orientation tag from these files"
)
_POINTS = "point regions have no area and were left out. Draw outlines in their place, or delete them"
_EMPTY = "regions cover no pixel of their image and were left out. Draw them again, or delete them"


def load_via_splits(folder: str | os.PathLike[str], *, class_attribute: str | None = None) -> tuple[Dataset, Dataset]:
    """Return prepared (train, val) datasets from `folder`/train and `folder`/val.

    Each holds photos and one JSON file: a VIA 1 or VIA 2 export, or a VIA 2 project. Polygons, polylines (taken
    as closed), rectangles, circles and ellipses become instances. Images without regions have no instances.
    Whatever is left out, such as a point or a missing photo, is named in a warning.

    Args:
        folder: the parent of train/ and val/.
        class_attribute: the region attribute that holds the class. By default it is the only one that is filled
            in. If none is, or if this is "", there is one class, named after `folder`.

    Both datasets have the same classes, numbered from 1 in the order of their names.

    Raises:
        OSError: a folder or its JSON file is missing, or a photo is unreadable.
        ValueError: the annotations are malformed, or the class of a region is unclear.
    """
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    splits = [_read_split(_split_folder(root, name)) for name in ("train", "val")]
    attribute = _choose_attribute(root, splits, class_attribute)
    labels = [_class_names(split, attribute, root.name) for split in splits]
    in_train, in_val = ({name for image in images for name in image} for images in labels)
    names = sorted(in_train | in_val, key=_natural_order) or [root.name]

    for split in splits:
        for problem, cases in split.problems.items():
            warnings.warn(f"{split.file}: {problem}. Found {len(cases)}: {_some(cases)}.", stacklevel=2)
    if unseen := sorted(in_val - in_train):
        warnings.warn(
            f"{splits[1].file} has classes with no instance in train, which cannot be learnt: {_some(unseen)}. "
            "Check their spelling, or add training examples.",
            stacklevel=2,
        )
    spellings = Counter(name.casefold() for name in names)
    if twins := [name for name in names if spellings[name.casefold()] > 1]:
        warnings.warn(
            f"{root} has classes that differ only in letter case, and they were kept apart: {_some(twins)}. "
            "If they are one class, spell them alike in VIA.",
            stacklevel=2,
        )
    return _ViaDataset(splits[0].photos, labels[0], names), _ViaDataset(splits[1].photos, labels[1], names)


@dataclass
class _Photo:
    name: str
    path: Path
    height: int
    width: int
    regions: list[Region]


@dataclass
class _Split:
    file: Path
    photos: list[_Photo]
    problems: dict[str, list[str]]


class _ViaDataset(Dataset):
    """Keeps outlines, and draws masks on demand."""

    def __init__(self, photos: list[_Photo], labels: list[list[str]], names: list[str]) -> None:
        super().__init__()
        ids = {name: class_id for class_id, name in enumerate(names, 1)}
        for name, class_id in ids.items():
            self.add_class(_SOURCE, class_id, name)
        for photo, photo_labels in zip(photos, labels, strict=True):
            self.add_image(
                _SOURCE,
                photo.name,
                str(photo.path),
                height=photo.height,
                width=photo.width,
                outlines=[region.outline for region in photo.regions],
                class_ids=[ids[name] for name in photo_labels],
            )
        self.prepare()

    def prepare(self, class_map: Any = None) -> None:
        super().prepare(class_map)
        # Cutting at the comma would give "bolt, long" and "bolt, short" one name.
        self.class_names = [entry["name"] for entry in self.class_info]

    def image_reference(self, image_id: int) -> str:
        return self.image_info[image_id]["path"]

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [H, W, N] and class ids int32 [N]."""
        info = self.image_info[image_id]
        masks = polygons.rasterise(info["outlines"], info["height"], info["width"])
        return masks, np.array(info["class_ids"], np.int32)


def _split_folder(root: Path, name: str) -> Path:
    if (root / name).is_dir():
        return root / name
    contents = sorted(root.iterdir()) if root.is_dir() else []
    for path in contents:
        if path.name.lower() == name and path.is_dir():
            return path
    found = f"it holds {_some([path.name for path in contents]) or 'nothing'}" if root.is_dir() else "it is no folder"
    raise FileNotFoundError(
        f"Expected {name}/ in {root}, but {found}. "
        "Pass a folder with train/ and val/ inside, each holding photos and a VIA .json file."
    )


def _read_split(folder: Path) -> _Split:
    file, entries = read_annotations(folder)
    on_disk = PhotoFolder(folder)
    problems: dict[str, list[str]] = defaultdict(list)
    by_path: dict[Path, Entry] = {}
    for entry in entries:
        path = on_disk.find(entry.filename)
        if path is None:
            problems[_MISSING].append(entry.filename)
        # VIA lists a photo again when it is added with another file size. A copy without regions is harmless.
        elif path not in by_path or not by_path[path].regions:
            by_path[path] = entry
        elif entry.regions:
            raise ValueError(f"{file} has two entries with regions for {path.name}. Remove the outdated one in VIA.")
    if not by_path:
        raise FileNotFoundError(
            f"None of the images that {file} lists is in {folder}: {_some(problems[_MISSING])}. Copy them there."
        )
    if unlisted := [path.name for path in on_disk.images() if path not in by_path]:
        problems[_UNLISTED] = unlisted
    return _Split(file, [_inspect(path, entry, problems) for path, entry in by_path.items()], problems)


def _inspect(path: Path, entry: Entry, problems: dict[str, list[str]]) -> _Photo:
    """Keep the regions that cover pixels of the photo, and add what looks wrong to `problems`."""
    height, width, orientation = read_header(path)
    kept, reach = [], np.zeros(2)
    for region in entry.regions:
        if region.outline is None:
            problems[_POINTS].append(region.where)
            continue
        reach = np.maximum(reach, region.outline.max(0, initial=0) - _BORDER_SLACK)
        if polygons.pixel_count(region.outline, height, width):
            kept.append(region)
        else:
            problems[_EMPTY].append(region.where)
    if orientation >= 5 and (reach > (width, height)).any() and (reach <= (height, width)).all():
        problems[_SIDEWAYS].append(entry.filename)
    if entry.regions and entry.byte_size not in (None, path.stat().st_size):
        problems[_CHANGED].append(entry.filename)
    return _Photo(entry.filename, path, height, width, kept)


def _choose_attribute(root: Path, splits: list[_Split], asked: str | None) -> str | None:
    """Return the attribute that names the classes, or None when there is a single class."""
    if asked == "":
        return None
    regions = [region for split in splits for photo in split.photos for region in photo.regions]
    names = sorted({name for region in regions for name in region.attributes})
    if asked in names:
        return asked
    columns = {name: [region.attributes.get(name, ()) for region in regions] for name in names}
    # Attributes that agree on every region leave nothing to choose.
    if asked is None and all(column == columns[names[0]] for column in columns.values()):
        return names[0] if names else None
    choices = "; ".join(
        f"{name!r} ({_some(sorted({value for values in column for value in values}), 3)})"
        for name, column in columns.items()
    )
    if asked is None:
        raise ValueError(
            f"Several region attributes in {root} could be the class: {choices}. Name one with {_ARGUMENT}."
        )
    raise ValueError(
        f"No region in {root} has a value for {asked!r}. The attributes filled in are: {choices or 'none'}. "
        f'Give {_ARGUMENT} one of them, or "" for a single class.'
    )


def _class_names(split: _Split, attribute: str | None, only_class: str) -> list[list[str]]:
    """Return the class of each region of each photo."""
    if attribute is None:
        return [[only_class] * len(photo.regions) for photo in split.photos]
    unclear = [
        f"{region.where} has {' and '.join(values) or 'none'}"
        for photo in split.photos
        for region in photo.regions
        if len(values := region.attributes.get(attribute, ())) != 1
    ]
    if unclear:
        raise ValueError(
            f"{split.file}: expected one class in the attribute {attribute!r} of every region, but {_some(unclear)}. "
            f'Set it in VIA, or give {_ARGUMENT} another attribute, or "" for a single class.'
        )
    return [[region.attributes[attribute][0] for region in photo.regions] for photo in split.photos]


def _natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts "2" before "10", so that classes named 1 to n get those ids."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _some(items: Sequence[str], limit: int = 5) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
