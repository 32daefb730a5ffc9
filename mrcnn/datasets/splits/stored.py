"""A run's training and validation images: dividing them once, and finding the same ones again."""

import hashlib
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mrcnn.datasets.annotated import draws_on_demand, has_keypoints
from mrcnn.datasets.dataset import Dataset, Subset, check_prepared, with_images
from mrcnn.datasets.file_search import fold
from mrcnn.datasets.loading import PATHS, Paths, has_validation, load_splits, pooled, sides_of
from mrcnn.datasets.problems import some
from mrcnn.datasets.splits.dividing import TrainValSplit, divide
from mrcnn.datasets.splits.folds import make_folds
from mrcnn.datasets.splits.names import file_of

_SIDES = {"train": "training", "val": "validation"}
_NAMES_SHOWN = 20


class KeypointSubset(Subset):
    def load_keypoints(self, image_id: int) -> np.ndarray:
        return self.whole.load_keypoints(self.whole_ids[image_id])


def subset(dataset: Dataset, image_ids: Iterable[int]) -> Dataset:
    """Return a prepared dataset of these images, in this order. `dataset` is left as it is."""
    chosen = list(image_ids)
    if chosen == list(range(dataset.num_images)):
        return dataset
    if draws_on_demand(dataset):
        return with_images(dataset, [dataset.image_info[image_id] for image_id in chosen])
    return (KeypointSubset if has_keypoints(dataset) else Subset)(dataset, chosen)


def spread(dataset: Dataset, count: int) -> Dataset:
    """Return at most `count` images of `dataset`, evenly spaced."""
    count = min(max(count, 0), dataset.num_images)
    return subset(dataset, (np.arange(count) * dataset.num_images // max(count, 1)).tolist())


class _Pool(NamedTuple):
    """Images that may be on any side named in `offered`.

    It maps each side to the image ids that a new split gives it.
    """

    dataset: Dataset
    offered: dict[str, list[int]]


class RunSplit:
    """A run's data as it is now, to be split anew or matched to a stored split.

    `held_out` says that the data has no validation images of its own, so a fifth of its images were chosen.
    """

    def __init__(
        self, data: Dataset | Mapping[str, Dataset] | Paths, validation: Dataset | None, **options: Any
    ) -> None:
        """`options` are the keywords of `datasets.load`."""
        self._own_count, self._sides = 0, TrainValSplit([], [])
        if isinstance(data, (*PATHS, Mapping)):
            if validation is not None:
                raise TypeError("A path brings its own validation images. Pass two Datasets, as datasets.load gives.")
            found = dict(data) if isinstance(data, Mapping) else load_splits(data, warn=False, **options)
            data, self.held_out = pooled(found), not has_validation(found)
            self._own_count, self._sides = 0 if self.held_out else found["val"].num_images, sides_of(found, data)
        else:
            check_prepared(data, "training")
            self.held_out = validation is None
            if validation is not None:
                check_prepared(validation, "validation")
                pairs = zip(_SIDES, (data, validation), strict=True)
                self._pools = [_Pool(each, {side: list(range(each.num_images))}) for side, each in pairs]
                return
            self._sides = divide(data)
        self._pools = [_Pool(data, {"train": self._sides.train, "val": self._sides.val})]

    def names(self, has_begun: bool = False) -> dict[str, list[str]]:
        """Return the image names of each side, to be stored.

        Set `has_begun` for a run that trained and stored no split.
        """
        pools = self._pools
        if has_begun and len(pools) == 1:
            pools = [_Pool(pools[0].dataset, _split_by_rank(pools[0].dataset, self._own_count))]
        elif self._sides.obstacle:
            raise ValueError(self._sides.obstacle)
        for note in () if has_begun else self._sides.notes:
            warnings.warn(note, stacklevel=2)
        split: dict[str, list[str]] = {}
        for dataset, offered in pools:
            names = _image_names(dataset)
            split |= {side: [names[image_id] for image_id in image_ids] for side, image_ids in offered.items()}
        return split

    def fold_names(self, split: Mapping[str, Sequence[str]], count: int) -> list[dict[str, list[str]]]:
        """Divide all the images of a stored split into `count` folds, and return a split to store for each."""
        if len(self._pools) > 1:
            raise ValueError("folds= divides one dataset. Pass all the images as the data, without validation=.")
        dataset = self._pools[0].dataset
        names = _image_names(dataset)
        ids = sorted(_match([name for side in _SIDES for name in split[side]], names).values())
        return [
            {"train": [names[ids[x]] for x in fold.train], "val": [names[ids[x]] for x in fold.val]}
            for fold in make_folds(subset(dataset, ids), count)
        ]

    def keep_to(self, split: Mapping[str, Sequence[str]]) -> tuple[dict[str, Dataset], list[str]]:
        """Return the "train" and "val" datasets of a stored split, and sentences on how the data now differs."""
        datasets, changes = {}, []
        for dataset, offered in self._pools:
            names = _image_names(dataset)
            found = _match([name for side in offered for name in split[side]], names)
            used, moved = set(found.values()), []
            for side, offered_ids in offered.items():
                kept = [found[name] for name in split[side] if name in found]
                if not kept:
                    raise ValueError(
                        f"The data has none of the run's {_SIDES[side]} images ({some(split[side]) or 'it has none'}). "
                        "Pass the run's own data, or start a new run: leave --resume out, or choose another --out."
                    )
                datasets[side] = subset(dataset, kept)
                moved += [names[image_id] for image_id in sorted(set(kept) - set(offered_ids))]
                if gone := [name for name in split[side] if name not in found]:
                    effect = ", so its scores are not comparable with earlier ones" if side == "val" else ""
                    changes.append(_sentence(gone, f"of {_SIDES[side]} are gone. The run goes on without them{effect}"))
            if added := [names[image_id] for image_id in sorted(set[int]().union(*offered.values()) - used)]:
                changes.append(_sentence(added, "were added. This run leaves them out, and a new one would use them"))
            if moved:
                changes.append(
                    _sentence(moved, "would now be on the other side of the split, and stay where they were")
                )
        return datasets, changes


def _split_by_rank(dataset: Dataset, own_count: int) -> dict[str, list[int]]:
    """Repeat the split of a run from a release that stored none.

    It validated on the last `own_count` images or, if that is 0, on the fifth of the images with the least hashes.
    """
    every = range(dataset.num_images)
    names = (re.sub(r", page \d+$", "", str(info["id"])).replace("\\", "/") for info in dataset.image_info)
    hashes = [hashlib.sha256(fold(name.rpartition("/")[2]).encode(errors="replace")).digest() for name in names]
    held = set(
        every[-own_count:] if own_count else sorted(every, key=hashes.__getitem__)[: max(round(len(every) / 5), 1)]
    )
    return {"train": [x for x in every if x not in held], "val": sorted(held)}


def _sentence(names: Sequence[str], what: str) -> str:
    return f"{len(names)} image(s) {what}: {some(names, _NAMES_SHOWN)}"


def _image_names(dataset: Dataset) -> list[str]:
    """Return a name for each image: its path from the folder that holds them all, or else its source and id."""
    paths = [_path_or_id(info).split("/") for info in dataset.image_info]
    shared = list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*(x[:-1] for x in paths), strict=False)))
    names, seen = [], Counter[str]()
    for parts in paths:
        # The last shared folder stays, to tell its files from those of a folder that is added beside it.
        name = "/".join(parts[len(shared[:-1]) :])
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def _path_or_id(info: Mapping[str, Any]) -> str:
    if path := file_of(info):
        page = getattr(info.get("photo"), "page", None)
        return path.replace("\\", "/") + ("" if page is None else f", page {page}")
    return f"{info['source']}.{info['id']}"


def _match(stored: Sequence[str], current: Sequence[str]) -> dict[str, int]:
    """Map each stored name to its index in `current`.

    Files may have moved, so the longest unambiguous ending decides.
    """
    found: dict[str, int] = {}
    missing, unclaimed = set(stored), {name: place for place, name in enumerate(current)}
    for depth in range(max((name.count("/") for name in (*stored, *current)), default=0) + 1, 0, -1):
        before, now = _unique_endings(missing, depth), _unique_endings(unclaimed, depth)
        for ending in before.keys() & now.keys():
            found[before[ending]] = unclaimed.pop(now[ending])
            missing.remove(before[ending])
    return found


def _unique_endings(names: Iterable[str], depth: int) -> dict[str, str]:
    """Map the last `depth` parts of each name to that name, unless another name ends in the same way."""
    endings = {name: "/".join(name.split("/")[-depth:]) for name in names}
    counts = Counter(endings.values())
    return {ending: name for name, ending in endings.items() if counts[ending] == 1}
