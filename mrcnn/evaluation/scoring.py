"""`score`, the one way from a detector and a dataset to an Evaluation, and the files that it writes."""

import json
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.detections import Detections
from mrcnn.drawing import sheets
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.coco import METRIC_NAMES, CocoScores, or_none
from mrcnn.evaluation.collecting import Collected, collect
from mrcnn.evaluation.counts import ALL, count_errors, count_images, counts_by_class
from mrcnn.evaluation.ground_truth import Record, group_numbers
from mrcnn.evaluation.html_report.page import write_errors, write_report
from mrcnn.evaluation.intervals import (
    FEWEST_GROUPS,
    CountIntervals,
    Intervals,
    ap_interval,
    jackknife_weights,
    mean_intervals,
)
from mrcnn.evaluation.matching import confusion_of, count_labels, match_images
from mrcnn.evaluation.plots import confusion_matrix, found_against_true, precision_recall_curves
from mrcnn.evaluation.records import Detect, Observe
from mrcnn.evaluation.result import Evaluation
from mrcnn.io.markup import cell_text
from mrcnn.io.outputs.folder import OutputFolder, copy_latest
from mrcnn.keypoint_layout import KeypointLayout, layout_of
from mrcnn.loader.placement import tile_side
from mrcnn.structures.tiles import tile_boxes

METRICS_FILE, REPORT_FILE, ERRORS_FILE = "metrics.json", "report.html", "errors.csv"
PICTURE_FILES = ("detections.png", "precision_recall.png", "confusion.png", "counts.png")
SCORE_FILES = (METRICS_FILE, *PICTURE_FILES, REPORT_FILE, ERRORS_FILE)
_IMAGES_ON_THE_SHEET = 12


def score(
    detect: Detect,
    dataset: Dataset,
    *,
    class_names: Sequence[str] | None = None,
    config: Config | None = None,
    keypoint_layout: KeypointLayout | None = None,
    min_score: float = 0.5,
    out: OutputFolder | None = None,
    title: str = "The model",
    notes: Sequence[str] = (),
    analyse: bool = True,
    observe: Observe | None = None,
) -> Evaluation:
    """Run `detect` on every image of `dataset`, and compare what it finds with the labels.

    The objects of an image that cannot be read or searched count as missed.

    Args:
        detect: a function from an image's pixels to its Detections, such as a Model.
        class_names: the detector's, the background first. With them, classes are matched to the dataset's by name.
        config: the detector's settings, which give its lowest score, its limits and its keypoints.
        keypoint_layout: the keypoints of a detector that has no `config`.
        min_score: the lowest score that counts for precision, recall, confusion and the list of errors.
        out: a claimed folder, which gets all SCORE_FILES but METRICS_FILE. The report calls the detector `title`.
        notes: sentences that the result and the report carry.
        analyse: whether to sort the errors and find the best threshold, which tracking AP by epoch does not need.
        observe: a function that gets each image's Detections, in order.
    """
    if not 0 <= min_score <= 1:
        raise ValueError(f"min_score: expected a score from 0 to 1, received {min_score}.")
    pictures, capped = list[Image.Image](), list[bool]()

    def note(found: Detections) -> None:
        capped.append(found.capped)
        if observe:
            observe(found)
        if out and len(pictures) < _IMAGES_ON_THE_SHEET:
            drawn = found[found.scores >= min_score]
            drawn.class_names = drawn.class_names or list(class_names or dataset.class_names)
            pictures.append(sheets.tile(np.asarray(drawn.plot())))

    layout = layout_of(config, dataset) if config else keypoint_layout
    collected = collect(dataset, detect, class_names, layout, note)
    if not (analyse or out):
        return evaluation_of(collected, min_score)
    for image, group in zip(collected.records.images, group_numbers(dataset), strict=True):
        image["group"] = group
    analysis = Analysis(*collected[:3], min_score, (config.DETECTION_MIN_CONFIDENCE if config else 0) or 0)
    result = evaluation_of(collected, min_score, analysis)
    result.notes += [*notes, *(_notes_on_slots(analysis, config, min_score) if config and any(capped) else ())]
    if out:
        with out.writing(ERRORS_FILE) as path:
            write_errors(path, result.errors)
        with out.writing(REPORT_FILE) as path:
            write_report(path, title, result, analysis, dataset.load_image)
        with out.writing(PICTURE_FILES[0]) as path:
            sheets.contact_sheet(pictures).save(path)
        plots = precision_recall_curves, confusion_matrix, found_against_true
        for name, plot in zip(PICTURE_FILES[1:], plots, strict=True):
            with out.writing(name) as path:
                plot(result).savefig(path)
    return result


def evaluation_of(collected: Collected, min_score: float, analysis: Analysis | None = None) -> Evaluation:
    """Compute the scores. With an `analysis`, the result also has errors, counts and intervals."""
    records, names, with_masks, layout, model_has_masks, left_out = collected
    main_kind, sigmas = "mask" if with_masks else "box", layout.oks_sigmas() if layout else ()
    images = analysis.images if analysis else match_images(records, main_kind)
    scores = {
        kind: CocoScores(images if kind == main_kind else match_images(records, kind, sigmas), len(names), kind)
        for kind in ("box", *["mask"] * with_masks, *["keypoint"] * bool(layout))
    }
    precisions = {kind: each.curves()[0] for kind, each in scores.items()}
    class_scores = {
        f"{kind}_{metric}": [or_none(value) for value in precision[ious].mean((0, 1))]
        for kind, precision in precisions.items()
        for metric, ious in (("AP", slice(None)), ("AP50", slice(1)))
    }
    metrics = {kind: each.metrics() for kind, each in scores.items()}
    result = Evaluation(
        len(records.images),
        metrics["box"],
        metrics.get("mask", dict.fromkeys(METRIC_NAMES)),
        names,
        class_scores,
        precisions[main_kind][0].T,
        confusion_of(images, len(names), min_score),
        min_score,
        metrics.get("keypoint"),
        tuple(metrics),
        unscored={image["name"]: image["fault"] for image in records.images if "fault" in image},
        left_out=list(left_out),
    )
    if model_has_masks:
        result.notes += _notes_on_boxes(records.objects, with_masks)
    if analysis:
        result.errors, result.error_costs = list(map(analysis.mistake, analysis.errors)), analysis.costs
        result.best_f1 = analysis.best_f1
        result.image_counts = count_images(images, len(names), min_score)
        counts = counts_by_class(images, result.image_counts, len(names), min_score, with_masks)
        result.total_count, result.counts = counts[ALL], dict(zip(names[1:], counts[1:], strict=True))
        result.groups = [each.image["group"] for each in images]
        if len(set(result.groups)) >= FEWEST_GROUPS:
            weights = jackknife_weights(result.groups)
            result.resampled_ap = {kind: each.weighted_ap(weights) for kind, each in scores.items()}
            result.intervals = _intervals(result, {kind: each.objects for kind, each in scores.items()})
    if crowded := {kind: each for kind, each in scores.items() if each.is_uncapped}:
        result.uncapped = {kind: {name: metrics[kind][name] for name in ("AP", "AP50", "AP75")} for kind in crowded}
        capped = (f"{kind} AP {cell_text(each.metrics(each.cap)['AP'])}" for kind, each in crowded.items())
        most = max(each.most_objects for each in crowded.values())
        result.notes.append(
            f"An image has {most} objects, so AP counts every detection. "
            f"With COCO's cap on the detections of a class in an image, it would be {', '.join(capped)}."
        )
    return result


def _intervals(result: Evaluation, objects: Mapping[str, int]) -> Intervals:
    """`objects` has the number of labels on which each kind of AP was measured."""
    aps = (
        {
            kind: ap_interval(getattr(result, kind)[name], x[row], objects[kind])
            for kind, x in result.resampled_ap.items()
        }
        for row, name in enumerate(("AP", "AP50"))
    )
    errors = count_errors(result.image_counts, result.images, len(result.class_names))
    pairs = zip(
        mean_intervals(abs(errors), result.groups, lowest=0), mean_intervals(errors, result.groups), strict=True
    )
    total, *counts = (CountIntervals(mean_error=error, bias=bias) for error, bias in pairs)
    return Intervals(
        AP=next(aps), AP50=next(aps), counts=dict(zip(result.counts, counts, strict=True)), total_count=total
    )


def write_metrics(out: OutputFolder, scores: Mapping[str, object]) -> None:
    with out.writing(METRICS_FILE) as path:
        path.write_text(json.dumps(scores, indent=2) + "\n")


def show_latest(out: OutputFolder, names: Sequence[str]) -> None:
    """Copy results to the folder above, except where that would replace somebody else's file."""
    if taken := copy_latest(out, names):
        warnings.warn(
            f"{out.path.parent} keeps its own {', '.join(taken)}, which mrcnn {out.command} did not write as they are. "
            f"This run's are only in {out.path}.",
            stacklevel=1,
        )


def _notes_on_boxes(objects: Sequence[Record], with_masks: bool) -> list[str]:
    """Say how a model with masks is scored on the labels that have only a box, if there are any."""
    only_box = [bool(each.get("only_box")) for each in objects if not each["iscrowd"]]
    if not any(only_box):
        return []
    if not with_masks:
        return ["The labels are boxes alone, so the model is scored by its boxes. Its masks are not scored."]
    return [
        f"{sum(only_box)} of the {len(only_box)} objects have only a box. Mask AP leaves them out, with the images "
        "that have no others. Precision, recall and the errors match them by their boxes."
    ]


def _notes_on_slots(analysis: Analysis, config: Config, min_score: float) -> list[str]:
    """Say so if DETECTION_MAX_INSTANCES is too few for the objects, or the sure detections, of an image or a tile."""
    limit, side, short = config.DETECTION_MAX_INSTANCES, tile_side(config), 0
    for matched in analysis.images:
        size = matched.image["height"], matched.image["width"]
        windows = tile_boxes(size, side) if side else np.array([[0, 0, *size]])
        labels = _most_in_a_window([each for each in matched.labels if not each["iscrowd"]], windows)
        sure = _most_in_a_window([each for each in matched.found if each["score"] >= min_score], windows)
        unmatched = count_labels([matched]).total() - sum(right for _, _, right in matched.outcomes())
        short += labels > limit or (sure >= limit and unmatched > 0)
    note = (
        f"DETECTION_MAX_INSTANCES = {limit} is too few for {'tiles of ' if side else ''}{short} image(s). That can "
        "lower recall and every AP. Raise it, or leave it unset."
    )
    return [note] if short else []


def _most_in_a_window(records: Sequence[Record], windows: np.ndarray) -> int:
    """The largest number of box centres that lie in one of `windows` [N, (y1, x1, y2, x2)], in pixels."""
    boxes = np.reshape([each["bbox"] for each in records], (-1, 4))
    centres = (boxes[:, :2] + boxes[:, 2:] / 2)[:, ::-1]
    return max(int(((centres >= window[:2]) & (centres < window[2:])).all(1).sum()) for window in windows)
