"""Masks as annotation files hold them, drawn only when they are needed and only at the size that is needed.

An instance's mask is the union of its parts. Every part can give its *run bounds*: the sorted flat pixel indices start,
end, start, end, ... of its runs of pixels. Run bounds can be resampled without drawing the mask at full size.

An outline is float [V, (x, y)] in pixels, closed implicitly. Pixel (row, column) spans [column, column + 1) by [row,
row + 1), and is inside when its centre is, by the even-odd rule. COCO's coordinates mean the same.
"""

from __future__ import annotations

import math
import reprlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pycocotools import mask as coco_mask

from mrcnn.datasets.mask_pixels import object_pixels
from mrcnn.io import limits
from mrcnn.structures.masks import blank_stack
from mrcnn.structures.patches import NOTHING, Patches, Placed

_FAR = 10  # An outline is far from its image if it reaches this many times the image's longer side.
Extent = tuple[float, float, float, float]  # (x1, y1, x2, y2) in pixels


def rectangle(x: float, y: float, width: float, height: float) -> np.ndarray:
    """Return the outline of the rectangle with a corner at (x, y)."""
    return np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]], np.float64)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0.0) -> np.ndarray:
    """Return the outline of an ellipse centred on (x, y), turned clockwise on screen by `angle` radians."""
    # With this many vertices, no chord is more than 0.02 pixels from the curve.
    count = min(16 + int(16 * math.sqrt(max(abs(radius_x), abs(radius_y)))), 4096)
    steps = np.linspace(0, 2 * np.pi, count, endpoint=False)
    points = (radius_x * np.cos(steps) + 1j * radius_y * np.sin(steps)) * np.exp(1j * angle)
    return np.column_stack([x + points.real, y + points.imag])


def rotated(outline: np.ndarray, degrees: float, centre: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the outline turned clockwise on screen about `centre`, (x, y)."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (outline - centre) @ [[cos, sin], [-sin, cos]] + centre


def rasterise(outlines: Sequence[np.ndarray], height: int, width: int) -> np.ndarray:
    """Draw N outlines as masks, bool [height, width, N], for use in a Dataset's own `load_mask`."""
    masks = blank_stack((height, width), len(outlines))
    for plane, outline in zip(masks.transpose(2, 0, 1), outlines, strict=True):
        if len(found := run_bounds(outline, height, width)):
            plane.reshape(-1)[found[0] : found[-1]] = np.repeat(np.arange(len(found) - 1) % 2 == 0, np.diff(found))
    return masks


def run_bounds(outline: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the sorted flat pixel indices at which the runs inside an outline start and end, along the rows."""
    x0, y0 = outline.T - 0.5
    x1, y1 = np.roll(outline, -1, axis=0).T - 0.5
    first = np.ceil(np.minimum(y0, y1)).clip(0, height).astype(np.int64)
    counts = np.ceil(np.maximum(y0, y1)).clip(0, height).astype(np.int64) - first
    # `edge` and `rows` have one entry for each row of pixel centres that each edge crosses.
    edge = np.repeat(np.arange(len(outline)), counts)
    rows = np.arange(len(edge)) + (first + counts - np.cumsum(counts))[edge]
    crossings = x0[edge] + (rows - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    return np.sort(rows * width + np.ceil(crossings).clip(0, width).astype(np.int64))


class SizeMismatchError(OSError):
    """An image is not of the size that it was annotated at."""


class MaskPart(Protocol):
    """One part of an instance's mask, such as a polygon or a set of run lengths."""

    @property
    def by_column(self) -> bool:
        """Whether the run bounds count down the columns, as COCO does, and not along the rows."""

    def run_bounds(self, height: int, width: int) -> np.ndarray: ...


def _numbers(values: Any) -> tuple[array[float], list[float]]:
    """Return the numbers both as a compact array, for storing, and as a list, which is quicker to iterate."""
    if not isinstance(values, list):
        raise TypeError
    try:
        return array("d", values), values
    except TypeError:  # some tools write numbers as text
        return _numbers([float(value) for value in values])


class Outline:
    """A polygon, made from the list x, y, x, y, ... in pixels. Any other input raises ValueError."""

    __slots__ = ("bounds", "points")
    by_column = False

    def __init__(self, values: Any) -> None:
        try:
            self.points, numbers = _numbers(values)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"should have a list of numbers as its outline, not {reprlib.repr(values)}") from None
        if len(numbers) % 2 or not math.isfinite(sum(numbers, 0.0)):
            raise ValueError(f"should have pairs of finite numbers as its outline, not {reprlib.repr(values)}")
        # Sorting has a fast path for floats, which min and max lack.
        xs, ys = sorted(numbers[::2]), sorted(numbers[1::2])
        self.bounds = x1, y1, x2, y2 = (xs[0], ys[0], xs[-1], ys[-1]) if numbers else (0, 0, 0, 0)
        if len(xs) > limits.MOST_VERTICES:
            raise ValueError(f"has {len(xs):,} vertices, and the limit is {limits.MOST_VERTICES:,}")
        if max(-x1, -y1, x2, y2) > limits.FURTHEST_VERTEX:
            raise ValueError(f"has a vertex further out than the limit of {limits.FURTHEST_VERTEX:,} pixels")
        if len(xs) * (x2 - x1 + y2 - y1) > limits.LONGEST_OUTLINE:
            vertices = self.vertices()
            if np.abs(vertices - np.roll(vertices, 1, 0)).sum() > limits.LONGEST_OUTLINE:
                raise ValueError(f"has an outline longer than the limit of {limits.LONGEST_OUTLINE:,} pixels")

    @classmethod
    def through(cls, vertices: np.ndarray) -> Outline:
        """Make the polygon through `vertices`, float [V, (x, y)]."""
        return cls(vertices.ravel().tolist())

    def vertices(self) -> np.ndarray:
        return np.array(self.points).reshape(-1, 2)

    def is_plainly_solid(self, height: int, width: int) -> bool:
        """Return whether the polygon lies in the image and three of its vertices span a wide triangle.

        This quick test spares drawing most outlines to check that they cover a pixel.
        """
        x1, y1, x2, y2 = self.bounds
        if len(p := self.points) < 6 or x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            return False
        i, j = len(p) // 6 * 2, len(p) // 3 * 2
        twice_area = abs((p[i] - p[0]) * (p[j + 1] - p[1]) - (p[j] - p[0]) * (p[i + 1] - p[1]))
        return twice_area > 2 * (x2 - x1 + y2 - y1)

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        return run_bounds(self.vertices(), height, width)


class Box(Outline):
    """An outline that is only a box, turned or not."""

    __slots__ = ()

    @classmethod
    def between(cls, x1: float, y1: float, x2: float, y2: float, degrees: float = 0) -> Outline:
        """Make the box between two corners, turned clockwise about its centre by `degrees`."""
        corners = rectangle(x1, y1, x2 - x1, y2 - y1)
        return cls.through(rotated(corners, degrees, corners.mean(0)) if degrees else corners)


class CocoOutline(Outline):
    """A polygon that covers exactly the pixels that pycocotools gives it."""

    __slots__ = ()
    by_column = True

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        # pycocotools would take two vertices for a box.
        if len(self.points) < 6:
            return np.zeros(0, np.int64)
        # pycocotools walks the whole outline, which takes seconds if the outline strays far from the image.
        if max(map(abs, self.bounds)) > _FAR * max(height, width):
            return run_bounds(self.vertices()[:, ::-1], width, height)
        return _run_bounds_between(decode_counts(coco_mask.frPyObjects([self.points], height, width)[0]["counts"]))


class CocoBox(CocoOutline, Box):
    """A box that covers exactly the pixels that pycocotools gives it."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Rings:
    """Outlines of which the inner ones are holes, by the even-odd rule."""

    outlines: Sequence[Outline]
    by_column = False

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        return np.sort(np.concatenate([outline.run_bounds(height, width) for outline in self.outlines]))


@dataclass(frozen=True, slots=True)
class Holed:
    """A part less the pixels of its `holes`. The holes must have the same `by_column` as the part."""

    whole: MaskPart
    holes: Sequence[MaskPart]

    @property
    def by_column(self) -> bool:
        return self.whole.by_column

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        own = self.whole.run_bounds(height, width)
        runs = np.concatenate([hole.run_bounds(height, width) for hole in self.holes]).reshape(-1, 2)
        places = np.union1d(own, runs).astype(np.int64)
        # Holes can overlap, so a pixel is outside them all when as many of their runs have ended as have begun.
        begun, ended = (np.searchsorted(np.sort(side), places, "right") for side in runs.T)
        inside = (np.searchsorted(own, places, "right") % 2 == 1) & (begun == ended)
        return places[np.diff(inside, prepend=False)]


def decode_counts(text: bytes) -> np.ndarray:
    """Return the run lengths in COCO's compressed string. pycocotools neither exposes them nor checks the string."""
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if not digits.size:
        return digits
    # Each digit has five bits, the lowest first, and a sixth that says whether more follow.
    ends = np.flatnonzero(digits & 32 == 0)
    lengths = np.diff(ends, prepend=-1)
    if digits.min() < 0 or digits.max() > 63 or digits[-1] & 32 or lengths.max() > 8:
        raise ValueError(f"should have COCO's run-length code as its counts, not {reprlib.repr(text)[1:]}")
    starts = ends - lengths + 1
    counts = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - starts.repeat(lengths)), starts)
    counts -= (digits[ends] >> 4 & 1) << 5 * lengths
    # From the fourth count on, the string holds counts[i] - counts[i - 2].
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _run_bounds_between(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum()[: len(counts) // 2 * 2]


@dataclass(frozen=True, slots=True)
class CocoRuns:
    """COCO's run lengths, compressed or not."""

    counts: bytes | np.ndarray
    by_column = True

    def lengths(self) -> np.ndarray:
        return decode_counts(self.counts) if isinstance(self.counts, bytes) else self.counts

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        return _run_bounds_between(self.lengths())


@dataclass(frozen=True, slots=True)
class Runs:
    """A mask whose run bounds are known already. They are valid only for an image of the right size."""

    known: np.ndarray
    by_column: bool = False

    @classmethod
    def of(cls, mask: np.ndarray) -> Runs:
        return cls(np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)))

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        return self.known


@dataclass(frozen=True, slots=True)
class Bitmap:
    """A small mask, `width` pixels wide, whose corner is at (`top`, `left`). The image's border cuts it off."""

    top: int
    left: int
    width: int
    own_run_bounds: np.ndarray  # counted along the rows of the small mask
    by_column = False

    @classmethod
    def of(cls, mask: np.ndarray, top: int, left: int) -> Bitmap:
        """Make a Bitmap from `mask`, bool [h, w]."""
        if max(abs(top), abs(left)) > limits.FURTHEST_VERTEX:
            raise ValueError(f"has a mask further out than the limit of {limits.FURTHEST_VERTEX:,} pixels")
        # The added column ends every run on its own row.
        return cls(top, left, mask.shape[1] + 1, Runs.of(np.pad(mask, [(0, 0), (0, 1)])).known)

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        rows, columns = np.divmod(self.own_run_bounds, self.width)
        rows += self.top
        return (rows * width + (columns + self.left).clip(0, width))[(rows >= 0) & (rows < height)]


@dataclass(frozen=True, slots=True)
class MaskFile:
    """A picture of one object. The object is its bright pixels, or its dark pixels if it is drawn `on_white`."""

    path: Path
    on_white: bool = False
    by_column = False

    def run_bounds(self, height: int, width: int) -> np.ndarray:
        mask = object_pixels(self.path)
        if mask.shape != (height, width):
            raise SizeMismatchError(
                f"The mask {self.path} is {mask.shape[1]} x {mask.shape[0]} pixels, and its image is {width} x "
                f"{height}. Make it again at the image's size."
            )
        return Runs.of(~mask if self.on_white else mask).known


def extent_of(part: MaskPart, size: tuple[int, int] | None) -> Extent:
    """Return the box around a part, in an image of `size` (height, width).

    If `size` is None and the part is no outline, the box is infinite.
    """
    if isinstance(part, Holed):
        return extent_of(part.whole, size)
    if isinstance(part, Outline):
        return part.bounds
    if size is None:
        return -math.inf, -math.inf, math.inf, math.inf
    runs, length = part.run_bounds(*size).reshape(-1, 2).astype(np.int64), size[not part.by_column]
    if not len(runs := runs[runs[:, 1] > runs[:, 0]]):
        return 0, 0, 0, 0
    (first_lines, starts), (last_lines, ends) = np.divmod(runs[:, 0], length), np.divmod(runs[:, 1] - 1, length)
    # A run that goes on into the next line touches both sides of the image.
    low, high = (0, length) if (first_lines < last_lines).any() else (int(starts.min()), int(ends.max()) + 1)
    first, last = int(first_lines[0]), int(last_lines[-1]) + 1
    return (first, low, last, high) if part.by_column else (low, first, high, last)


def covers_pixels(part: MaskPart, height: int, width: int) -> bool:
    run_bounds = part.run_bounds(height, width)
    return bool((run_bounds[1::2] > run_bounds[::2]).any())


def _sample(run_bounds: np.ndarray, line_length: int, lines: np.ndarray, places: np.ndarray) -> Placed:
    """Draw a mask on the grid of `lines` by `places`, which are both strictly increasing.

    A run bound that falls between grid points moves to the next grid point.
    """
    line, place = np.divmod(run_bounds, line_length)
    line_index, width = np.searchsorted(lines, line), len(places)
    on_a_line = lines.take(line_index, mode="clip") == line
    runs = (line_index * width + np.searchsorted(places, place) * on_a_line).reshape(-1, 2)
    runs = runs[runs[:, 1] > runs[:, 0]].ravel()
    if not runs.size:
        return NOTHING
    top, bottom = runs[0] // width, -(-runs[-1] // width)
    lengths = np.diff(runs, prepend=top * width, append=bottom * width)
    return top, 0, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, width)


def _union(placed: Sequence[Placed]) -> Placed:
    placed = [each for each in placed if each[2].size]
    if len(placed) < 2:
        return placed[0] if placed else NOTHING
    corners = np.array([(top, left, top + piece.shape[0], left + piece.shape[1]) for top, left, piece in placed])
    origin = corners[:, :2].min(0)
    whole = np.zeros(corners[:, 2:].max(0) - origin, bool)
    for (y1, x1, y2, x2), (_, _, piece) in zip(corners - np.tile(origin, 2), placed, strict=True):
        whole[y1:y2, x1:x2] |= piece
    return origin[0], origin[1], whole


@dataclass(frozen=True)
class Regions:
    """N masks of an image of `size` (height, width), not yet drawn. `select` and `take` are as in Patches.

    With an EXIF `orientation` from 5 to 8, the parts describe the pixels as they are stored, and are turned upright.
    """

    size: tuple[int, int]
    instances: Sequence[Sequence[MaskPart]]
    orientation: int = 1

    def select(self, indices: np.ndarray) -> Regions:
        return Regions(self.size, [self.instances[index] for index in indices], self.orientation)

    def take(self, rows: np.ndarray, columns: np.ndarray) -> Patches:
        height, width = self.size
        if self.orientation >= 5:
            rows = height - 1 - rows if self.orientation in (7, 8) else rows
            columns = width - 1 - columns if self.orientation in (6, 7) else columns
            return Regions((width, height), self.instances).take(columns, rows).transposed()
        ys, xs = np.unique(rows.clip(0, height - 1)), np.unique(columns.clip(0, width - 1))

        def draw(part: MaskPart) -> Placed:
            if not part.by_column:
                return _sample(part.run_bounds(height, width), width, ys, xs)
            left, top, piece = _sample(part.run_bounds(height, width), height, xs, ys)
            return top, left, piece.T

        drawn = Patches.trimmed((len(ys), len(xs)), (_union(list(map(draw, parts))) for parts in self.instances))
        if np.array_equal(ys, rows) and np.array_equal(xs, columns):
            return drawn
        return drawn.take(_positions(ys, rows), _positions(xs, columns))


def _positions(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each value of `wanted` in the sorted array `known`, or -1 where it is absent."""
    found = np.searchsorted(known, wanted)
    return np.where(known.take(found, mode="clip") == wanted, found, -1)


def at_full_size(masks: Regions | Patches) -> Patches:
    return masks if isinstance(masks, Patches) else masks.take(*map(np.arange, masks.size))
