"""Box arithmetic, and shape checks for the boxes and masks that users pass.

A box is (y1, x1, y2, x2). In pixels, (y2, x2) is the first pixel past the box. In normalised coordinates, it is the
last pixel inside the box.
"""

import numpy as np
from numpy.typing import ArrayLike

# This limit is far above any real growth, yet the area of a box whose sides grow by exp(30) still fits in float32.
_MAX_LOG_GROWTH = 30.0
_FAR_CORNER = np.array([0, 0, 1, 1])


def as_boxes(boxes: ArrayLike, name: str) -> np.ndarray:
    """Return `boxes` as [N, 4], without copying. Further columns, such as a class id or a score, are left out."""
    array = np.asarray(boxes)
    if array.shape == (0,):
        return array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] < 4:
        raise ValueError(
            f"{name}: expected shape [N, 4], received {array.shape}. Pass one row per box; wrap a single box as [box]."
        )
    return array[:, :4]


def as_masks(masks: ArrayLike, name: str) -> np.ndarray:
    """Return `masks` as [height, width, N], without copying."""
    array = np.asarray(masks)
    if array.ndim != 3:
        raise ValueError(
            f"{name}: expected shape [height, width, instances], received {array.shape}. "
            "Stack masks on the last axis; pass a single mask as mask[..., None]."
        )
    return array


def require_same_count(**counts: int) -> None:
    """Raise unless the named arguments all describe the same number of instances."""
    if len(set(counts.values())) > 1:
        received = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(
            f"{' and '.join(counts)}: expected the same number of instances, received {received}. "
            "Filter them all with the same indices."
        )


def extract_bboxes(mask: ArrayLike) -> np.ndarray:
    """Return the tightest pixel box round the non-zero values of each mask in [height, width, N].

    The result is int32 [N, (y1, x1, y2, x2)], with a row of zeros for an empty mask.
    """
    masks = as_masks(mask, "mask")
    boxes = np.zeros((masks.shape[2], 4), np.int32)
    # Reducing over rows is fast in every memory layout. The slow direction then sees only the occupied columns.
    for index, occupied in enumerate(np.transpose(masks.any(axis=0))):
        columns = np.flatnonzero(occupied)
        if columns.size:
            left, right = columns[0], columns[-1] + 1
            rows = np.flatnonzero(masks[:, left:right, index].any(axis=1))
            boxes[index] = rows[0], left, rows[-1] + 1, right
    return boxes


def _floating(values: ArrayLike) -> np.ndarray:
    """Convert to floats, since unsigned coordinates would wrap round, and narrow integers' areas would overflow."""
    array = np.asarray(values)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _iou(box: np.ndarray, boxes: np.ndarray, box_area: ArrayLike, boxes_area: np.ndarray) -> np.ndarray:
    sides = np.minimum(boxes[:, 2:], box[2:4]) - np.maximum(boxes[:, :2], box[:2])
    np.maximum(sides, 0, out=sides)
    shared = sides[:, 0] * sides[:, 1]
    return np.divide(shared, boxes_area + box_area - shared, out=np.zeros_like(shared), where=shared != 0)


def compute_iou(box: ArrayLike, boxes: ArrayLike, box_area: float, boxes_area: ArrayLike) -> np.ndarray:
    """Return the IoU [N] of `box` [4] with each of `boxes` [N, 4], given their areas in the same unit.

    Boxes without area have an IoU of 0.
    """
    one, many, areas = _floating(box), _floating(as_boxes(boxes, "boxes")), _floating(boxes_area)
    if one.ndim != 1 or one.size < 4:
        raise ValueError(f"box: expected shape [4], received {one.shape}. For two sets of boxes use compute_overlaps.")
    require_same_count(boxes=len(many), boxes_area=areas.size)
    return _iou(one, many, box_area, areas)


def compute_overlaps(boxes1: ArrayLike, boxes2: ArrayLike) -> np.ndarray:
    """Return the IoU, float64 [N, M], of boxes [N, 4] with boxes [M, 4]: both in pixels or both normalised."""
    first, second = _floating(as_boxes(boxes1, "boxes1")), _floating(as_boxes(boxes2, "boxes2"))
    if len(first) < len(second):
        return _overlap_rows(first, second)
    return _overlap_rows(second, first).T


def _overlap_rows(few: np.ndarray, many: np.ndarray) -> np.ndarray:
    overlaps = np.zeros((len(few), len(many)))
    tops, lefts, bottoms, rights = np.ascontiguousarray(many.T)
    for row, box in zip(overlaps, few, strict=True):
        # An object touches few of an image's anchors, and comparing is much cheaper than measuring.
        near = np.flatnonzero((tops < box[2]) & (bottoms > box[0]) & (lefts < box[3]) & (rights > box[1]))
        touched = many[near]
        row[near] = _iou(box, touched, _areas(box), _areas(touched))
    return overlaps


def non_max_suppression(boxes: ArrayLike, scores: ArrayLike, threshold: float) -> np.ndarray:
    """Return int32 indices, best score first, of the boxes whose IoU with every better kept box is <= `threshold`.

    `boxes` is [N, 4], in pixels or normalised, and `scores` is [N]. Of two equal scores the later box wins.
    """
    corners, ranks = as_boxes(boxes, "boxes"), np.ravel(scores)
    require_same_count(boxes=len(corners), scores=len(ranks))
    if corners.dtype != np.float64:
        corners = corners.astype(np.float32)
    areas = _areas(corners)
    waiting = np.argsort(ranks, kind="stable")[::-1]
    kept = []
    while waiting.size:
        best, rest = waiting[0], waiting[1:]
        kept.append(best)
        waiting = rest[~(_iou(corners[best], corners[rest], areas[best], areas[rest]) > float(threshold))]
    return np.array(kept, np.int32)


def _centres_and_sizes(boxes: ArrayLike, name: str) -> tuple[np.ndarray, np.ndarray]:
    corners = as_boxes(boxes, name).astype(np.float32)
    sizes = corners[:, 2:] - corners[:, :2]
    return corners[:, :2] + sizes / 2, sizes


def apply_box_deltas(boxes: ArrayLike, deltas: ArrayLike) -> np.ndarray:
    """Move and scale `boxes` [N, 4] by `deltas` [N, (dy, dx, log dh, log dw)], or all by one row of deltas.

    dy and dx are fractions of the box's size. Returns float32 [N, 4] in the unit of `boxes`, pixels or normalised.
    """
    centres, sizes = _centres_and_sizes(boxes, "boxes")
    steps = as_boxes(deltas, "deltas")
    if len(steps) != 1:
        require_same_count(boxes=len(centres), deltas=len(steps))
    centres += steps[:, :2] * sizes
    sizes *= np.exp(np.minimum(steps[:, 2:], _MAX_LOG_GROWTH))
    near_corners = centres - sizes / 2
    return np.hstack([near_corners, near_corners + sizes])


def box_refinement(box: ArrayLike, gt_box: ArrayLike) -> np.ndarray:
    """Return the deltas, float32 [N, (dy, dx, log dh, log dw)], with which `apply_box_deltas` turns box into gt_box.

    Both are [N, 4] (or one is a single row), both in pixels or both normalised. A box without area has no finite delta.
    """
    centres, sizes = _centres_and_sizes(box, "box")
    goal_centres, goal_sizes = _centres_and_sizes(gt_box, "gt_box")
    if 1 not in (len(centres), len(goal_centres)):
        require_same_count(box=len(centres), gt_box=len(goal_centres))
    return np.hstack([(goal_centres - centres) / sizes, np.log(goal_sizes / sizes)])


def _corners_and_extent(boxes: ArrayLike, shape: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    corners, size = np.asarray(boxes), np.asarray(shape)
    if corners.shape == (0,):
        corners = corners.reshape(0, 4)
    if corners.shape[-1:] != (4,):
        raise ValueError(f"boxes: expected shape [..., 4], received {corners.shape}. Pass (y1, x1, y2, x2) only.")
    if size.shape != (2,):
        raise ValueError(f"shape: expected (height, width), received {shape!r}. Pass image.shape[:2].")
    return corners, np.tile(size - 1, 2)


def norm_boxes(boxes: ArrayLike, shape: ArrayLike, *, continuous: bool = False) -> np.ndarray:
    """Turn pixel boxes [..., 4] in an image of `shape` (height, width) into normalised float32 ones.

    0 is the first pixel and 1 is the last. With `continuous`, 0 and 1 are the image's edges instead.
    """
    corners, extent = _corners_and_extent(boxes, shape)
    return (corners / (extent + 1) if continuous else (corners - _FAR_CORNER) / np.maximum(extent, 1)).astype(
        np.float32
    )


def denorm_boxes(boxes: ArrayLike, shape: ArrayLike) -> np.ndarray:
    """Turn normalised boxes [..., 4] into int32 pixel ones in an image of `shape` (height, width)."""
    corners, extent = _corners_and_extent(boxes, shape)
    return np.rint(corners.astype(np.float64) * extent + _FAR_CORNER).astype(np.int32)


def trim_zeros(x: ArrayLike) -> np.ndarray:
    """Return `x` [rows, columns] without its all-zero rows, which are padding."""
    table = np.asarray(x)
    if table.ndim != 2:
        raise ValueError(f"x: expected shape [rows, columns], received {table.shape}. Trim a batch item by item.")
    return table[table.any(axis=1)]
