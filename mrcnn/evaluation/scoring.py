"""`score`, the one way from a detector and a dataset to an Evaluation, and the files that it writes."""

import json
import warnings
from collections.abc import Mapping, Sequence

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.drawing import sheets
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.coco import METRIC_NAMES, CocoScores, or_none
from mrcnn.evaluation.collecting import Collected, collect
from mrcnn.evaluation.counts import ALL, count_errors, count_images, counts_by_class
from mrcnn.evaluation.errors import error_costs, judge
from mrcnn.evaluation.findings import Detector, Findings, find
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.html_report.page import write_errors, write_report
from mrcnn.evaluation.intervals import (
    FEWEST_GROUPS,
    CountIntervals,
    Interval,
    Intervals,
    ap_intervals,
    jackknife_weights,
    mean_intervals,
)
from mrcnn.evaluation.matching import confusion_of, match_images
from mrcnn.evaluation.plots import confusion_matrix, found_against_true, precision_recall_curves
from mrcnn.evaluation.records import Detect, Observe
from mrcnn.evaluation.result import Evaluation
from mrcnn.io.markup import cell_text
from mrcnn.io.outputs.folder import OutputFolder, copy_latest
from mrcnn.keypoint_layout import KeypointLayout, layout_of

METRICS_FILE, REPORT_FILE, ERRORS_FILE = "metrics.json", "report.html", "errors.csv"
PICTURE_FILES = ("detections.png", "precision_recall.png", "confusion.png", "counts.png")
SCORE_FILES = (METRICS_FILE, *PICTURE_FILES, REPORT_FILE, ERRORS_FILE)


def score(
    detect: Detect,
    dataset: Dataset,
    *,
    as_used: Detector | None = None,
    class_names: Sequence[str] | None = None,
    config: Config | None = None,
    keypoint_layout: KeypointLayout | None = None,
    min_score: float = 0.5,
    out: OutputFolder | None = None,
    title: str = "The model",
    notes: Sequence[str] = (),
) -> Evaluation:
    """Run `detect` on every image of `dataset`, and compare what it finds with the labels.

    The objects of an image that cannot be read or searched count as missed.

    Args:
        detect: a function from an image's pixels to its Detections, such as a Model.
        as_used: the same detector as its users run it. If it is given, only AP and its costs come from `detect`.
        class_names: the detector's, the background first. With them, classes are matched to the dataset's by name.
        config: the detector's settings, which give its lowest score, its limits and its keypoints.
        keypoint_layout: the keypoints of a detector that has no `config`.
        min_score: the lowest score that counts for precision, recall, confusion, counts and the list of errors.
        out: a claimed folder, which gets all SCORE_FILES but METRICS_FILE. The report calls the detector `title`.
        notes: sentences that the result and the report carry.
    """
    if not 0 <= min_score <= 1:
        raise ValueError(f"min_score: expected a score from 0 to 1, received {min_score}.")
    findings = find(
        detect,
        dataset,
        min_score,
        as_used=as_used,
        class_names=class_names,
        config=config,
        keypoint_layout=keypoint_layout,
    )
    if config and as_used and findings.floor > (config.DETECTION_MIN_CONFIDENCE or 0):
        notes = [*notes, _note_on_floor(findings.floor, config, as_used.config)]
    result, analysis = assess(findings, min_score, notes)
    if out:
        write_pages(out, title, result, analysis, findings)
    return result


def score_ap(
    model: Detector, dataset: Dataset, class_names: Sequence[str] | None, observe: Observe | None = None
) -> Evaluation:
    """Return an Evaluation without errors, counts or intervals. `observe` gets each image's Detections, in order."""
    return evaluation_of(collect(dataset, model, class_names, layout_of(model.config, dataset), observe), 0.5)


def assess(findings: Findings, min_score: float, notes: Sequence[str] = ()) -> tuple[Evaluation, Analysis]:
    for_ap = findings.for_ap
    analysis = Analysis(findings.as_used, for_ap.class_names, for_ap.with_masks, min_score, findings.floor)
    result = evaluation_of(for_ap, min_score, analysis)
    result.notes += [*notes, *findings.notes]
    return result, analysis


def evaluation_of(collected: Collected, min_score: float, analysis: Analysis | None = None) -> Evaluation:
    """Compute the scores. An `analysis` adds errors, counts and intervals, and gives all but AP and its costs."""
    records, names, with_masks, layout, model_has_masks, left_out = collected
    main_kind, sigmas = "mask" if with_masks else "box", layout.oks_sigmas() if layout else ()
    images = analysis.images if analysis else match_images(records, main_kind)
    ranked = match_images(records, main_kind) if analysis and analysis.records is not records else images
    scores = {
        kind: CocoScores(ranked if kind == main_kind else match_images(records, kind, sigmas), len(names), kind)
        for kind in ("box", *["mask"] * with_masks, *["keypoint"] * bool(layout))
    }
    precisions = {kind: each.curves()[0] for kind, each in scores.items()}
    class_scores = {
        f"{kind}_{metric}": [or_none(value) for value in precision[ious].mean((0, 1))]
        for kind, precision in precisions.items()
        for metric, ious in (("AP", slice(None)), ("AP50", slice(1)))
    }
    metrics = {kind: each.metrics() for kind, each in scores.items()}
    listed = [*records.images, *(each.image for each in images)]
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
        unscored={image["name"]: image["fault"] for image in listed if "fault" in image},
        left_out=list(left_out),
    )
    if model_has_masks:
        result.notes += _notes_on_boxes(records.objects, with_masks)
    if analysis:
        result.errors, result.best_f1 = list(map(analysis.mistake, analysis.errors)), analysis.best_f1
        result.error_costs = error_costs(ranked, [verdict for matched in ranked for verdict in judge(matched)])
        _add_counts(result, analysis)
        result.groups = [each.image["group"] for each in images]
        if len(set(result.groups)) >= FEWEST_GROUPS:
            _add_intervals(result, scores)
    if crowded := {kind: each for kind, each in scores.items() if each.is_uncapped}:
        result.uncapped = {kind: {name: metrics[kind][name] for name in ("AP", "AP50", "AP75")} for kind in crowded}
        capped = (f"{kind} AP {cell_text(each.metrics(each.cap)['AP'])}" for kind, each in crowded.items())
        most = max(each.most_objects for each in crowded.values())
        result.notes.append(
            f"An image has {most} objects, so AP counts every detection. "
            f"With COCO's cap on the detections of a class in an image, it would be {', '.join(capped)}."
        )
    return result


def _add_counts(result: Evaluation, analysis: Analysis) -> None:
    images, names = analysis.images, result.class_names
    result.image_counts = count_images(images, len(names), result.min_score)
    counts = counts_by_class(images, result.image_counts, len(names), result.min_score, analysis.with_masks)
    result.total_count, result.counts = counts[ALL], dict(zip(names[1:], counts[1:], strict=True))


def _add_intervals(result: Evaluation, scores: Mapping[str, CocoScores]) -> None:
    groups, weights = result.groups, jackknife_weights(result.groups)
    ap, ap50 = dict[str, Interval | None](), dict[str, Interval | None]()
    for kind, each in scores.items():
        result.resampled_ap[kind], metrics = each.weighted_ap(weights), getattr(result, kind)
        ap[kind], ap50[kind] = ap_intervals((metrics["AP"], metrics["AP50"]), result.resampled_ap[kind], each.objects)
    errors = count_errors(result.image_counts, result.images, len(result.class_names))
    pairs = zip(mean_intervals(abs(errors), groups, lowest=0), mean_intervals(errors, groups), strict=True)
    total, *by_class = (CountIntervals(mean_error=error, bias=bias) for error, bias in pairs)
    counts = dict(zip(result.counts, by_class, strict=True))
    result.intervals = Intervals(AP=ap, AP50=ap50, counts=counts, total_count=total)


def write_pages(out: OutputFolder, title: str, result: Evaluation, analysis: Analysis, findings: Findings) -> None:
    """Write all SCORE_FILES but METRICS_FILE. The report calls the detector `title`."""
    with out.writing(ERRORS_FILE) as path:
        write_errors(path, result.errors)
    with out.writing(REPORT_FILE) as path:
        write_report(path, title, result, analysis, findings.load_image)
    with out.writing(PICTURE_FILES[0]) as path:
        sheets.contact_sheet(findings.pictures).save(path, compress_level=3)
    plots = precision_recall_curves, confusion_matrix, found_against_true
    for name, plot in zip(PICTURE_FILES[1:], plots, strict=True):
        with out.writing(name) as path:
            plot(result).savefig(path)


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


def _note_on_floor(floor: float, for_ap: Config, as_used: Config) -> str:
    """Say why the threshold cannot be lowered past `floor` without detecting again."""
    cause = "Below that, an image is too crowded for them to know all its detections."
    if as_used.DETECTION_MIN_CONFIDENCE != for_ap.DETECTION_MIN_CONFIDENCE:
        cause = "Above it they are estimates, as tiles, extra scales and SAM's outlines depend on the threshold."
    return (
        f"The best F1 and the report cover the scores from {floor:g}. {cause} "
        "`mrcnn evaluate --min-score` scores any threshold exactly."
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
