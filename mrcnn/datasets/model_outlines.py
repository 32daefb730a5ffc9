"""A model's outlines of the objects that have only a box. They go with a dataset, and leave its labels as they are."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.regions import CocoRuns, Regions, at_full_size
from mrcnn.structures.patches import Patches

_KEY = "model_outlines"


@dataclass(frozen=True)
class ImageOutlines:
    """The M outlines of one image that can be trusted.

    Attributes:
        objects: int [M], the index of each outline's object among those of `load_mask`.
        boxes: int [M, (y1, x1, y2, x2)], the labelled boxes in pixels.
        masks: the outlines, in the upright image. Each lies inside its box.
        spans: [M], the share of its box's height or width that each outline spans, whichever is less.
        doubtful: the number of the image's boxes whose outlines were not kept.
    """

    objects: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), int))
    masks: Sequence[CocoRuns] = ()
    spans: np.ndarray = field(default_factory=lambda: np.zeros(0))
    doubtful: int = 0

    def drawn(self, size: tuple[int, int]) -> Patches:
        return at_full_size(Regions(size, [[runs] for runs in self.masks]))


_NO_OUTLINES = ImageOutlines()


def with_outlines(dataset: Dataset, outlines: Mapping[int, ImageOutlines]) -> Dataset:
    """Return a copy of `dataset` that has these `outlines`, by image id. No rectangle of it is learned as a mask."""
    result = copy.copy(dataset)
    result.image_info = [info | {_KEY: outlines.get(n, _NO_OUTLINES)} for n, info in enumerate(dataset.image_info)]
    return result


def outlines_of(dataset: Dataset, image_id: int) -> ImageOutlines:
    return dataset.image_info[image_id][_KEY] if is_outlined(dataset, image_id) else _NO_OUTLINES


def is_outlined(dataset: Dataset, image_id: int) -> bool:
    """Return whether the image has been through `with_outlines`, even if it got none."""
    return _KEY in dataset.image_info[image_id]
