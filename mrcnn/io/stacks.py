"""TIFF files of several channels or planes, read by their axes."""

import math
import os
import re
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from mrcnn.io import limits
from mrcnn.io.image_files import TIFF_SIGNATURES, StackError, once_for_each_file, opened
from mrcnn.io.tiff_pages import PageTable, open_tiff, page_table, read_page

if TYPE_CHECKING:
    import tifffile

STACK_VALUES = ("channels", "images")
STACK_ARGUMENT = "stack= (--stack on the command line)"
ORIENTATION_TAG = 274
# These are tifffile's letters for colour samples, wavelengths and lifetimes, and for axes that the file does not name.
_CHANNEL_AXES, _UNNAMED_AXES = "CSEH", "QI"
_MOST_CHANNELS_IN_A_ROW = 64
_ALPHA = (1, 2)  # These values of the ExtraSamples tag mark alpha.


@dataclass(frozen=True)
class Stack:
    """The array in a TIFF file.

    Attributes:
        axes: a letter for each axis of `shape`: Y, X, C for channels, and Z, T or another for planes.
        guessed: whether pages were taken for channels although neither the file nor the user says so.
        colour: whether the channels are red, green, blue and perhaps alpha.
        series: how many of the file's series lie along the first axis.
    """

    axes: str
    shape: tuple[int, ...]
    guessed: bool = False
    colour: bool = False
    series: int = 1

    @property
    def planes(self) -> list[tuple[str, int]]:
        """The axes along which the images lie, with their lengths. The last one changes fastest."""
        return [(axis, side) for axis, side in zip(self.axes, self.shape, strict=True) if axis not in "YXC"]

    @property
    def images(self) -> int:
        return math.prod(side for _, side in self.planes)

    @property
    def channels(self) -> int:
        count = math.prod(side for axis, side in zip(self.axes, self.shape, strict=True) if axis == "C")
        return min(count, 3) if self.colour else count

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) as stored, before any EXIF rotation."""
        return self.shape[self.axes.index("Y")], self.shape[self.axes.index("X")]

    def page_at(self, z: int, t: int) -> int | None:
        """Return the number of the image at slice `z` and time point `t`, or None. All are counted from 0."""
        lengths = dict(self.planes)
        if len(self.planes) == 1 and not (z and t):  # Programs disagree on whether a single axis is Z or T.
            return z + t if 0 <= z + t < self.images else None
        if not (0 <= z < lengths.get("Z", 1) and 0 <= t < lengths.get("T", 1)):
            return None
        page = 0
        for axis, side in self.planes:
            page = page * side + {"Z": z, "T": t}.get(axis, 0)
        return page


def check_stack_value(stack: str | None) -> None:
    if stack not in (None, *STACK_VALUES):
        raise ValueError(f"stack: expected one of {STACK_VALUES}, received {stack!r}.")


def describe_stack(path: str | os.PathLike[str], stack: str | None = None) -> Stack | None:
    """Return the axes of a TIFF with several pages or channels, or None for an ordinary picture. No pixel is read.

    `stack` says what the pages are, "channels" or "images", where the file does not.
    """
    check_stack_value(stack)
    with opened(path) as file:
        parsed = parse_stack(file, stack) if file.read(4) in TIFF_SIGNATURES else None
        return parsed.layout if parsed else None


class ParsedStack(NamedTuple):
    """All that is needed to read any plane of a stack. `orientation` is EXIF's, from 1 to 8."""

    layout: Stack
    pages: PageTable
    orientation: int


@once_for_each_file
def parse_stack(file: BinaryIO, stack: str | None) -> ParsedStack | None:
    """Parse a TIFF, or return None if it is an ordinary picture."""
    with open_tiff(file) as tiff:
        layout = stack_in(tiff, stack)
        return ParsedStack(layout, page_table(tiff, layout.series), orientation_of_tiff(tiff)) if layout else None


def orientation_of_tiff(tiff: "tifffile.TiffFile") -> int:
    value = tiff.series[0].keyframe.tags.valueof(ORIENTATION_TAG, 1)
    return int(value) if value in range(1, 9) else 1


def stack_in(tiff: "tifffile.TiffFile", stack: str | None) -> Stack | None:
    """Work out the axes of an open TIFF, or return None if it is an ordinary picture."""
    # The page count is checked before tifffile makes a list of that length.
    for element in re.findall(r"<(?:\w+:)?Pixels\b[^>]*", tiff.ome_metadata or ""):
        _check_page_count(math.prod(map(int, re.findall(r"Size[ZCT]=.(\d{1,30})", element))))
    first, page = tiff.series[0], tiff.series[0].keyframe
    _check_page_count(pages := math.prod(first.shape) // max(page.size, 1))
    # One page that was saved again by another program may still have the whole stack's description.
    if (tiff.imagej_metadata or {}).get("images", 1) > pages or (pages > 1 and first.dataoffset is None):
        check_last_page(tiff)
    if page.imagelength * page.imagewidth > limits.most_pixels():
        raise Image.DecompressionBombError(f"It has more than the limit of {limits.most_pixels():,} pixels.")
    axes, shape = first.axes, tuple(first.shape)
    # Series of other shapes are thumbnails and slide labels.
    count = len(tiff.series) if all(each.shape == first.shape for each in tiff.series) else 1
    if count > 1:
        _check_page_count(count * pages)
        axes, shape = ("R" if tiff.is_ome else "I") + axes, (count, *shape)
    is_picture = page.samplesperpixel in (1, 3) or (
        page.samplesperpixel <= 4 and (page.photometric > 1 or page.extrasamples[-1:] in [(x,) for x in _ALPHA])
    )
    if math.prod(shape) == page.size and is_picture:
        return None
    sides = {axis: side for axis, side in zip(axes, shape, strict=True) if side > 1}
    has_channels = any(axis in _CHANNEL_AXES for axis in sides)
    colour = is_picture and page.samplesperpixel > 2 and not sides.keys() & set(_CHANNEL_AXES) - {"S"}
    axes = "".join("C" if axis in _CHANNEL_AXES else axis for axis in axes)
    planes = [place for place, axis in enumerate(axes) if axis not in "YXC" and shape[place] > 1]
    # ImageJ calls the pages of any plain stack slices.
    is_overridden = stack == "channels" and len(planes) == 1
    unnamed = [place for place in planes if axes[place] in _UNNAMED_AXES or is_overridden]
    if not unnamed or has_channels or stack == "images":
        return Stack(axes, shape, colour=colour, series=count)
    # tifffile saves an [H, W, C] array as H narrow pages.
    if (
        axes[0] in _UNNAMED_AXES
        and len(shape) == 3
        and count == 1
        and shape[2] < min(*shape[:2], _MOST_CHANNELS_IN_A_ROW + 1)
    ):
        return Stack("YXC", shape)
    return Stack(axes[: unnamed[-1]] + "C" + axes[unnamed[-1] + 1 :], shape, guessed=stack is None, series=count)


def check_last_page(tiff: "tifffile.TiffFile") -> None:
    """Refuse a file that is cut off. tifffile would read the pages that remain, so one channel could pass for grey."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (next_page,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    if next_page >= tiff.filehandle.size:
        raise ValueError("it ends before its last page")


def _check_page_count(count: int) -> None:
    if count > limits.MOST_TIFF_PAGES:
        raise StackError(f"has {count:,} pages, and the limit is {limits.MOST_TIFF_PAGES:,}. Split it")


def read_plane(file: BinaryIO, parsed: ParsedStack, page: int | None) -> np.ndarray:
    """Return [H, W, C] as it is stored, with any alpha. Only that plane's pages are decoded."""
    layout = parsed.layout
    if page is None and layout.images > 1:
        sides = " and ".join(f"{side} along {axis}" for axis, side in layout.planes if side > 1)
        raise StackError(f"is a stack of {layout.images} images ({sides}). Give the page to read, from 0")
    if not 0 <= (page or 0) < layout.images:
        raise StackError(f"has the pages 0 to {layout.images - 1}, and not {page}")
    places = iter(np.unravel_index(page or 0, [side for _, side in layout.planes] or [1]))
    index = tuple(slice(None) if axis in "YXC" else int(next(places)) for axis in layout.axes)
    # The leading axes count the pages, and the others lie within each.
    page_size = math.prod(parsed.pages.shape)
    split = next(place for place in range(len(layout.shape)) if math.prod(layout.shape[place:]) == page_size)
    numbers = np.zeros((), int)
    for side, place in zip(layout.shape[:split], index, strict=False):
        numbers = np.add.outer(numbers * side, np.arange(side) if isinstance(place, slice) else place)
    pages = np.stack([read_page(file, parsed.pages, int(number)) for number in np.ravel(numbers)])
    pixels = pages.reshape(*np.shape(numbers), *layout.shape[split:])[(..., *index[split:])]
    kept = "".join(axis for axis in layout.axes if axis in "YXC")
    return np.moveaxis(pixels, [kept.index("Y"), kept.index("X")], [0, 1]).reshape(*layout.size, -1)
