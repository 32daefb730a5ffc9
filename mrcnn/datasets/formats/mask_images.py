"""Masks kept as pictures: one label image for each photo, or one file for each object."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from skimage import measure

from mrcnn.datasets.images import read_image, read_palette_indices
from mrcnn.datasets.photos import IMAGE_SUFFIXES, child, contents, fold, names_listed_in, split_named, with_suffix
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import MaskFile, Runs

MASK_FOLDERS = ("masks", "labels", "annotations", "instances")
LABEL_VALUES = ("objects", "classes")
_ARGUMENT = "label_values= (--label-values on the command line)"
_MASK_ENDING = re.compile(r"[-_. ](masks?|labels?|seg|gt|instances?)$")
_BACKGROUND = re.compile("_*(background|bg|unlabell?ed|void|none)_*", re.IGNORECASE)
_VOID = 255


def read_labels(file: Path) -> np.ndarray:
    """Return int [H, W]: grey values, palette indices, or colours as 0xRRGGBB."""
    if file.suffix.lower() in (".jpg", ".jpeg", ".jfif"):
        raise ValueError(f"The label image {file} is a JPEG, which blurs one value into many. Export it again as PNG.")
    if (indices := read_palette_indices(file)) is not None:
        # VOC's borders, where the picture has other values for its objects.
        is_void = indices == _VOID
        return np.where(is_void, 0, indices) if 0 < indices[~is_void].max(initial=0) < _VOID - 1 else indices
    values = read_image(file)
    if values.dtype.kind == "f" and not np.array_equal(values, np.rint(values)):
        raise ValueError(f"The label image {file} holds fractions. Give each object a whole number.")
    red, green, blue = (values[..., channel].astype(np.int64) for channel in range(3))
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    bits = 8 * values.itemsize
    return (red << bits | green) << bits | blue


def objects_in(labels: np.ndarray) -> dict[int, Runs]:
    """The mask of each value above 0."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.diff(flat, prepend=-1))
    runs, values = np.column_stack([starts, np.append(starts[1:], flat.size)]), flat[starts]
    order = np.argsort(values, kind="stable")
    distinct, first = np.unique(values[order], return_index=True)
    each = np.split(runs[order].astype(np.uint32), first[1:])
    return {value: Runs(own.ravel()) for value, own in zip(distinct.tolist(), each, strict=True) if value > 0}


def read_label_images(source: Path, images: Sequence[Path], masks: Sequence[Path]) -> Annotations:
    """Pair `images` and `masks` by name. Each connected area is labelled with its value, until `interpret`."""
    result = Annotations("labels", source, source, "object")
    names = names_listed_in(source, masks[0].parent, *([source.parent] if split_named(source.name) else []))
    names = [name for name in names if name != "__ignore__"]
    result.classes = dict(enumerate(names[1:] if names and _BACKGROUND.fullmatch(names[0]) else names, 1))
    by_stem: dict[str, Path] = {}
    for image in images:
        if by_stem.setdefault(fold(image.stem), image) != image:
            raise ValueError(f"{by_stem[fold(image.stem)]} and {image} would share one label image. Rename one.")
    for file in masks:
        stem = fold(file.stem)
        if (image_file := by_stem.get(stem) or by_stem.get(_MASK_ENDING.sub("", stem))) is None:
            result.report("missing", file, f"the image of {file.name}")
            continue
        try:
            with result.surviving(file):
                labels = read_labels(file)
                areas = objects_in(measure.label(labels, connectivity=2))
                instances = [Instance(n, int(labels.flat[runs.known[0]]), [runs]) for n, runs in areas.items()]
                result.photos.append(Photo(image_file.name, instances, (labels.shape[0], labels.shape[1]), image_file))
        except OSError as error:
            result.report("unreadable", file, str(error))
    return result


def interpret(files: Sequence[Annotations], meaning: str | None) -> None:
    """Decide, for all splits alike, what the values stand for: one of LABEL_VALUES, or None to tell from the files."""
    photos, first = [photo for file in files for photo in file.photos], files[0]
    values = {instance.label for photo in photos for instance in photo.instances}
    classes = next((file.classes for file in files if file.classes), {}) if meaning != "objects" else {}
    for file in files:
        file.classes = classes
    if meaning == "classes" or classes or (meaning is None and len(values) == 1):
        for photo in photos:
            for instance in photo.instances:
                instance.label = _class_of(instance.label, classes, len(values), photo)
        named = f" ({some([f'{value} is {name}' for value, name in classes.items()], 3)})" if classes else ""
        assumed = f"a label image's values are classes{named}, and each connected area is one object"
    else:
        scattered = [x for x in photos if len(x.instances) > 2 * len({instance.label for instance in x.instances})]
        if meaning is None and len(scattered) > len(photos) / 2:
            raise ValueError(
                f"In most label images of {first.source}, such as that of {scattered[0].name}, one value covers many "
                f'separate areas. Set {_ARGUMENT} to "classes" if a value is a class, or "objects" if it is one object.'
            )
        for photo in photos:
            photo.instances = _joined_by_value(photo.instances)
        assumed = "each value of a label image is one object"
    if meaning is None:
        first.report("assumed", first.source, f"{assumed}; see {_ARGUMENT}")


def _joined_by_value(areas: Sequence[Instance]) -> list[Instance]:
    switches = defaultdict(list)
    for area in areas:
        switches[area.label].append(area.parts[0].switches(0, 0))
    return [Instance(value, None, [Runs(np.sort(np.concatenate(own)))]) for value, own in sorted(switches.items())]


def _class_of(value: int, classes: dict[int, str], distinct: int, photo: Photo) -> str | None:
    if not classes:
        return str(value) if distinct > 1 else None
    if len(classes) == distinct == 1:
        return classes[1]
    if value not in classes:
        raise ValueError(
            f"The label image of {photo.path} holds the value {value}, but the list of classes ends at {len(classes)}. "
            f'Add the class, or set {_ARGUMENT} to "objects" if each value is one object.'
        )
    return classes[value]


def lone_image_in(folder: Path) -> Path | None:
    """The photo of a folder laid out as images/<one photo> and masks/<one file for each object>."""
    images = child(folder, "images")
    files = with_suffix(contents(images), *IMAGE_SUFFIXES) if images and images.is_dir() else []
    return files[0] if len(files) == 1 else None


def read_mask_files(source: Path, folders: Sequence[Path]) -> Annotations:
    result = Annotations("masks", source, source, "mask")
    for folder in folders:
        image, masks = lone_image_in(folder), child(folder, "masks")
        if image is None:
            result.report("missing", folder, f"the one image in {folder.name}/images")
        elif masks is None:
            result.report("unlisted", image, image.name)
        else:
            files = with_suffix(contents(masks), *IMAGE_SUFFIXES)
            instances = [Instance(file.name, None, [MaskFile(file)]) for file in files]
            result.photos.append(Photo(f"{folder.name}/images/{image.name}", instances, path=image))
    return result
