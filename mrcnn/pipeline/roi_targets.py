"""Random ROIs and their targets, for training the heads without the RPN and for inspecting data."""

from collections.abc import Sequence

import numpy as np

from mrcnn.config import Config
from mrcnn.geometry.boxes import box_refinement, compute_overlaps
from mrcnn.geometry.masks import expand_mask
from mrcnn.geometry.resizing import resize

SHARE_NEAR_OBJECTS = 0.9


def _boxes_within(region: np.ndarray, count: int) -> np.ndarray:
    """`count` random boxes, a pixel or more on each side, whose corners lie in `region` (y1, x1, y2, x2)."""
    start, span = region[:2], np.maximum(region[2:] - region[:2], 2)
    first = np.random.randint(0, span, (count, 2))
    second = (first + np.random.randint(1, span, (count, 2))) % span
    return np.hstack([start + np.minimum(first, second), start + np.maximum(first, second)])


def generate_random_rois(
    image_shape: Sequence[int], count: int, gt_class_ids: np.ndarray, gt_boxes: np.ndarray
) -> np.ndarray:
    """int32 [count, 4] in pixels, like an RPN's: nine in ten lie within an object's own size of that object."""
    whole = np.array([0, 0, *image_shape[:2]])
    each = int(SHARE_NEAR_OBJECTS * count / len(gt_boxes)) if len(gt_boxes) else 0
    groups = []
    for box in np.asarray(gt_boxes):
        size = box[2:4] - box[:2]
        groups.append(_boxes_within(np.hstack([box[:2] - size, box[2:4] + size]).clip(0, np.tile(whole[2:], 2)), each))
    return np.vstack([*groups, _boxes_within(whole, count - each * len(gt_boxes))]).astype(np.int32)


def build_detection_targets(
    rpn_rois: np.ndarray, gt_class_ids: np.ndarray, gt_boxes: np.ndarray, gt_masks: np.ndarray, config: Config
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Fill T = TRAIN_ROIS_PER_IMAGE slots from `rpn_rois` [N, 4] in pixels, positives first.

    `gt_masks` is [height, width, instances], mini masks if USE_MINI_MASK. Returns rois [T, 4], class ids [T],
    deltas [T, NUM_CLASSES, 4] and masks [T, *MASK_SHAPE, NUM_CLASSES], zero but for each positive's own class.
    """
    if not len(rpn_rois):
        raise ValueError("build_detection_targets received no ROIs. Make some with generate_random_rois.")
    slots, objects = config.TRAIN_ROIS_PER_IMAGE, np.flatnonzero(gt_class_ids > 0)
    overlaps = compute_overlaps(rpn_rois, gt_boxes[objects])
    best = overlaps.max(1, initial=0)
    positives = np.random.permutation(np.flatnonzero(best > 0.5))[: int(slots * config.ROI_POSITIVE_RATIO)]
    background = np.random.permutation(np.flatnonzero(best < 0.5))
    # Too little background is repeated; with none at all, the spare slots are empty boxes.
    spare = np.resize(rpn_rois[background], (slots - len(positives), 4))
    rois = np.vstack([rpn_rois[positives], spare])

    class_ids = np.zeros(slots, np.int32)
    deltas = np.zeros((slots, config.NUM_CLASSES, 4), np.float32)
    masks = np.zeros((slots, *config.MASK_SHAPE, config.NUM_CLASSES), np.float32)
    for slot, row in enumerate(positives):
        instance = objects[overlaps[row].argmax()]
        class_ids[slot] = class_id = gt_class_ids[instance]
        deltas[slot, class_id] = box_refinement(rois[[slot]], gt_boxes[[instance]])[0] / config.BBOX_STD_DEV
        y1, x1, y2, x2 = rois[slot].astype(int)
        mask = gt_masks[:, :, instance, None]
        if config.USE_MINI_MASK:
            mask = expand_mask(gt_boxes[[instance]], mask, (y2, x2))
        masks[slot, :, :, class_id] = resize(mask[y1:y2, x1:x2, 0].astype(bool), config.MASK_SHAPE)
    return rois, class_ids, deltas, masks
