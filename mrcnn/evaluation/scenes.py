"""Labels and detections image by image, matched by COCO's rules but with no cap on their number."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.overlaps import MATCHING_IOU, Touching, greedy_matches, touching_of
from mrcnn.evaluation.records import Records

_RECALLS = np.linspace(0, 1, 101)

# (class id, score, whether it is right)
Outcome = tuple[int, float, bool]


@dataclass(frozen=True)
class Scene:
    """One image. `found` has the best score first, and `touching` for each of those {place in `labels`: IoU}."""

    image: Record
    labels: list[Record]
    found: list[Record]
    touching: list[Touching]

    def matches(self) -> list[int | None]:
        """Each detection in turn takes the free label of its class that it overlaps most, or else a crowd, or None."""
        own_class = [
            {place: iou for place, iou in row.items() if self.labels[place]["category_id"] == each["category_id"]}
            for each, row in zip(self.found, self.touching, strict=True)
        ]
        crowds = [bool(each["iscrowd"]) for each in self.labels]
        return greedy_matches(own_class, MATCHING_IOU, crowds, crowds)

    def outcomes(self) -> list[Outcome]:
        """Those of the detections that count, which leaves out the ones on crowds."""
        return [
            (detection["category_id"], detection["score"], place is not None)
            for detection, place in zip(self.found, self.matches(), strict=True)
            if place is None or not self.labels[place]["iscrowd"]
        ]


def scenes_of(records: Records, shape: str) -> list[Scene]:
    """In the order of the images' ids, by which COCO ranks equal scores. `shape` is "segmentation" or "bbox"."""
    objects, detections = defaultdict[int, list[Record]](list), defaultdict[int, list[Record]](list)
    for by_image, side in ((objects, records.objects), (detections, records.detections)):
        for each in side:
            by_image[each["image_id"]].append(each)
    scenes = []
    for image in sorted(records.images, key=lambda image: image["id"]):
        labels, found = objects[image["id"]], sorted(detections[image["id"]], key=lambda each: -each["score"])
        scenes.append(Scene(image, labels, found, touching_of(found, labels, shape)))
    return scenes


def count_labels(scenes: Iterable[Scene]) -> Counter[int]:
    """By class id, without crowds."""
    return Counter(each["category_id"] for scene in scenes for each in scene.labels if not each["iscrowd"])


def mean_ap(outcomes: Iterable[Outcome], labels: Mapping[int, int]) -> float:
    """COCO's 101-point AP, averaged over the classes in `labels`. One with a count of 0 has nothing left to find."""
    by_class = defaultdict[int, list[tuple[float, bool]]](list)
    for class_id, score, right in outcomes:
        by_class[class_id].append((score, right))
    values = []
    for class_id, count in labels.items():
        hits = np.cumsum([right for _, right in sorted(by_class[class_id], key=lambda each: -each[0])])
        precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        values.append(np.append(precisions, 0)[np.searchsorted(hits / count, _RECALLS)].mean() if count else 1)
    return math.fsum(values) / len(values)
