"""COCO's box, mask and keypoint metrics. The tests hold them equal to pycocotools', which is slow on crowded images."""

import functools
import sys
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.evaluation.ground_truth import Record as Record
from mrcnn.evaluation.matching import MatchedImage, match_images
from mrcnn.evaluation.records import Detect, distinct, gather
from mrcnn.structures.matching import greedy_matches

Metrics = dict[str, float | None]

# These are in the order of pycocotools' `COCOeval.stats`.
METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
KEYPOINT_METRIC_NAMES = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")

_IOUS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
# The objects' areas in square pixels, by the ending of a metric's name. Both ends belong to a range.
_AREAS = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}


def coco_metrics(dataset: Dataset, detect: Detect, *, per_class: bool = False) -> dict[str, Metrics]:
    """Run `detect` on every image of `dataset`, and return {"box": metrics, "mask": metrics}.

    Each holds METRIC_NAMES, from 0 to 1, or None where the dataset has no object to measure it on. The true boxes and
    areas are those that a COCO file states, or else the true masks'. By COCO's rules, the best 100 detections of a
    class in an image count. If an image has more than 100 objects, that cap is lifted and every detection counts.
    Objects that have only a box count for the box metrics alone.
    An image that cannot be scored raises an error that names it.

    Args:
        dataset: a prepared Dataset. A negative class id marks a crowd of that class, on which detections are ignored.
        detect: takes an image and returns "rois" [N, (y1, x1, y2, x2)] in pixels, "class_ids" [N], "scores" [N] and
            "masks" [height, width, N], as `lambda image: model.detect([image])[0]` does. It may also return
            Detections. Without masks, boxes stand in.
        per_class: add "AP/<class name>" for each class.
    """
    names = list(dataset.class_names)
    (records,), metrics = gather(dataset, [detect], np.arange(len(names))), {}
    for kind in ("box", "mask"):
        scores = CocoScores(match_images(records, kind), len(names), kind)
        metrics[kind] = scores.metrics()
        if per_class:
            by_class = zip(distinct(names)[1:], scores.curves()[0].mean((0, 1)), strict=True)
            metrics[kind] |= {f"AP/{name}": or_none(value) for name, value in by_class}
    return metrics


def precision_curve(hits: np.ndarray, labels: int) -> np.ndarray:
    """Return the best precision at each of COCO's 101 recalls or above, and 0 at a recall that is never reached.

    `hits` is bool [N], and says for each detection, from the best score down, whether it is a true positive.
    """
    right = np.cumsum(hits)
    precisions = np.maximum.accumulate((right / (np.arange(1, len(right) + 1) + np.spacing(1)))[::-1])[::-1]
    return np.append(precisions, 0)[np.searchsorted(right / labels, _RECALLS)]


class CocoScores:
    """The matches of one `kind` ("box", "mask" or "keypoint") at each of COCO's IoUs and ranges of area.

    Attributes:
        cap: COCO's limit on the detections of a class in an image, which is 100, or 20 for keypoints.
        objects, most_objects: the number of objects in all images, and in the fullest one.
        is_uncapped: whether an image has more objects than `cap`. The cap would then keep a perfect detector from an
            AP of 1, so every detection counts.
    """

    def __init__(self, images: Sequence[MatchedImage], num_classes: int, kind: str) -> None:
        self._kind, self._num_classes, self.cap = kind, num_classes, 20 if kind == "keypoint" else 100
        counted = [[label for label in image.labels if not self._is_ignored(label)] for image in images]
        self.most_objects = max(map(len, counted))
        self.is_uncapped = self.most_objects > self.cap
        self._labels = {
            size: Counter(x["category_id"] for labels in counted for x in labels if least <= x["area"] <= most)
            for size, (least, most) in _AREAS.items()
        }
        self._labels_by_image = np.array(
            [np.bincount([x["category_id"] for x in labels], minlength=num_classes) for labels in counted], float
        )
        self.objects = sum(map(len, counted))
        found = [each for image in images for each in image.found]
        # The detections of all images are kept by class, and within a class from the best score down.
        class_ids = np.array([each["category_id"] for each in found], int)
        order = np.lexsort([-np.array([each["score"] for each in found]), class_ids])
        self._class_starts = np.searchsorted(class_ids[order], np.arange(1, num_classes + 1))
        self._images = np.repeat(np.arange(len(images)), [len(image.found) for image in images])[order]
        self._ranks = np.array([rank for image in images for rank in _ranks_in_class(image.found)], int)[order]
        self._hits, self._passed_over = np.concatenate([self._match(image) for image in images], -1)[..., order]

    def _is_ignored(self, label: Record) -> bool:
        lacks_points = self._kind == "keypoint" and not label["num_keypoints"]
        return bool(label["iscrowd"] or lacks_points or self._lacks_mask(label))

    def _lacks_mask(self, label: Record) -> bool:
        return self._kind == "mask" and bool(label.get("only_box"))

    def _match(self, image: MatchedImage) -> np.ndarray:
        """Return bool [2, ranges of area, IoUs, detections]: whether each detection matches, and whether it is ignored.

        A detection is ignored if its label is. One without a label is ignored if its own area is out of the range.
        Mask AP ignores the labels that have only a box, and the whole of an image that has no others.
        """
        hits, passed_over = result = np.zeros((2, len(_AREAS), len(_IOUS), len(image.found)), bool)
        areas = np.array([x["area"] if self._kind == "mask" else x["bbox"][2] * x["bbox"][3] for x in image.found])
        boxes = {index for index, label in enumerate(image.labels) if self._lacks_mask(label)}
        if boxes and all(map(self._is_ignored, image.labels)):
            passed_over[:] = True
            return result
        # A detection that matches such a box at all does so at every IoU, as nothing says how good its mask is.
        candidates = {row: x | dict.fromkeys(boxes & x.keys(), 1.0) for row, x in enumerate(image.candidates()) if x}
        rows, crowds = list(candidates.values()), [bool(label["iscrowd"]) for label in image.labels]
        for size, (least, most) in enumerate(_AREAS.values()):
            passed_over[size] = (areas < least) | (areas > most)
            ignored = [self._is_ignored(label) or not least <= label["area"] <= most for label in image.labels]
            for level, min_iou in enumerate(_IOUS.tolist() if rows else ()):
                for row, index in zip(candidates, greedy_matches(rows, min_iou, ignored, crowds), strict=True):
                    if index is not None:
                        hits[size, level, row], passed_over[size, level, row] = True, ignored[index]
        return result

    def curves(self, size: str = "", cap: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return precision [10 IoUs from 0.5, 101 recalls from 0, classes from 1] and recall [10 IoUs, classes from 1].

        `size` is "s", "m", "l", or "" for all objects. At most `cap` detections of a class count in an image. A class
        without objects is -1 throughout.
        """
        precision = np.full((len(_IOUS), len(_RECALLS), self._num_classes - 1), -1.0)
        recall, area = precision[:, 0].copy(), list(_AREAS).index(size)
        cap = cap or (sys.maxsize if self.is_uncapped else self.cap)
        for class_id, labels in self._labels[size].items():
            own = slice(*self._class_starts[class_id - 1 : class_id + 1])
            counts = (self._ranks[own] < cap) & ~self._passed_over[area, :, own]
            for level, (hits, counted) in enumerate(zip(self._hits[area, :, own], counts, strict=True)):
                precision[level, :, class_id - 1] = precision_curve(hits[counted], labels)
                recall[level, class_id - 1] = np.count_nonzero(hits[counted]) / labels
        return precision, recall

    def weighted_ap(self, weights: np.ndarray) -> np.ndarray:
        """Return float [(AP, AP50), rows], with each image counted as often as a row of `weights` [rows, images] says.

        This AP is the whole area under the curve, because the steps between COCO's 101 recalls would add noise to the
        differences between rows. A row without objects gets NaN.
        """
        labels, cap = weights @ self._labels_by_image, sys.maxsize if self.is_uncapped else self.cap
        areas = np.zeros((len(_IOUS), *labels.shape))
        for class_id in self._labels[""]:
            own = slice(*self._class_starts[class_id - 1 : class_id + 1])
            each = weights[:, self._images[own]].astype(float)
            counts, ranks = (self._ranks[own] < cap) & ~self._passed_over[0, :, own], each.cumsum(1)
            for level, (hits, counted) in enumerate(zip(self._hits[0, :, own] & counts, counts, strict=True)):
                kept = (ranks if counted.all() else (each * counted).cumsum(1))[:, hits]
                precisions = each[:, hits].cumsum(1) / (kept + np.spacing(1))
                best = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]
                areas[level, :, class_id] = (best * each[:, hits]).sum(1)
        classes = np.count_nonzero(labels, 1)
        aps = (areas / np.where(labels, labels, 1)).sum(2) / np.where(classes, classes, np.nan)
        return np.array([aps.mean(0), aps[0]])

    def metrics(self, cap: int | None = None) -> Metrics:
        """Return COCO's metrics by name. A `cap` holds even if an image has more objects."""
        metrics, curves = {}, functools.cache(self.curves)
        for name in KEYPOINT_METRIC_NAMES if self._kind == "keypoint" else METRIC_NAMES:
            # The name's ending gives the IoU, the objects' size, or the number of detections.
            ending = name[2:]
            precision, recall = curves(
                ending if ending in _AREAS else "", int(ending) if ending in ("1", "10", "100") else cap
            )
            values = (precision if name.startswith("AP") else recall)[{"50": [0], "75": [5]}.get(ending, slice(None))]
            metrics[name] = float(values[values >= 0].mean()) if (values >= 0).any() else None
        return metrics


def or_none(value: float) -> float | None:
    return None if value < 0 else float(value)


def _ranks_in_class(found: Sequence[Record]) -> list[int]:
    """Number each of an image's detections among those of its class, from 0."""
    ranks, seen = [], Counter[int]()
    for each in found:
        ranks.append(seen[each["category_id"]])
        seen[each["category_id"]] += 1
    return ranks
