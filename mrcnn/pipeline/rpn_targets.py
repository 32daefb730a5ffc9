"""Which anchors the RPN learns from, and what it should say about them."""

from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.geometry.boxes import box_refinement, compute_overlaps

OBJECT_IOU = 0.7
BACKGROUND_IOU = 0.3
CROWD_IOU = 0.001


def _touching(edges: np.ndarray, areas: np.ndarray, box: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Of the anchors `edges` [4, A] that overlap `box`, those whose area allows an IoU of `least`, and their IoU."""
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
