"""Sorting a detector's errors into five kinds, and the AP that each costs, after TIDE (Bolya et al., ECCV 2020)."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mrcnn.evaluation.coco import precision_curve
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.matching import MATCHING_IOU, MatchedImage, Outcome, count_labels

MISSED, BACKGROUND, WRONG_CLASS, POOR_OUTLINE, DUPLICATE = KINDS = (
    "missed",
    "background",
    "wrong class",
    "poor outline",
    "duplicate",
)
RIGHT, IGNORED = "right", "ignored"
BACKGROUND_IOU = 0.1


@dataclass(slots=True)
class Verdict:
    """Says whether a detection is right or which error it is, or says up to which score a label is accounted for.

    A verdict is the same at every threshold, because detections are matched from the best score down. The threshold
    only decides whether it counts as an error.

    Attributes:
        kind: one of KINDS, RIGHT, or IGNORED for a detection on a crowd or a difficult object. Every label that is no
            crowd has a verdict of MISSED.
        detection: the detection. For MISSED, it is the best one that accounts for the label, or None.
        place: the label's index in its image, or None for BACKGROUND.
        iou: the detection's overlap with that label.
        label_error, suspicion: why the label is in doubt, and how much, from 0 to 1.
    """

    matched: MatchedImage
    kind: str
    detection: Record | None
    place: int | None = None
    iou: float | None = None
    label_error: str | None = None
    suspicion: float | None = None

    @property
    def label(self) -> Record | None:
        return None if self.place is None else self.matched.labels[self.place]

    @property
    def score(self) -> float | None:
        return None if self.detection is None else self.detection["score"]

    @property
    def subject(self) -> Record:
        """The label for MISSED, and otherwise the detection."""
        return (self.label if self.kind == MISSED else self.detection) or {}

    def is_error(self, min_score: float) -> bool:
        is_kept = self.score is not None and self.score >= min_score
        return not is_kept if self.kind == MISSED else is_kept and self.kind in KINDS


def judge(matched: MatchedImage) -> list[Verdict]:
    """Give a verdict on each detection, and then on each label that is no crowd."""
    verdicts = []
    for detection, overlaps, place in zip(matched.found, matched.overlaps, matched.matches, strict=True):
        if place is None:
            kind, place = _fault(matched, detection, overlaps)
        else:
            kind = IGNORED if matched.labels[place]["iscrowd"] else RIGHT
        verdicts.append(Verdict(matched, kind, detection, place, None if place is None else overlaps[place]))
    best = {each.place: each for each in reversed(verdicts)}
    for place, label in enumerate(matched.labels):
        if not label["iscrowd"]:
            claim = best.get(place, Verdict(matched, MISSED, None))
            verdicts.append(Verdict(matched, MISSED, claim.detection, place, claim.iou))
    return verdicts


def _fault(matched: MatchedImage, detection: Record, overlaps: dict[int, float]) -> tuple[str, int | None]:
    """Return the kind of error of an unmatched detection, and its label's index. The order of the tests is TIDE's."""

    def nearest(same_class: bool) -> tuple[float, int | None]:
        choices = (
            (iou, place)
            for place, iou in overlaps.items()
            if not matched.labels[place]["iscrowd"]
            and (matched.labels[place]["category_id"] == detection["category_id"]) == same_class
        )
        return max(choices, key=lambda choice: choice[0], default=(0, None))

    (own_iou, own), (other_iou, other) = nearest(True), nearest(False)
    if BACKGROUND_IOU <= own_iou < MATCHING_IOU:
        return POOR_OUTLINE, own
    if other_iou >= MATCHING_IOU:
        return WRONG_CLASS, other
    return (DUPLICATE, own) if own_iou >= MATCHING_IOU else (BACKGROUND, None)


def error_costs(images: Sequence[MatchedImage], verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Return, for each of KINDS, the AP50 that is gained if that kind alone is put right. It needs some labels."""
    if not (labels := count_labels(images)):
        return {}
    base = _mean_ap(_outcomes(verdicts, None), labels)
    unseen = Counter(x.subject["category_id"] for x in verdicts if x.kind == MISSED and x.detection is None)
    fewer = {class_id: count - unseen[class_id] for class_id, count in labels.items()}
    return {
        kind: max(_mean_ap(_outcomes(verdicts, kind), fewer if kind == MISSED else labels) - base, 0.0)
        for kind in KINDS
    }


def _mean_ap(outcomes: Iterable[Outcome], labels: Mapping[int, int]) -> float:
    """Return AP50, averaged over the classes in `labels`. A class with a count of 0 has nothing left to find."""
    hits = defaultdict[int, list[bool]](list)
    for each in sorted(outcomes, key=lambda each: -each.score):
        hits[each.class_id].append(each.is_right)
    values = [precision_curve(np.array(hits[key], bool), count).mean() if count else 1 for key, count in labels.items()]
    return math.fsum(values) / len(values)


def _outcomes(verdicts: Sequence[Verdict], mended: str | None) -> Iterator[Outcome]:
    """Drop the errors of the `mended` kind. If a label has no match, its best such error becomes right instead."""
    served = {id(each.label) for each in verdicts if each.kind == RIGHT}
    for each in verdicts:
        if each.kind in (MISSED, IGNORED):
            continue
        label, score = each.label, each.subject["score"]
        if each.kind != mended:
            yield Outcome(each.subject["category_id"], score, each.kind == RIGHT)
        elif label and id(label) not in served:
            yield Outcome(label["category_id"], score, True)
        served.add(id(label))
