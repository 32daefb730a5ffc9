"""Matching detections to true objects, and matterport's average precision and recall for one image.

`greedy_matches` is the package's only matcher. `mrcnn.evaluation` builds the scores of a whole dataset on it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.structures.boxes import as_boxes, as_masks, compute_overlaps
from mrcnn.structures.masks import compute_overlaps_masks


def greedy_matches(
    overlaps: Sequence[Mapping[int, float]], min_iou: float, ignored: Sequence[bool], crowds: Sequence[bool]
) -> list[int | None]:
    """Return the index of the label that each detection matches, or None, by COCO's rule.

    Each detection in turn takes the free label that it overlaps most, and the later label wins a tie. It takes an
    ignored label only if no other one fits. A crowd stays free, so it can match any number of detections.

    Args:
        overlaps: for each detection, from the best score down, the IoU with each label that it may match, by index.
        ignored, crowds: a flag for each label.
    """
    taken, matches = set[int](), list[int | None]()
    for row in overlaps:
        choices = [(not ignored[at], iou, at) for at, iou in row.items() if iou >= min_iou and at not in taken]
        best = max(choices)[2] if choices else None
        if best is not None and not crowds[best]:
            taken.add(best)
        matches.append(best)
    return matches


@dataclass(frozen=True)
class _Pairs:
    """Every (prediction, object) pair of an image, as [predictions, objects] with the best score first."""

    overlaps: np.ndarray
    same_class: np.ndarray

    def match(self, min_iou: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each object's prediction and each prediction's object, with -1 where there is none."""
        pred_match, gt_match = (np.full(count, -1.0) for count in self.overlaps.shape)
        # float64, because NumPy 1 and 2 compare float32 with a Python float differently.
        allowed = self.same_class & (self.overlaps.astype(np.float64) >= min_iou)
        rows = [
            {at: float(row[at]) for at in np.flatnonzero(own).tolist()}
            for row, own in zip(self.overlaps, allowed, strict=True)
        ]
        neither = [False] * len(gt_match)
        for prediction, taken in enumerate(greedy_matches(rows, min_iou, neither, neither)):
            if taken is not None:
                pred_match[prediction], gt_match[taken] = taken, prediction
        return gt_match, pred_match

    def average_precision(self, min_iou: float) -> tuple[float, np.ndarray, np.ndarray]:
        gt_match, pred_match = self.match(min_iou)
        found = np.cumsum(pred_match >= 0)
        precisions = np.r_[0.0, found / np.arange(1, len(found) + 1), 0.0]
        precisions = np.maximum.accumulate(precisions[::-1])[::-1].copy()
        recalls = np.r_[0.0, found.astype(np.float32) / max(len(gt_match), 1), 1.0].astype(np.float64)
        return np.sum(np.diff(recalls) * precisions[1:]), precisions, recalls


def _real_instances(side: str, boxes: ArrayLike, **counts: int) -> np.ndarray:
    """Return the indices of the boxes that are not zero padding, having checked that the other arrays hold them."""
    corners = as_boxes(boxes, f"{side}_boxes")
    real = np.flatnonzero(corners.any(axis=1))
    for name, count in counts.items():
        if real.size and count <= real[-1]:
            raise ValueError(
                f"{side}_{name}: expected an entry for each of the {len(corners)} {side}_boxes, received {count}. "
                "Filter boxes, class ids, scores and masks with the same indices."
            )
    return real


def _pair_up(
    gt_boxes: ArrayLike,
    gt_class_ids: ArrayLike,
    gt_masks: ArrayLike,
    pred_boxes: ArrayLike,
    pred_class_ids: ArrayLike,
    pred_scores: ArrayLike,
    pred_masks: ArrayLike,
) -> _Pairs:
    true_ids, found_ids, scores = np.ravel(gt_class_ids), np.ravel(pred_class_ids), np.ravel(pred_scores)
    true_masks, found_masks = as_masks(gt_masks, "gt_masks"), as_masks(pred_masks, "pred_masks")
    objects = _real_instances("gt", gt_boxes, class_ids=len(true_ids), masks=true_masks.shape[2])
    ranked = _real_instances(
        "pred", pred_boxes, class_ids=len(found_ids), scores=len(scores), masks=found_masks.shape[2]
    )
    ranked = ranked[np.argsort(scores[ranked], kind="stable")[::-1]]
    if ranked.size and objects.size:
        # Reordering the small table afterwards saves copying the masks.
        overlaps = compute_overlaps_masks(found_masks, true_masks)[np.ix_(ranked, objects)]
    else:
        overlaps = np.zeros((ranked.size, objects.size), np.float32)
    return _Pairs(overlaps, found_ids[ranked, None] == true_ids[objects])


def compute_matches(
    gt_boxes: ArrayLike,
    gt_class_ids: ArrayLike,
    gt_masks: ArrayLike,
    pred_boxes: ArrayLike,
    pred_class_ids: ArrayLike,
    pred_scores: ArrayLike,
    pred_masks: ArrayLike,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Match P predictions, best score first, to G objects of the same class by mask IoU.

    Boxes are [N, 4] in pixels, and serve only to mark padding: an instance whose box is all zeros is left out.
    Class ids and scores are [N], and masks [height, width, N]. As in matterport, `score_threshold` is a second lower
    limit on the IoU; it does not look at `pred_scores`.

    Returns:
        gt_match: float64 [G], the rank by score of each object's prediction, or -1.
        pred_match: float64 [P], in order of falling score, the index of each prediction's object, or -1.
        overlaps: float32 [P, G] mask IoU, its rows in order of falling score.
    """
    pairs = _pair_up(gt_boxes, gt_class_ids, gt_masks, pred_boxes, pred_class_ids, pred_scores, pred_masks)
    gt_match, pred_match = pairs.match(max(iou_threshold, float(np.float32(score_threshold))))
    return gt_match, pred_match, pairs.overlaps


def compute_ap(
    gt_boxes: ArrayLike,
    gt_class_ids: ArrayLike,
    gt_masks: ArrayLike,
    pred_boxes: ArrayLike,
    pred_class_ids: ArrayLike,
    pred_scores: ArrayLike,
    pred_masks: ArrayLike,
    iou_threshold: float = 0.5,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Return one image's mask AP, with all classes on one curve. The arguments are those of `compute_matches`.

    Returns:
        ap: the area under the curve; 0 for an image without objects or without predictions.
        precisions: [P + 2], the best precision at each recall or a higher one.
        recalls: [P + 2], the recall after each prediction, between a leading 0 and a closing 1.
        overlaps: [P, G] mask IoU, its rows in order of falling score.
    """
    pairs = _pair_up(gt_boxes, gt_class_ids, gt_masks, pred_boxes, pred_class_ids, pred_scores, pred_masks)
    return *pairs.average_precision(iou_threshold), pairs.overlaps


def compute_ap_range(
    gt_box: ArrayLike,
    gt_class_id: ArrayLike,
    gt_mask: ArrayLike,
    pred_box: ArrayLike,
    pred_class_id: ArrayLike,
    pred_score: ArrayLike,
    pred_mask: ArrayLike,
    iou_thresholds: ArrayLike | None = None,
    verbose: int = 1,
) -> float:
    """Average `compute_ap` over `iou_thresholds`, by default 0.50 to 0.95 by 0.05. `verbose` prints each."""
    if iou_thresholds is None or not np.size(iou_thresholds):
        iou_thresholds = np.arange(0.5, 1.0, 0.05)
    thresholds = np.ravel(iou_thresholds)
    pairs = _pair_up(gt_box, gt_class_id, gt_mask, pred_box, pred_class_id, pred_score, pred_mask)
    values = np.array([pairs.average_precision(threshold)[0] for threshold in thresholds])
    if verbose:
        labels = [f"{threshold:.2f}" for threshold in thresholds]
        for label, value in zip([*labels, f"{labels[0]}-{labels[-1]}"], [*values, values.mean()], strict=True):
            print(f"AP @{label}:\t {value:.3f}")
    return values.mean()


def compute_recall(pred_boxes: ArrayLike, gt_boxes: ArrayLike, iou: float) -> tuple[float, np.ndarray]:
    """Return the share of `gt_boxes` [G, 4] found by `pred_boxes` [P, 4], and the indices of the boxes that found one.

    Both are in pixels. A prediction finds only the object it overlaps most, and only with an IoU of `iou` or more.
    Without objects the recall is 0.
    """
    overlaps = compute_overlaps(as_boxes(pred_boxes, "pred_boxes"), as_boxes(gt_boxes, "gt_boxes"))
    if not overlaps.size:
        return 0.0, np.zeros(0, np.intp)
    hits = np.flatnonzero(overlaps.max(axis=1) >= iou)
    return np.unique(overlaps[hits].argmax(axis=1)).size / overlaps.shape[1], hits
