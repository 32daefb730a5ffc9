"""Decoding pictures whose pixel values are labels, and finding the class names of those values."""

import contextlib
import csv
import io
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mrcnn.compatibility import needing
from mrcnn.datasets.file_search import child, names_listed_in
from mrcnn.datasets.mask_pixels import read_mask, spread_sample
from mrcnn.datasets.records import as_text
from mrcnn.datasets.regions import Runs
from mrcnn.io import limits
from mrcnn.io.image_files import explaining
from mrcnn.io.images import read_image
from mrcnn.io.stacks import describe_stack
from mrcnn.io.text import read_text

_HEADER = re.compile(r"(?im)^.*pixel[ _]value.*")

BACKGROUND_NAME = re.compile("_*(background|bg|unlabell?ed|void|none)_*", re.IGNORECASE)
BRUSH_EXPORT = re.compile(r"task-\d+-annotation-\d+-by-.*\.(png|npy)$")  # Label Studio's name for a brush region
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# In a label image, at least this share of the objects' pixels equal the pixel above or to the left. In a photo, noise
# makes the share far smaller.
_FLAT = 0.75
VOID = 255  # VOC's value for the borders of objects


def names_by_value(*folders: Path) -> dict[int, str]:
    """Return the class name of each pixel value above 0, from the first of `folders` that has a list of classes."""
    for file in filter(None, (child(folder, "_classes.csv") for folder in folders)):
        # Roboflow gives the same name to a table of whole images' classes.
        if header := _HEADER.search(text := read_text(file).replace("\r\n", "\n").replace("\r", "\n")):
            return _read_table(file, text, header)
    names = [name for name in names_listed_in(*folders) if name != "__ignore__"]
    return dict(enumerate(names[1:] if names and BACKGROUND_NAME.fullmatch(names[0]) else names, 1))


def _read_table(file: Path, text: str, header: re.Match[str]) -> dict[int, str]:
    names: dict[int, str] = {}
    delimiter = max(",;\t|", key=header[0].count)
    rows = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True)
    try:
        columns = [as_text(name).lower().replace("_", " ") for name in next(rows)]
        if not {"pixel value", "class"} <= set(columns):
            raise csv.Error('expected the columns "Pixel Value" and "Class"')
        for cells in ([as_text(cell) for cell in row] for row in rows):
            if not any(cells) or _HEADER.match(" ".join(cells)):
                continue
            # A name that has a comma in it may not be quoted.
            last = len(columns) - 1
            row = dict(zip(columns, [*cells[:last], ", ".join(filter(None, cells[last:]))], strict=False))
            value, name = row.get("pixel value", "").removesuffix(".0"), row.get("class")
            if not (value.isdecimal() and name):
                raise csv.Error("expected a whole number and the name of a class")
            if names.setdefault(int(value), name) != name:
                raise csv.Error(f"the value {value} has a class already")
    except csv.Error as error:
        line = text.count("\n", 0, header.start()) + rows.line_num
        raise ValueError(f"{file}: line {line}: {error}. Correct or delete the line.") from None
    return {value: names[value] for value in sorted(names) if value}


def read_labels(file: Path, on_white: bool = False) -> np.ndarray:
    """Return int [H, W]: grey values, palette indices, or colours as 0xRRGGBB. `on_white` swaps black and white."""
    if file.suffix.lower() in LOSSY_SUFFIXES:
        raise ValueError(f"The label image {file} is a JPEG, which blurs one value into many. Export it again as PNG.")
    values, palette = read_mask(file)
    if palette is not None:
        # VOC draws borders with the value 255, so that value is dropped if the objects have lower ones.
        is_void = (indices := values[..., 0]) == VOID
        return np.where(is_void, 0, indices) if 0 < indices[~is_void].max(initial=0) < VOID - 1 else indices
    if on_white:
        is_swapped = (values == 255).all(2) | ~values.any(2)
        values = np.where(is_swapped[..., None], 255 - values, values)
    return as_labels(values, file)


def as_labels(values: np.ndarray, file: Path) -> np.ndarray:
    """Return the labels, int [H, W], in the pixels [H, W, C] of `file`."""
    if values.shape[2] != 3:
        raise ValueError(f"The label image {file} has {values.shape[2]} channels or pages. Save the labels as one.")
    if values.dtype.kind == "f" and not (np.isfinite(values).all() and np.array_equal(values, np.rint(values))):
        raise ValueError(f"The label image {file} holds fractions. Give each object a whole number.")
    red, green, blue = (values[..., channel].astype(np.int64) for channel in range(3))
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    bits = 8 * values.itemsize
    return (red << bits | green) << bits | blue


def look_like_labels(files: Sequence[Path], if_blank: bool = False) -> bool:
    """Return whether a sample of the files is made of flat areas. If all are blank, return `if_blank`."""
    verdicts = []
    for file in spread_sample(files):
        with contextlib.suppress(OSError):  # The error is reported when the file is read.
            stack = describe_stack(file, "images")
            pixels = (
                read_image(file, page=stack.images // 2, stack="images", on_white=False)
                if stack
                else read_mask(file).values
            )
            values = pixels.sum(2, np.float64)
            # A black and white JPEG passes, so that reading it can explain why JPEG will not do.
            if file.suffix.lower() in LOSSY_SUFFIXES:
                verdicts.append(((values < 3 * 16) | (values > 3 * 239)).mean() > 0.95 and values.max() > 3 * 239)
            elif (inside := values != np.median(values)).any():
                flat = (values == np.roll(values, 1, 0)) | (values == np.roll(values, 1, 1))
                verdicts.append(flat[inside].mean() > _FLAT)
    return all(verdicts) if verdicts else if_blank


def connected_areas(labels: np.ndarray) -> np.ndarray:
    """Number the areas of equal value in `labels` [H, W] from 1, and leave 0 as it is. Corners connect too."""
    with needing("scikit-image", "Reading label images"):
        from skimage import measure

    return measure.label(labels, connectivity=2)


def objects_in(labels: np.ndarray) -> dict[int, Runs]:
    """Return the mask of each value above 0."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    runs, values = np.column_stack([starts, np.append(starts[1:], flat.size)]), flat[starts]
    order = np.argsort(values, kind="stable")
    distinct, first = np.unique(values[order], return_index=True)
    each = np.split(runs[order].astype(np.uint32), first[1:])
    return {value: Runs(own.ravel()) for value, own in zip(distinct.tolist(), each, strict=True) if value > 0}


def opaque_pixels(png: bytes, most_pixels: int) -> np.ndarray:
    """Return bool [h, w]: where a PNG is not transparent or, if it has no transparency, not black."""
    if not png.startswith(PNG_SIGNATURE) or png[12:16] != b"IHDR" or len(png) < 24:
        raise ValueError("should have a PNG as its mask")
    width, height = struct.unpack_from(">II", png, 16)
    if width * height > min(most_pixels, limits.most_pixels()):
        raise ValueError(f"has a mask of {width} x {height} pixels, which is larger than its photo")
    try:
        with explaining("of its mask"), Image.open(io.BytesIO(png)) as picture:
            if "A" in picture.mode or "transparency" in picture.info:
                return np.asarray(picture.convert("RGBA").getchannel("A")) > 0
            return np.asarray(picture.convert("RGB")).max(2) > 0
    except OSError:
        raise ValueError("has a mask that is cut off or damaged") from None
