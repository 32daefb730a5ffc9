"""A detector's scores on a dataset: COCO's metrics, and precision, recall, confusion and errors at one score."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mrcnn.datasets.problems import shortened
from mrcnn.evaluation import coco
from mrcnn.evaluation.analysis import Mistake, commonest
from mrcnn.evaluation.counts import Count
from mrcnn.evaluation.errors import KINDS
from mrcnn.evaluation.intervals import FEWEST_GROUPS, CountIntervals, Interval, Intervals
from mrcnn.evaluation.matching import MATCHING_IOU as MATCHING_IOU
from mrcnn.evaluation.threshold import OperatingPoint
from mrcnn.io import markup

_PRINTED_IMAGES = 20


@dataclass
class Evaluation:
    """A model's scores on a dataset. `print` gives a table.

    Scores run from 0 to 1, and are None where there is nothing to measure.

    Attributes:
        box, mask: COCO's twelve metrics. They count 100 detections of a class in an image, as COCO does, unless an
            image has more objects than that. Then every detection counts.
        keypoint: COCO's ten metrics by object keypoint similarity, if both the model and the data have keypoints.
        kinds: which of "box", "mask" and "keypoint" were scored. Without masks, the other attributes go by boxes.
        class_names: the background, the dataset's classes, then any that only the model has.
        class_scores: for "<kind>_AP" and "<kind>_AP50", a list with each class's value, from class 1.
        curves: float [classes from 1, 101]: the masks' precision at IoU 0.5 and each hundredth of recall. A class
            without objects has -1.
        confusion: int [true class, detected class], of detections from `min_score`, matched at IoU 0.5, by masks
            if the labels have them. Row 0 counts detections that match no object, and column 0 missed objects.
        notes: sentences on whatever moves these scores, such as a limit or the images that were left out.
        errors: each false detection from `min_score` and each label that those detections miss, as in errors.csv.
        error_costs: for each kind of error, the AP50 that is gained if that kind alone is put right.
        best_f1: the `threshold` with the highest `f1`, and its `precision` and `recall`. None if nothing is right.
        uncapped: AP, AP50 and AP75 for each kind in which every detection counted, because an image was crowded.
        unscored: by name, the images that could not be read or searched, with the cause. Their objects count as missed.
        left_out: a sentence for each listed image that the dataset's reader left out, in whichever split.
        counts: by class name, the number of `true` and `found` objects from `min_score`, the `mean_error` and the
            `bias` of an image's count, the `area_bias` of matched objects, and the median `true_area` and `found_area`.
        total_count: the same for the objects of all classes together.
        image_counts: int [N, (image's index, class id, true count, found count)], where either count is not 0. Class 0
            is all classes together. The true count is -1 if the image has a crowd of the class or was not scored.
        intervals: 95% intervals as [lower, upper]: "AP" and "AP50" by kind, and the "mean_error" and the "bias" in
            "counts" and "total_count". It is None if there are too few images.
        groups: for each image, the number of its group. Related images, such as a clip's frames, have the same one.
        resampled_ap: by kind, float [(AP, AP50), resamples], from which the intervals come.
        fold_thresholds: in a cross-validation, the score from which each fold's model detected. `min_score` is the
            lowest of them.
    """

    images: int
    box: coco.Metrics
    mask: coco.Metrics
    class_names: list[str]
    class_scores: dict[str, list[float | None]]
    curves: np.ndarray
    confusion: np.ndarray
    min_score: float
    keypoint: coco.Metrics | None = None
    kinds: tuple[str, ...] = ("box", "mask")
    notes: list[str] = field(default_factory=list)
    errors: list[Mistake] = field(default_factory=list)
    error_costs: dict[str, float] = field(default_factory=dict)
    best_f1: OperatingPoint | None = None
    uncapped: dict[str, coco.Metrics] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    counts: dict[str, Count] = field(default_factory=dict)
    total_count: Count | None = None
    image_counts: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), int))
    intervals: Intervals | None = None
    groups: list[int] = field(default_factory=list)
    resampled_ap: dict[str, np.ndarray] = field(default_factory=dict)
    fold_thresholds: list[float] = field(default_factory=list)

    @property
    def threshold_text(self) -> str:
        """The threshold in words, such as "a score of 0.3"."""
        return "each fold's own threshold" if self.fold_thresholds else f"a score of {self.min_score:g}"

    @property
    def label_errors(self) -> list[Mistake]:
        """The errors in which the label is likely at fault, the likeliest first."""
        return [each for each in self.errors if each.label_error]

    @property
    def error_counts(self) -> dict[str, int]:
        counts = Counter(each.kind for each in self.errors)
        return {kind: counts[kind] for kind in KINDS}

    @property
    def precision(self) -> float | None:
        return _share(self.confusion.trace(), self.confusion[:, 1:].sum())

    @property
    def recall(self) -> float | None:
        return _share(self.confusion.trace(), self.confusion[1:].sum())

    @property
    def classes(self) -> dict[str, dict[str, Any]]:
        """For each class name, its "instances" without crowds, its APs, its "precision" and its "recall"."""
        true, detected, right = self.confusion.sum(1), self.confusion.sum(0), self.confusion.diagonal()
        return {
            name: {
                "instances": int(true[index]),
                **{key: values[index - 1] for key, values in self.class_scores.items()},
                "precision": _share(right[index], detected[index]),
                "recall": _share(right[index], true[index]),
            }
            for index, name in enumerate(self.class_names[1:], 1)
        }

    def occurring(self) -> list[int]:
        """The ids of the classes that have an object or a detection."""
        return (np.flatnonzero((self.confusion.sum(0) + self.confusion.sum(1))[1:]) + 1).tolist()

    def to_dict(self) -> dict[str, Any]:
        names: tuple[str, ...] = ("images", "box", "mask", *self.kinds, "min_score", "precision", "recall", "classes")
        names += ("counts", "total_count", "intervals")
        notes = {
            name: getattr(self, name)
            for name in ("fold_thresholds", "unscored", "left_out", "notes")
            if getattr(self, name)
        }
        confusion = {"classes": self.class_names, "true_by_detected": self.confusion.tolist()}
        found: dict[str, Any] = {"best_f1": self.best_f1 and self.best_f1._asdict(), "error_costs": self.error_costs}
        found |= {"error_counts": self.error_counts} | ({"uncapped": self.uncapped} if self.uncapped else {})
        return {name: getattr(self, name) for name in names} | found | {"confusion": confusion} | notes

    def tables(self) -> dict[str, list[list[Any]]]:
        """The tables that `print` shows, by title. Each is a list of rows, of which the first is the heading."""
        columns = [(kind, metric) for kind in self.kinds for metric in ("AP", "AP50")]
        overall = [*(getattr(self, kind)[metric] for kind, metric in columns), self.precision, self.recall]
        classes = self.classes
        scores: list[list[Any]] = [["class", "objects", *map(" ".join, columns), "precision", "recall"]]
        scores += [[self.class_names[i], *classes[self.class_names[i]].values()] for i in self.occurring()]
        scores += [["all", int(self.confusion[1:].sum()), *overall]]
        mistakes = commonest(self.errors, self.class_names)
        title = f"On {self.images} images; precision and recall at {self.threshold_text}"
        tables = {f"{title}:": scores} | self._interval_table() | self._count_table()
        return tables | ({"The commonest mistakes:": mistakes} if self.errors else {})

    def _interval_table(self) -> dict[str, list[list[object]]]:
        if not self.intervals:
            return {}
        rows: list[list[object]] = [
            [f"{kind} {metric}", getattr(self, kind)[metric], *(by_kind[kind] or (None, None))]
            for kind in self.kinds
            for metric, by_kind in (("AP", self.intervals["AP"]), ("AP50", self.intervals["AP50"]))
        ]
        return {"95% intervals, for other images of the same kind:": [["score", "value", "from", "to"], *rows]}

    def _count_table(self) -> dict[str, list[list[object]]]:
        if not self.total_count:
            return {}

        def row(name: str, count: Count, ends: CountIntervals | None) -> list[object]:
            error, bias = ([interval_text(ends["mean_error"])], [interval_text(ends["bias"])]) if ends else ([], [])
            areas = [area and round(area) for area in (count["true_area"], count["found_area"])]
            errors = [count["mean_error"], *error, count["bias"], *bias]
            return [name, count["true"], count["found"], *errors, *areas, count["area_bias"]]

        ends, interval = self.intervals, ["95% interval"] * bool(self.intervals)
        errors = ["mean error", *interval, "bias", *interval]
        rows: list[list[object]] = [["class", "true", "found", *errors, "true area", "found area", "area bias"]]
        names = [name for name, count in self.counts.items() if count["true"] or count["found"]]
        rows += [row(name, self.counts[name], ends["counts"][name] if ends else None) for name in names]
        rows += [row("all", self.total_count, ends["total_count"] if ends else None)]
        return {f"Counts from {self.threshold_text}, their error for an image, and median areas:": rows}

    def remarks(self) -> list[str]:
        """Sentences on the images that were not scored, the best threshold and doubtful labels, and the notes."""
        lines = []
        if self.groups and not self.intervals:
            fix = "" if self.fold_thresholds else ", or score all that you have with `mrcnn train --folds K`"
            lines.append(f"{too_few(self.groups)} Other images could give very different scores. Label more{fix}.")
        if self.total_count and (uncounted := self.images - self.total_count["images"]):
            lines.append(
                f"The counts leave out {uncounted} image(s) that were not scored or have a crowd. A crowd does that "
                'only for its own class and for "all".'
            )
        if self.unscored:
            faults = [f"{name}: {cause}" for name, cause in self.unscored.items()]
            lines.append(_listing("image(s) could not be scored, so their objects count as missed", faults))
        if self.left_out:
            subject = "image(s) of this split or another were left out when the data was read, and are in no score"
            lines.append(_listing(subject, self.left_out))
        if best := self.best_f1:
            lines.append(
                f"The best F1 is {best.f1:.3f}, from a score of {best.threshold}: "
                f"precision {best.precision:.3f}, recall {best.recall:.3f}."
            )
        if doubtful := self.label_errors:
            lines.append(f"In {len(doubtful)} of the {len(self.errors)} errors the label may be at fault.")
        return lines + self.notes

    def _tables_with_costs(self) -> dict[str, list[list[Any]]]:
        counts = self.error_counts
        rows = [[kind, counts[kind], cost] for kind, cost in self.error_costs.items()]
        title = f"Errors from {self.threshold_text}, and the AP50 that each kind costs at all scores:"
        return self.tables() | ({title: [["kind", "errors", "cost"], *rows]} if rows else {})

    def __str__(self) -> str:
        return summary_text(self._tables_with_costs(), self.remarks())

    def __repr__(self) -> str:
        scores = ", ".join(f"{kind} AP {markup.cell_text(getattr(self, kind)['AP'])}" for kind in self.kinds)
        return f"<Evaluation: {scores} on {self.images} images>"

    def _repr_html_(self) -> str:
        return summary_html(self._tables_with_costs(), self.remarks())


def summary_text(tables: Mapping[str, list[list[object]]], paragraphs: Sequence[str]) -> str:
    """Return each table under its title, and then the paragraphs."""
    titled = (f"{title}\n{textwrap.indent(markup.text_table(rows), '  ')}" for title, rows in tables.items())
    return "\n\n".join([*titled, *paragraphs])


def summary_html(tables: Mapping[str, list[list[object]]], paragraphs: Sequence[str]) -> str:
    titled = (markup.paragraph(title) + markup.table(rows) for title, rows in tables.items())
    return "".join([*titled, *map(markup.paragraph, paragraphs)])


def interval_text(ends: Interval | None) -> str | None:
    return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else None


def too_few(groups: Sequence[int]) -> str:
    """Say why images with these `groups` get no interval."""
    count = len(set(groups))
    if count == len(groups):
        subject = "One image is" if count == 1 else f"{count} images are"
        return f"{subject} too few to say how far to trust the scores: an interval needs {FEWEST_GROUPS}."
    return (
        f"The {len(groups)} images are frames, planes or copies in {count} group(s), which is too few to say how far "
        f"to trust the scores: an interval needs {FEWEST_GROUPS} unrelated images or groups."
    )


def _listing(subject: str, cases: Sequence[str]) -> str:
    more = [f"and {len(cases) - _PRINTED_IMAGES} more, which metrics.json lists."] * (len(cases) > _PRINTED_IMAGES)
    return "\n  ".join([f"{len(cases)} {subject}:", *map(shortened, cases[:_PRINTED_IMAGES]), *more])


def _share(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None
