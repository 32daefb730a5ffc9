"""Replacing the masks of a model's detections by the outlines that SAM draws in their boxes."""

import numpy as np

from mrcnn.detections import Detections
from mrcnn.outlining.outliner import outline
from mrcnn.structures.patches import placed_iou


def redrawn(found: Detections, pixels: np.ndarray, min_score: float, device: str) -> Detections:
    """Return `found` with SAM's masks of `pixels` and their boxes, best first, without those below `min_score`.

    A score is multiplied by SAM's estimate of its mask's quality, and by that mask's IoU with the model's own, since
    the two seldom agree on a wrong detection. `device` is the setting DEVICE.
    """
    masks, factors = outline(pixels, found.boxes, exact=False, device=device)
    if found.patches is not None:
        factors = factors * np.array(list(map(placed_iou, masks.placed(), found.patches.placed())), np.float32)
    scores = found.scores * factors
    order = np.argsort(-scores, kind="stable")
    rows = order[((scores >= min_score) & masks.boxes.any(1))[order]]
    result = found[rows]
    result.outputs |= {"rois": masks.boxes[rows], "scores": scores[rows]}
    result.mask_source = masks.select(rows)
    return result
