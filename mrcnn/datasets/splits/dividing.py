"""Dividing images between training and validation, so that scores come from unseen images that people labelled."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from mrcnn.datasets.annotated import draws_on_demand
from mrcnn.datasets.dataset import Dataset, with_images
from mrcnn.datasets.problems import some
from mrcnn.datasets.splits.groups import ONE_IN, Group, copies, find_groups
from mrcnn.datasets.splits.names import file_of, name_of
from mrcnn.datasets.splits.origins import unchanged_predictions
from mrcnn.datasets.splits.shots import look_alike, numbered_series

_PAIRS_TRIED = 9

NO_TRUTH = (
    "The labels of {} image(s) are a model's own outlines, which nobody has changed, and no other image is left to "
    "validate on. Correct some of them in a labelling tool, or pass a dataset that people labelled as well."
)


@dataclasses.dataclass
class TrainValSplit:
    """The image ids for training and for validation, in ascending order.

    Attributes:
        notes: sentences for the user, on images that are not where the data puts them or that are on neither side.
        obstacle: if `val` is empty, a message with the cause and the fix.
    """

    train: list[int]
    val: list[int]
    notes: list[str] = dataclasses.field(default_factory=list)
    obstacle: str = ""


def divide(dataset: Dataset, keep_all: bool = False) -> TrainValSplit:
    """Hold out about a fifth of the images, in whole groups. See docs/splits.md for the rules.

    Images that still have a model's unchanged outlines never validate. If their group is held out they do not train
    either, since that would leak the group into training. With `keep_all`, such a whole group trains instead.
    """
    every = range(len(dataset.image_info))
    if len(every) < 2:
        return TrainValSplit(list(every), [], obstacle=_too_few(dataset))
    predicted, classes = unchanged_predictions(dataset, every), _class_reader(dataset)

    def is_eligible(group: Group) -> bool:
        return predicted.isdisjoint(group.image_ids) if keep_all else not predicted.issuperset(group.image_ids)

    groups = sorted(find_groups(dataset), key=lambda group: group.split_hash)
    eligible = list(filter(is_eligible, groups))
    chosen = _leaving_enough([group for group in eligible if group.split_hash < 1 / ONE_IN], len(every))
    held = _leaving_every_class(chosen, dataset, classes)
    notes = []
    if not held:
        if len(groups) == 1 and not groups[0].is_sequence and eligible:
            if name_of(dataset.image_info[0]).is_augmented:
                return TrainValSplit(list(every), [], obstacle=_too_few(dataset))
            notes.append("All the images are the same picture, so the scores say nothing of other pictures.")
        candidates = list(filter(is_eligible, _candidates(eligible, len(every))))
        if not candidates:
            obstacle = NO_TRUTH.format(len(predicted)) if predicted else _too_few(dataset)
            return TrainValSplit(list(every), [], obstacle=obstacle)
        held, untaught = _first_to_spare(candidates, len(every), classes)
        if untaught:
            notes.append(
                "Each image has a class that no other has. To hold any out, training goes without "
                f"{some([dataset.class_names[x] for x in sorted(untaught)])}. Label more images of each class."
            )
    notes += _note_on_neither(dataset, held & predicted)
    return TrainValSplit([x for x in every if x not in held], sorted(held - predicted), notes)


def _too_few(dataset: Dataset) -> str:
    infos = dataset.image_info
    name = f", {file_of(infos[0]) or infos[0]['id']}," if infos else ""
    what = f"One image{name}" if len(infos) < 2 else f"One photo{name} and its copies"
    return f"{what if infos else 'No images'} cannot be divided for training and validation. Add more."


def _leaving_enough(chosen: list[Group], total: int) -> list[Group]:
    """Return `chosen` less its longest sequences, which are dropped while it holds over half of the images.

    The result is empty if no image would be left to train.
    """
    count = sum(len(group.image_ids) for group in chosen)
    given_back = set[int]()
    for group in sorted((x for x in chosen if x.is_sequence), key=lambda x: -len(x.image_ids)):
        if 2 * count > total:
            given_back.add(id(group))
            count -= len(group.image_ids)
    return [group for group in chosen if id(group) not in given_back] if count < total else []


def _leaving_every_class(chosen: Sequence[Group], dataset: Dataset, classes: Callable[[int], set[int]]) -> set[int]:
    """Return the ids in `chosen`, without the groups that training needs in order to have each class."""
    held = {image_id for group in chosen for image_id in group.image_ids}
    untaught = set(range(1, len(dataset.class_info))) if held else set()
    for image_id in range(len(dataset.image_info)):
        if untaught and image_id not in held:
            untaught -= classes(image_id)
    for group in reversed(chosen):
        if untaught and (own := untaught & set[int]().union(*map(classes, group.image_ids))):
            untaught -= own
            held.difference_update(group.image_ids)
    return held


def _candidates(groups: Sequence[Group], total: int) -> Iterator[Group]:
    """Yield the groups to hold out when no group's hash chose it, the best first. Parts of a sequence come last."""
    small = [group for group in groups if 2 * len(group.image_ids) <= total]
    # A stretch of only a few frames lies right beside the frames that train.
    yield from sorted(small, key=lambda group: group.is_sequence and 2 * ONE_IN * len(group.image_ids) < total)
    for group in (group for group in groups if 2 * len(group.image_ids) > total):
        if not group.is_sequence and len(group.image_ids) < total:
            yield group
            continue
        length = max(round(len(group.image_ids) / ONE_IN), 1)
        for end in range(len(group.image_ids), length - 1, -length):
            yield group._replace(image_ids=group.image_ids[end - length : end])


def _first_to_spare(
    candidates: Sequence[Group], total: int, classes: Callable[[int], set[int]]
) -> tuple[set[int], set[int]]:
    """Return the ids of the first candidate that takes the fewest classes from training, and those classes."""
    counts = Counter(class_id for image_id in range(total) for class_id in classes(image_id))

    def only_in(group: Group) -> set[int]:
        own = Counter(class_id for image_id in group.image_ids for class_id in classes(image_id))
        return {class_id for class_id, count in own.items() if count == counts[class_id]}

    best = min(candidates, key=lambda group: len(only_in(group)))
    return set(best.image_ids), only_in(best)


def _class_reader(dataset: Dataset) -> Callable[[int], set[int]]:
    """Return a function that gives the classes that an image teaches. Crowds teach none."""

    @cache
    def classes(image_id: int) -> set[int]:
        if draws_on_demand(dataset):
            return {x for x in dataset.image_info[image_id]["class_ids"] if x > 0}
        try:
            return set(np.ravel(dataset.load_mask(image_id)[1]).tolist()) & set(range(1, len(dataset.class_info)))
        except Exception:  # Training reports such an image itself, with its cause.
            return set()

    return classes if len(dataset.class_info) > 1 else lambda image_id: set()


def keep_apart(dataset: Dataset, training_count: int, keep_all: bool = False) -> TrainValSplit:
    """Correct a split that came with the data. The first `training_count` images train, and the others validate.

    Validation images move to training if they are copies of training images or hold a model's unchanged outlines. A
    video whose frames were split at random is divided anew. If no validation image is left, all the data is divided
    anew.
    """
    infos, every = dataset.image_info, range(len(dataset.image_info))
    given = TrainValSplit(list(every[:training_count]), list(every[training_count:]))
    predicted = unchanged_predictions(dataset, every)
    val, notes = set(given.val), list[str]()
    if shuffled := _shuffled_frames(dataset, training_count):
        anew = divide(with_images(dataset, [infos[x] for x in shuffled]), keep_all=True)
        val = val.difference(shuffled).union(shuffled[x] for x in anew.val)
        notes.append(
            f"Training and validation held neighbouring frames of one video, so {len(shuffled)} frames were divided "
            f"anew, in stretches: {_listed(dataset, shuffled)}"
        )
    if moved := val & predicted:
        val -= moved
        notes.append(_note_on_moved(dataset, moved, "hold a model's outlines that nobody has changed"))
    leaked, neither = leaks(dataset, val, harmless=() if keep_all else predicted)
    if leaked:
        val -= leaked
        notes.append(_note_on_moved(dataset, leaked, "are copies of training images"))
    notes += _note_on_neither(dataset, neither)
    # A data.yaml may name one folder for both splits, and its images should train only once.
    files = {(x["path"], x["id"]) for x in infos[:training_count] if file_of(x)} if leaked or moved else set()
    neither |= {
        x for x in given.val if x not in val and file_of(infos[x]) and (infos[x]["path"], infos[x]["id"]) in files
    }
    train = [x for x in every if x not in val and x not in neither]
    if val:
        return TrainValSplit(train, sorted(val), notes)
    anew = divide(pool := with_images(dataset, [infos[x] for x in train]), keep_all)
    if not predicted and anew.notes and len(find_groups(pool)) == 1:
        return dataclasses.replace(given, notes=anew.notes)
    notes.append("No validation image was left, so about a fifth of all the images are held out.")
    sides = ([train[x] for x in side] for side in (anew.train, anew.val))
    return TrainValSplit(next(sides), next(sides), notes + anew.notes if anew.val else [], anew.obstacle)


def leaks(dataset: Dataset, held: Collection[int], harmless: Collection[int] = ()) -> tuple[set[int], set[int]]:
    """Return the ids in `held` that have a copy outside `held`, and the ids of the copies that must not train.

    A copy in `harmless` does not make a held-out image leaked. It goes into the second set instead, and the caller
    keeps that set out of training.
    """
    names = list(map(name_of, dataset.image_info))
    sets = copies(dataset, names, among=lambda ids: any(x in held for x in ids))
    leaked = set[int]()
    # A duplicate of a leaked image is leaked too.
    while more := {
        x
        for ids in sets
        if any(y in leaked or (y not in held and y not in harmless) for y in ids)
        for x in ids
        if x in held and x not in leaked
    }:
        leaked |= more
    staying = (ids for ids in sets if leaked.isdisjoint(ids))
    return leaked, {x for ids in staying for x in ids if x not in held}


def _shuffled_frames(dataset: Dataset, training_count: int) -> list[int]:
    """Return the frames of each video in which most validation frames have a training frame next to them."""
    names, found = list(map(name_of, dataset.image_info)), list[int]()
    for series in numbered_series(names, range(len(names)), by_folder=False):
        # Roboflow splits whatever is uploaded at random. Other numbered photos were divided on purpose.
        if not (series.is_named_as_video or names[series.frames[0].image_ids[0]].is_augmented):
            continue
        ids = [frame.image_ids[0] for frame in series.frames]
        neighbours = [*itertools.pairwise(ids), *itertools.pairwise(reversed(ids))]
        pairs = list({val: train for val, train in neighbours if train < training_count <= val}.items())
        if len(pairs) > 2 and 4 * len(pairs) > 3 * sum(x >= training_count for x in ids):
            tried = pairs[:: -(-len(pairs) // _PAIRS_TRIED)]
            if 2 * sum(look_alike(dataset, tried)) > len(tried):
                found += [image_id for frame in series.frames for image_id in frame.image_ids]
    return sorted(found)


def _listed(dataset: Dataset, image_ids: Iterable[int]) -> str:
    return some([str(dataset.image_info[image_id]["id"]) for image_id in sorted(image_ids)])


def _note_on_moved(dataset: Dataset, image_ids: Collection[int], reason: str) -> str:
    return f"{len(image_ids)} validation image(s) {reason}, and count as training images: {_listed(dataset, image_ids)}"


def _note_on_neither(dataset: Dataset, image_ids: Collection[int]) -> list[str]:
    text = (
        f"{len(image_ids)} image(s) with a model's unchanged outlines are left out, as they are copies or neighbouring "
        f"frames of validation images: {_listed(dataset, image_ids)}"
    )
    return [text] if image_ids else []
