"""Where a detector is wrong on a dataset: its errors, doubtful labels, and the best threshold."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mrcnn.evaluation.errors import KINDS, MISSED, Verdict, judge
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.label_errors import mark_label_errors
from mrcnn.evaluation.matching import count_labels, match_images
from mrcnn.evaluation.records import Records
from mrcnn.evaluation.threshold import best_f1

MOST_COMMONEST = 10


class Mistake(NamedTuple):
    """One error, which is a row of errors.csv.

    Attributes:
        image: the image's name. `image_id` is its id in the Dataset.
        kind: "missed", "background", "wrong class", "poor outline" or "duplicate".
        class_name: the detection's class, or the label's if it was missed.
        score: the detection's score. For a missed label, it is that of a detection under `min_score`, or None.
        x1, y1, x2, y2: the detection's box in pixels, or the label's if it was missed.
        true_class, iou: the class of the label in question, and the overlap with it.
        label_error: if the label is in doubt, "no label", "other class" or "no object".
        suspicion: how much it is in doubt, from 0 to 1. It is a rank and no probability.
    """

    image: str
    kind: str
    class_name: str
    score: float | None
    x1: float
    y1: float
    x2: float
    y2: float
    true_class: str | None
    iou: float | None
    label_error: str | None
    suspicion: float | None
    image_id: int


class Analysis:
    """Sorts the errors in `records`, matched by masks or else by boxes.

    Args:
        floor: the lowest score from which `records` holds all detections.

    Attributes:
        verdicts: one for each detection and each label. They do not depend on `min_score`.
        errors: the verdicts that are errors at `min_score`. Doubtful labels come first, by rank, and then the others
            by image.
        labels: the number of labels, without crowds.
    """

    def __init__(
        self, records: Records, class_names: Sequence[str], with_masks: bool, min_score: float, floor: float = 0
    ) -> None:
        self.records, self.class_names, self.with_masks, self.floor = records, class_names, with_masks, floor
        kind = "mask" if with_masks else "box"
        self.images = match_images(records, kind)
        self.verdicts = [verdict for matched in self.images for verdict in judge(matched)]
        mark_label_errors(self.verdicts, kind)
        self.errors = sorted((x for x in self.verdicts if x.is_error(min_score)), key=lambda x: -(x.suspicion or 0))
        self.min_score = min_score
        self.outcomes = [outcome for matched in self.images for outcome in matched.outcomes()]
        self.labels = count_labels(self.images).total()
        self.best_f1 = best_f1([x for x in self.outcomes if x.score >= floor], self.labels, floor)

    @functools.cached_property
    def by_urgency(self) -> list[Verdict]:
        """The `errors`, and then the verdicts that are errors at another threshold, the nearest threshold first."""
        others = (x for x in self.verdicts if x.kind in KINDS and not x.is_error(self.min_score))
        return [*self.errors, *sorted(others, key=lambda x: abs((x.score or 0) - self.min_score))]

    def mistake(self, verdict: Verdict) -> Mistake:
        label, image = verdict.label, verdict.matched.image
        return Mistake(
            image["name"],
            verdict.kind,
            self.class_names[verdict.subject["category_id"]],
            _rounded(verdict.score),
            *corners(verdict.subject),
            self.class_names[label["category_id"]] if label else None,
            _rounded(verdict.iou),
            verdict.label_error,
            _rounded(verdict.suspicion),
            image["dataset_id"],
        )


def commonest(errors: Iterable[Mistake], class_names: Sequence[str]) -> list[list[str | int]]:
    """Return a table of the MOST_COMMONEST groups of `errors` by kind and classes, the largest first."""
    ids = {name: class_id for class_id, name in enumerate(class_names)} | {None: 0}
    times = Counter(
        (KINDS.index(x.kind), ids[x.true_class], 0 if x.kind == MISSED else ids[x.class_name]) for x in errors
    )
    names = ["(nothing)", *class_names[1:]]
    ranked = sorted(times.items(), key=lambda group: (-group[1], group[0]))[:MOST_COMMONEST]
    table: list[list[str | int]] = [["kind", "true", "detected", "times"]]
    return table + [[KINDS[kind], names[true], names[detected], count] for (kind, true, detected), count in ranked]


def corners(record: Record) -> tuple[float, float, float, float]:
    """Return the record's box as (x1, y1, x2, y2) in pixels, with whole numbers as ints."""
    x, y, width, height = record["bbox"]
    x1, y1, x2, y2 = (round(value, 2) if value % 1 else int(value) for value in (x, y, x + width, y + height))
    return x1, y1, x2, y2


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 5)
