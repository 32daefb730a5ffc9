"""The COCO box, mask and keypoint metrics of a detector on any Dataset. pycocotools turns our matches into curves."""

import contextlib
import io
import sys
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrcnn.datasets.dataset import Dataset
from mrcnn.evaluation.ground_truth import Record as Record
from mrcnn.evaluation.overlaps import MATCHING_IOU, Touching, greedy_matches, similar_keypoints, touching_of
from mrcnn.evaluation.records import Detect, Records, gather

Metrics = dict[str, float | None]

# These are in the order of COCOeval.stats.
METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
KEYPOINT_METRIC_NAMES = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")


def coco_metrics(dataset: Dataset, detect: Detect, *, per_class: bool = False) -> dict[str, Metrics]:
    """Run `detect` on every image of `dataset`, and return {"box": metrics, "mask": metrics}.

    Each holds METRIC_NAMES, from 0 to 1, or None where the dataset has no object to measure it on. The true boxes and
    areas are those that a COCO file states, or else the true masks'. By COCO's rules, the best 100 detections of a
    class in an image count. If an image has more than 100 objects, that cap is lifted and every detection counts.
    An image that cannot be scored raises an error that names it.

    Args:
        dataset: a prepared Dataset. A negative class id marks a crowd of that class, on which detections are ignored.
        detect: takes an image and returns "rois" [N, (y1, x1, y2, x2)] in pixels, "class_ids" [N], "scores" [N] and
            "masks" [height, width, N],
            as `lambda image: model.detect([image])[0]` does. Without masks, boxes stand in.
        per_class: add "AP/<class name>" for each class.
    """
    names = list(dataset.class_names)
    records = gather(dataset, detect, np.arange(len(names)))
    metrics = {}
    for kind, evaluator in match(records, len(names)).items():
        metrics[kind] = summary(evaluator)
        for class_id, name in enumerate(distinct(names)[1:] if per_class else (), 1):
            metrics[kind][f"AP/{name}"] = or_none(precisions(evaluator)[:, :, class_id - 1].mean())
    return metrics


class Evaluator(COCOeval):
    """COCOeval, with a matcher that compares only the objects that touch. Its own compares every pair in Python.

    Attributes:
        cap: COCO's limit on the detections of a class in an image, which is 100, or 20 for keypoints.
        most_objects: the number of objects in the fullest image. If that is over `cap`, the cap would keep a perfect
            detector from an AP of 1, so a further entry in `params.maxDets` lets every detection count.
    """

    def __init__(self, truth: COCO, found: COCO, kind: str, sigmas: Sequence[float]) -> None:
        super().__init__(truth, found, kind)
        self.params.kpt_oks_sigmas, self.cap = np.array(sigmas), self.params.maxDets[-1]
        counted = Counter(each["image_id"] for each in truth.anns.values() if not self._is_ignored(each))
        self.most_objects = max(counted.values(), default=0)
        if self.is_uncapped:
            self.params.maxDets = [*self.params.maxDets, sys.maxsize]

    @property
    def is_uncapped(self) -> bool:
        return bool(self.most_objects > self.cap)

    def _is_ignored(self, label: Record) -> bool:
        return bool(label["iscrowd"] or (self.params.iouType == "keypoints" and not label["num_keypoints"]))

    def computeIoU(self, imgId: int, catId: int) -> tuple[list[Record], list[Record], list[Touching]] | None:
        """The labels, the detections from the best score down, and the overlaps that could be matches."""
        labels, found, kind = self._gts.get((imgId, catId), []), self._dts.get((imgId, catId), []), self.params.iouType
        if not labels and not found:
            return None
        found = sorted(found, key=lambda each: -each["score"])[: self.params.maxDets[-1]]
        if kind == "keypoints":
            return labels, found, similar_keypoints(found, labels, self.params.kpt_oks_sigmas)
        touching = touching_of(found, labels, "segmentation" if kind == "segm" else "bbox")
        return labels, found, [{place: iou for place, iou in row.items() if iou >= MATCHING_IOU} for row in touching]

    computeOks = computeIoU

    def evaluateImg(self, imgId: int, catId: int, aRng: Sequence[float], maxDet: int) -> dict[str, object] | None:
        """What `accumulate` reads about one image, one class and one range of areas."""
        if self.ious[imgId, catId] is None:
            return None
        labels, found, touching = self.ious[imgId, catId]
        crowds = [bool(each["iscrowd"]) for each in labels]
        ignored = [self._is_ignored(each) or not aRng[0] <= each["area"] <= aRng[1] for each in labels]
        matched = np.zeros((len(self.params.iouThrs), len(found)), bool)
        # A detection is ignored if its label is. One without a label is ignored if its own area is out of the range.
        passed_over = matched | np.array([not aRng[0] <= each["area"] <= aRng[1] for each in found], bool)
        rows = [row for row, near in enumerate(touching) if near]
        for level, least_iou in enumerate(self.params.iouThrs.tolist() if rows else ()):
            places = greedy_matches([touching[row] for row in rows], least_iou, ignored, crowds)
            for row, place in zip(rows, places, strict=True):
                if place is not None:
                    matched[level, row], passed_over[level, row] = True, ignored[place]
        scores = [each["score"] for each in found]
        return {"dtScores": scores, "dtMatches": matched, "dtIgnore": passed_over, "gtIgnore": np.array(ignored, int)}


def match(
    records: Records, num_classes: int, masks: bool = True, sigmas: Sequence[float] | None = None
) -> dict[str, Evaluator]:
    """Evaluate "box", "mask" and with `sigmas` "keypoint". `num_classes` includes the background."""
    # The area decides in which size range an unmatched detection counts as false.
    boxes = [{**found, "area": found["bbox"][2] * found["bbox"][3]} for found in records.detections]
    evaluators = {}
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _index(records.images, num_classes, records.objects)
        kinds = [("box", "bbox", boxes)]
        if masks:
            kinds.append(("mask", "segm", records.detections))
        if sigmas:
            kinds.append(("keypoint", "keypoints", boxes))
        for name, kind, found in kinds:
            evaluator = Evaluator(truth, _index(records.images, num_classes, found), kind, sigmas or ())
            evaluator.evaluate()
            evaluator.accumulate()
            # These are large for thousands of images, and are no longer needed.
            evaluator.evalImgs, evaluator.ious = [], {}
            evaluators[name] = evaluator
    return evaluators


def summary(evaluator: Evaluator, cap: int | None = None) -> Metrics:
    """COCO's metrics by name. With a `cap`, they count so many detections even if the evaluator has lifted it."""
    params, metrics = evaluator.params, {}
    for name in KEYPOINT_METRIC_NAMES if params.iouType == "keypoints" else METRIC_NAMES:
        # The name's ending gives the IoU, the objects' size, or the number of detections.
        table, ending = evaluator.eval["precision" if name.startswith("AP") else "recall"], name[2:]
        ious = {"50": [0], "75": [5]}.get(ending, slice(None))
        area = params.areaRngLbl.index({"s": "small", "m": "medium", "l": "large"}.get(ending, "all"))
        most = int(ending) if ending in ("1", "10", "100") else cap or params.maxDets[-1]
        values = table[ious, ..., area, params.maxDets.index(most)]
        metrics[name] = float(values[values >= 0].mean()) if (values >= 0).any() else None
    return metrics


def precisions(evaluator: Evaluator) -> np.ndarray:
    """[10 IoUs from 0.5, 101 recalls from 0, classes from 1]. A class without objects is -1 throughout."""
    return evaluator.eval["precision"][:, :, :, 0, -1]


def or_none(value: float) -> float | None:
    return None if value < 0 else float(value)


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with their class ids added where one repeats."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({class_id})" for class_id, name in enumerate(names)]


def _index(images: list[Record], num_classes: int, records: list[Record]) -> COCO:
    """Build the index directly: COCO.loadRes fails on no detections, and gives masks the areas of their boxes."""
    index = COCO()
    index.dataset = {
        "images": images,
        "categories": [{"id": class_id} for class_id in range(1, num_classes)],
        # From 1, because COCOeval takes an id of 0 to mean unmatched.
        "annotations": [{**record, "id": number} for number, record in enumerate(records, 1)],
    }
    index.createIndex()
    return index
