"""The confusion matrix of a detector."""

from collections.abc import Iterable, Iterator

import numpy as np

from mrcnn.evaluation.overlaps import MATCHING_IOU, greedy_matches
from mrcnn.evaluation.scenes import Scene


def confusion_of(scenes: Iterable[Scene], num_classes: int, min_score: float) -> np.ndarray:
    """int [true class, detected class], with 0 for nothing, of the detections from `min_score`."""
    matrix = np.zeros((num_classes, num_classes), int)
    for scene in scenes:
        for true, detected in _pairs(scene, min_score):
            matrix[true, detected] += 1
    return matrix


def _pairs(scene: Scene, min_score: float) -> Iterator[tuple[int, int]]:
    """(true class, detected class) in one image. Right classes are matched first, and a crowd absorbs its own."""
    free = {place: each["category_id"] for place, each in enumerate(scene.labels) if not each["iscrowd"]}
    waiting = []
    for detection, touching, place in zip(scene.found, scene.touching, scene.matches(), strict=True):
        if detection["score"] < min_score:
            break
        if place is None:
            waiting.append((detection["category_id"], touching))
        elif place in free:
            yield free.pop(place), detection["category_id"]
    rows = [{place: iou for place, iou in touching.items() if place in free} for _, touching in waiting]
    neither = [False] * len(scene.labels)
    for (detected, _), place in zip(waiting, greedy_matches(rows, MATCHING_IOU, neither, neither), strict=True):
        yield 0 if place is None else free.pop(place), detected
    yield from ((missed, 0) for missed in free.values())
