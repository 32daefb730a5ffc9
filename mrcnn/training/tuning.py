"""Measuring, once a run has trained, at which sizes its model should detect, and whether SAM improves its outlines."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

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
# The size is chosen on this many images at least, and no trial scores more than the second number.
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
    """Return the settings with which `model` gets its highest AP of `kind`, and print what each trial gave."""
    images = {"validation": _spread(validation, _MOST_IMAGES)}
    chosen: dict[str, object] = {}
    if trials.size:
        # Too few images would choose by chance, and training images favour much the same size as new ones do.
        sizes = _Contest(model, kind, images | {"training": _spread(training, _FEWEST_IMAGES - validation.num_images)})
        for size in (resized_by(model.config, factor) for factor in _FACTORS):
            scale = size.get("IMAGE_SCALE")
            sizes.enter(f"resized by {scale}" if scale else f"at {size['IMAGE_MAX_DIM']} pixels", size)
        chosen |= sizes.winner
    tries_sam = trials.outlines and kind == "mask"
    if trials.extra_scales or tries_sam:
        # The model has learned its training images' outlines by heart, so only new images show what these steps add.
        steps = _Contest(_with(model, chosen), kind, images)
        steps.enter("as it is", {})
        if trials.extra_scales:
            steps.enter("with a smaller and a larger size merged in", {"DETECTION_EXTRA_SCALES": _EXTRA_SCALES})
        try:
            if tries_sam:
                steps.enter("with SAM's outlines", {"OUTLINES": "sam"})
        except (OSError, ValueError) as error:  # A trained model must not be left unscored for want of a download.
            warnings.warn(f"SAM's outlines could not be tried, so the model keeps its own. {error}", stacklevel=1)
        chosen |= steps.winner
    return chosen


class _Contest:
    """Scores settings one after another, each on top of the best so far. `images` are named for the log."""

    def __init__(self, model: Model, kind: str, images: Mapping[str, Dataset]) -> None:
        self.model, self.kind, self.images = model, kind, {name: x for name, x in images.items() if x.num_images}
        self.winner, self.best = dict[str, object](), -np.inf
        counts = " and ".join(f"{each.num_images} {name}" for name, each in self.images.items())
        print(f"Choosing how to detect, by the {kind} AP of {counts} image(s):", flush=True)

    def enter(self, label: str, settings: Mapping[str, object]) -> None:
        model, datasets = _with(self.model, {**self.winner, **settings}), self.images.values()
        ap = np.average([_ap(model, x, self.kind) for x in datasets], weights=[x.num_images for x in datasets])
        if is_better := ap >= self.best + _LEAST_GAIN:
            self.winner, self.best = {**self.winner, **settings}, ap
        print(f"  {label}: {ap:.3f}{', the best so far' if is_better else ''}", flush=True)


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
