"""The file in which an export records what its format cannot hold: earlier names, and which outlines a model drew.

The outlines are stored as masks, exactly as the export reads back. They can therefore be recognised after a tool has
saved the labels again in another order, precision or format. The file's name is unique to its content, so that several
exports can be copied into one folder.
"""

import base64
import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset, draws_on_demand
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.file_search import holds_predictions
from mrcnn.datasets.regions import at_full_size
from mrcnn.datasets.splits.names import ImageName, file_of, name_of, parse_name
from mrcnn.io.outputs.manifest import untouched_in_early_export
from mrcnn.structures.patches import Placed

_PREFIX, _SUFFIX = "mrcnn_origins_", ".dat"
_FOLDERS_SEARCHED = 3  # A photo lies at most this deep in an export, as in images/train/.


class DrawnObject(msgspec.Struct, array_like=True):
    """An object that a model drew. `pixels` is its mask inside its box, as packed bits, compressed, in Base64."""

    label: str
    top: int
    left: int
    height: int
    width: int
    pixels: str


class Origin(msgspec.Struct, omit_defaults=True):
    """What is known of one image of an export.

    Attributes:
        name: the image's name in the source, if its new name could put it on another side of a split.
        drawn: the image's objects, if a model drew them and nobody had changed them.
    """

    name: ImageName | None = None
    drawn: list[DrawnObject] | None = None


class _Record(msgspec.Struct):
    classes: list[str]
    images: dict[str, Origin]  # by the file's name without its suffix


class _Drawing(NamedTuple):
    classes: Sequence[str]
    objects: list[DrawnObject]


def write_origins(folder: Path, classes: Sequence[str], images: Mapping[str, Origin]) -> None:
    text = msgspec.json.encode(_Record(list(classes), dict(images)))
    (folder / f"{_PREFIX}{hashlib.sha256(text).hexdigest()[:8]}{_SUFFIX}").write_bytes(text)


def earlier_name(info: Mapping[str, object], new_stem: str, has_namesakes: bool) -> ImageName | None:
    """Return the name to record for an image that is written as `new_stem`, or None if the new one says as much."""
    old, new = name_of(info), parse_name(new_stem)
    if old._replace(folder="") == new and not has_namesakes:
        return None
    # The record holds no path of the computer that wrote it, only a digest that tells the folders apart.
    above, _, folder = old.folder.removesuffix("/images").rpartition("/")
    folder = f"{hashlib.sha256(above.encode(errors='replace')).hexdigest()[:8]}/{parse_name(folder).stem}"
    return old._replace(folder=folder)


def drawn_objects(dataset: AnnotatedDataset, image_id: int) -> list[DrawnObject]:
    drawn = []
    for label, (top, left, pixels) in _objects(dataset, image_id):
        code = base64.b64encode(zlib.compress(np.packbits(pixels).data)).decode()
        drawn.append(DrawnObject(label, int(top), int(left), pixels.shape[0], pixels.shape[1], code))
    return drawn


def add_origins(datasets: Iterable[Dataset]) -> None:
    """Add "earlier_name" and "drawings" to each entry of `image_info` that a record near its photo describes.

    Early releases wrote no record. The unedited photos in their exports of detections get "is_untouched" instead.
    """
    records_in = functools.cache(_records_in)

    @functools.cache
    def untouched_near(folder: str) -> set[str]:
        exports = (x for x in (Path(folder), *Path(folder).parents)[:_FOLDERS_SEARCHED] if holds_predictions(x.parent))
        return set[str]().union(*map(untouched_in_early_export, exports))

    @functools.cache
    def records_near(folder: str) -> list[_Record]:
        return [x for each in (Path(folder), *Path(folder).parents)[:_FOLDERS_SEARCHED] for x in records_in(each)]

    for info in (info for dataset in datasets for info in dataset.image_info):
        folder, name = os.path.split(file_of(info) or "")
        if name and os.path.splitext(name)[0] in untouched_near(folder):
            info["is_untouched"] = True
        for record in records_near(folder) if name else ():
            origin = record.images.get(os.path.splitext(name)[0], Origin())
            if origin.name:
                info["earlier_name"] = origin.name
            if origin.drawn is not None:
                info.setdefault("drawings", []).append(_Drawing(record.classes, origin.drawn))


def _records_in(folder: Path) -> list[_Record]:
    names = []
    with contextlib.suppress(OSError):
        names = sorted(x for x in os.listdir(folder) if x.startswith(_PREFIX) and x.endswith(_SUFFIX))
    records = []
    for name in names:
        try:
            records.append(msgspec.json.decode((folder / name).read_bytes(), type=_Record))
        except msgspec.DecodeError as error:
            raise ValueError(
                f"{folder / name} is damaged: {error}. It tells which outlines a model drew. "
                "Copy it again, or delete it to take all the labels for people's."
            ) from None
    return records


def unchanged_predictions(dataset: Dataset, image_ids: Iterable[int]) -> set[int]:
    """Return those of these images whose labels a model made and nobody has changed."""
    return {image_id for image_id in image_ids if _is_unchanged(dataset, image_id)}


def _is_unchanged(dataset: Dataset, image_id: int) -> bool:
    info = dataset.image_info[image_id]
    if "photo" not in info:
        return False
    if info.get("is_untouched") and draws_on_demand(dataset):
        return True
    if not ("drawings" in info and isinstance(dataset, AnnotatedDataset) and draws_on_demand(dataset)):
        # An object that a person adds has no score.
        return bool(info.get("predicted")) and all(each.score is not None for each in info["photo"].instances)
    try:
        objects = _objects(dataset, image_id)
    except OSError:  # Training and scoring report such an image themselves.
        return True
    return any(_are_same(objects, dataset.class_names, drawing) for drawing in info["drawings"])


def _objects(dataset: AnnotatedDataset, image_id: int) -> list[tuple[str, Placed]]:
    regions, class_ids = dataset.load_regions(image_id)
    pairs = zip(class_ids.tolist(), at_full_size(regions).placed(), strict=True)
    return [(dataset.class_names[abs(class_id)], mask) for class_id, mask in pairs if mask[2].size]


def _are_same(objects: Sequence[tuple[str, Placed]], classes: Sequence[str], drawing: _Drawing) -> bool:
    """Return whether the objects are those of the drawing, in any order."""
    if len(objects) != len(drawing.objects):
        return False
    by_corner: dict[tuple[int, int], list[DrawnObject]] = {}
    for each in drawing.objects:
        by_corner.setdefault((each.top, each.left), []).append(each)
    for label, mask in objects:
        corners = ((mask[0] + down, mask[1] + across) for down in (0, -1, 1) for across in (0, -1, 1))
        for drawn in (each for corner in corners for each in by_corner.get(corner, ())):
            # Giving a whole class another name corrects no image.
            is_renamed = label not in drawing.classes and drawn.label not in classes
            if (label == drawn.label or is_renamed) and _within_a_pixel(mask, drawn):
                by_corner[drawn.top, drawn.left].remove(drawn)
                break
        else:
            return False
    return True


def _within_a_pixel(mask: Placed, drawn: DrawnObject) -> bool:
    """Return whether two outlines differ by no more than rounding their vertices would explain."""
    top, left, pixels = mask
    if max(abs(pixels.shape[0] - drawn.height), abs(pixels.shape[1] - drawn.width)) > 2:
        return False
    bits = np.frombuffer(zlib.decompress(base64.b64decode(drawn.pixels)), np.uint8)
    new, old = np.zeros((2, drawn.height + 6, drawn.width + 6), np.uint8)
    old[2:-4, 2:-4] = np.unpackbits(bits, count=drawn.height * drawn.width).reshape(drawn.height, drawn.width)
    new[top - drawn.top + 2 :, left - drawn.left + 2 :][: pixels.shape[0], : pixels.shape[1]] = pixels
    near_outline = cv2.morphologyEx(old, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return not ((old != new) & (near_outline == 0)).any()
