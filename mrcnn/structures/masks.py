"""Instance masks: overlap, resizing, and moving between a box and the whole image.

Stacks of masks are indexed [height, width, N]. In the stacks returned here, each `masks[:, :, i]` is contiguous in
memory. The work on an instance is confined to its box.
"""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.structures.boxes import as_boxes, as_masks, compute_overlaps, extract_bboxes, require_same_count
from mrcnn.structures.resizing import bilinear, scaled_length

Shape = Sequence[int] | np.ndarray

# A sample halfway between a set and an unset pixel counts as unset, whichever way float32 rounded it.
_OVER_HALF = 0.5 + 1e-6
_SPARSE_BYTES = 2**26
# Detections of different classes are the same object if their masks have an IoU of SAME_MASK_IOU or more. Without
# masks, their boxes must have SAME_BOX_IOU.
SAME_MASK_IOU, SAME_BOX_IOU = 2 / 3, 0.8


def blank_stack(shape: Shape, count: int, dtype: Any = bool) -> np.ndarray:
    """Return zeros [height, width, count]. A large stack takes memory only for the rows that are written."""
    planes = count, int(shape[0]), int(shape[1])
    if (size := math.prod(planes) * np.dtype(dtype).itemsize) < _SPARSE_BYTES:
        return np.zeros(planes, dtype).transpose(1, 2, 0)
    # NumPy would ask for huge pages, and then writing a single pixel would cost 2 MB.
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(planes).transpose(1, 2, 0)


def cut_out(masks: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return each instance's pixel box and the bool mask inside it."""
    boxes = extract_bboxes(masks)
    patches = [masks[y1:y2, x1:x2, index] for index, (y1, x1, y2, x2) in enumerate(boxes.tolist())]
    return boxes, [np.ascontiguousarray(patch if patch.dtype == bool else patch > 0.5) for patch in patches]


def compute_overlaps_masks(masks1: ArrayLike, masks2: ArrayLike) -> np.ndarray:
    """Return the IoU, float32 [N, M], of masks [height, width, N] with masks [height, width, M].

    Values over 0.5 are inside a mask. Empty masks have an IoU of 0.
    """
    first, second = as_masks(masks1, "masks1"), as_masks(masks2, "masks2")
    overlaps = np.zeros((first.shape[2], second.shape[2]), np.float32)
    if not overlaps.size:
        return overlaps
    if first.shape[:2] != second.shape[:2]:
        raise ValueError(
            f"Masks to compare: expected the same height and width, received {first.shape[:2]} and "
            f"{second.shape[:2]}. Expand mini masks with expand_mask, and take both sets from the same image size."
        )
    (boxes1, patches1), (boxes2, patches2) = cut_out(first), cut_out(second)
    areas1, areas2 = ([np.count_nonzero(patch) for patch in patches] for patches in (patches1, patches2))
    corners1, corners2 = boxes1.tolist(), boxes2.tolist()
    for i, j in np.argwhere(compute_overlaps(boxes1, boxes2)).tolist():
        down, right = corners2[j][0] - corners1[i][0], corners2[j][1] - corners1[i][1]
        one = patches1[i][max(down, 0) :, max(right, 0) :]
        other = patches2[j][max(-down, 0) :, max(-right, 0) :]
        rows, columns = map(min, one.shape, other.shape)
        shared = np.count_nonzero(one[:rows, :columns] & other[:rows, :columns])
        if shared:
            overlaps[i, j] = shared / (areas1[i] + areas2[j] - shared)
    return overlaps


def _nearest_sources(length: int, scale: float) -> np.ndarray:
    """Return the source pixel of each scaled pixel, corner to corner, exactly as `scipy.ndimage.zoom` picks it."""
    count = scaled_length(length, scale)
    positions = np.arange(count) * ((length - 1) / max(count - 1, 1))
    # At some sizes rounding error puts the last position past the edge, and zoom() leaves that pixel blank.
    return np.where(positions > length - 1, length, np.floor(positions + 0.5)).astype(np.intp)


def resize_mask(
    mask: ArrayLike, scale: float, padding: Sequence[Sequence[int]], crop: Sequence[int] | None = None
) -> np.ndarray:
    """Do to masks [height, width, N] what `resize_image` did to their image, by nearest neighbour, keeping the dtype.

    `scale`, `padding` and `crop` are as `resize_image` returned them, in pixels. With a crop, padding is not applied.
    """
    masks = as_masks(mask, "mask")
    if not scale > 0:
        raise ValueError(f"scale: expected a positive number, received {scale}. Pass the one from resize_image.")
    rows, columns = resizing_sources(masks.shape, scale, padding, crop)
    result = blank_stack((len(rows), len(columns)), masks.shape[2], masks.dtype)
    boxes = extract_bboxes(masks)
    spans = np.hstack([np.searchsorted(rows, boxes[:, 0::2]), np.searchsorted(columns, boxes[:, 1::2])])
    for index, (y1, y2, x1, x2) in enumerate(spans.tolist()):
        if y1 < y2 and x1 < x2:
            ys, xs = rows[y1:y2], columns[x1:x2]
            patch = masks[ys[0] : ys[-1] + 1, xs[0] : xs[-1] + 1, index]
            result[y1:y2, x1:x2, index] = patch.take(xs - xs[0], axis=1).take(ys - ys[0], axis=0)
    return result


def resizing_sources(
    shape: Shape, scale: float, padding: Sequence[Sequence[int]], crop: Sequence[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the source row of each of `resize_mask`'s output rows, and the same for its columns.

    Both arrays are ascending. The sources of the padding lie outside the mask.
    """
    rows, columns = _nearest_sources(shape[0], scale), _nearest_sources(shape[1], scale)
    if crop is not None:
        return rows[crop[0] : crop[0] + crop[2]], columns[crop[1] : crop[1] + crop[3]]
    if np.ndim(padding) != 2 or len(padding) < 2 or np.min(padding) < 0:
        raise ValueError(
            f"padding: expected [(top, bottom), (left, right), (0, 0)], none negative, received {padding!r}. "
            "Pass the one from resize_image."
        )
    rows = np.pad(rows, tuple(padding[0]), constant_values=(-1, shape[0]))
    return rows, np.pad(columns, tuple(padding[1]), constant_values=(-1, shape[1]))


def _pixel_boxes(boxes: ArrayLike, name: str) -> list[list[int]]:
    corners = as_boxes(boxes, name)
    if corners.dtype.kind == "f" and not (np.isfinite(corners) & (corners == np.rint(corners))).all():
        raise ValueError(
            f"{name}: expected whole pixels, received {np.array2string(corners, threshold=8)}. "
            "Round the boxes, or convert normalised ones with denorm_boxes."
        )
    return corners.astype(np.int64).tolist()


def minimize_mask(bbox: ArrayLike, mask: ArrayLike, mini_shape: Shape) -> np.ndarray:
    """Cut each of the masks [height, width, N] out of its pixel box in `bbox` [N, 4], and resize it to `mini_shape`.

    Returns bool [mini height, mini width, N]. `expand_mask` is the approximate inverse.
    """
    masks, boxes = as_masks(mask, "mask"), _pixel_boxes(bbox, "bbox")
    require_same_count(bbox=len(boxes), mask=masks.shape[2])
    if np.shape(mini_shape) != (2,) or min(mini_shape) < 1:
        raise ValueError(f"mini_shape: expected (height, width), received {mini_shape!r}. Check MINI_MASK_SHAPE.")
    result = blank_stack(mini_shape, len(boxes))
    for index, (y1, x1, y2, x2) in enumerate(boxes):
        patch = masks[y1:y2, x1:x2, index]
        if not patch.size or min(y1, x1, y2, x2) < 0:
            raise ValueError(
                f"bbox[{index}]: expected a box with some area inside the {masks.shape[0]} x {masks.shape[1]} mask, "
                f"received {boxes[index]}. Drop instances whose mask is empty, as resizing or cropping can leave it."
            )
        result[:, :, index] = minimize_patch(patch.astype(bool), mini_shape)
    return result


def minimize_patch(patch: np.ndarray, mini_shape: Shape) -> np.ndarray:
    return bilinear(patch, int(mini_shape[0]), int(mini_shape[1])) > _OVER_HALF


def stretch_mask(small: np.ndarray, box: list[int], size: Shape, threshold: float) -> tuple[int, int, np.ndarray]:
    """Stretch `small` over the pixel `box`. Returns (top, left, bool [h, w]) of the part inside an image of `size`."""
    y1, x1, y2, x2 = box
    top, left, bottom, right = max(y1, 0), max(x1, 0), min(y2, size[0]), min(x2, size[1])
    if top >= bottom or left >= right:
        return 0, 0, np.zeros((0, 0), bool)
    stretched = bilinear(small if small.dtype.kind == "f" else small != 0, y2 - y1, x2 - x1)
    return top, left, stretched[top - y1 : bottom - y1, left - x1 : right - x1] >= threshold


def _paste_all(masks: np.ndarray, boxes: list[list[int]], image_shape: Shape, threshold: float) -> np.ndarray:
    result = blank_stack(image_shape, len(boxes))
    for index, box in enumerate(boxes):
        top, left, piece = stretch_mask(masks[index], box, image_shape, threshold)
        result[top : top + piece.shape[0], left : left + piece.shape[1], index] = piece
    return result


def expand_mask(bbox: ArrayLike, mini_mask: ArrayLike, image_shape: Shape) -> np.ndarray:
    """Stretch mini masks [h, w, N] over their pixel boxes `bbox` [N, 4]. Returns bool [height, width, N]."""
    minis, boxes = as_masks(mini_mask, "mini_mask"), _pixel_boxes(bbox, "bbox")
    # Spare boxes are allowed, as a batch pads them with zeros.
    boxes = boxes[: minis.shape[2]]
    require_same_count(bbox=len(boxes), mini_mask=minis.shape[2])
    return _paste_all(minis.transpose(2, 0, 1), boxes, image_shape, _OVER_HALF)


def unmold_mask(mask: ArrayLike, bbox: ArrayLike, image_shape: Shape) -> np.ndarray:
    """Stretch the network's probabilities [h, w] over the pixel box `bbox` [4].

    Returns bool [height, width], true where the probability is 0.5 or more.
    """
    if np.ndim(mask) != 2 or np.shape(bbox) != (4,):
        raise ValueError(
            f"mask and bbox: expected shapes [h, w] and [4], received {np.shape(mask)} and {np.shape(bbox)}. "
            "Pass one detection, and the mask of its class."
        )
    return unmold_masks(np.asarray(mask)[None], np.asarray(bbox)[None], image_shape)[:, :, 0]


def unmold_masks(masks: ArrayLike, boxes: ArrayLike, image_shape: Shape) -> np.ndarray:
    """Apply `unmold_mask` to probabilities [N, h, w] and pixel boxes [N, 4]. Returns bool [height, width, N]."""
    probabilities, corners = np.asarray(masks), _pixel_boxes(boxes, "boxes")
    if probabilities.ndim != 3:
        raise ValueError(
            f"masks: expected shape [N, h, w], received {probabilities.shape}. Pick each detection's class first."
        )
    require_same_count(masks=len(probabilities), boxes=len(corners))
    return _paste_all(probabilities, corners, image_shape, 0.5)
