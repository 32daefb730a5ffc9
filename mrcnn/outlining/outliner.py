"""Turning an image and boxes into outlines: the windows that SAM sees, and the way back to the image's pixels."""

import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from mrcnn.compatibility import require_tensorflow
from mrcnn.io.pixels.levels import bit_depth_range
from mrcnn.io.pixels.scaling import scale_between
from mrcnn.startup import start_tensorflow
from mrcnn.structures.boxes import as_boxes
from mrcnn.structures.patches import NOTHING, Patches, Placed
from mrcnn.weights.sam import SAM, read_sam

if TYPE_CHECKING:
    from mrcnn.outlining.sam import Sam

__all__ = ["SAM", "VERSION", "Outlines", "is_doubtful", "outline"]

# This changes whenever outlines would, so that caches can tell.
VERSION = 3

# SAM was trained at this size. Half of it takes a fifth of the time, but costs thin objects 0.05 of IoU.
_INPUT = 1024
# A box's longer side gets this many of the input's pixels, or else all that it has in the image.
_LEAST_PIXELS = 32
# The input's pixels along a side of one cell of the embedding, and of one logit.
_CELL, _LOGIT = 16, 4
# This bounds the decoder's memory.
_CELLS_IN_A_BATCH = 8192
# A detector's box grows by this share of its size on each side before it cuts the mask.
_SLACK = 0.1
# A labelled box lowers the logits' threshold from 0 until the mask reaches its four sides, but no further than this.
_LOWEST_THRESHOLD = -1.5
# Below this estimate, outlines have an IoU of about 0.5. A higher bar rejects mostly good ones.
_LEAST_QUALITY = 0.7

_LOCK = threading.Lock()


class Outlines(NamedTuple):
    masks: Patches  # They are in the image's pixels, one for each box. A mask may be empty.
    qualities: np.ndarray  # This is SAM's own estimate of each mask's IoU, as float32 [N] from 0 to 1.


def outline(image: np.ndarray, boxes: np.ndarray, *, exact: bool, device: str = "auto") -> Outlines:
    """Return the outline of the object in each of the pixel `boxes` [N, (y1, x1, y2, x2)].

    `image` is [H, W] or [H, W, C], of any bit depth. `exact` says that the boxes are labels, so that each mask stays
    inside its box and should reach its sides. Otherwise they are a detector's, and a mask may pass its box a little.
    A box with no area in the image gets an empty mask of quality 0. `device` is the setting DEVICE.

    The first call with a box loads the network, and downloads it if need be. Threads may call this at the same time.
    """
    if image.ndim not in (2, 3) or not image.size:
        raise ValueError(f"image: expected shape [H, W] or [H, W, C], received {image.shape}. Pass one loaded image.")
    boxes = as_boxes(boxes, "boxes").astype(np.float64)
    if not np.isfinite(boxes).all():
        raise ValueError("boxes: expected finite numbers, received NaN or infinity. Leave that object out.")
    if image.dtype != np.uint8 and len(boxes):
        image = scale_between(image, *bit_depth_range(np.atleast_3d(image)))
    size = (image.shape[0], image.shape[1])
    boxes = _grown(boxes, 0, size)
    if exact:
        limits = Patches.from_boxes(size, boxes).boxes
    else:
        limits = _whole(_grown(boxes, _SLACK * (boxes[:, 2:] - boxes[:, :2]) + 1, size))
    placed, qualities = [NOTHING] * len(boxes), np.zeros(len(boxes), np.float32)
    for window, members in _windows(size, boxes):
        for n, mask, quality in _outline_in(_network(device), image, window, boxes[members], limits[members], exact):
            placed[members[n]], qualities[members[n]] = mask, quality
    return Outlines(Patches.trimmed(size, placed), qualities)


def is_doubtful(outlines: Outlines, boxes: np.ndarray) -> np.ndarray:
    """Return bool [N]: which outlines of labelled boxes a mask head should not learn from.

    Either SAM doubts the outline, or the outline spans less than half of its box, and so is of a part or of nothing.
    """
    labelled = _grown(as_boxes(boxes, "boxes"), 0, outlines.masks.size)
    spanned, whole = ((x[:, 2:] - x[:, :2]).prod(1, dtype=float) for x in (outlines.masks.boxes, labelled))
    return (outlines.qualities < _LEAST_QUALITY) | (2 * spanned < whole)


@functools.cache
def _load(device: str) -> "Sam":
    require_tensorflow()  # This comes before the download.
    try:
        arrays = read_sam()
    except ValueError as error:  # Callers take a ValueError for a fault of one image, and go on to the next.
        raise OSError(str(error)) from None
    start_tensorflow()
    from mrcnn.outlining.sam import Sam

    return Sam(arrays, device)


def _network(device: str) -> "Sam":
    with _LOCK:
        return _load(device)


def _grown(boxes: np.ndarray, margins: np.ndarray | float, size: tuple[int, int]) -> np.ndarray:
    """Move the sides of `boxes` [N, 4] outwards by `margins` [N, 1 or 2], but not past an image of `size`."""
    return np.hstack([boxes[:, :2] - margins, boxes[:, 2:] + margins]).clip(0, np.tile(size, 2))


def _whole(boxes: np.ndarray) -> np.ndarray:
    """Return the smallest boxes of whole numbers that hold `boxes` [N, 4]."""
    return np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(np.int64)


def _windows(size: tuple[int, int], boxes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield few windows (y1, x1, y2, x2), each with the indices of its boxes. Every box with an area is in one.

    The smallest box that is left sets the size of the next row of windows. Each window takes all the
    boxes that it holds, since larger boxes have enough pixels in it too.
    """
    extents = boxes[:, 2:] - boxes[:, :2]
    sides = extents.max(1)
    padded = _whole(_grown(boxes, sides[:, None] / 4 + 8, size))
    widest = np.maximum(sides * _INPUT / _LEAST_PIXELS, _INPUT)
    left = np.flatnonzero((extents > 0).all(1))
    while left.size:
        side = int(widest[left].min())
        # An image that is only a little larger than a window is not worth a second one.
        extent = np.where(np.less_equal(size, 1.4 * side), size, side)
        small = left[widest[left] <= 2 * side]
        top = min(padded[small, 0].min(), size[0] - extent[0])
        row = small[padded[small, 2] <= top + extent[0]]
        while row.size:
            corner = np.array([top, min(padded[row, 1].min(), size[1] - extent[1])])
            inside = ((padded[left, :2] >= corner) & (padded[left, 2:] <= corner + extent)).all(1)
            members, left = left[inside], left[~inside]
            row = np.setdiff1d(row, members)
            yield _around(padded[members], size), members


def _around(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the smallest window around `boxes`, but no smaller than the input, since more zoom does not help."""
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    extent = np.maximum(high - low, np.minimum(size, _INPUT))
    corner = ((low + high - extent) // 2).clip(0, size - extent)
    return np.concatenate([corner, corner + extent])


def _input_for(pixels: np.ndarray) -> np.ndarray:
    """Return the float32 RGB input [h, w, 3] for a window's pixels [H, W] or [H, W, C].

    SAM expects an image that is stretched to a square of _INPUT pixels. A tiny image gets a smaller square, since more
    pixels would show nothing new. The short side of a long image is stretched by a factor of 2 at most.
    """
    shape = np.array(pixels.shape[:2])
    longer = np.clip(6 * shape.max(), _INPUT // 2, _INPUT)
    height, width = (np.ceil(longer * np.minimum(2 * shape / shape.max(), 1) / 32).astype(int) * 32).tolist()

    def resized(plane: np.ndarray) -> np.ndarray:
        # Only averaging shrinks without aliasing, and OpenCV averages only if neither axis grows.
        plane = cv2.resize(plane, (min(width, shape[1]), min(height, shape[0])), interpolation=cv2.INTER_AREA)
        return cv2.resize(plane.astype(np.float32), (width, height))

    planes = map(resized, np.atleast_3d(pixels).transpose(2, 0, 1))
    colours = [plane for _, plane in zip(range(3), planes, strict=False)]
    colours += [np.mean(colours, 0)] * (3 - len(colours))
    # Any further channel may be the one that shows the objects, so each is mixed into all three colours.
    further = sum(plane[..., None] for plane in planes)
    return (np.dstack(colours) + further) / max(np.atleast_3d(pixels).shape[2] - 2, 1)


def _outline_in(
    sam: "Sam", image: np.ndarray, window: np.ndarray, boxes: np.ndarray, limits: np.ndarray, exact: bool
) -> Iterator[tuple[int, Placed, float]]:
    """Yield the index, mask and quality of each of a window's `boxes`. A mask is cut to its pixel box in `limits`."""
    origin = np.tile(window[:2], 2)
    pixels = _input_for(image[window[0] : window[2], window[1] : window[3]])
    embedding, scale = sam.encode(pixels), np.tile(pixels.shape[:2] / (window[2:] - window[:2]), 2)
    prompts, regions = (boxes - origin) * scale, (limits - origin) * scale
    near = _near_cells(regions, np.array(pixels.shape[:2]) // _CELL)
    extents = near[:, 2:] - near[:, :2]
    for extent in np.unique(extents, axis=0):
        alike = np.flatnonzero((extents == extent).all(1))
        step = _CELLS_IN_A_BATCH // max(extent.prod(), 256)
        for batch in np.split(alike, range(step, len(alike), step)):
            logits, ious = sam.decode(embedding, prompts[batch], near[batch])
            for n, own, iou in zip(batch, logits[..., 0], ious[:, 0], strict=True):
                region = (regions[n] - _CELL * np.tile(near[n, :2], 2)) / _LOGIT
                yield n, (limits[n, 0], limits[n, 1], _mask(own, region, limits[n, 2:] - limits[n, :2], exact)), iou


def _near_cells(boxes: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return a rectangle of cells [N, 4] around each box of the input, within an embedding of `grid` (h, w) cells.

    Sides are multiples of 8, so that many boxes can share a batch without changing each other's results.
    """
    held = _whole(boxes / _CELL)
    extents = np.minimum(-(-(held[:, 2:] - held[:, :2] + 4) // 8) * 8, grid)
    corners = ((held[:, :2] + held[:, 2:] - extents) // 2).clip(0, grid - extents)
    return np.hstack([corners, corners + extents])


def _bilinear(start: float, stop: float, outputs: int, inputs: int) -> np.ndarray:
    """Return the float32 matrix [outputs, inputs] that resamples the stretch of an axis from `start` to `stop`."""
    centres = (start + (np.arange(outputs) + 0.5) * (stop - start) / outputs - 0.5).clip(0, inputs - 1)
    return np.maximum(1 - np.abs(centres[:, None] - np.arange(inputs)), 0).astype(np.float32)


def _mask(logits: np.ndarray, region: np.ndarray, shape: np.ndarray, exact: bool) -> np.ndarray:
    """Return the bool mask, of `shape` (h, w), in the `region` (y1, x1, y2, x2) of `logits`."""
    rows, columns = (_bilinear(region[axis], region[axis + 2], shape[axis], logits.shape[axis]) for axis in (0, 1))
    wide, threshold = logits @ columns.T, 0.0
    if exact:
        # Each side is two pixels deep, since labels are seldom more precise.
        sides = rows[:2] @ wide, rows[-2:] @ wide, rows @ wide[:, :2], rows @ wide[:, -2:]
        threshold = np.clip(min(side.max() for side in sides), _LOWEST_THRESHOLD, 0)
    # Bands keep a huge box from being held as floats.
    return np.vstack([rows[top : top + 512] @ wide > threshold for top in range(0, len(rows), 512)])
