"""Replacing the masks of a model's detections by the outlines that SAM draws in their boxes."""

import numpy as np

from mrcnn.detections import Detections
from mrcnn.outlining.outliner import outline
from mrcnn.structures.patches import placed_iou


def redrawn(found: Detections, pixels: np.ndarray, min_score: float, device: str) -> Detections:
    """Return `found` with SAM's masks of `pixels` and their boxes, best first. An object without a mask is dropped.

    The part of a score above `min_score` is multiplied by SAM's estimate of its mask's quality, and by that mask's IoU
    with the model's own, since the two seldom agree on a wrong detection. That changes the objects' order, and the
    threshold still means what it did. `device` is the setting DEVICE.
    """
    masks, factors = outline(pixels, found.boxes, exact=False, device=device)
    if found.patches is not None:
        factors = factors * np.array(list(map(placed_iou, masks.placed(), found.patches.placed())), np.float32)
    scores = min_score + (found.scores - min_score) * factors
    order = np.argsort(-scores, kind="stable")
    rows = order[masks.boxes[order].any(1)]
    result = found[rows]
    result.outputs |= {"rois": masks.boxes[rows], "scores": scores[rows]}
    result.mask_source = masks.select(rows)
    return result
