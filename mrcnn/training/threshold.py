"""Giving a finished run's checkpoints the score from which they detect best."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mrcnn.datasets.dataset import Dataset
from mrcnn.evaluation.report import SURELY_LIKELIEST, Evaluation
from mrcnn.inference import evaluate
from mrcnn.inference.model import counting_of
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.weights.h5 import read_h5, read_training_state, write_h5

if TYPE_CHECKING:
    from mrcnn.matterport.mask_rcnn import MaskRCNN

THRESHOLD, CLASSES = "DETECTION_MIN_CONFIDENCE", "DETECTION_CLASSES"


def detection_settings(
    detector: "MaskRCNN", validation: Dataset, scores: Evaluation, asked: Mapping[str, object]
) -> dict[str, object]:
    """The settings with which `detect` gets the best F1 of `scores`. Those that the user `asked` for win."""
    settings, best = {name: asked[name] for name in (THRESHOLD, CLASSES) if name in asked}, scores.best_f1
    if best is None or THRESHOLD in settings:
        return settings
    # Scoring keeps every class of an ROI. Under a half, that finds more than keeping its likeliest class does.
    if best.threshold < SURELY_LIKELIEST:
        settings.setdefault(CLASSES, "every")
    # `detect` returns an object under one class only, and scoring does not. That moves the best threshold.
    classes = settings.get(CLASSES, "best")
    if detector.config.NUM_CLASSES > 2 or (best.threshold < SURELY_LIKELIEST and classes != "every"):
        copy = evaluate.copy_for_scoring(detector, {CLASSES: classes})
        copy.counting = dataclasses.replace(counting_of(copy), always_tidy=True)
        best = evaluate.score(copy, validation)[0].best_f1
    return settings | ({THRESHOLD: best.threshold} if best else {})


def store_settings(checkpoint: Path, settings: Mapping[str, object], out: OutputFolder | None = None) -> None:
    """Replace the file by one with these settings, and the same weights and training state.

    Pass the folder as `out` if its manifest lists the file.
    """
    stored = read_h5(checkpoint)
    if stored.config and stored.config != (config := stored.config | dict(settings)):
        stored.config = config
        with out.writing(checkpoint.name) if out else contextlib.nullcontext(checkpoint) as path:
            write_h5(path, stored, read_training_state(checkpoint))
        print(f"{checkpoint.name} now detects from a score of {config.get(THRESHOLD)}.", flush=True)
