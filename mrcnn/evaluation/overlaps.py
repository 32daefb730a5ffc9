"""Which detections overlap which labels, and COCO's greedy matching of them.

An image may hold thousands of objects, of which few pairs touch. Only those pairs are kept, so time and memory follow
the number of objects and not its square.
"""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask as rle

from mrcnn.evaluation.ground_truth import Record

MATCHING_IOU = 0.5
_ROWS_AT_ONCE = 256

# For one detection, {a label's place in its list: the overlap with that label}.
Touching = dict[int, float]


def overlaps_of(found: Sequence[Record], labels: Sequence[Record], shape: str, as_crowds: Sequence[int]) -> np.ndarray:
    """IoU [found, labels] of "segmentation" or "bbox". For a crowd it is the share of the detection that lies on it."""
    shapes = ([each[shape] for each in side] for side in (found, labels))
    return np.reshape(rle.iou(*shapes, list(as_crowds)), (len(found), len(labels)))


def touching_of(found: Sequence[Record], labels: Sequence[Record], shape: str) -> list[Touching]:
    """For each detection, the labels whose "segmentation" or "bbox" it overlaps."""
    touching: list[Touching] = [{} for _ in found]
    for rows, places in _bands(found, labels, shape) if found and labels else ():
        near = [labels[place] for place in places]
        # A difficult object is ignored as a crowd is, but only by detections that match it by the usual IoU.
        crowds = [int(each["iscrowd"] and not each.get("difficult")) for each in near]
        overlaps = overlaps_of([found[row] for row in rows], near, shape, crowds)
        for row, column in np.argwhere(overlaps > 0).tolist():
            touching[rows[row]][places[column]] = float(overlaps[row, column])
    return touching


def _bands(found: Sequence[Record], labels: Sequence[Record], shape: str) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The detections in groups from the image's top to its bottom, each with the labels that reach its rows."""
    if len(found) <= _ROWS_AT_ONCE:
        return [(range(len(found)), range(len(labels)))]

    def tops_and_bottoms(records: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
        boxes = np.array([each["bbox"] if shape == "bbox" else rle.toBbox(each[shape]) for each in records], float)
        return boxes[:, 1], boxes[:, 1] + boxes[:, 3]

    (tops, bottoms), (label_tops, label_bottoms) = tops_and_bottoms(found), tops_and_bottoms(labels)
    groups = np.array_split(np.argsort(tops), -(-len(found) // _ROWS_AT_ONCE))
    reaching = ((label_tops < bottoms[rows].max()) & (label_bottoms > tops[rows].min()) for rows in groups)
    return [(rows.tolist(), np.flatnonzero(near).tolist()) for rows, near in zip(groups, reaching, strict=True)]


def similar_keypoints(found: Sequence[Record], labels: Sequence[Record], sigmas: Sequence[float]) -> list[Touching]:
    """For each detection, the labels with which COCO's object keypoint similarity (OKS) is high enough for a match."""
    similar: list[Touching] = [{} for _ in found]
    points = np.reshape([each["keypoints"] for each in found], (len(found), len(sigmas), 3))[..., :2]
    for place, label in enumerate(labels if found else ()):
        true = np.reshape(label["keypoints"], (-1, 3))
        if (counted := true[:, 2] > 0).any():
            offsets = points - true[:, :2]
        else:  # COCO then measures every point's distance from the box, enlarged three times.
            (corner, sides), counted = np.reshape(label["bbox"], (2, 2)), ~counted
            offsets = points - points.clip(corner - sides, corner + 2 * sides)
        errors = (offsets**2).sum(2) / (2 * np.asarray(sigmas)) ** 2 / (label["area"] + np.spacing(1)) / 2
        similarity = np.exp(-errors[:, counted]).mean(1)
        for row in np.flatnonzero(similarity >= MATCHING_IOU).tolist():
            similar[row][place] = float(similarity[row])
    return similar


def greedy_matches(
    touching: Sequence[Touching], least_iou: float, ignored: Sequence[bool], crowds: Sequence[bool]
) -> list[int | None]:
    """The place of each detection's label, or None. `ignored` and `crowds` have a flag for each label.

    Each detection in turn takes the free label that it overlaps most, and an ignored one only if no other fits.
    A crowd stays free.
    """
    taken, matches = set[int](), list[int | None]()
    for row in touching:
        choices = [(not ignored[at], iou, at) for at, iou in row.items() if iou >= least_iou and at not in taken]
        best = max(choices)[2] if choices else None
        if best is not None and not crowds[best]:
            taken.add(best)
        matches.append(best)
    return matches
