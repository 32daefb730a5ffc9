"""Several models' scores on the same images, and whether their differences are more than noise."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mrcnn.evaluation.counts import ALL, count_errors
from mrcnn.evaluation.intervals import Interval, difference_interval, mean_intervals
from mrcnn.evaluation.result import Evaluation, interval_text, summary_html, summary_text, too_few

COUNT_ERROR = "count error"


class Difference(NamedTuple):
    """A `model`'s `score` minus that of the first model, with its 95% interval if there are enough images."""

    model: str
    score: str
    value: float
    interval: Interval | None

    @property
    def is_clear(self) -> bool:
        """Whether the interval lies on one side of 0."""
        return bool(self.interval and (self.interval[0] > 0 or self.interval[1] < 0))


@dataclass
class Comparison:
    """Models side by side on the same images. `print` gives the tables, and says which differences count.

    Attributes:
        evaluations: each model's Evaluation, by its name. The others are compared with the first.
        notes: sentences on how the images were chosen.
    """

    evaluations: dict[str, Evaluation]
    notes: list[str] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        """Those of "box", "mask" and "keypoint" for which every model has an AP."""
        results = self.evaluations.values()
        return [x for x in self._first.kinds if all(x in r.kinds and getattr(r, x)["AP"] is not None for r in results)]

    @property
    def differences(self) -> list[Difference]:
        """The `model`, `score`, `value`, `interval` and `is_clear` of each difference in AP and in count error."""
        return [each for name in list(self.evaluations)[1:] for each in self._differences_of(name)]

    @property
    def _first(self) -> Evaluation:
        return next(iter(self.evaluations.values()))

    def _differences_of(self, name: str) -> Iterator[Difference]:
        """Both models are resampled by the same weights, so an image that is hard for both adds no noise."""
        first, other = self._first, self.evaluations[name]
        for kind in self.kinds:
            value, interval = getattr(other, kind)["AP"] - getattr(first, kind)["AP"], None
            if first.intervals:
                interval = difference_interval(value, other.resampled_ap[kind][0] - first.resampled_ap[kind][0])
            yield Difference(name, f"{kind} AP", value, interval)
        before, after = (abs(count_errors(x.image_counts, x.images, len(x.class_names))) for x in (first, other))
        if not np.isnan(changes := after[:, [ALL]] - before[:, [ALL]]).all():
            yield Difference(name, COUNT_ERROR, float(np.nanmean(changes)), mean_intervals(changes, first.groups)[0])

    def tables(self) -> dict[str, list[list[object]]]:
        """The tables that `print` shows, by title. Each is a list of rows, of which the first is the heading."""
        aps = [f"{kind} AP" for kind in self.kinds]
        scores: list[list[object]] = [["model", "threshold", *aps, "precision", "recall", COUNT_ERROR, "count bias"]]
        for name, result in self.evaluations.items():
            count = result.total_count
            own = [*(getattr(result, kind)["AP"] for kind in self.kinds), result.precision, result.recall]
            scores.append([name, result.min_score, *own, count and count["mean_error"], count and count["bias"]])
        changes: list[list[object]] = [["model", "score", "difference", "95% interval"]]
        changes += [[*each[:3], interval_text(each.interval)] for each in self.differences]
        return {f"On {self._first.images} images:": scores, f"Against {next(iter(self.evaluations))}:": changes}

    def remarks(self) -> list[str]:
        """A sentence on each model's difference in AP and in count error, and the notes."""
        lines = [
            f"{name} could not score {len(result.unscored)} image(s), whose objects count as missed."
            for name, result in self.evaluations.items()
            if result.unscored
        ]
        lines += [f"{name}: {note}" for name, result in self.evaluations.items() for note in result.notes]
        if self._first.left_out:
            lines.append(f"{len(self._first.left_out)} image(s) were left out when the data was read.")
        if not self._first.intervals:
            advice = "So any of these differences may be noise. Compare the models on more images, with --data."
            return [f"{too_few(self._first.groups)} {advice}", *lines, *self.notes]
        judged = [COUNT_ERROR, *(f"{kind} AP" for kind in self.kinds[-1:])]
        return [*(self._verdict(each) for each in self.differences if each.score in judged), *lines, *self.notes]

    def _verdict(self, difference: Difference) -> str:
        model, score, value, _ = difference
        first = next(iter(self.evaluations))
        if not difference.is_clear:
            return f"The difference in {score} between {model} and {first} may be noise."
        word = "better" if (value < 0) == (score == COUNT_ERROR) else "worse"
        return f"In {score}, {model} is {word} than {first} by {abs(value):.3f}, which is more than noise."

    def __str__(self) -> str:
        return summary_text(self.tables(), ["\n".join(self.remarks())])

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.evaluations)} on {self._first.images} images>"

    def _repr_html_(self) -> str:
        return summary_html(self.tables(), self.remarks())
