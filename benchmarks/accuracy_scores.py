"""Scoring any detector's COCO results: mask AP, also by size, boundary AP, box AP and TP / (TP + FP + FN).

There is no cap on an image's detections.
"""

import contextlib
import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

# The width of an object's boundary, as a share of the image's diagonal (Cheng et al., "Boundary IoU", 2021).
BOUNDARY_WIDTH = 0.02
# TP / (TP + FP + FN) counts the detections from this score.
MIN_SCORE = 0.5
_NO_CAP = 100_000

Rle = dict[str, object]
Scores = dict[str, float | None]


def boundary(encoded: Rle) -> Rle:
    """The pixels of a mask that lie within BOUNDARY_WIDTH of its outside, which takes in the image's outside."""
    mask = rle.decode(encoded)
    left, top, width, height = rle.toBbox(encoded).astype(int)
    inside = mask[top : top + height, left : left + width]
    reach = max(round(BOUNDARY_WIDTH * float(np.hypot(*mask.shape))), 1)
    inside -= ndimage.minimum_filter(inside, 2 * reach + 1, mode="constant")
    return rle.encode(mask)


class BoundaryEval(COCOeval):
    """A pair's overlap is the lower of its masks' IoU and its boundaries' IoU."""

    def computeIoU(self, image: int, category: int) -> np.ndarray:
        of_masks = super().computeIoU(image, category)
        if not np.size(of_masks):
            return of_masks
        objects, found = self._gts[image, category], sorted(self._dts[image, category], key=lambda x: -x["score"])
        outlines = ([boundary(each["segmentation"]) for each in side] for side in (found, objects))
        of_boundaries = rle.iou(*outlines, [0] * len(objects))
        return np.where([each["iscrowd"] for each in objects], of_masks, np.minimum(of_masks, of_boundaries))


def _evaluated(evaluator: COCOeval) -> COCOeval:
    evaluator.params.maxDets = [_NO_CAP]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def _precisions(evaluator: COCOeval) -> np.ndarray:
    """[10 IoUs, 101 recalls, classes, (all, small, medium, large)], and -1 where there is no object."""
    return evaluator.eval["precision"][..., 0]


def _accuracy(evaluator: COCOeval) -> float:
    """The mean over images of TP / (TP + FP + FN) at an IoU of 0.5. An image with none of those is left out."""
    right, either = Counter[int](), Counter[int]()
    for each in filter(None, evaluator.evalImgs):
        if each["aRng"] == evaluator.params.areaRng[0]:
            is_matched = each["dtMatches"][0, np.greater_equal(each["dtScores"], MIN_SCORE)] > 0
            right[each["image_id"]] += is_matched.sum()
            either[each["image_id"]] += len(each["gtIds"]) + (~is_matched).sum()
    return float(np.mean([right[image] / count for image, count in either.items() if count]))


def _mean(precisions: np.ndarray) -> float | None:
    return float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else None


def score(annotations: Path, detections: Path) -> Scores:
    """Both are COCO datasets. Images are matched by file name, and classes by name."""
    said = json.loads(detections.read_bytes())
    with contextlib.redirect_stdout(io.StringIO()):
        truth, found = COCO(str(annotations)), COCO()
        image_ids = {each["file_name"]: number for number, each in truth.imgs.items()}
        class_ids = {each["name"]: number for number, each in truth.cats.items()}
        images = {each["id"]: image_ids[Path(each["file_name"]).name] for each in said["images"]}
        if set(images.values()) != set(truth.imgs):
            raise ValueError(f"{detections} covers {len(images)} of the {len(truth.imgs)} images of {annotations}.")
        classes = {each["id"]: class_ids[each["name"]] for each in said["categories"]}
        renumbered = [
            each | {"id": number, "image_id": images[each["image_id"]], "category_id": classes[each["category_id"]]}
            for number, each in enumerate(said["annotations"], 1)
        ]
        found.dataset = truth.dataset | {"annotations": renumbered}
        found.createIndex()
        by_masks = _evaluated(COCOeval(truth, found, "segm"))
        masks, boundaries = _precisions(by_masks), _precisions(_evaluated(BoundaryEval(truth, found, "segm")))
        boxes = _precisions(_evaluated(COCOeval(truth, found, "bbox")))
    scores = {"AP": _mean(masks[..., 0]), "AP50": _mean(masks[0, ..., 0]), "boundary AP": _mean(boundaries[..., 0])}
    scores |= {"box AP": _mean(boxes[..., 0]), "TP/(TP+FP+FN)": _accuracy(by_masks)}
    return scores | {size: _mean(masks[..., index]) for index, size in enumerate(("small", "medium", "large"), 1)}
