"""A dataset under a model's class ids."""

from collections.abc import Sequence

import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset, draws_on_demand, has_keypoints
from mrcnn.datasets.dataset import Dataset, Subset, match_classes
from mrcnn.datasets.loading import with_images
from mrcnn.datasets.splits.stored import KeypointSubset


class _Renumbered(Subset):
    """All the images of a user's Dataset. `new_ids` has the new id for each of that Dataset's class ids."""

    def __init__(self, whole: Dataset, new_ids: np.ndarray) -> None:
        super().__init__(whole, range(whole.num_images))
        self.new_ids = new_ids

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        masks, class_ids = super().load_mask(image_id)
        return masks, _translated(np.asarray(class_ids), self.new_ids)


class _RenumberedWithKeypoints(_Renumbered, KeypointSubset):
    pass


def _translated(class_ids: np.ndarray, new_ids: np.ndarray) -> np.ndarray:
    """Map class ids to `new_ids`. Crowds stay negative, and an invalid id is left for the loader to refuse."""
    valid = np.isin(class_ids, np.arange(1 - len(new_ids), len(new_ids)))
    ids, result = class_ids[valid].astype(int), class_ids.astype(np.result_type(class_ids, np.int32))
    result[valid] = np.sign(ids) * new_ids[np.abs(ids)]
    return result


def with_class_order(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    """Return a prepared view of `dataset` whose classes are `class_names`, followed by any others that it has."""
    if list(dataset.class_names) == list(class_names):
        return dataset
    matches, names = match_classes(dataset.class_names, class_names), list(class_names)
    for class_id, name in enumerate(dataset.class_names):
        if class_id not in matches:
            matches[class_id] = len(names)
            names.append(name)
    new_ids = np.array([matches[class_id] for class_id in range(len(matches))])

    result: Dataset
    if type(dataset) is AnnotatedDataset and draws_on_demand(dataset):
        infos = dataset.image_info
        ids = (_translated(np.array(info["class_ids"], int), new_ids).tolist() for info in infos)
        result = with_images(dataset, [info | {"class_ids": own} for info, own in zip(infos, ids, strict=True)])
    else:
        result = (_RenumberedWithKeypoints if has_keypoints(dataset) else _Renumbered)(dataset, new_ids)
    # A class that the dataset lacks belongs to none of its images' sources.
    entries = {new: dataset.class_info[old] for old, new in matches.items()}
    result.class_info = [entries.get(i, {"source": "", "id": i, "name": name}) for i, name in enumerate(names)]
    result.prepare()
    result.class_names, result.image_ids = names, dataset.image_ids
    result.source_class_ids = {source: sorted(new_ids[x].tolist()) for source, x in dataset.source_class_ids.items()}
    return result
