"""`mrcnn.evaluate`: scoring a model on a dataset. TensorFlow is imported by the first call."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.config import PRUNING_NAMES, REFINING_NAMES, RESIZING_NAMES, UNREFINED
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.loading import PATHS, UNSPLIT, Paths
from mrcnn.datasets.splits.origins import unchanged_predictions
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.scoring import SCORE_FILES, score, write_metrics
from mrcnn.inference.loading import detection_defaults, devices_for
from mrcnn.inference.model import HasModel, Model
from mrcnn.inference.onnx_engine import OnnxEngine
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.inference.scoring_model import SCORING, as_detect_runs, scoring_model, threshold_of
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.weights.sources import settings_in
from mrcnn.weights.stored_config import config_to_json, pixel_defaults

# These settings change what the same weights detect.
_MOVE_SCORES = (
    *(*RESIZING_NAMES, *REFINING_NAMES, *PRUNING_NAMES, "PRECISION"),
    *("RPN_ANCHOR_SCALES", "RPN_ANCHOR_RATIOS", "RPN_BBOX_STD_DEV", "BBOX_STD_DEV", "RPN_NMS_THRESHOLD"),
    *("PRE_NMS_LIMIT", "POST_NMS_ROIS_INFERENCE", "DETECTION_NMS_THRESHOLD", "DETECTION_MAX_INSTANCES", *SCORING),
)


def evaluate(
    model: Model | HasModel | FilePath,
    data: Dataset | Mapping[str, Dataset] | Paths,
    *,
    split: str | None = None,
    include_trained: bool = False,
    min_score: float | None = None,
    out: FilePath | OutputFolder | None = None,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a model: COCO's box, mask and keypoint AP, for each class too, precision, recall and a confusion matrix.

    The result also has each class's `counts`, 95% `intervals`, the `errors`, the AP that each kind of them costs,
    likely `label_errors` and the `best_f1`.

    The same weights get the same scores as a checkpoint and as a model. AP needs the unsure detections too, so every
    class of every ROI counts from a score of 0.05, whatever the model's own DETECTION_MIN_CONFIDENCE and
    DETECTION_CLASSES are. All other scores are of the objects that `mrcnn detect` gives with those weights. If a
    setting that moves scores is not the checkpoint's, the result's `notes` say so.

    Args:
        model: what `load` returns, a MaskRCNN in either mode, or a checkpoint. A model is left as it is.
        data: a prepared Dataset, a path or several, or the result of `datasets.load_splits`.
        split: "train", "val", "test" or "all". By default a path's validation images are scored, as after `train`.
        include_trained: also score the images that the model was trained on. They are left out by default, unless the
            split is "train" or "all", or `data` is a Dataset of nothing else. The result's `notes` name them.
        min_score: the lowest score that counts for precision, recall, confusion, counts and the list of errors. By
            default it is the model's own DETECTION_MIN_CONFIDENCE, or 0.5 if that is 0.
        out: a folder for report.html, errors.csv, metrics.json, the plots, and a picture of detections.
        class_names: for a checkpoint that has none, as for `load`.
        settings: any of Config's, in capitals, for this evaluation alone.
    """
    check_setting_names("evaluate", settings)
    if class_names is not None and not isinstance(model, str | os.PathLike):
        raise TypeError("class_names is for a checkpoint. For a model, pass it to mrcnn.load.")
    folder = OutputFolder(out, "evaluate") if isinstance(out, str | os.PathLike) else out
    with folder.claimed() if folder else contextlib.nullcontext():
        if folder:
            folder.check(SCORE_FILES)
        splits = datasets.load_splits(data) if isinstance(data, PATHS) else data
        dataset = images_to_score(splits, split)
        if isinstance(model, str | os.PathLike):
            settings = {**devices_for(model, dataset.num_images, settings), "class_names": class_names, **settings}
        detector = scoring_model(model, settings)
        notes = _notes_on_settings(detector)
        whole = datasets.choose_split(splits, None) if isinstance(splits, Mapping) else None
        trained = trained_on(detector.engine.provenance, detector.checkpoint, whole)
        unseen, seen = without_seen(dataset, trained)
        is_asked = include_trained or split == UNSPLIT or split_named(split or "") == "train"
        if seen and (is_asked or (unseen is None and whole is None)):
            notes.append(f"The model was trained on {seen}, so these scores are higher than new images would give.")
        elif unseen is None:
            raise ValueError(
                f"The model was trained on {seen}, so none is left to score. Evaluate on other images, or pass "
                "--include-trained (include_trained=True) to score these all the same."
            )
        elif seen:
            dataset = unseen
            notes.append(f"The model was trained on {seen}, which were left out. --include-trained scores them too.")
        notes += notes_on_labels(dataset)
        own_score, classes = threshold_of(model, settings)
        min_score = own_score if min_score is None else min_score
        result = score(
            detector,
            dataset,
            as_used=as_detect_runs(detector, min_score, classes),
            class_names=detector.known_names,
            config=detector.config,
            min_score=min_score,
            out=folder,
            title=os.path.basename(detector.checkpoint or "The model"),
            notes=notes,
        )
        if folder:
            write_metrics(folder, result.to_dict())
        return result


def images_to_score(data: Dataset | Mapping[str, Dataset], split: str | None) -> Dataset:
    if split:
        return datasets.choose_split(data if isinstance(data, Mapping) else {UNSPLIT: data}, split)
    return datasets.held_out(data) if isinstance(data, Mapping) else data


def notes_on_labels(dataset: Dataset) -> list[str]:
    count = len(unchanged_predictions(dataset, range(dataset.num_images)))
    return [f"The labels of {count} image(s) are a model's own outlines, and nobody's truth."] if count else []


def _notes_on_settings(model: Model) -> list[str]:
    """Return a note if the model's settings would give other scores than its checkpoint's settings."""
    stored: dict[str, Any] = {}
    if isinstance(model.engine, OnnxEngine):
        stored = model.engine.description.config
    elif os.path.isfile(checkpoint := model.checkpoint or ""):
        with contextlib.suppress(OSError, ValueError):  # The file may have been replaced since.
            stored = settings_in(checkpoint)
    usual, own = stored | detection_defaults(stored) | SCORING, config_to_json(model.config)
    if stored:  # A checkpoint from before these settings existed uses none of them.
        usual = UNREFINED | dict.fromkeys(PRUNING_NAMES, 0) | usual
    if own["INTENSITY_SCALING"] == pixel_defaults(stored).get("INTENSITY_SCALING"):
        usual |= pixel_defaults(stored)
    changed = [f"{x} = {own[x]} in place of {usual[x]}" for x in _MOVE_SCORES if own[x] != usual.get(x, own[x])]
    note = f"Scored with {', '.join(changed)}, so the scores may differ from those of the checkpoint as it is."
    return [note] if changed else []
