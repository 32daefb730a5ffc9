"""Cross-validation: scoring each fold's images with a model that never saw them, and pooling the results."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mrcnn.datasets.dataset import Dataset
from mrcnn.evaluation.findings import Findings, find, pooled
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.scoring import SCORE_FILES, assess, write_metrics, write_pages
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.inference.scoring_model import as_detect_runs, scoring_model, threshold_of
from mrcnn.io.outputs.folder import OutputFolder


def cross_validate(
    folds: Sequence[Mapping[str, Dataset]],
    train: Callable[[Dataset, Path], Path],
    folder: Path,
    settings: Mapping[str, object],
) -> Evaluation:
    """Return the scores of all folds together, and write them and their report to `folder`.

    Args:
        folds: each fold's "train" images, and the "val" images that it holds out.
        train: a function that trains on some images in a given folder, or resumes there, and returns the checkpoint.
            It never gets the held-out images, so it cannot choose an epoch, a size or a threshold on them.
        settings: those with which the checkpoints are loaded.
    """
    with OutputFolder(folder, "train", "start a new run without --resume").claimed() as out:
        out.check(SCORE_FILES)
        parts, thresholds = list[Findings](), list[float]()
        for number, fold in enumerate(folds, 1):
            print(f"\nFold {number} of {len(folds)} holds out {fold['val'].num_images} image(s).", flush=True)
            checkpoint = train(fold["train"], folder / f"{number}-of-{len(folds)}")
            parts.append(_held_out_findings(checkpoint, fold["val"], settings))
            thresholds.append(parts[-1].floor)
        note = (
            "Each fold's model chose its epoch, size and threshold without the images that it is scored on. The "
            f"thresholds were {', '.join(f'{x:g}' for x in thresholds)}. In the report, a fold's own threshold holds "
            "wherever it is higher than the page's."
        )
        result, analysis = assess(findings := pooled(parts), min(thresholds), [note])
        # The models' scores are not on one scale, so no single threshold can be recommended for them.
        result.fold_thresholds, result.best_f1 = thresholds, None
        write_pages(out, f"{len(folds)} folds", result, analysis, findings)
        write_metrics(out, result.to_dict())
    return result


def _held_out_findings(checkpoint: Path, images: Dataset, settings: Mapping[str, object]) -> Findings:
    """Run the checkpoint on `images`. The detections that users get are kept from its own threshold, their `floor`."""
    scorer, (min_score, classes) = scoring_model(checkpoint, settings), threshold_of(checkpoint, {})
    unseen, seen = without_seen(images, trained_on(scorer.engine.provenance, checkpoint))
    as_used, names = as_detect_runs(scorer, min_score, classes), scorer.class_names
    found = find(scorer, unseen or images, min_score, as_used=as_used, class_names=names, config=scorer.config)
    notes = found.notes
    if seen:
        effect = "which were left out" if unseen else "so these scores are higher than new images would give"
        notes.append(f"A fold's model or its starting weights had trained on {seen} or on copies, {effect}.")
    kept = found.as_used._replace(detections=[x for x in found.as_used.detections if x["score"] >= min_score])
    return found._replace(as_used=kept, floor=min_score, notes=notes)
