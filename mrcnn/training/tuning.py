"""Measuring, once a run has trained, at which sizes its model should detect, and whether SAM improves its outlines."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.stored import subset
from mrcnn.evaluation.scoring import score
from mrcnn.inference.model import Model
from mrcnn.loader.placement import resized_by
from mrcnn.training.recipe import REFINED_MODEL, is_scale_given
from mrcnn.training.run_record import RunRecord

# These multiples of the training size are tried, from the quickest up.
_FACTORS = (0.8, 1, 1.25, 1.6)
_EXTRA_SCALES = [0.7, 1.4]
# A slower way to detect has to gain this much AP.
_LEAST_GAIN = 0.005
_FEWEST_IMAGES, _MOST_IMAGES = 20, 100


@dataclass(frozen=True)
class Trials:
    """What a run may choose by measurement: the size, merging several sizes, and SAM's outlines."""

    size: bool = False
    extra_scales: bool = False
    outlines: bool = False


def trials_for(record: RunRecord) -> Trials:
    """Return the trials of a run. A size or a setting that the user gave holds."""
    if not record.recipe.defaults.tunes_detection:
        return Trials()
    size, refines = not is_scale_given(record.size, record.settings), record.model == REFINED_MODEL
    return Trials(
        size,
        extra_scales=refines and size and "DETECTION_EXTRA_SCALES" not in record.settings,
        outlines=refines and "OUTLINES" not in record.settings,
    )


def tune(model: Model, trials: Trials, kind: str, validation: Dataset, training: Dataset) -> dict[str, object]:
    """Return the settings with which `model` gets its highest AP of `kind`, and print what each trial gave.

    The AP is that of up to _MOST_IMAGES validation images. Too few of them would choose by chance, so training images
    make up the number to _FEWEST_IMAGES.
    """
    if kind != "mask":  # Nothing would say whether SAM's masks are better.
        trials = replace(trials, outlines=False)
    if trials == Trials():
        return {}
    samples = _spread(validation, _MOST_IMAGES), _spread(training, _FEWEST_IMAGES - validation.num_images)
    counts = [each.num_images for each in samples]
    sources = f"{counts[0]} validation" + (f" and {counts[1]} training" if counts[1] else "")
    print(f"Choosing how to detect, by the {kind} AP of {sources} images:", flush=True)
    chosen: dict[str, object] = {}
    best = -np.inf

    def attempt(label: str, settings: Mapping[str, object]) -> None:
        nonlocal best
        trial = _with(model, chosen | dict(settings))
        ap = np.average([_ap(trial, each, kind) if each.num_images else 0 for each in samples], weights=counts)
        if is_better := ap >= best + _LEAST_GAIN:
            best = ap
            chosen.update(settings)
        print(f"  {label}: {ap:.3f}{', the best so far' if is_better else ''}", flush=True)

    for factor in _FACTORS if trials.size else ():
        size = resized_by(model.config, factor)
        scale = size.get("IMAGE_SCALE")
        attempt(f"resized by {scale}" if scale else f"at {size['IMAGE_MAX_DIM']} pixels", size)
    if not trials.size:
        attempt("as it is", {})
    if trials.extra_scales:
        attempt("with a smaller and a larger size merged in", {"DETECTION_EXTRA_SCALES": _EXTRA_SCALES})
    if trials.outlines:
        try:
            attempt("with SAM's outlines", {"OUTLINES": "sam"})
        except (OSError, ValueError) as error:  # A trained model must not be left unscored for want of a download.
            warnings.warn(f"SAM's outlines could not be tried, so the model keeps its own. {error}", stacklevel=1)
    return chosen


def _spread(dataset: Dataset, count: int) -> Dataset:
    count = min(max(count, 0), dataset.num_images)
    return subset(dataset, (np.arange(count) * dataset.num_images // max(count, 1)).tolist())


def _with(model: Model, settings: Mapping[str, object]) -> Model:
    """Return `model` with other `settings`, none of which may be part of the network, as that is shared."""
    config = copy.copy(model.config)
    vars(config).update(settings)
    changed = Model.around(model.engine, config)
    changed.known_names, changed.counting = model.known_names, model.counting
    return changed


def _ap(model: Model, dataset: Dataset, kind: str) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Scoring the run gives the same warnings.
        result = score(model, dataset, class_names=model.class_names, config=model.config, analyse=False)
    return getattr(result, kind)["AP"] or 0
