"""Which anchors the RPN learns from, and what it should say about them."""

from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.geometry.boxes import box_refinement

OBJECT_IOU = 0.7
BACKGROUND_IOU = 0.3
CROWD_IOU = 0.001


def _touching(edges: np.ndarray, areas: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The anchors, given as `edges` [4, A], that overlap `box`, and their IoU with it."""
    y1, x1, y2, x2 = box.tolist()
    ids = np.flatnonzero((edges[0] < y2) & (edges[2] > y1) & (edges[1] < x2) & (edges[3] > x1))
    top, left, bottom, right = edges[:, ids]
    shared = (np.minimum(right, x2) - np.maximum(left, x1)) * (np.minimum(bottom, y2) - np.maximum(top, y1))
    return ids, shared / ((y2 - y1) * (x2 - x1) + areas[ids] - shared)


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
    best_iou, best_object = np.zeros(len(anchors)), np.zeros(len(anchors), np.intp)
    is_positive, on_crowd = np.zeros((2, len(anchors)), bool)
    for index, (class_id, box) in enumerate(zip(gt_class_ids, gt_boxes, strict=True)):
        ids, ious = _touching(edges, areas, box)
        if class_id < 0:
            on_crowd[ids[ious >= CROWD_IOU]] = True
        elif ious.any():
            # However poor they are, an object's best anchors are positive.
            is_positive[ids[(ious >= OBJECT_IOU) | (ious == ious.max())]] = True
            better = ious > best_iou[ids]
            best_iou[ids[better]], best_object[ids[better]] = ious[better], index

    rng = np.random.default_rng(np.random.randint(2**31))

    def at_most(count: int, flags: np.ndarray) -> np.ndarray:
        ids = np.flatnonzero(flags)
        return ids if len(ids) <= count else np.sort(rng.choice(ids, count, replace=False))

    slots = config.RPN_TRAIN_ANCHORS_PER_IMAGE
    positives = at_most(slots // 2, is_positive)
    negatives = at_most(slots - len(positives), (best_iou < BACKGROUND_IOU) & ~is_positive & ~on_crowd)
    counts = [len(positives), len(negatives), slots - len(positives) - len(negatives)]
    deltas = np.zeros((slots, 4))
    if len(positives):
        deltas[: len(positives)] = box_refinement(anchors[positives], gt_boxes[best_object[positives]])
    ids = np.concatenate([positives, negatives, np.zeros(counts[2], int)]).astype(np.int32)
    return ids, np.repeat(np.array([1, -1, 0], np.int32), counts), deltas / config.RPN_BBOX_STD_DEV


def label_all_anchors(ids: np.ndarray, labels: np.ndarray, anchor_count: int) -> np.ndarray:
    """Spread `sample_anchors`'s labels over int32 [anchor_count], 0 where an anchor was not chosen."""
    dense = np.zeros(anchor_count, np.int32)
    dense[ids[labels != 0]] = labels[labels != 0]
    return dense


def build_rpn_targets(
    image_shape: Any, anchors: np.ndarray, gt_class_ids: np.ndarray, gt_boxes: np.ndarray, config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """`sample_anchors` in matterport's form: a label for every anchor [A], and the positives' deltas [K, 4]."""
    ids, labels, deltas = sample_anchors(np.asarray(anchors), np.asarray(gt_class_ids), np.asarray(gt_boxes), config)
    return label_all_anchors(ids, labels, len(anchors)), deltas
