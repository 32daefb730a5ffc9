"""Dividing images into folds for cross-validation, in the whole groups that a split keeps together."""

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.dividing import TrainValSplit
from mrcnn.datasets.splits.groups import find_groups
from mrcnn.datasets.splits.origins import unchanged_predictions

# A fold's model needs one group to learn from, and one on which to choose its epoch and its threshold.
_FEWEST_OTHER_GROUPS = 2


def make_folds(dataset: Dataset, count: int) -> list[TrainValSplit]:
    """Return `count` splits of about one size, so that each image that people labelled is held out by exactly one.

    An image with a model's unchanged outlines is never held out. It does not train while its group is held out either.
    """
    every = range(dataset.num_images)
    predicted = unchanged_predictions(dataset, every)
    groups = [group for group in find_groups(dataset) if not predicted.issuperset(group.image_ids)]
    related = "" if len(groups) == len(every) else f", in {len(groups)} group(s) that can be scored and must stay whole"
    subject = f"The data has {len(every)} images{related}"
    if len(groups) <= _FEWEST_OTHER_GROUPS:
        raise ValueError(f"{subject}, and cross-validation needs {_FEWEST_OTHER_GROUPS + 1}. Label more images.")
    if count > len(groups):
        raise ValueError(f"{subject}, which is too few for {count} folds. Pass --folds {len(groups)} or fewer.")
    folds: list[list[list[int]]] = [[] for _ in range(count)]
    for group in sorted(groups, key=lambda group: (-len(group.image_ids), group.split_hash)):
        min(folds, key=lambda fold: sum(map(len, fold))).append(group.image_ids)
    if len(groups) - max(map(len, folds)) < _FEWEST_OTHER_GROUPS:
        raise ValueError(
            f"{subject}, so one of {count} folds would leave too few to train on. Pass --folds {count + 1}."
        )
    held_out = (set[int]().union(*fold) for fold in folds)
    return [TrainValSplit([x for x in every if x not in held], sorted(held - predicted)) for held in held_out]
