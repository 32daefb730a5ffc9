"""Finding the detections that repeat a better detection under another class.

An export holds no Python, so `network.ops.detections.repeats` does the same in graph operations.
"""

import numpy as np

from mrcnn.inference.engine import Prediction
from mrcnn.inference.unmolding import blending
from mrcnn.structures.boxes import compute_overlaps
from mrcnn.structures.masks import SAME_BOX_IOU, SAME_MASK_IOU

# Two masks are compared only if their boxes have this IoU or more. A repeat's box often fits worse than its mask.
_NEAR_IOU = 0.3
# Two masks are compared on a grid of this many points a side, which spans both boxes.
_GRID = 48
_ROWS_IN_A_CHUNK = 128


def without_repeats(prediction: Prediction) -> Prediction:
    detections, masks = prediction.detections, prediction.masks
    if not (is_repeat := repeats(detections, masks)).any():
        return prediction
    others = {name: rows[~is_repeat] for name, rows in prediction.others.items()}
    return Prediction(detections[~is_repeat], None if masks is None else masks[~is_repeat], others, prediction.capped)


def repeats(detections: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
    """Return bool [N], which marks the repeats among `detections` [N, 6], which come best first.

    `masks` are the probabilities [N, h, w] inside the boxes.
    """
    is_repeat, filled = np.zeros(len(detections), bool), np.flatnonzero(detections[:, 4] > 0)
    boxes, class_ids = detections[:, :4], detections[:, 4]
    if len(np.unique(class_ids[filled])) < 2:
        return is_repeat
    for rows in np.split(filled, range(_ROWS_IN_A_CHUNK, len(filled), _ROWS_IN_A_CHUNK)):
        near = compute_overlaps(boxes[rows], boxes[filled]) >= (SAME_BOX_IOU if masks is None else _NEAR_IOU)
        row, column = np.nonzero(near & (filled < rows[:, None]) & (class_ids[filled] != class_ids[rows, None]))
        worse, better = rows[row], filled[column]
        is_repeat[worse if masks is None else worse[_mask_ious(boxes, masks, worse, better) >= SAME_MASK_IOU]] = True
    return is_repeat


def _mask_ious(boxes: np.ndarray, masks: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU [P] of mask `first[i]` with mask `second[i]`, for P pairs of indices."""
    one, other = boxes[first, :, None], boxes[second, :, None]
    near, far = np.minimum(one, other)[:, :2], np.maximum(one, other)[:, 2:]
    points = near + (far - near) * ((np.arange(_GRID, dtype=np.float32) + 0.5) / _GRID)  # [P, (y, x), _GRID]

    def on_grid(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
        shares = (points - box[:, :2]) / np.maximum(box[:, 2:] - box[:, :2], 1e-12)
        inside = (shares >= 0) & (shares <= 1)
        down, across = (blending(shares[:, i], mask.shape[i + 1]) * inside[:, i, :, None] for i in (0, 1))
        return down @ mask @ across.transpose(0, 2, 1) >= 0.5

    a, b = on_grid(masks[first], one), on_grid(masks[second], other)
    return (a & b).sum((1, 2)) / np.maximum((a | b).sum((1, 2)), 1)
