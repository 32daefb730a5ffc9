"""A finished run, and the files that hold its scores. Importing this loads no TensorFlow."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mrcnn.evaluation.analysis import Mistake
from mrcnn.evaluation.report import Evaluation
from mrcnn.evaluation.threshold import OperatingPoint
from mrcnn.io import markup
from mrcnn.io.outputs.folder import OutputFolder, copy_latest
from mrcnn.training.runs import BEST_FILE

CURVES_FILE = "curves.png"
METRICS_FILE = "metrics.json"
PICTURE_FILES = ("detections.png", "precision_recall.png", "confusion.png")
REPORT_FILE, ERRORS_FILE = REPORT_FILES = ("report.html", "errors.csv")
SCORE_FILES = (METRICS_FILE, *PICTURE_FILES, *REPORT_FILES)
# All of a Run, with the curves that metrics.json leaves out.
RESULT_FILE = "evaluations.json"
# Stored apart, since earlier versions refuse an Evaluation with fields that they do not know.
_LATER_FIELDS = ("notes", "errors", "error_costs", "best_f1", "uncapped", "unscored", "left_out")


@dataclass(frozen=True)
class Run:
    """A finished run. In a cluster only the first machine scores, and on the others the last three are None.

    Attributes:
        folder: holds the checkpoints, config.yaml, the scores, their pictures, report.html and TensorBoard's files.
        last: the last epoch's checkpoint.
        metrics, best_metrics: the scores of `last` and of `best` on the validation images, as `evaluate` gives them.
        best_epoch: the epoch of `best`, from 1.
    """

    folder: Path
    last: Path
    metrics: Evaluation | None = None
    best_epoch: int | None = None
    best_metrics: Evaluation | None = None

    @property
    def best(self) -> Path:
        """The weights of the epoch with the highest validation AP."""
        return self.folder / BEST_FILE

    def _places(self) -> list[str]:
        lines = [f"{METRICS_FILE} and the pictures are in {self.folder}"]
        if (report := self.folder / REPORT_FILE).exists():
            lines.append(f"Where it is wrong: {report}")
        lines.append(f"Checkpoint: {self.last}")
        if self.best_metrics:
            kind = self.best_metrics.kinds[-1]
            score = getattr(self.best_metrics, kind)["AP"] or 0
            lines.append(f"The best {kind} AP was epoch {self.best_epoch}'s, {score:.3f}: {self.best}")
        return lines

    def __str__(self) -> str:
        return "\n".join([f"{self.metrics}\n", *self._places()] if self.metrics else self._places())

    def _repr_html_(self) -> str:
        files = (self.folder / name for name in (CURVES_FILE, PICTURE_FILES[0]))
        pictures = (markup.picture(file.read_bytes(), "png") for file in files if file.exists())
        return "".join([markup.lines(self._places()), self.metrics._repr_html_() if self.metrics else "", *pictures])


def write_metrics(out: OutputFolder, scores: dict[str, object]) -> None:
    with out.writing(METRICS_FILE) as path:
        path.write_text(json.dumps(scores, indent=2) + "\n")


def show_latest(out: OutputFolder, names: Sequence[str]) -> None:
    """Copy results to the folder above, except where that would replace a file of somebody else's."""
    if taken := copy_latest(out, names):
        warnings.warn(
            f"{out.path.parent} keeps its own {', '.join(taken)}, which mrcnn {out.command} did not write as they are. "
            f"This run's are only in {out.path}.",
            stacklevel=1,
        )


def write_run(out: OutputFolder, run: Run, epoch: int) -> None:
    """Store the scores beside the pictures and the report in the run's folder, and copy all to the folder above."""
    if run.metrics is None or run.best_metrics is None:
        raise ValueError(f"The run in {run.folder} has no scores to write. Only the first machine has them.")
    best = {"epoch": run.best_epoch, "checkpoint": BEST_FILE, **run.best_metrics.to_dict()}
    last = {"epoch": epoch, "checkpoint": run.last.name, **run.metrics.to_dict()}
    write_metrics(out, last | {"best": best})
    whole: dict[str, Any] = {"last": run.last.name, "best_epoch": run.best_epoch}
    for name, scores in {"metrics": run.metrics, "best_metrics": run.best_metrics}.items():
        whole[name] = dict(vars(scores))
        whole[f"{name}_analysis"] = {key: whole[name].pop(key) for key in _LATER_FIELDS}
    with out.writing(RESULT_FILE) as path:
        path.write_text(json.dumps(whole, default=lambda array: array.tolist()))
    show_latest(out, SCORE_FILES)


def read_run(folder: Path) -> Run:
    """What `write_run` stored."""

    def evaluation(name: str) -> Evaluation:
        fields = stored[name] | stored.get(f"{name}_analysis", {})
        best = fields.get("best_f1")
        fields.update(errors=[Mistake(*x) for x in fields.get("errors", ())], best_f1=best and OperatingPoint(*best))
        fields.update(curves=np.array(fields["curves"]), confusion=np.array(fields["confusion"]))
        fields.update(kinds=tuple(fields["kinds"]))
        return Evaluation(**fields)

    try:
        stored = json.loads((folder / RESULT_FILE).read_bytes())
        last, best = evaluation("metrics"), evaluation("best_metrics")
        return Run(folder, folder / stored["last"], last, stored["best_epoch"], best)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / RESULT_FILE} is damaged: {error!r}. Delete it, and resuming scores the run again."
        ) from None
