"""Matching a dataset's detections to its labels. AP, the kinds of error and confusion all read these matches.

An image may hold thousands of objects, of which few pairs overlap. Only those pairs are kept, so time and memory
follow the number of objects and not its square.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.records import Records
from mrcnn.structures.matching import greedy_matches

MATCHING_IOU = 0.5
_ROWS_AT_ONCE = 256

# One detection's IoU with each label that it overlaps, by the label's index.
Overlaps = dict[int, float]


class Outcome(NamedTuple):
    """A detection that counts, and whether it is a true positive at an IoU of 0.5."""

    class_id: int
    score: float
    is_right: bool


@dataclass(frozen=True)
class MatchedImage:
    """One image's labels and detections. `found` has the best score first, and `overlaps` has a row for each."""

    image: Record
    labels: list[Record]
    found: list[Record]
    overlaps: list[Overlaps]

    def candidates(self) -> list[Overlaps]:
        """For each detection, the labels of its own class that it overlaps enough for a match."""
        class_ids = [label["category_id"] for label in self.labels]
        return [
            {at: iou for at, iou in row.items() if iou >= MATCHING_IOU and class_ids[at] == each["category_id"]}
            for each, row in zip(self.found, self.overlaps, strict=True)
        ]

    @functools.cached_property
    def matches(self) -> list[int | None]:
        """The index of each detection's label at an IoU of 0.5, or None. The label may be a crowd."""
        crowds = [bool(label["iscrowd"]) for label in self.labels]
        return greedy_matches(self.candidates(), MATCHING_IOU, crowds, crowds)

    def outcomes(self) -> list[Outcome]:
        """The outcome of each detection, except those that lie on a crowd and are therefore ignored."""
        return [
            Outcome(detection["category_id"], detection["score"], index is not None)
            for detection, index in zip(self.found, self.matches, strict=True)
            if index is None or not self.labels[index]["iscrowd"]
        ]

    def confused_classes(self, min_score: float) -> Iterator[tuple[int, int]]:
        """Yield (true class, detected class), with 0 for nothing, for the labels and the detections from `min_score`.

        The detections that match no label of their own class are then matched to the remaining labels of any class.
        """
        free = {index: label["category_id"] for index, label in enumerate(self.labels) if not label["iscrowd"]}
        unmatched = []
        for detection, overlaps, index in zip(self.found, self.overlaps, self.matches, strict=True):
            if detection["score"] < min_score:
                break
            if index is None:
                unmatched.append((detection["category_id"], overlaps))
            elif index in free:
                yield free.pop(index), detection["category_id"]
        rows = [{index: iou for index, iou in overlaps.items() if index in free} for _, overlaps in unmatched]
        neither = [False] * len(self.labels)
        for (detected, _), index in zip(unmatched, greedy_matches(rows, MATCHING_IOU, neither, neither), strict=True):
            yield 0 if index is None else free.pop(index), detected
        yield from ((missed, 0) for missed in free.values())


def match_images(records: Records, kind: str, sigmas: Sequence[float] = ()) -> list[MatchedImage]:
    """Compare each image's detections with its labels by `kind`: "box", "mask" or, with `sigmas`, "keypoint".

    The images come in the order of their ids, by which COCO ranks equal scores.
    """
    compare: Callable[[list[Record], list[Record]], list[Overlaps]] = functools.partial(_overlaps, kind=kind)
    if kind == "keypoint":
        compare = functools.partial(_keypoint_similarities, sigmas=sigmas)
    objects, detections = defaultdict[int, list[Record]](list), defaultdict[int, list[Record]](list)
    for by_image, side in ((objects, records.objects), (detections, records.detections)):
        for each in side:
            by_image[each["image_id"]].append(each)
    matched = []
    for image in sorted(records.images, key=lambda image: image["id"]):
        labels, found = objects[image["id"]], sorted(detections[image["id"]], key=lambda each: -each["score"])
        matched.append(MatchedImage(image, labels, found, compare(found, labels)))
    return matched


def count_labels(images: Iterable[MatchedImage]) -> Counter[int]:
    """Count the labels of each class id. Crowds are left out."""
    return Counter(label["category_id"] for image in images for label in image.labels if not label["iscrowd"])


def confusion_of(images: Iterable[MatchedImage], num_classes: int, min_score: float) -> np.ndarray:
    """Return int [true class, detected class], with 0 for nothing, for the detections from `min_score`."""
    matrix = np.zeros((num_classes, num_classes), int)
    for image in images:
        for true, detected in image.confused_classes(min_score):
            matrix[true, detected] += 1
    return matrix


def iou_table(found: Sequence[Record], labels: Sequence[Record], kind: str, crowds: Sequence[int]) -> np.ndarray:
    """Return the "box" or "mask" IoU [found, labels]. For a crowd it is the share of the detection that lies on it.

    A label that has only a box is compared by that, whatever the `kind`.
    """
    shapes = ([each["bbox" if kind == "box" else "segmentation"] for each in side] for side in (found, labels))
    table = np.reshape(rle.iou(*shapes, list(crowds)), (len(found), len(labels)))
    if kind == "mask" and any(only_box := [bool(each.get("only_box")) for each in labels]):
        return np.where(only_box, iou_table(found, labels, "box", crowds), table)
    return table


def _overlaps(found: Sequence[Record], labels: Sequence[Record], kind: str) -> list[Overlaps]:
    overlaps: list[Overlaps] = [{} for _ in found]
    for rows, columns in _bands(found, labels, kind) if found and labels else ():
        near = [labels[index] for index in columns]
        # A difficult object is ignored as a crowd is, but only by detections that match it by the usual IoU.
        crowds = [int(each["iscrowd"] and not each.get("difficult")) for each in near]
        table = iou_table([found[row] for row in rows], near, kind, crowds)
        for row, column in np.argwhere(table > 0).tolist():
            overlaps[rows[row]][columns[column]] = float(table[row, column])
    return overlaps


def _bands(found: Sequence[Record], labels: Sequence[Record], kind: str) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Group the detections from the image's top to its bottom, and give each group the labels that reach its rows."""
    if len(found) <= _ROWS_AT_ONCE:
        return [(range(len(found)), range(len(labels)))]

    def tops_and_bottoms(records: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
        boxes = np.array([x["bbox"] if kind == "box" else rle.toBbox(x["segmentation"]) for x in records], float)
        return boxes[:, 1], boxes[:, 1] + boxes[:, 3]

    (tops, bottoms), (label_tops, label_bottoms) = tops_and_bottoms(found), tops_and_bottoms(labels)
    groups = np.array_split(np.argsort(tops), -(-len(found) // _ROWS_AT_ONCE))
    reaching = ((label_tops < bottoms[rows].max()) & (label_bottoms > tops[rows].min()) for rows in groups)
    return [(rows.tolist(), np.flatnonzero(near).tolist()) for rows, near in zip(groups, reaching, strict=True)]


def _keypoint_similarities(
    found: Sequence[Record], labels: Sequence[Record], sigmas: Sequence[float]
) -> list[Overlaps]:
    """For each detection, the labels with which COCO's object keypoint similarity (OKS) is high enough for a match."""
    similar: list[Overlaps] = [{} for _ in found]
    points = np.reshape([each["keypoints"] for each in found], (len(found), len(sigmas), 3))[..., :2]
    for index, label in enumerate(labels if found else ()):
        true = np.reshape(label["keypoints"], (-1, 3))
        if (counted := true[:, 2] > 0).any():
            offsets = points - true[:, :2]
        else:  # COCO then measures every point's distance from the box, enlarged three times.
            (corner, sides), counted = np.reshape(label["bbox"], (2, 2)), ~counted
            offsets = points - points.clip(corner - sides, corner + 2 * sides)
        errors = (offsets**2).sum(2) / (2 * np.asarray(sigmas)) ** 2 / (label["area"] + np.spacing(1)) / 2
        similarity = np.exp(-errors[:, counted]).mean(1)
        for row in np.flatnonzero(similarity >= MATCHING_IOU).tolist():
            similar[row][index] = float(similarity[row])
    return similar
