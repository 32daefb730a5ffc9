"""Saving a dataset's photos beside its labels, with pixels and with names that every tool can open."""

import csv
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from mrcnn.datasets.annotated import reads_files
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.file_search import IMAGE_SUFFIXES, fold
from mrcnn.datasets.mask_pixels import PNG_DEPTH_OFFSET
from mrcnn.datasets.records import Photo, as_text
from mrcnn.io.image_files import opened
from mrcnn.io.images import read_header
from mrcnn.io.markup import csv_text
from mrcnn.io.pixels.scaling import scale_intensity
from mrcnn.io.pixels.settings import IntensityScaling

RENAMED_FILE = "renamed.csv"
# XML cannot hold these characters.
_UNWRITABLE = "\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff"
# Windows forbids most of these characters, and browsers take the others for parts of a URL.
_NOT_IN_FILE_NAMES = re.compile(rf'[{_UNWRITABLE}<>:"/\\|?*#%]|^[.\s]')
_LONGEST_STEM = 200  # bytes

_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
_TURNED = "photo(s) had an EXIF rotation, which not every tool obeys, and were saved upright"
_CONVERTED = "image(s) were no plain JPEG or PNG file, and were saved again with the same pixels"
_SCALED = (
    "image(s) have a depth or channels that the tool cannot show, and were saved as 8-bit views of their first "
    "three channels. The formats labels and coco-polygons keep the pixels"
)


def writable_classes(names: Sequence[str]) -> list[str]:
    """Return a distinct name for each class, without characters that a format could not hold."""
    written: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        text = re.sub(f"[{_UNWRITABLE}]", "_", as_text(name)) or str(number)
        while text in written:
            text = f"{text} ({number})"
        written[text] = None
    return list(written)


def distinct_stems(images: Sequence[tuple[str, str]]) -> list[str]:
    """Return a distinct, safe file stem for each image's (folder, stem).

    Images of one name get their folder's name in front, and then a number if need be.
    """
    counts = Counter(fold(stem) for _, stem in images)
    folders = Counter((fold(folder), fold(stem)) for folder, stem in images)
    repeats, stems = Counter[str](), []
    for folder, stem in images:
        if counts[fold(stem)] > folders[fold(folder), fold(stem)] and folder:
            stem = f"{folder}_{stem}"
        stem = _NOT_IN_FILE_NAMES.sub("_", stem).encode()[:_LONGEST_STEM].decode(errors="ignore") or "image"
        # The label image a.jpg.tif would be taken for that of a.jpg.
        head, _, tail = stem.rpartition(".")
        base = stem = f"{head}_{tail}" if head and f".{tail.lower()}" in IMAGE_SUFFIXES else stem
        while repeats[fold(stem)]:
            repeats[fold(base)] += 1
            stem = f"{base}_{repeats[fold(base)]}"
        repeats[fold(stem)] = 1
        stems.append(stem)
    return stems


def write_renamed(folder: Path, images: Sequence[tuple[str, str]]) -> None:
    """Write renamed.csv from each image's (name in the export, name in the source)."""
    with open(folder / RENAMED_FILE, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([("image", "original"), *(map(csv_text, names) for names in images)])


class SavedPhoto(NamedTuple):
    path: Path
    size: tuple[int, int]  # (height, width)
    note: str | None = None  # how it differs from the source's file


def source_file(dataset: Dataset, image_id: int) -> Path | None:
    path = dataset.image_info[image_id].get("path")
    return Path(path) if isinstance(path, str | os.PathLike) and os.path.isfile(path) else None


def _photo(dataset: Dataset, image_id: int) -> Photo | None:
    photo = dataset.image_info[image_id].get("photo")
    return photo if isinstance(photo, Photo) else None


def folder_and_stem(dataset: Dataset, image_id: int) -> tuple[str, str]:
    if (file := source_file(dataset, image_id)) is None:
        return "", str(dataset.image_info[image_id]["id"])
    photo = _photo(dataset, image_id)
    folder = file.parent.parent if file.parent.name == "images" else file.parent
    return folder.name, file.stem if photo is None or photo.page is None else f"{file.stem}_{photo.page:06d}"


def save_photo(dataset: Dataset, image_id: int, folder: Path, stem: str, any_pixels: bool) -> SavedPhoto:
    """Save an image in `folder`. `any_pixels` allows a TIFF of any depth.

    A file is copied and never linked, since tools rewrite photos in place.
    """
    folder.mkdir(parents=True, exist_ok=True)
    file, photo, jpeg = source_file(dataset, image_id), _photo(dataset, image_id), False
    is_as_stored = reads_files(dataset) and not (photo and photo.embedded)
    note = _CONVERTED if file else None
    if file and is_as_stored and (suffixes := _plain_suffixes(file, any_pixels)):
        height, width, orientation = read_header(file)
        if orientation == 1:
            suffix = file.suffix if file.suffix.lower() in suffixes else suffixes[0]
            return SavedPhoto(shutil.copyfile(file, folder / f"{stem}{suffix}"), (height, width))
        note, jpeg = _TURNED, ".jpg" in suffixes
    pixels = np.atleast_3d(dataset.load_image(image_id))
    size, pixels = (pixels.shape[0], pixels.shape[1]), _without_repeated_grey(pixels)
    if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3):
        if any_pixels:
            return SavedPhoto(_save_tiff(folder / f"{stem}.tif", pixels), size, note)
        pixels, note = _view(pixels), _SCALED
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    picture.save(path := folder / f"{stem}.{'jpg' if jpeg else 'png'}", quality=95, subsampling=0)
    return SavedPhoto(path, size, note)


def _plain_suffixes(file: Path, any_depth: bool) -> tuple[str, ...]:
    """Return the suffixes that suit the file if it is a JPEG or a PNG that can be copied as it is, and otherwise ()."""
    with opened(file) as stream:
        start = stream.read(PNG_DEPTH_OFFSET + 1)
        if not start.startswith((b"\xff\xd8", b"\x89PNG")):
            return ()
        kind = Image.open(stream).format or ""
    return () if kind == "PNG" and start[-1] == 16 and not any_depth else _SUFFIXES[kind]


def _without_repeated_grey(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :1] if pixels.shape[2] == 3 and (pixels[..., 1:] == pixels[..., :1]).all() else pixels


def _view(pixels: np.ndarray) -> np.ndarray:
    """Return a view of the first three channels for display, as uint8 [H, W, 1 or 3]."""
    scaled = scale_intensity(pixels[..., :3], IntensityScaling("percentiles", per_channel=pixels.shape[2] != 3))
    return np.pad(scaled, [(0, 0), (0, 0), (0, 1)]) if scaled.shape[2] == 2 else scaled


def _save_tiff(path: Path, pixels: np.ndarray) -> Path:
    import tifffile  # late, as few datasets need it

    planes = np.moveaxis(pixels.astype(np.uint8) if pixels.dtype == bool else pixels, 2, 0)
    planes, axes = (planes, "CYX") if len(planes) > 1 else (planes[0], "YX")
    tifffile.imwrite(path, planes, photometric="minisblack", compression="zlib", metadata={"axes": axes})
    return path
