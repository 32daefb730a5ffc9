"""Masks that are stored only inside their boxes, and their conversion to the forms that `detect` returns.

Work and memory then grow with the objects' sizes, and not with the image's.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as rle

from mrcnn.structures.boxes import as_boxes
from mrcnn.structures.masks import Shape, blank_stack, cut_out, minimize_patch

# A Placed is one mask and its position in the image: (top, left, bool [h, w]).
Placed = tuple[int, int, np.ndarray]
NOTHING: Placed = (0, 0, np.zeros((0, 0), bool))
# The form "patches" is internal. Unlike "crop", it keeps the margin by which torchvision's masks extend past their
# boxes.
MASK_FORMS = ("full", "rle", "crop", "patches", None)


@dataclass(frozen=True)
class Patches:
    """N masks of an image of `size` (height, width). Boxes are tight, except a labelled one around SAM's outline."""

    size: tuple[int, int]
    boxes: np.ndarray  # int32 [N, (y1, x1, y2, x2)] in pixels, and zeros for an empty mask
    pieces: list[np.ndarray]  # bool, each of its box's size

    @classmethod
    def from_dense(cls, masks: np.ndarray) -> Patches:
        return cls((masks.shape[0], masks.shape[1]), *cut_out(masks))

    @classmethod
    def from_boxes(cls, size: Shape, boxes: ArrayLike) -> Patches:
        """Make rectangular masks from pixel boxes [N, 4], clipped to the image.

        A box with any area inside the image covers at least one pixel.
        """
        corners = as_boxes(boxes, "boxes").clip(0, np.tile(size[:2], 2))
        if not np.isfinite(corners).all():
            raise ValueError("boxes: expected finite numbers, received NaN. Leave that object out.")
        near = np.minimum(np.rint(corners[:, :2]), np.subtract(size[:2], 1))
        whole = np.hstack([near, np.maximum(np.rint(corners[:, 2:]), near + 1)]).astype(np.int32)
        whole *= (corners[:, 2:] > corners[:, :2]).all(1, keepdims=True)
        return cls((size[0], size[1]), whole, [np.ones(box[2:] - box[:2], bool) for box in whole])

    @classmethod
    def trimmed(cls, size: tuple[int, int], placed: Iterable[Placed]) -> Patches:
        """Make Patches from pieces that lie within the image, and trim their blank margins."""
        boxes, pieces = [], []
        for top, left, piece in placed:
            rows, columns = np.flatnonzero(piece.any(1)), np.flatnonzero(piece.any(0))
            y1, x1, y2, x2 = (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1) if rows.size else (0, 0, 0, 0)
            boxes.append((top + y1, left + x1, top + y2, left + x2) if rows.size else (0, 0, 0, 0))
            pieces.append(piece[y1:y2, x1:x2].copy())
        return cls(size, np.array(boxes, np.int32).reshape(-1, 4), pieces)

    def placed(self) -> Iterable[Placed]:
        return ((box[0], box[1], piece) for box, piece in zip(self.boxes.tolist(), self.pieces, strict=True))

    def select(self, indices: np.ndarray) -> Patches:
        return Patches(self.size, self.boxes[indices], [self.pieces[index] for index in indices])

    def take(self, rows: np.ndarray, columns: np.ndarray) -> Patches:
        """Resample: the result's pixel (y, x) is the one at (rows[y], columns[x]), and blank if that lies outside.

        Within the image, `rows` and `columns` must each be monotonic. That covers scaling, cropping and mirroring.
        """

        def resample(top: int, left: int, piece: np.ndarray) -> Placed:
            ys = np.flatnonzero((rows >= top) & (rows < top + piece.shape[0]))
            xs = np.flatnonzero((columns >= left) & (columns < left + piece.shape[1]))
            if not (ys.size and xs.size):
                return NOTHING
            return ys[0], xs[0], piece.take(rows[ys] - top, 0).take(columns[xs] - left, 1)

        return Patches.trimmed((len(rows), len(columns)), (resample(*placed) for placed in self.placed()))

    def transposed(self) -> Patches:
        return Patches(self.size[::-1], self.boxes[:, [1, 0, 3, 2]], [piece.T for piece in self.pieces])

    def dense(self) -> np.ndarray:
        """Return bool [height, width, N]."""
        masks = blank_stack(self.size, len(self.pieces))
        for index, (y1, x1, y2, x2) in enumerate(self.boxes.tolist()):
            masks[y1:y2, x1:x2, index] = self.pieces[index]
        return masks

    def minimized(self, mini_shape: Shape) -> np.ndarray:
        """Return bool [*mini_shape, N], as `minimize_mask` does. No mask may be empty."""
        minis = blank_stack(mini_shape, len(self.pieces))
        for index, piece in enumerate(self.pieces):
            minis[:, :, index] = minimize_patch(piece, mini_shape)
        return minis


def check_form(form: Any) -> None:
    if not (form is None or (isinstance(form, str) and form in MASK_FORMS)):
        raise ValueError(f'masks: expected "full", "rle", "crop" or None, received {form!r}.')


def run_lengths(size: tuple[int, ...], top: int, left: int, piece: np.ndarray) -> dict[str, Any]:
    """Return COCO's compressed RLE, ready for JSON, of an image of `size` that is blank outside the bool `piece`."""
    height, width = map(int, size)
    if height * width >= 2**32:
        raise ValueError(f'RLE cannot count the pixels of a {width} x {height} image. Ask for masks="crop".')
    by_column = np.pad(piece.T, [(0, 0), (1, 1)])
    columns, rows = np.nonzero(by_column[:, 1:] != by_column[:, :-1])
    # A run that ends at the bottom of a column and continues at the top of the next is a single run.
    switches, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
    counts = np.diff(switches[(repeats == 1) & (switches < height * width)], prepend=0, append=height * width)
    code = rle.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return {"size": [height, width], "counts": code["counts"].decode()}


def within(box: Iterable[int], top: int, left: int, piece: np.ndarray) -> np.ndarray:
    """Return the part of the mask `piece`, placed at (top, left), that lies in the pixel `box`, at the box's size."""
    y1, x1, y2, x2 = box
    crop = np.zeros((y2 - y1, x2 - x1), bool)
    shared = piece[max(y1 - top, 0) : max(y2 - top, 0), max(x1 - left, 0) : max(x2 - left, 0)]
    crop[max(top - y1, 0) :, max(left - x1, 0) :][: shared.shape[0], : shared.shape[1]] = shared
    return crop


def box_of(mask: Placed) -> tuple[int, int, int, int]:
    top, left, piece = mask
    return top, left, top + piece.shape[0], left + piece.shape[1]


def aligned(masks: Sequence[Placed]) -> tuple[int, int, np.ndarray]:
    """Return the top and the left of the box around all `masks`, and the masks inside that box as bool [N, h, w]."""
    boxes = [box_of(mask) for mask in masks if mask[2].size]
    y1, x1, y2, x2 = zip(*boxes or [(0, 0, 0, 0)], strict=True)
    hull = min(y1), min(x1), max(y2), max(x2)
    return hull[0], hull[1], np.array([within(hull, *mask) for mask in masks])


def placed_iou(first: Placed, second: Placed) -> float:
    one, other = aligned([first, second])[2]
    return np.count_nonzero(one & other) / (np.count_nonzero(one | other) or 1)


def in_form(form: str | None, size: tuple[int, int], boxes: np.ndarray, placed: Iterable[Placed]) -> Any:
    """Return the masks of the pixel `boxes` [N, 4] in one of MASK_FORMS.

    `placed` is read one mask at a time, and is not read at all if `form` is None.
    """
    if form == "rle":
        return [run_lengths(size, *each) for each in placed]
    if form == "crop":
        return [within(box, *each) for box, each in zip(boxes.tolist(), placed, strict=True)]
    if form == "patches":
        return Patches.trimmed(size, placed)
    if form is None:
        return None
    try:
        stack = blank_stack(size, len(boxes))
    except (OSError, MemoryError):
        raise MemoryError(
            f'{len(boxes)} full masks of {size[1]} x {size[0]} pixels do not fit. Ask for masks="rle" or "crop".'
        ) from None
    for index, (top, left, piece) in enumerate(placed):
        stack[top : top + piece.shape[0], left : left + piece.shape[1], index] = piece
    return stack
