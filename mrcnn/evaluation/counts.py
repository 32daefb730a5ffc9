"""How far a detector's counts and its objects' areas are from the labels'."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from pycocotools import mask as rle

from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.matching import MatchedImage

# This class id stands for the objects of all classes together.
ALL = 0
# This takes the place of a true count that the labels do not give, or that the detector had no chance to reach.
UNKNOWN = -1


class Count(TypedDict):
    """The counts and sizes of one class. Areas are in square pixels, and a value is None if nothing gives it.

    Attributes:
        images: the number of images that were counted.
        true, found: the number of labels and of detections in those images.
        mean_error: the mean of |found - true| over the images.
        bias: the mean of found - true over the images.
        area_bias: the total area of the matched detections divided by that of their labels, minus 1.
        true_area, found_area: the median area of all labels, and of all detections.
    """

    images: int
    true: int
    found: int
    mean_error: float | None
    bias: float | None
    area_bias: float | None
    true_area: float | None
    found_area: float | None


def count_images(images: Sequence[MatchedImage], num_classes: int, min_score: float) -> np.ndarray:
    """Return int [N, (image's index, class id, true count, found count)], without the rows in which both are 0.

    The true count is UNKNOWN for a class of which the image has a crowd, and for an image that could not be searched.
    A difficult object is an object like any other.
    """
    counts = np.zeros((len(images), num_classes, 2), int)
    for own, matched in zip(counts, images, strict=True):
        found = [each for each in matched.found if each["score"] >= min_score]
        for side, records in enumerate((matched.labels, found)):
            own[:, side] = np.bincount([each["category_id"] for each in records], minlength=num_classes)
        own[ALL] = own.sum(0)
        if "fault" in matched.image:
            own[:, 0] = UNKNOWN
        elif crowded := [each["category_id"] for each in matched.labels if _is_crowd(each)]:
            own[[ALL, *crowded], 0] = UNKNOWN
    return np.hstack([np.argwhere(counts.any(2)), counts[counts.any(2)]])


def count_errors(image_counts: np.ndarray, images: int, num_classes: int) -> np.ndarray:
    """Return found - true as float [images, class ids] from the rows of `count_images`. It is NaN where UNKNOWN."""
    image, class_id, true, found = image_counts.T
    errors = np.zeros((images, num_classes))
    errors[image, class_id] = np.where(true == UNKNOWN, np.nan, found - true)
    return errors


def counts_by_class(
    images: Sequence[MatchedImage], image_counts: np.ndarray, num_classes: int, min_score: float, with_masks: bool
) -> list[Count]:
    """Return the Count of each class id, with that of ALL first."""
    true_areas, found_areas, matched_areas = _areas(images, min_score, with_masks)
    counts = []
    for class_id, errors in enumerate(count_errors(image_counts, len(images), num_classes).T):
        errors = errors[~np.isnan(errors)]
        rows = image_counts[(image_counts[:, 1] == class_id) & (image_counts[:, 2] != UNKNOWN)]
        of_labels, of_matches = np.reshape(matched_areas[class_id], (-1, 2)).sum(0)
        count = Count(
            images=len(errors),
            true=int(rows[:, 2].sum()),
            found=int(rows[:, 3].sum()),
            mean_error=float(np.abs(errors).mean()) if len(errors) else None,
            bias=float(errors.mean()) if len(errors) else None,
            area_bias=float(of_matches / of_labels - 1) if of_labels else None,
            true_area=float(np.median(true_areas[class_id])) if true_areas[class_id] else None,
            found_area=float(np.median(found_areas[class_id])) if found_areas[class_id] else None,
        )
        counts.append(count)
    return counts


def detection_areas(matched: MatchedImage, with_masks: bool) -> Iterator[tuple[Record, float, float | None]]:
    """Yield each detection whose size is measured, its area, and the area of the label that it matches, if any.

    If masks are measured, a label that has only a box has no area, and is left out together with its match.
    """
    for detection, match in zip(matched.found, matched.matches, strict=True):
        if match is None:
            yield detection, _area(detection, with_masks), None
        elif _has_area(label := matched.labels[match], with_masks):
            yield detection, _area(detection, with_masks), _area(label, with_masks)


def _area(record: Record, with_masks: bool) -> float:
    # A file's own "area" is passed over, since some tools write that of the box there.
    return float(rle.area(record["segmentation"]) if with_masks else record["bbox"][2] * record["bbox"][3])


def _has_area(label: Record, with_masks: bool) -> bool:
    return not (_is_crowd(label) or (with_masks and label.get("only_box")))


def _areas(
    images: Sequence[MatchedImage], min_score: float, with_masks: bool
) -> tuple[dict[int, list[float]], dict[int, list[float]], dict[int, list[tuple[float, float]]]]:
    """Return by class id the areas of the labels, of the detections, and of both sides of each match."""
    true, found = defaultdict[int, list[float]](list), defaultdict[int, list[float]](list)
    pairs = defaultdict[int, list[tuple[float, float]]](list)
    for matched in (each for each in images if "fault" not in each.image):
        for label in matched.labels:
            if _has_area(label, with_masks):
                true[label["category_id"]].append(_area(label, with_masks))
        for detection, area, true_area in detection_areas(matched, with_masks):
            if detection["score"] < min_score:
                break
            found[detection["category_id"]].append(area)
            if true_area is not None:
                pairs[detection["category_id"]].append((true_area, area))
    true[ALL], found[ALL] = ([size for sizes in side.values() for size in sizes] for side in (true, found))
    pairs[ALL] = [pair for own in pairs.values() for pair in own]
    return true, found, pairs


def _is_crowd(label: Record) -> bool:
    return bool(label["iscrowd"] and not label.get("difficult"))
