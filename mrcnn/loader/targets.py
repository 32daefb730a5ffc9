"""Training targets in NumPy: the anchors that the RPN learns from, and random ROIs with their targets.

The random ROIs serve to train the heads without the RPN, and to inspect data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.structures.boxes import box_refinement, compute_overlaps
from mrcnn.structures.masks import expand_mask
from mrcnn.structures.resizing import resize

OBJECT_IOU = 0.7
BACKGROUND_IOU = 0.3
CROWD_IOU = 0.001

SHARE_NEAR_OBJECTS = 0.9


def _touching(edges: np.ndarray, areas: np.ndarray, box: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and the IoUs of the anchors that overlap `box` and are large enough for an IoU of `least`.

    `edges` is [(y1, x1, y2, x2), A], and `areas` is [A].
    """
    y1, x1, y2, x2 = box.tolist()
    area = (y2 - y1) * (x2 - x1)
    large = areas >= least * area
    # The small anchors come first, and are most of them.
    first = large.argmax() if large.size else 0
    ids = first + np.flatnonzero(large[first:] & (edges[0, first:] < y2) & (edges[2, first:] > y1))
    ids = ids[(edges[1][ids] < x2) & (edges[3][ids] > x1)]
    top, left, bottom, right = (edge[ids] for edge in edges)
    shared = (np.minimum(right, x2) - np.maximum(left, x1)) * (np.minimum(bottom, y2) - np.maximum(top, y1))
    return ids, shared / (area + areas[ids] - shared)


def sample_anchors(
    anchors: np.ndarray, gt_class_ids: np.ndarray, gt_boxes: np.ndarray, config: Config
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choose up to K = RPN_TRAIN_ANCHORS_PER_IMAGE of `anchors` [A, 4], at most half of them on objects.

    Returns, with the positives first and in the anchors' order:
        ids: int32 [K], indices into `anchors`.
        labels: int32 [K], 1 on an object, -1 on background and 0 in an unused slot.
        deltas: [K, 4], from each positive to its object, divided by RPN_BBOX_STD_DEV.
    """
    edges = np.ascontiguousarray(anchors.T)
    areas = (edges[2] - edges[0]) * (edges[3] - edges[1])
    is_positive, not_background = np.zeros((2, len(anchors)), bool)
    for class_id, box in zip(gt_class_ids, gt_boxes, strict=True):
        # Most of the anchors on a large object are too small to matter.
        ids, ious = _touching(edges, areas, box, BACKGROUND_IOU - 0.01 if class_id >= 0 else 0)
        if class_id < 0:
            not_background[ids[ious >= CROWD_IOU]] = True
            continue
        if ious.max(initial=0) < BACKGROUND_IOU:
            ids, ious = _touching(edges, areas, box, 0)
        if ious.any():
            # However poor they are, an object's best anchors are positive.
            is_positive[ids[(ious >= OBJECT_IOU) | (ious == ious.max())]] = True
            not_background[ids[ious >= BACKGROUND_IOU]] = True

    rng = np.random.default_rng(np.random.randint(2**31))

    def at_most(count: int, flags: np.ndarray) -> np.ndarray:
        ids = np.flatnonzero(flags)
        return ids if len(ids) <= count else np.sort(rng.choice(ids, count, replace=False))

    slots = config.RPN_TRAIN_ANCHORS_PER_IMAGE
    positives = at_most(slots // 2, is_positive)
    negatives = at_most(slots - len(positives), ~(is_positive | not_background))
    counts = [len(positives), len(negatives), slots - len(positives) - len(negatives)]
    deltas = np.zeros((slots, 4))
    if len(positives):
        objects = gt_boxes[gt_class_ids >= 0]
        nearest = objects[compute_overlaps(anchors[positives], objects).argmax(1)]
        deltas[: len(positives)] = box_refinement(anchors[positives], nearest)
    ids = np.concatenate([positives, negatives, np.zeros(counts[2], int)]).astype(np.int32)
    return ids, np.repeat(np.array([1, -1, 0], np.int32), counts), deltas / config.RPN_BBOX_STD_DEV


def label_all_anchors(ids: np.ndarray, labels: np.ndarray, anchor_count: int) -> np.ndarray:
    """Spread the labels of `sample_anchors` over int32 [anchor_count], with 0 where an anchor was not chosen."""
    dense = np.zeros(anchor_count, np.int32)
    dense[ids[labels != 0]] = labels[labels != 0]
    return dense


def build_rpn_targets(
    image_shape: Any, anchors: np.ndarray, gt_class_ids: np.ndarray, gt_boxes: np.ndarray, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `sample_anchors` in matterport's form: labels [A], and the positives' deltas [K, 4]."""
    ids, labels, deltas = sample_anchors(np.asarray(anchors), np.asarray(gt_class_ids), np.asarray(gt_boxes), config)
    return label_all_anchors(ids, labels, len(anchors)), deltas


def _boxes_within(region: np.ndarray, count: int) -> np.ndarray:
    """Return `count` random boxes, a pixel or more on each side, whose corners lie in `region` (y1, x1, y2, x2)."""
    start, span = region[:2], np.maximum(region[2:] - region[:2], 2)
    first = np.random.randint(0, span, (count, 2))
    second = (first + np.random.randint(1, span, (count, 2))) % span
    return np.hstack([start + np.minimum(first, second), start + np.maximum(first, second)])


def generate_random_rois(
    image_shape: Sequence[int], count: int, gt_class_ids: np.ndarray, gt_boxes: np.ndarray
) -> np.ndarray:
    """Return ROIs like an RPN's, int32 [count, 4] in pixels.

    Nine in ten lie within one object's size of that object.
    """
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
    # If there are too few background ROIs, they are repeated. If there are none, the spare slots are empty boxes.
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
