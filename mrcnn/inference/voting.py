"""Merging the detections that one image gave at several sizes. Each size votes on an object's mask and score."""

from collections.abc import Sequence

import numpy as np

from mrcnn.detections import Detections
from mrcnn.structures.boxes import compute_overlaps
from mrcnn.structures.matching import greedy_matches
from mrcnn.structures.patches import Patches, Placed, aligned, placed_iou

# Detections of one class at two sizes are the same object from this IoU.
_SAME_OBJECT = 0.5
# Two masks are compared only if their boxes have this IoU or more.
_NEAR_IOU = 0.25


def merge_sizes(views: Sequence[Detections], min_score: float, other_class: float | None = None) -> Detections:
    """Return each object of `views` once, best first, if its merged score is `min_score` or more.

    An object's mask has the pixels that most of its detections cover. Each size votes for its score * its IoU with the
    best detection, or 0 if it missed the object. The object gets the median vote, or else the best score divided by the
    number of sizes, if that is more. A mean would not do, since each size has already dropped its detections below
    `min_score`. Any other outputs, such as the class and the keypoints, are those of the best detection.
    Detections of different classes are the same object only if `other_class` is given, and their IoU reaches it.
    """
    outputs = {name: np.concatenate([view.outputs[name] for view in views]) for name in views[0].outputs}
    boxes, scores = outputs["rois"], outputs["scores"]
    patches = [view.patches for view in views if view.patches is not None]
    masks = [placed for each in patches for placed in each.placed()] if patches else None

    def overlaps(row: int, leaders: np.ndarray) -> dict[int, float]:
        """Return the IoU of `row` with each of `leaders` that may be the same object, by its place among them."""
        of_boxes = compute_overlaps(boxes[[row]], boxes[leaders])[0]
        least = np.where(class_ids[leaders] == class_ids[row], 0, other_class or np.inf)
        near = np.flatnonzero((of_boxes >= _NEAR_IOU) & (least <= 1)).tolist()
        ious = {at: placed_iou(masks[row], masks[leaders[at]]) if masks else float(of_boxes[at]) for at in near}
        return {at: iou for at, iou in ious.items() if iou >= least[at]}

    # Each object is a list of rows with the best first. A size adds one row to an object at most.
    objects, class_ids = list[list[int]](), outputs["class_ids"]
    for rows in np.split(np.arange(len(scores)), np.cumsum([len(view) for view in views])[:-1]):
        leaders, none = np.array([members[0] for members in objects], int), [False] * len(objects)
        matches = greedy_matches([overlaps(row, leaders) for row in rows], _SAME_OBJECT, ignored=none, crowds=none)
        for row, match in zip(rows.tolist(), matches, strict=True):
            if match is None:
                objects.append([row])
            else:
                objects[match] = sorted([*objects[match], row], key=lambda x: -scores[x])

    def merged_score(members: list[int]) -> float:
        best, agreement = scores[members[0]], overlaps(members[0], np.array(members[1:], int))
        votes = [best, *(scores[members[at + 1]] * iou for at, iou in agreement.items()), *[0] * len(views)]
        return float(max(sorted(votes, reverse=True)[len(views) // 2], best / len(views)))

    merged = np.array(list(map(merged_score, objects)), np.float32)
    order = np.argsort(-merged, kind="stable")[: np.count_nonzero(merged >= min_score)]
    kept = [objects[index] for index in order]
    found = {name: values[[members[0] for members in kept]] for name, values in outputs.items()}
    found["scores"] = merged[order]
    found["rois"] = np.rint([np.median(boxes[x], 0) for x in kept]).astype(np.int32).reshape(-1, 4)
    voted = None
    if masks is not None:
        voted = Patches.trimmed(patches[0].size, (_majority([masks[x] for x in members]) for members in kept))
        found["rois"] = np.where(voted.boxes.any(1, keepdims=True), voted.boxes, found["rois"])
    first, capped = views[0], any(view.capped for view in views)
    return Detections(first.image, {**found, "masks": voted}, first.class_names, first.keypoint_layout, capped=capped)


def _majority(masks: Sequence[Placed]) -> Placed:
    """The first mask breaks ties."""
    top, left, stack = aligned(masks)
    return top, left, 2 * stack.sum(0, np.uint8) + stack[0] > len(masks)
