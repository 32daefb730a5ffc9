"""The lowest score to keep, chosen for the best F1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.evaluation.collecting import Collected
from mrcnn.evaluation.matching import Outcome, count_labels, match_images


class OperatingPoint(NamedTuple):
    """The scores of the detections from `threshold`, over all classes together and at an IoU of 0.5."""

    threshold: float
    f1: float
    precision: float
    recall: float


def f1_curve(outcomes: Sequence[Outcome], labels: int, thresholds: np.ndarray) -> np.ndarray:
    """Return float [thresholds, (F1, precision, recall)] for this many `labels`. Keeping nothing has precision 1."""
    scores = np.sort([score for _, score, _ in outcomes])
    right_scores = np.sort([score for _, score, right in outcomes if right])
    kept, hits = (len(each) - np.searchsorted(each, thresholds) for each in (scores, right_scores))
    precision = np.where(kept, hits / np.maximum(kept, 1), 1)
    return np.column_stack([2 * hits / np.maximum(kept + labels, 1), precision, hits / max(labels, 1)])


def best_f1_of(collected: Collected, floor: float) -> OperatingPoint | None:
    images = match_images(collected.records, "mask" if collected.with_masks else "box")
    return best_f1([outcome for image in images for outcome in image.outcomes()], count_labels(images).total(), floor)


def best_f1(outcomes: Sequence[Outcome], labels: int, floor: float = 0) -> OperatingPoint | None:
    """Return the threshold with the best F1, or None if no detection is right.

    The threshold lies midway between two scores, so that rounding on another device moves no detection across it. Among
    equally good gaps, the widest wins. `floor` is the lowest score that the detector returns.
    """
    if not any(right for _, _, right in outcomes):
        return None
    above = np.unique([score for _, score, _ in outcomes])
    below = np.append(min(floor, above[0]), above[:-1])
    curve = f1_curve(outcomes, labels, above)
    best = np.lexsort([above - below, curve[:, 0]])[-1]
    middle, gap = float(above[best] + below[best]) / 2, above[best] - below[best]
    short = (round(middle, digits) for digits in range(2, 10))
    return OperatingPoint(next((x for x in short if abs(x - middle) < gap / 8), middle), *curve[best].tolist())
