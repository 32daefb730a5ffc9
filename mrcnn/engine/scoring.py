"""Scoring a model on a dataset: once, or after every epoch."""

import json
import math
import os
from pathlib import Path
from typing import Any

import keras

from mrcnn import datasets
from mrcnn.drawing.scores import training_curves
from mrcnn.engine.keras_model import FilePath
from mrcnn.engine.mask_rcnn import MaskRCNN
from mrcnn.evaluation.report import Evaluation, evaluate_detector
from mrcnn.files import atomic_path, write_json
from mrcnn.keypoint_layout import layout_of
from mrcnn.network.variables import copy_weights

# AP needs the unsure detections too. These are Detectron's and torchvision's rules.
SCORING = {"DETECTION_MIN_CONFIDENCE": 0.05, "DETECTION_CLASSES": "every"}
HISTORY_FILE, BEST_FILE = "history.json", "best.h5"


def open_for_scoring(checkpoint: FilePath, **settings: Any) -> MaskRCNN:
    return MaskRCNN.from_checkpoint(checkpoint, **{**SCORING, **settings})


def evaluate(model: MaskRCNN | FilePath, data: Any, *, min_score: float = 0.5, **settings: Any) -> Evaluation:
    """Score a model: COCO's box, mask and keypoint AP, for each class too, precision, recall and a confusion matrix.

    Args:
        model: a checkpoint, opened with SCORING and then `settings`; or an inference model, used as it is.
        data: a prepared Dataset, or a path, of which `datasets.held_out` chooses the images.
        min_score: the lowest score that counts for precision, recall and confusion.
    """
    dataset = datasets.held_out(datasets.load_splits(data)) if isinstance(data, str | os.PathLike) else data
    if settings and isinstance(model, MaskRCNN):
        raise TypeError(f"{', '.join(settings)} cannot change a model that is built. Pass its checkpoint instead.")
    detector = model if isinstance(model, MaskRCNN) else open_for_scoring(model, **settings)
    layout = layout_of(detector.config, dataset)
    return evaluate_detector(dataset, lambda x: detector.detect([x])[0], detector.class_names, min_score, layout)


def read_history(run_folder: FilePath) -> dict[str, Any]:
    """What TrackValidation has written: its "plan", and "epochs" with each one's logs."""
    file = Path(run_folder, HISTORY_FILE)
    try:
        return json.loads(file.read_bytes()) if file.exists() else {"epochs": []}
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}. Delete it, and the curves start again from here.") from None


class TrackValidation(keras.callbacks.Callback):
    """After each epoch, log the AP on `dataset` and redraw `curves`.

    The run folder gets HISTORY_FILE, and as BEST_FILE the weights with the highest `criterion`, across resuming too.
    `plan` is kept in the history: whatever else it takes to resume the run.
    """

    def __init__(self, trained: MaskRCNN, dataset: Any, curves: Path, plan: dict[str, Any]) -> None:
        super().__init__()
        self.trained, self.dataset, self.curves, self.plan = trained, dataset, curves, plan
        self.criterion = "keypoint" if trained.config.NUM_KEYPOINTS else "mask" if trained.config.USE_MASKS else "box"
        self.detector: MaskRCNN | None = None
        self.epochs: list[dict[str, Any]] = []

    @property
    def best(self) -> dict[str, Any]:
        """The logs of the best epoch; of equals, the latest."""
        return max(reversed(self.epochs), key=lambda row: row.get(f"val_{self.criterion}_AP") or 0)

    def on_train_begin(self, logs: Any = None) -> None:
        earlier = read_history(self.trained.log_dir)["epochs"]
        self.epochs = [row for row in earlier if row["epoch"] <= self.trained.epoch]
        self._write_history()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trained = self.trained
        if self.detector is None:
            self.detector = open_for_scoring(trained.checkpoint_for(epoch + 1), DEVICE=trained.config.DEVICE)
        copy_weights(trained.inner_model, self.detector.inner_model)
        result = evaluate(self.detector, self.dataset)
        scores = {f"val_{kind}_{x}": getattr(result, kind)[x] for kind in result.kinds for x in ("AP", "AP50")}
        losses = {name: float(value) if math.isfinite(value) else None for name, value in logs.items()}
        self.epochs.append({"epoch": epoch + 1, **losses, **scores})
        logs.update({name: value for name, value in scores.items() if value is not None})
        if is_best := self.best is self.epochs[-1]:
            trained.inner_model.write(Path(trained.log_dir, BEST_FILE))
        self._write_history()
        with atomic_path(self.curves) as path:
            training_curves(self.epochs).savefig(path)
        summary = " ".join(f"{name[4:]} {value or 0:.3f}" for name, value in scores.items())
        print(f"  validation: {summary}{', the best so far' if is_best else ''}", flush=True)

    def _write_history(self) -> None:
        write_json(Path(self.trained.log_dir, HISTORY_FILE), {"plan": self.plan, "epochs": self.epochs})
