"""Measuring, once a run has trained, at which sizes its model should detect, and whether SAM improves its outlines."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.stored import spread
from mrcnn.evaluation.scoring import score_ap
from mrcnn.inference.model import Model
from mrcnn.loader.placement import resized_by, tile_side
from mrcnn.structures.tiles import tile_boxes
from mrcnn.training.recipe import REFINED_MODEL, is_scale_given
from mrcnn.training.run_record import RunRecord

# These multiples of the training size are tried in turn.
_FACTORS = (1, 0.8, 1.25, 1.6)
_EXTRA_SCALES = [0.7, 1.4]
# A trial has to gain this much AP over the best one before it.
_LEAST_GAIN = 0.005
# The size is chosen on this many images at least, and no trial scores more than the second number.
# Each tile counts as an image.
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
    tiles = _tiles_in_an_image(training, model.config)
    images = {"validation": spread(validation, math.ceil(_MOST_IMAGES / tiles))}
    chosen: dict[str, object] = {}
    if trials.size:
        # Too few images would choose by chance, and training images favour much the same size as new ones do.
        more = spread(training, math.ceil(_FEWEST_IMAGES / tiles) - validation.num_images)
        sizes = _Contest(model, kind, images | {"training": more})
        # Small sizes can round to the same one, which is tried once.
        for label, size in {_label(x): x for x in (resized_by(model.config, factor) for factor in _FACTORS)}.items():
            sizes.enter(label, size)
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
        except OSError as error:  # A trained model must not be left unscored for want of a download.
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
        model = _with(self.model, {**self.winner, **settings})
        scored = [(_ap(model, each, self.kind), each.num_images) for each in self.images.values()]
        # Images have no AP if they have no labels of that kind.
        aps, counts = zip(*[pair for pair in scored if pair[0] is not None] or [(0, 1)], strict=True)
        ap = np.average(aps, weights=counts)
        if is_better := ap >= self.best + _LEAST_GAIN:
            self.winner, self.best = {**self.winner, **settings}, ap
        print(f"  {label}: {ap:.3f}{', the best so far' if is_better else ''}", flush=True)


def _label(size: Mapping[str, object]) -> str:
    return f"resized by {size['IMAGE_SCALE']}" if "IMAGE_SCALE" in size else f"at {size['IMAGE_MAX_DIM']} pixels"


def _tiles_in_an_image(dataset: Dataset, config: Config) -> float:
    """Return the mean number of tiles that detection cuts the images into, as far as their sizes are stated."""
    sizes = [(info.get("height") or 1, info.get("width") or 1) for info in dataset.image_info]
    return float(np.mean([len(tile_boxes(size, side)) for size in sizes])) if (side := tile_side(config)) else 1


def _with(model: Model, settings: Mapping[str, object]) -> Model:
    """Return `model` with other `settings`, none of which may be part of the network, as that is shared."""
    config = copy.copy(model.config)
    vars(config).update(settings)
    return model.with_config(config)


def _ap(model: Model, dataset: Dataset, kind: str) -> float | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Scoring the run gives the same warnings.
        try:
            result = score_ap(model, dataset, model.class_names)
        except MemoryError:  # No image fits at this size, so the trial has lost.
            return 0
    return getattr(result, kind)["AP"] if kind in result.kinds else None
