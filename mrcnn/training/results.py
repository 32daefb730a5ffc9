"""Run: a finished run's checkpoints and scores, and the form in which they are stored."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mrcnn.evaluation.analysis import Mistake
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.scoring import METRICS_FILE, PICTURE_FILES, REPORT_FILE
from mrcnn.evaluation.threshold import OperatingPoint
from mrcnn.io import markup
from mrcnn.training.recipe import Recipe
from mrcnn.training.run_record import read_record

BEST_FILE, CURVES_FILE = "best.h5", "curves.png"
# This holds each fold's run, and the scores of all folds together.
FOLDS_FOLDER = "folds"
# A finished run is read back from this file alone. metrics.json is a summary of it for the user.
RESULT_FILE = "evaluations.json"
_SCORES = ("metrics", "best_metrics", "cross_validation")


@dataclass(frozen=True)
class Run:
    """A finished run. `print` shows the scores of `best`.

    In a cluster only the first machine scores, so on the others the scores are None.

    Attributes:
        folder: holds the checkpoints, config.yaml, the scores, their pictures, report.html and TensorBoard's files.
        last: the last epoch's checkpoint.
        metrics, best_metrics: the scores of `last` and of `best` on the validation images, as `evaluate` gives them.
        best_epoch: the epoch of `best`, from 1.
        cross_validation: with `folds`, the scores of all images, each by the model of the fold that held it out.
    """

    folder: Path
    last: Path
    metrics: Evaluation | None = None
    best_epoch: int | None = None
    best_metrics: Evaluation | None = None
    cross_validation: Evaluation | None = None

    @property
    def best(self) -> Path:
        """The weights of the epoch with the highest validation AP."""
        return self.folder / BEST_FILE

    @property
    def recipe(self) -> Recipe | None:
        """What the run trained by, from its run.json. `print` shows each setting that was chosen, with the reason."""
        record = read_record(self.folder)
        return record.recipe if record else None

    def _places(self) -> list[str]:
        lines = [f"{METRICS_FILE} and the pictures are in {self.folder}"]
        if (report := self.folder / REPORT_FILE).exists():
            # The releases that stored no counts reported on the last epoch.
            subject = "the last epoch" if self.best_metrics and not self.best_metrics.total_count else "it"
            lines.append(f"Where {subject} is wrong: {report}")
        if self.cross_validation:
            lines.append(f"Where the folds' models are wrong: {self.folder / FOLDS_FOLDER / REPORT_FILE}")
        lines.append(f"Checkpoint: {self.last}")
        if self.best_metrics:
            kind = self.best_metrics.kinds[-1]
            score = getattr(self.best_metrics, kind)["AP"] or 0
            lines.append(f"The best epoch was {self.best_epoch}, with a {kind} AP of {score:.3f}: {self.best}")
        return lines

    def _scores(self) -> dict[str, Evaluation]:
        """The scores that are shown, by their heading."""
        best = self.best_metrics
        if best and self.cross_validation:  # Without its groups, it does not advise a cross-validation.
            best = replace(best, groups=[])
        scores = {
            f"{BEST_FILE}, on the validation images.": best,
            "Cross-validation, in which each image was scored by a model that never saw it.": self.cross_validation,
        }
        return {heading: each for heading, each in scores.items() if each}

    def __str__(self) -> str:
        return "\n".join([*(f"{heading}\n\n{each}\n" for heading, each in self._scores().items()), *self._places()])

    def _repr_html_(self) -> str:
        files = (self.folder / name for name in (CURVES_FILE, PICTURE_FILES[0]))
        pictures = (markup.picture(file.read_bytes(), "png") for file in files if file.exists())
        scores = (markup.paragraph(heading) + each._repr_html_() for heading, each in self._scores().items())
        return "".join([markup.lines(self._places()), *scores, *pictures])


def summary_of(run: Run, epoch: int) -> dict[str, object]:
    """Return the content of metrics.json, whose top level is of the best checkpoint. `epoch` is the last one."""
    if run.metrics is None or run.best_metrics is None:
        raise ValueError(f"The run in {run.folder} has no scores to write. Only the first machine has them.")
    best = {"epoch": run.best_epoch, "checkpoint": BEST_FILE, **run.best_metrics.to_dict()}
    last = {"epoch": epoch, "checkpoint": run.last.name, **run.metrics.to_dict()}
    return best | {"best": best, "last": last}


def write_run(file: Path, run: Run) -> None:
    scores = {name: vars(getattr(run, name)) for name in _SCORES if getattr(run, name)}
    whole = {"last": run.last.name, "best_epoch": run.best_epoch, **scores}
    file.write_text(json.dumps(whole, default=lambda array: array.tolist()))


def read_run(folder: Path) -> Run:
    """Read what `write_run` stored in `folder`."""

    def evaluation(name: str) -> Evaluation:
        # The last release stored the errors under a key of their own.
        fields = stored[name] | stored.get(f"{name}_analysis", {})
        best = fields.get("best_f1")
        fields.update(errors=[Mistake(*x) for x in fields.get("errors", ())], best_f1=best and OperatingPoint(*best))
        fields.update(curves=np.array(fields["curves"]), confusion=np.array(fields["confusion"]))
        fields.update(
            kinds=tuple(fields["kinds"]), image_counts=np.array(fields.get("image_counts", ()), int).reshape(-1, 4)
        )
        fields.update(resampled_ap={kind: np.array(x) for kind, x in fields.get("resampled_ap", {}).items()})
        return Evaluation(**fields)

    try:
        stored = json.loads((folder / RESULT_FILE).read_bytes())
        last, best = evaluation("metrics"), evaluation("best_metrics")
        folds = evaluation("cross_validation") if "cross_validation" in stored else None
        return Run(folder, folder / stored["last"], last, stored["best_epoch"], best, folds)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / RESULT_FILE} is damaged: {error!r}. Delete it, and resuming scores the run again."
        ) from None
