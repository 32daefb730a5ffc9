"""Which of a model's errors are more likely those of the labels."""

import bisect
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mrcnn.evaluation.errors import BACKGROUND, MISSED, POOR_OUTLINE, RIGHT, WRONG_CLASS, Verdict
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.overlaps import MATCHING_IOU, overlaps_of

NO_LABEL, OTHER_CLASS, NO_OBJECT = "no label", "other class", "no object"
_CONFIDENT, _LEAST_SUSPICION = 0.5, 0.25
# That the model sees nothing says little, unless it finds this share of the labels of that class and size.
_RELIABLE = 0.9
_SIZE_LIMITS = (32**2, 96**2)  # COCO's small, medium and large


def mark_label_errors(verdicts: Sequence[Verdict], shape: str, min_score: float) -> None:
    """Set `label_error` and `suspicion` on those errors from `min_score` that cast doubt on the labels."""
    # The model never saw an image that could not be scored, so its misses there say nothing about the labels.
    verdicts = [each for each in verdicts if "fault" not in each.scene.image]
    right = {id(each.label): each for each in verdicts if each.kind == RIGHT}
    found = Counter(_group(x.label) for x in right.values() if x.label and x.subject["score"] >= min_score)
    scenes = {id(each.scene): each.scene for each in verdicts}.values()
    labels = Counter(_group(label) for scene in scenes for label in scene.labels if not label["iscrowd"])
    touched = {id(x.labels[place]) for x in scenes for row in x.touching for place in row}
    touching = {id(each): row for x in scenes for each, row in zip(x.found, x.touching, strict=True)}
    contradicted = set[int]()
    for each in verdicts:
        label, match = each.label, right.get(id(each.label))
        if each.kind == MISSED:
            group = _group(each.subject)
            if id(label) not in touched and (share := found[group] / labels[group]) >= _RELIABLE:
                _mark(each, NO_OBJECT, share / 2)
        elif (score := each.subject["score"]) < max(min_score, _CONFIDENT):
            continue
        elif each.kind == WRONG_CLASS and id(label) not in contradicted:
            contradicted.add(id(label))
            _mark(each, OTHER_CLASS, score - (match.subject["score"] if match else 0))
        # Where another detection has the label, this one may be its unlabelled neighbour.
        elif each.kind == BACKGROUND or (each.kind == POOR_OUTLINE and match):
            near = [each.scene.labels[place] for place in touching[id(each.detection)]]
            _mark(each, NO_LABEL, score * (1 - _labelled_share(each.subject, near, shape)))


def _mark(verdict: Verdict, reason: str, suspicion: float) -> None:
    if suspicion >= _LEAST_SUSPICION:
        verdict.label_error, verdict.suspicion = reason, suspicion


def _group(label: Record) -> tuple[int, int]:
    return label["category_id"], bisect.bisect(_SIZE_LIMITS, label["area"])


def _labelled_share(detection: Record, near: Sequence[Record], shape: str) -> float:
    """How far these labels explain a detection: as parts of those of its class, or as a rough outline of another."""
    own = np.array([label["category_id"] == detection["category_id"] for label in near], bool)
    overlaps = overlaps_of([detection], near, shape, own.astype(int).tolist())[0]
    return min(float(max(overlaps[own].sum(), overlaps[~own].max(initial=0) / MATCHING_IOU)), 1)
