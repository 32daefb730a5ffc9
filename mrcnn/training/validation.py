"""Scoring a run after every epoch, and keeping its history and its best weights."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from mrcnn.arguments import FilePath
from mrcnn.config import PART_NAMES, Config, loss_names
from mrcnn.datasets.dataset import Dataset
from mrcnn.evaluation.plots import training_curves
from mrcnn.inference import evaluate
from mrcnn.io.files import write_json
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.matterport.mask_rcnn import MaskRCNN
from mrcnn.network.variables import flat_variables
from mrcnn.training.results import CURVES_FILE, show_latest
from mrcnn.training.run_record import RunRecord
from mrcnn.training.runs import BEST_FILE, HISTORY_FILE
from mrcnn.training.state import TrainingState
from mrcnn.training.tensorboard_log import TensorBoardLog
from mrcnn.weights.h5 import read_h5, read_training_state, write_h5

_IN_TENSORBOARD = 4  # images


def read_history(run_folder: FilePath) -> dict[str, Any]:
    """What TrackValidation has written: its "plan", and "epochs" with each one's logs."""
    file = Path(run_folder, HISTORY_FILE)
    try:
        return json.loads(file.read_bytes()) if file.exists() else {"epochs": []}
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}. Delete it, and the epochs are scored again.") from None


def _stored_logs(checkpoint: Path, config: Config) -> Mapping[str, float]:
    """The losses of the epoch that ended in `checkpoint`, or NaN where an older version did not store them."""
    stored = read_training_state(checkpoint)
    logs = TrainingState.from_stored(*stored).last_logs if stored else {}
    return logs or dict.fromkeys(("loss", *loss_names(config)), math.nan)


class TrackValidation(keras.callbacks.Callback):
    """After each epoch, log its checkpoint's AP on `dataset`, redraw the curves, and give TensorBoard pictures.

    The run's folder `out` gets HISTORY_FILE, CURVES_FILE, and as BEST_FILE the weights with the highest `criterion`,
    across resuming too. The history keeps the run's epochs and layers, and training stops when its patience ends.
    """

    def __init__(self, trained: MaskRCNN, dataset: Dataset, out: OutputFolder, record: RunRecord) -> None:
        super().__init__()
        self.trained, self.dataset, self.out, self.patience = trained, dataset, out, record.patience
        self.plan = {"epochs": record.epochs, "layers": record.layers}
        self.criterion = "keypoint" if trained.config.NUM_KEYPOINTS else "mask" if trained.config.USE_MASKS else "box"
        self.detector: MaskRCNN | None = None
        self._detector_config: dict[str, Any] | None = None
        self.epochs: list[dict[str, Any]] = []

    @property
    def best(self) -> dict[str, Any]:
        """The logs of the best epoch; of equals, the latest."""
        return max(reversed(self.epochs), key=self._ap)

    def _ap(self, logs: Mapping[str, float | None]) -> float:
        return logs.get(f"val_{self.criterion}_AP") or 0

    def detector_for(self, checkpoint: Path) -> MaskRCNN:
        """`open_for_scoring`, with one model for all the checkpoints that have the same settings."""
        stored, config = read_h5(checkpoint), self.trained.config
        if self.detector is None or stored.config != self._detector_config:
            # These may be Python objects, which a checkpoint does not hold.
            parts = {name: getattr(config, name) for name in ("BACKBONE", "COMPUTE_BACKBONE_SHAPE", *PART_NAMES)}
            self.detector = evaluate.open_for_scoring(checkpoint, DEVICE=config.DEVICE, **parts)
            self._detector_config = stored.config
        else:
            arrays = {key: array for group in stored.groups.values() for key, array in group.items()}
            for key, variable in flat_variables(self.detector.inner_model).items():
                variable.assign(arrays[key])
        return self.detector

    def catch_up(self) -> None:
        """Bring the history in line with the checkpoints: a run can be killed between saving and scoring an epoch."""
        history = read_history(self.trained.log_dir)
        self.epochs = [row for row in history["epochs"] if row["epoch"] <= self.trained.epoch]
        if 0 < len(self.epochs) < len(history["epochs"]) and self._checkpoint(self.best["epoch"]).exists():
            self._keep_as_best(self.best["epoch"])
        if history != {"plan": self.plan, "epochs": self.epochs}:
            self._write_history()
        scored = {row["epoch"] for row in self.epochs}
        for epoch in range(1, self.trained.epoch + 1):
            if epoch not in scored and self._checkpoint(epoch).exists():
                print(f"Scoring epoch {epoch}, which was saved but not scored.", flush=True)
                self._score(epoch, _stored_logs(self._checkpoint(epoch), self.trained.config))

    def on_train_begin(self, logs: Any = None) -> None:
        self.catch_up()
        self._stop_without_progress()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update({name: value for name, value in self._score(epoch + 1, logs).items() if value is not None})
        self._stop_without_progress()

    def _stop_without_progress(self) -> None:
        if self.patience and self.epochs:
            last_rise = max(self.epochs, key=self._ap)["epoch"]
            if self.epochs[-1]["epoch"] - last_rise >= self.patience:
                print(f"Stopping, as the validation {self.criterion} AP has not risen since epoch {last_rise}.")
                self.model.stop_training = True

    def _checkpoint(self, epoch: int) -> Path:
        return Path(self.trained.checkpoint_for(epoch))

    def _score(self, epoch: int, logs: Mapping[str, float]) -> dict[str, float | None]:
        result, tiles = evaluate.score(
            self.detector_for(self._checkpoint(epoch)), self.dataset, pictures=_IN_TENSORBOARD, analyse=False
        )
        with contextlib.closing(TensorBoardLog(Path(self.trained.log_dir, "pictures"))) as log:
            # Keras's callback, which has the epoch's losses and AP, counts epochs from 0.
            log.add_pictures(epoch - 1, {f"detections/{number}": tile for number, tile in enumerate(tiles)})
        scores = {f"val_{kind}_{x}": getattr(result, kind)[x] for kind in result.kinds for x in ("AP", "AP50")}
        losses = {name: float(value) if math.isfinite(value) else None for name, value in logs.items()}
        self.epochs = sorted([*self.epochs, {"epoch": epoch, **losses, **scores}], key=lambda row: row["epoch"])
        if is_best := self.best["epoch"] == epoch:
            self._keep_as_best(epoch)
        with self.out.writing(CURVES_FILE) as path:
            training_curves(self.epochs).savefig(path)
        show_latest(self.out, [CURVES_FILE])
        # Last, so that after a kill anywhere above the epoch is scored again.
        self._write_history()
        summary = " ".join(f"{name[4:]} {value or 0:.3f}" for name, value in scores.items())
        print(f"  validation: {summary}{', the best so far' if is_best else ''}", flush=True)
        return scores

    def _keep_as_best(self, epoch: int) -> None:
        with self.out.writing(BEST_FILE) as path:
            write_h5(path, read_h5(self._checkpoint(epoch)))

    def _write_history(self) -> None:
        write_json(Path(self.trained.log_dir, HISTORY_FILE), {"plan": self.plan, "epochs": self.epochs})
