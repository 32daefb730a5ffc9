"""Finding the errors that are more likely the labels' fault than the model's."""

import bisect
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mrcnn.evaluation.errors import BACKGROUND, MISSED, POOR_OUTLINE, RIGHT, WRONG_CLASS, Verdict
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.matching import MATCHING_IOU, iou_table

NO_LABEL, OTHER_CLASS, NO_OBJECT = "no label", "other class", "no object"
_CONFIDENT, _LEAST_SUSPICION = 0.5, 0.25
# A miss casts doubt on a label only if the model confidently finds this share of the labels of that class and size.
_RELIABLE = 0.9
_SIZE_LIMITS = (32**2, 96**2)  # These divide COCO's small, medium and large objects.


def mark_label_errors(verdicts: Sequence[Verdict], kind: str) -> None:
    """Set `label_error` and `suspicion` on the verdicts that cast doubt on the labels, whatever the threshold."""
    # The model never saw an image that could not be scored, so its misses there say nothing about the labels.
    verdicts = [each for each in verdicts if "fault" not in each.matched.image]
    right = {id(each.label): each for each in verdicts if each.kind == RIGHT}
    found = Counter(_group(x.label) for x in right.values() if x.label and x.subject["score"] >= _CONFIDENT)
    images = {id(each.matched): each.matched for each in verdicts}.values()
    labels = Counter(_group(label) for matched in images for label in matched.labels if not label["iscrowd"])
    touched = {id(x.labels[place]) for x in images for row in x.overlaps for place in row}
    overlaps = {id(each): row for x in images for each, row in zip(x.found, x.overlaps, strict=True)}
    contradicted = set[int]()
    for each in verdicts:
        label, match = each.label, right.get(id(each.label))
        if each.kind == MISSED:
            group = _group(each.subject)
            if id(label) not in touched and (share := found[group] / labels[group]) >= _RELIABLE:
                _mark(each, NO_OBJECT, share / 2)
        elif (score := each.subject["score"]) < _CONFIDENT:
            continue
        elif each.kind == WRONG_CLASS and id(label) not in contradicted:
            contradicted.add(id(label))
            _mark(each, OTHER_CLASS, score - (match.subject["score"] if match else 0))
        # If another detection matches the label, this detection may be an unlabelled neighbour.
        elif each.kind == BACKGROUND or (each.kind == POOR_OUTLINE and match):
            near = [each.matched.labels[place] for place in overlaps[id(each.detection)]]
            _mark(each, NO_LABEL, score * (1 - _labelled_share(each.subject, near, kind)))


def _mark(verdict: Verdict, reason: str, suspicion: float) -> None:
    if suspicion >= _LEAST_SUSPICION:
        verdict.label_error, verdict.suspicion = reason, suspicion


def _group(label: Record) -> tuple[int, int]:
    return label["category_id"], bisect.bisect(_SIZE_LIMITS, label["area"])


def _labelled_share(detection: Record, near: Sequence[Record], kind: str) -> float:
    """Return how far the labels `near` a detection explain it, from 0 to 1.

    The detection may be made of parts of labels of its own class, or be a rough outline of a label of another class.
    """
    own = np.array([label["category_id"] == detection["category_id"] for label in near], bool)
    overlaps = iou_table([detection], near, kind, own.astype(int).tolist())[0]
    return min(float(max(overlaps[own].sum(), overlaps[~own].max(initial=0) / MATCHING_IOU)), 1)
