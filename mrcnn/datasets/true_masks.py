"""Which objects of a dataset have true masks, and which have only a box, for which `load_mask` gives a rectangle.

Annotation files say so object by object. In a Dataset of a user's own, either all objects have masks or none has.
"""

from collections.abc import Sequence

import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.dataset import Dataset, Subset, overrides
from mrcnn.datasets.records import Instance


def has_true_mask(dataset: Dataset, image_id: int, count: int) -> np.ndarray:
    """Return bool [count] for the `count` objects that `load_mask` gives: False for those that have only a box."""
    source, image_id = _source(dataset, image_id)
    if (instances := _listed(source, image_id)) is None:
        return np.full(count, not gives_boxes(source))
    return np.array([not each.only_box for each in instances], bool)


def images_with_boxes(dataset: Dataset) -> list[int]:
    """Return the ids of the images that may have an object with only a box. Crowds do not count. No file is read."""
    return [int(image_id) for image_id in dataset.image_ids if _counts(dataset, image_id)[1]]


def true_mask_share(*datasets: Dataset) -> float:
    """Return the share of the objects that have true masks, or 1 if there are no objects. Crowds do not count."""
    counts = [_counts(dataset, image_id) for dataset in datasets for image_id in dataset.image_ids]
    masks, boxes = np.reshape(counts, (-1, 2)).sum(0)
    return float(masks / (masks + boxes)) if boxes else 1.0


def gives_boxes(dataset: Dataset) -> bool:
    """Return whether the dataset writes `load_boxes` in place of `load_mask`."""
    return overrides(dataset, "load_boxes") and not overrides(dataset, "load_mask")


def _counts(dataset: Dataset, image_id: int) -> tuple[int, int]:
    """Count an image's objects with masks, and those with boxes. An image of a user's own Dataset counts as one."""
    source, image_id = _source(dataset, image_id)
    if (instances := _listed(source, image_id)) is None:
        return (0, 1) if gives_boxes(source) else (1, 0)
    only_box = [each.only_box for each in instances if not each.crowd]
    return only_box.count(False), only_box.count(True)


def _source(dataset: Dataset, image_id: int) -> tuple[Dataset, int]:
    """Return the dataset that an image comes from, through any Subsets, and the image's id there."""
    return _source(dataset.whole, dataset.whole_ids[image_id]) if isinstance(dataset, Subset) else (dataset, image_id)


def _listed(dataset: Dataset, image_id: int) -> Sequence[Instance] | None:
    """Return an image's objects as its annotation file lists them, or None if the dataset makes its own masks."""
    is_listed = isinstance(dataset, AnnotatedDataset) and dataset.has_file_masks
    return dataset.image_info[image_id]["photo"].instances if is_listed else None
