"""`mrcnn.evaluate`: scoring a model on a dataset. TensorFlow is imported by the first call."""

import contextlib
import copy
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.config import RESIZING_NAMES, Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.loading import PATHS, UNSPLIT, Paths
from mrcnn.datasets.splits.origins import unchanged_predictions
from mrcnn.detections import Detections
from mrcnn.drawing import sheets
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.html_report.page import write_errors, write_report
from mrcnn.evaluation.plots import confusion_matrix, precision_recall_curves
from mrcnn.evaluation.report import Evaluation, check_min_score, evaluation_of
from mrcnn.evaluation.scenes import count_labels
from mrcnn.inference.model import Model, counting_of, load
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.placement import tile_side
from mrcnn.structures.tiles import tile_boxes
from mrcnn.training.results import ERRORS_FILE, PICTURE_FILES, REPORT_FILE, SCORE_FILES, write_metrics
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored_config import config_to_json, pixel_defaults, replaced_resizing

if TYPE_CHECKING:
    from mrcnn.matterport.mask_rcnn import MaskRCNN

# AP needs the unsure detections too. These are Detectron's and torchvision's rules.
SCORING = {"DETECTION_MIN_CONFIDENCE": 0.05, "DETECTION_CLASSES": "every"}
# The settings that change what the same weights detect.
_MOVE_SCORES = (
    *(*RESIZING_NAMES, "PRECISION"),
    *("RPN_ANCHOR_SCALES", "RPN_ANCHOR_RATIOS", "RPN_BBOX_STD_DEV", "BBOX_STD_DEV", "RPN_NMS_THRESHOLD"),
    *("PRE_NMS_LIMIT", "POST_NMS_ROIS_INFERENCE", "DETECTION_NMS_THRESHOLD", "DETECTION_MAX_INSTANCES", *SCORING),
)
_ON_THE_SHEET = 12  # images
# A model's copy for scoring, with its settings. A callback may score the same model after every epoch.
_copies = weakref.WeakKeyDictionary["MaskRCNN", tuple[dict[str, Any], "MaskRCNN"]]()


def evaluate(
    model: "Model | MaskRCNN | FilePath",
    data: Dataset | Mapping[str, Dataset] | Paths,
    *,
    split: str | None = None,
    include_trained: bool = False,
    min_score: float = 0.5,
    out: FilePath | OutputFolder | None = None,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a model: COCO's box, mask and keypoint AP, for each class too, precision, recall and a confusion matrix.

    The result also has the `errors`, the AP that each kind of them costs, likely `label_errors` and the `best_f1`.

    The same weights get the same scores as a checkpoint and as a model. AP needs the unsure detections too, so every
    class of every ROI counts from a score of 0.05, whatever the model's own DETECTION_MIN_CONFIDENCE and
    DETECTION_CLASSES are. If another setting that moves scores is not the checkpoint's, the result's `notes` say so.

    Args:
        model: what `load` returns, a MaskRCNN in either mode, or a checkpoint. A model is left as it is.
        data: a prepared Dataset, a path or several, or the result of `datasets.load_splits`.
        split: "train", "val", "test" or "all". By default a path's validation images are scored, as after `train`.
        include_trained: also score the images that the model was trained on. They are left out by default, unless the
            split is "train" or "all", or `data` is a Dataset of nothing else. The result's `notes` name them.
        min_score: the lowest score that counts for precision, recall, confusion and the list of errors.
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
            detector = open_for_scoring(model, class_names=class_names, **settings)
        else:
            detector = copy_for_scoring(model.mask_rcnn if isinstance(model, Model) else model, settings)
        notes = _notes_on_settings(detector)
        whole = datasets.choose_split(splits, None) if isinstance(splits, Mapping) else None
        trained = trained_on(detector.inner_model.provenance, detector.last_good_checkpoint, whole)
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
        if predicted := unchanged_predictions(dataset, range(dataset.num_images)):
            notes.append(f"The labels of {len(predicted)} image(s) are a model's own outlines, and nobody's truth.")
        if folder is None:
            return score(detector, dataset, min_score, notes=notes)[0]
        title = os.path.basename(detector.last_good_checkpoint or "The model")
        result = score_with_pictures(detector, dataset, folder, min_score, title=title, notes=notes)
        write_metrics(folder, result.to_dict())
        return result


def images_to_score(data: Dataset | Mapping[str, Dataset], split: str | None) -> Dataset:
    if split:
        return datasets.choose_split(data if isinstance(data, Mapping) else {UNSPLIT: data}, split)
    return datasets.held_out(data) if isinstance(data, Mapping) else data


def open_for_scoring(checkpoint: FilePath, **settings: Any) -> "MaskRCNN":
    model = load(checkpoint, **{**SCORING, **settings}).mask_rcnn
    model.counting = counting_of(model).for_scoring(settings)
    return model


def _for_detection(resize_mode: object) -> dict[str, Any]:
    """What `from_checkpoint` changes in the settings of training."""
    return {"PRECISION": "float32"} | ({"IMAGE_RESIZE_MODE": "pad64"} if resize_mode == "crop" else {})


def copy_for_scoring(model: "MaskRCNN", settings: Mapping[str, Any]) -> "MaskRCNN":
    """A model with the class and the weights of `model`, and its settings changed by SCORING and then `settings`."""
    from mrcnn.matterport.mask_rcnn import MaskRCNN
    from mrcnn.network.variables import copy_weights

    if not isinstance(model, MaskRCNN):
        raise TypeError(f"Expected a model or the path of a checkpoint, received {type(model).__name__}.")
    config = copy.copy(model.config)
    if model.given_settings is not None and "INTENSITY_SCALING" not in model.given_settings:
        vars(config).update(pixel_defaults(config.to_dict()))
    if model.mode == "training":
        vars(config).pop("BATCH_SIZE", None)
        vars(config).update(_for_detection(config.IMAGE_RESIZE_MODE), GPU_COUNT=min(config.GPU_COUNT, 1))
    vars(config).update({**dict.fromkeys(replaced_resizing(settings)), **SCORING, **settings})
    wanted = config_to_json(config)
    if model not in _copies or _copies[model][0] != wanted:
        # Not a new instance: a subclass may have a constructor of its own, and methods that read what that set.
        built = copy.copy(model)
        MaskRCNN.__init__(built, "inference", config, model.model_dir)
        _copies[model] = wanted, built
    detector = _copies[model][1]
    copy_weights(model.inner_model, detector.inner_model)
    detector.class_names, detector.last_good_checkpoint = model.class_names, model.last_good_checkpoint
    detector.counting = counting_of(model).for_scoring(settings)
    detector.inner_model.provenance = model.inner_model.provenance
    return detector


def score(
    model: "MaskRCNN",
    dataset: Dataset,
    min_score: float = 0.5,
    pictures: int = 0,
    *,
    analyse: bool = True,
    folder: OutputFolder | None = None,
    title: str = "The model",
    notes: Sequence[str] = (),
) -> tuple[Evaluation, list[Image.Image]]:
    """The scores of `model` with the settings that it has, and its detections from `min_score` on the first images.

    With `analyse` the errors are sorted too, and a `folder` gets REPORT_FILES, in which the model is called `title`.
    """
    from mrcnn.inference.limit import recording_capped
    from mrcnn.matterport.mask_rcnn import MaskRCNN

    check_min_score(min_score)
    tiles, names = list[Image.Image](), model.class_names or dataset.class_names
    layout, filled = layout_of(model.config, dataset), list[bool]()
    if len(names) < model.config.NUM_CLASSES:
        names = model.known_class_names()

    # Full masks would not fit for a crowded image, but the methods of a matterport subclass know no other form.
    is_plain = all(getattr(type(model), name) is getattr(MaskRCNN, name) for name in ("detect", "unmold_detections"))
    form: dict[str, Any] = {"masks": "patches"} if is_plain or model.config.IMAGE_SCALE else {}

    def detect(image: np.ndarray) -> dict[str, np.ndarray]:
        # Unsure detections fill the slots as a matter of course, so a warning would say nothing.
        with recording_capped(warn=False) as capped:
            found = model.detect([image], **form)[0]
        filled.append(any(capped))
        if len(tiles) < pictures:
            sure = Detections(np.asarray(image), found, names, layout)[found["scores"] >= min_score]
            tiles.append(sheets.tile(np.asarray(sure.plot())))
        return found

    collected = collect(dataset, detect, model.class_names, layout)
    if not analyse:
        return evaluation_of(collected, min_score), tiles
    analysis = Analysis(*collected[:3], min_score, model.config.DETECTION_MIN_CONFIDENCE or 0)
    result = evaluation_of(collected, min_score, analysis)
    result.notes += [*notes, *(_notes_on_slots(analysis, model.config, min_score) if any(filled) else ())]
    if folder:
        with folder.writing(ERRORS_FILE) as path:
            write_errors(path, result.errors)
        with folder.writing(REPORT_FILE) as path:
            write_report(path, title, result, analysis, dataset.load_image)
    return result, tiles


def score_with_pictures(
    model: "MaskRCNN",
    dataset: Dataset,
    folder: OutputFolder,
    min_score: float = 0.5,
    *,
    title: str = "The model",
    notes: Sequence[str] = (),
) -> Evaluation:
    """Score `model`, and write PICTURE_FILES and REPORT_FILES to `folder`."""
    result, tiles = score(model, dataset, min_score, _ON_THE_SHEET, folder=folder, title=title, notes=notes)
    savers: list[Any] = [
        sheets.contact_sheet(tiles).save,
        precision_recall_curves(result).savefig,
        confusion_matrix(result).savefig,
    ]
    for name, save in zip(PICTURE_FILES, savers, strict=True):
        with folder.writing(name) as path:
            save(path)
    return result


def _notes_on_slots(analysis: Analysis, config: Config, min_score: float) -> list[str]:
    """Whether DETECTION_MAX_INSTANCES is too few for the objects, or the sure detections, of an image or a tile."""
    limit, side, short = config.DETECTION_MAX_INSTANCES, tile_side(config), 0
    for scene in analysis.scenes:
        size = scene.image["height"], scene.image["width"]
        windows = tile_boxes(size, side) if side else np.array([[0, 0, *size]])
        labels = _most_in_a_window([each for each in scene.labels if not each["iscrowd"]], windows)
        sure = _most_in_a_window([each for each in scene.found if each["score"] >= min_score], windows)
        unmatched = count_labels([scene]).total() - sum(right for _, _, right in scene.outcomes())
        short += labels > limit or (sure >= limit and unmatched > 0)
    note = (
        f"DETECTION_MAX_INSTANCES = {limit} is too few for {'tiles of ' if side else ''}{short} image(s). That can "
        "lower recall and every AP. Raise it, or leave it unset."
    )
    return [note] if short else []


def _most_in_a_window(records: Sequence[Record], windows: np.ndarray) -> int:
    """By the boxes' centres. `windows` are [N, (y1, x1, y2, x2)] in pixels."""
    centres = np.reshape(
        [(y + height / 2, x + width / 2) for x, y, width, height in (r["bbox"] for r in records)], (-1, 2)
    )
    return max(int(((centres >= window[:2]) & (centres < window[2:])).all(1).sum()) for window in windows)


def _notes_on_settings(model: "MaskRCNN") -> list[str]:
    stored: dict[str, Any] = {}
    if os.path.isfile(checkpoint := model.last_good_checkpoint or ""):
        with contextlib.suppress(OSError, ValueError):  # the file has been replaced since
            stored = open_weights(checkpoint).config or {}
    usual, own = stored | _for_detection(stored.get("IMAGE_RESIZE_MODE")) | SCORING, config_to_json(model.config)
    if own["INTENSITY_SCALING"] == pixel_defaults(stored).get("INTENSITY_SCALING"):
        usual |= pixel_defaults(stored)
    changed = [f"{x} = {own[x]} in place of {usual[x]}" for x in _MOVE_SCORES if own[x] != usual.get(x, own[x])]
    note = f"Scored with {', '.join(changed)}, so the scores may differ from those of the checkpoint as it is."
    return [note] if changed else []
