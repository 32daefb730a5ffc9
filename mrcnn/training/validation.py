"""Scoring a run: its AP after every epoch, its best weights, and its final scores and thresholds."""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from mrcnn.config import PART_NAMES, UNREFINED
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.stored import subset
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.detections import Detections
from mrcnn.drawing import sheets
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.plots import training_curves
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.scoring import score, score_ap, show_latest
from mrcnn.evaluation.threshold import best_f1_of
from mrcnn.inference.counting import AP_ROOM_SCORE
from mrcnn.inference.loading import gpus_to_use
from mrcnn.inference.model import Model
from mrcnn.inference.scoring_model import as_detect_runs, scoring_model, threshold_of
from mrcnn.inference.tensorflow_engine import weights_of
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.network.model import NetworkModel
from mrcnn.network.variables import flat_variables
from mrcnn.training.folder import EpochLogs, RunFolder
from mrcnn.training.recipe import TUNED_NAMES
from mrcnn.training.results import BEST_FILE, CURVES_FILE, Run
from mrcnn.training.state import TrainingState
from mrcnn.training.tensorboard_log import TensorBoardLog
from mrcnn.training.tuning import Trials, tune
from mrcnn.weights.h5 import read_h5, read_training_state
from mrcnn.weights.stored_config import config_to_json

THRESHOLD, CLASSES = "DETECTION_MIN_CONFIDENCE", "DETECTION_CLASSES"
# Only a class with more than half of the probability is sure to be its ROI's likeliest.
_SURELY_LIKELIEST = 0.5
_TRACKED_IMAGES = 200
_TINY_SIDE = 128
_IMAGES_IN_TENSORBOARD = 4
_LOWEST_SCORE_DRAWN = 0.5


class Validation(keras.callbacks.Callback):
    """Scores the run in `folder`, which trains `network`, on `dataset`. Only the first machine has this callback.

    After each epoch that was saved, it logs the AP on up to 200 images, redraws the curves, and keeps the weights with
    the highest AP as best.h5, across resuming too. It stops training once the AP has not risen for `patience` epochs.
    """

    def __init__(self, network: NetworkModel, dataset: Dataset, folder: RunFolder, patience: int | None = None) -> None:
        super().__init__()
        self.network, self.dataset, self.folder, self.patience = network, dataset, folder, patience
        count, config = dataset.num_images, network.settings
        self.tracked = subset(dataset, range(0, count, math.ceil(count / _TRACKED_IMAGES) or 1))
        # Mask AP says nothing of the objects that have only a box, so it decides only if those are at most half.
        by_masks = config.USE_MASKS and true_mask_share(self.tracked) >= 0.5
        self.criterion = "keypoint" if config.NUM_KEYPOINTS else "mask" if by_masks else "box"
        self.history: list[EpochLogs] = []
        self._warming: ThreadPoolExecutor | None = None

    # After each epoch

    def on_train_begin(self, logs: object = None) -> None:
        self.catch_up()
        self._stop_without_progress()
        if self.network.network.target == "gpu":
            # Tracing and optimising detection take seconds, so they run while the first step is being prepared. The
            # image is tiny, to leave the GPU to that step. Any error comes again when an epoch is scored.
            model = self._present_model({**UNREFINED, "IMAGE_MIN_DIM": _TINY_SIDE, "IMAGE_MAX_DIM": _TINY_SIDE})
            blank = np.zeros((_TINY_SIDE, _TINY_SIDE, model.config.IMAGE_CHANNEL_COUNT), np.uint8)
            self._warming = ThreadPoolExecutor(1, "mrcnn-warm-up")
            self._warming.submit(model.find, [blank])

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self.folder.has_unsaved_steps:
            self.history.append({"epoch": epoch + 1, **_finite(logs)})
            return
        if self._warming:
            self._warming.shutdown()
        # The network still holds the weights that it has just saved, as the user's callbacks come later.
        scores = self._score_epoch(self._present_model(UNREFINED), epoch + 1, logs)
        logs.update({name: value for name, value in scores.items() if value is not None})
        self._stop_without_progress()

    @property
    def best_epoch(self) -> int:
        """The epoch with the highest AP, or the latest of several equal ones."""
        return _epoch_of(max(reversed(self.history), key=self._ap))

    def _ap(self, logs: EpochLogs) -> float:
        return logs.get(f"val_{self.criterion}_AP") or 0

    def catch_up(self) -> None:
        """Bring the history in line with the checkpoints, since a run can be killed between saving and scoring."""
        folder, stored = self.folder, self.folder.read_history()
        self.history = [row for row in stored or () if _epoch_of(row) <= folder.epoch]
        # Earlier releases ranked data with only boxes by mask AP, so best.h5 may hold another epoch than the best.
        was_by_masks = self.criterion == "box" and any("val_mask_AP" in row for row in self.history)
        is_in_doubt = was_by_masks or 0 < len(self.history) < len(stored or ())
        if is_in_doubt and Path(folder.checkpoint_for(self.best_epoch)).exists():
            folder.keep_as_best(self.best_epoch)
        if stored != self.history:
            folder.write_history(self.history)
        scored = set(map(_epoch_of, self.history))
        for epoch in range(1, folder.epoch + 1):
            if epoch not in scored and (checkpoint := Path(folder.checkpoint_for(epoch))).exists():
                print(f"Scoring epoch {epoch}, which was saved but not scored.", flush=True)
                self._score_epoch(self._model_of(checkpoint, UNREFINED), epoch, self._stored_losses(checkpoint))

    def _stop_without_progress(self) -> None:
        if self.patience and self.history:
            last_rise = _epoch_of(max(self.history, key=self._ap))
            if _epoch_of(self.history[-1]) - last_rise >= self.patience:
                print(f"Stopping, as the validation {self.criterion} AP has not risen since epoch {last_rise}.")
                self.model.stop_training = True

    def _stored_losses(self, checkpoint: Path) -> Mapping[str, float]:
        """Return the losses of the epoch that ended in `checkpoint`, or NaN if the file does not hold them."""
        stored = read_training_state(checkpoint)
        losses = TrainingState.from_stored(*stored).last_logs if stored else {}
        return losses or dict.fromkeys(("loss", *self.network.network.loss_names), math.nan)

    def _score_epoch(self, model: Model, epoch: int, losses: Mapping[str, float]) -> EpochLogs:
        folder, pictures = self.folder, list[Image.Image]()

        def draw(found: Detections) -> None:
            if len(pictures) < _IMAGES_IN_TENSORBOARD:
                pictures.append(sheets.tile(np.asarray(found[found.scores >= _LOWEST_SCORE_DRAWN].plot())))

        result = score_ap(model, self.tracked, model.class_names, draw)
        with contextlib.closing(TensorBoardLog(folder.file("pictures"))) as log:
            # Keras's callback, which logs the epoch's losses and AP, counts epochs from 0.
            log.add_pictures(epoch - 1, {f"detections/{number}": each for number, each in enumerate(pictures)})
        scores = {f"val_{kind}_{x}": getattr(result, kind)[x] for kind in result.kinds for x in ("AP", "AP50")}
        self.history = sorted([*self.history, {"epoch": epoch, **_finite(losses), **scores}], key=_epoch_of)
        if is_best := self.best_epoch == epoch:
            folder.keep_as_best(epoch)
        with folder.results.writing(CURVES_FILE) as path:
            training_curves(self.history).savefig(path)
        show_latest(folder.results, [CURVES_FILE])
        # The history is written last, so that the epoch is scored again after a kill anywhere above.
        folder.write_history(self.history)
        summary = " ".join(f"{name[4:]} {value or 0:.3f}" for name, value in scores.items())
        print(f"  validation: {summary}{', the best so far' if is_best else ''}", flush=True)
        return scores

    # At the end of the run

    def finish(self, asked: Mapping[str, object], trials: Trials, training: Dataset, notes: Sequence[str] = ()) -> Run:
        """Choose how the last and the best checkpoint detect, and score both on all images in that way.

        The `trials` are made with the best weights. Each checkpoint gets its own threshold, unless one was `asked`.
        The report and the pictures are of the best checkpoint.
        """
        folder = self.folder
        self.catch_up()
        if not (self.history and folder.last_good_checkpoint):
            raise RuntimeError(
                f"A callback stopped the run in {folder.path} before an epoch ended, so nothing can be scored."
            )
        last, best = Path(folder.last_good_checkpoint), folder.file(BEST_FILE)
        tuned: dict[str, object] = {}
        if trials != Trials():
            # The trials start from the training values, since a run that has finished before has stored tuned ones.
            tuned = {name: getattr(self.network.settings, name) for name in TUNED_NAMES}
            tuned |= tune(self._model_of(best, tuned), trials, self.criterion, self.dataset, training)
        is_earlier, results = self.best_epoch != folder.epoch, folder.results
        best_settings, best_metrics = self._finish(best, asked, tuned, notes, results)
        last_settings, metrics = (
            self._finish(last, asked, tuned, notes) if is_earlier else (best_settings, best_metrics)
        )
        folder.store_settings(last, last_settings)
        folder.store_settings(best, best_settings)
        return Run(Path(folder.path), last, metrics, self.best_epoch, best_metrics)

    def _finish(
        self,
        checkpoint: Path,
        asked: Mapping[str, object],
        tuned: Mapping[str, object],
        notes: Sequence[str],
        out: OutputFolder | None = None,
    ) -> tuple[dict[str, object], Evaluation]:
        """Return the settings to store in `checkpoint`, and the scores that it has with them."""
        # A run of the first release may have been given a threshold, of which only its checkpoints know.
        settings = self.detection_settings(checkpoint, asked, tuned) if self.folder.has_config() else {}
        chosen = {
            "epoch": checkpoint.name == BEST_FILE and len(self.history) > 1,
            "way of detecting": bool(tuned),
            "threshold": THRESHOLD in settings.keys() - asked.keys(),
        }
        if names := [name for name, is_chosen in chosen.items() if is_chosen]:
            subject = f"{', '.join(names[:-1])} and {names[-1]} were" if names[1:] else f"{names[0]} was"
            notes = [*notes, f"The model's {subject} chosen on these images, so new images may score lower."]
        scorer, (min_score, classes) = self._model_of(checkpoint, tuned), threshold_of(checkpoint, settings)
        result = score(
            scorer,
            self.dataset,
            as_used=as_detect_runs(scorer, min_score, classes),
            class_names=scorer.class_names,
            config=scorer.config,
            min_score=min_score,
            out=out,
            title=checkpoint.name,
            notes=notes,
        )
        return settings, result

    def detection_settings(
        self, checkpoint: Path, asked: Mapping[str, object], tuned: Mapping[str, object]
    ) -> dict[str, object]:
        """Return the settings with which `checkpoint` detects at its best F1. Those that were `asked` for win."""
        settings = {**tuned, **{name: asked[name] for name in (THRESHOLD, CLASSES) if name in asked}}
        if THRESHOLD in settings:
            return settings
        # The threshold applies to the network's scores, before SAM changes them.
        scorer = self._model_of(checkpoint, {**tuned, "OUTLINES": None})
        model = as_detect_runs(scorer, AP_ROOM_SCORE, str(settings.get(CLASSES, "every")), exact=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Scoring gives the same warnings.
            best = best_f1_of(collect(self.dataset, model, model.class_names), model.config.DETECTION_MIN_CONFIDENCE)
        if best and best.threshold < _SURELY_LIKELIEST:
            settings.setdefault(CLASSES, "every")
        return settings | ({THRESHOLD: best.threshold} if best else {})

    def _model_of(self, checkpoint: Path, settings: Mapping[str, object]) -> Model:
        """Return a model that scores one of the run's checkpoints."""
        stored, config, settings = read_h5(checkpoint), self.network.settings, dict(settings)
        if stored.config != config_to_json(config):
            # The run has been resumed with other settings. Parts may be Python objects, which no checkpoint holds.
            own = {
                name: getattr(config, name) for name in ("BACKBONE", "COMPUTE_BACKBONE_SHAPE", "DEVICE", *PART_NAMES)
            }
            return scoring_model(checkpoint, own | settings)
        # The model that scores the epochs is built and traced already.
        model = self._present_model(settings)
        variables = flat_variables(weights_of(model.engine))
        for group in stored.groups.values():
            for key, array in group.items():
                variables[key].assign(array)
        return model

    def _present_model(self, settings: Mapping[str, object]) -> Model:
        """Return a model that scores the network's present weights."""
        replicas = self.network.replicas
        gpus = replicas.count if self.network.network.target == "gpu" and replicas.machines == 1 else 1
        count = min(gpus_to_use(self.dataset.num_images, gpus), self.network.settings.GPU_COUNT)
        return scoring_model(self.network, {"GPU_COUNT": count, **settings})


def _finite(losses: Mapping[str, float]) -> EpochLogs:
    return {name: float(value) if math.isfinite(value) else None for name, value in losses.items()}


def _epoch_of(logs: EpochLogs) -> int:
    return int(logs["epoch"] or 0)
