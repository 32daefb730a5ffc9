"""From a path to prepared datasets, whose class ids agree."""

import contextlib
import gc
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mrcnn.datasets import sources
from mrcnn.datasets.annotated import AnnotatedDataset, draws_on_demand
from mrcnn.datasets.dataset import Dataset, with_images
from mrcnn.datasets.file_search import caching_listings, is_predictions, split_named
from mrcnn.datasets.formats.caffe import CaffeDataset
from mrcnn.datasets.problems import Problem, some, summarise
from mrcnn.datasets.records import Annotations, Options, Photo
from mrcnn.datasets.sources import UNSPLIT
from mrcnn.datasets.splits.dividing import NO_TRUTH, TrainValSplit, divide, keep_apart, leaks
from mrcnn.datasets.splits.origins import add_origins, unchanged_predictions
from mrcnn.keypoint_layout import KeypointLayout

FilePath = str | os.PathLike[str]
Paths = FilePath | list[str] | list[Path] | list[FilePath] | tuple[FilePath, ...]
PATHS = (str, os.PathLike, list, tuple)  # for `isinstance`


def load(
    path: Paths,
    split: str | None = None,
    *,
    class_attribute: str | None = None,
    label_values: str | None = None,
    masks: str | None = None,
    run_order: str | None = None,
    stack: str | None = None,
    unlabelled: str | None = None,
) -> Dataset:
    """Return the prepared dataset in a folder, an archive or an annotation file, whose format is recognised.

    Whatever is left out or in doubt is named in a warning, and listed in the result's `problems`.

    Args:
        path: or a list of paths, in any mix of formats. Their classes are merged by name, and each keeps its splits.
        split: "train", "val", "test", or None for all the images. Without a validation split, about a fifth of the
            training images are held out as one, the same on every run. Validation and test images are never copies of
            training images, or labelled by a model alone. Every split has the same classes and class ids.
        class_attribute: the VIA attribute, CSV column or ImageJ property that holds the class, or "" for one class.
        label_values: for label images, whether their values stand for "objects" or "classes".
        masks: for label images, the name of their folder or the end of their names, such as "_masks".
        run_order: for a run-length CSV, whether its runs go along "rows" or down "columns".
        stack: for TIFF files that do not say, whether their pages are "channels" or "images".
        unlabelled: for photos without a label file, whether to "skip" them or to take them for "background".

    Raises:
        OSError: there are no annotations at `path`, or none of their images.
        ValueError: the annotations are malformed or ambiguous, or there is no such split.
    """
    options = Options(class_attribute, label_values, masks, run_order, stack, unlabelled)
    return choose_split(load_splits(path, **vars(options)), split)


def load_splits(
    path: Paths,
    *,
    class_attribute: str | None = None,
    label_values: str | None = None,
    masks: str | None = None,
    run_order: str | None = None,
    stack: str | None = None,
    unlabelled: str | None = None,
    warn: bool = True,
    strict: bool = True,
) -> dict[str, Dataset]:
    """Read the data as `load` does, and return each split that it has. Images of no split are under "all".

    With `warn=False`, problems are only listed in each dataset's `problems`. With `strict=False`, malformed annotations
    are listed there too and raise no error, provided that some others load.
    """
    options, paths = Options(class_attribute, label_values, masks, run_order, stack, unlabelled), as_paths(path)
    with _collector_paused(), caching_listings():
        read = [sources.read_source(each, options, strict) for each in paths]
        if databases := [source for source in read if source.files[0].format == "caffe"]:
            if len(read) > 1:
                raise ValueError(f"{databases[0].path} is a Caffe database, with no labels to merge. Leave it out.")
            return {split: CaffeDataset(*(x.source for x in files)) for split, files in read[0].splits.items()}
        sources.name_unnamed_classes(read)
        sources.report_unused_options(read, options)
        photos, undivided = sources.merge(read)
        datasets, problems = _assemble(paths[0], [x for source in read for x in source.files], photos)
        _add_origins(datasets, read)
    if undivided:
        datasets = _with_more_held_out(datasets, undivided, problems)
    if isinstance(whole := datasets.get(UNSPLIT), AnnotatedDataset) and len(datasets) == 1:
        whole.is_held_out = sources.split_called(paths[0], loosely=True) in ("val", "test")
    problems += _doubtful_classes(paths[0], datasets)
    for line in summarise(problems) if warn else ():
        warnings.warn(line, stacklevel=3)
    return datasets


def as_paths(data: Paths) -> list[Path]:
    """Return the absolute path of each dataset that `data` names."""
    listed = data if isinstance(data, list | tuple) else [data]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise TypeError(f"Expected a dataset's path or a list of paths, received {data!r:.100}.")
    paths = [Path(os.path.abspath(os.path.expanduser(each))) for each in listed]
    if repeated := [path for path, count in Counter(map(os.path.realpath, paths)).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. Name each dataset once.")
    return paths


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector, which would take half of the time while millions of objects are made."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _assemble(
    root: Path, files: Sequence[Annotations], photos: Mapping[str, Sequence[Photo]]
) -> tuple[dict[str, Dataset], list[Problem]]:
    problems = [problem for annotations in files for problem in annotations.problems]
    used = {x.label for own in photos.values() for photo in own for x in photo.instances}
    classes = _number_classes(files, used) or {1: sources.class_named_after(root)}
    datasets = {split: AnnotatedDataset(files[0].format, classes, own) for split, own in photos.items()}
    keypoint_layout = _common_layout(files, problems)
    mask_files = frozenset[str]().union(*(annotations.mask_files for annotations in files))
    for dataset in datasets.values():
        dataset.problems, dataset.keypoint_layout, dataset.mask_files = problems, keypoint_layout, mask_files
    return dict(datasets), problems


def _add_origins(datasets: Mapping[str, Dataset], read: Sequence[sources.SourceDataset]) -> None:
    """Record in `image_info` where each image's labels came from.

    "places" is the photo's entry in `SourceDataset.places`, and "predicted" is True if a model wrote its annotation
    file.
    """
    add_origins(datasets.values())
    places = {key: own for source in read for key, own in source.places.items()}
    files = (x for source in read for x in source.files if _is_predicted(x))
    predicted = {id(photo) for annotations in files for photo in annotations.photos}
    for info in (info for dataset in datasets.values() if places or predicted for info in dataset.image_info):
        if id(info["photo"]) in places:
            info["places"] = places[id(info["photo"])]
        if id(info["photo"]) in predicted:
            info["predicted"] = True


def _with_more_held_out(
    datasets: Mapping[str, Dataset], undivided: Sequence[sources.SourceDataset], problems: list[Problem]
) -> dict[str, Dataset]:
    """Divide the training images of the merged datasets that have no validation images of their own."""
    training = datasets["train"]
    owners = {id(photo): source for source in undivided for each in source.files for photo in each.photos}
    pool = [info for info in training.image_info if id(info["photo"]) in owners]
    held = [pool[image_id] for image_id in divide(with_images(training, pool), keep_all=True).val]
    if not held:
        return dict(datasets)
    for path in dict.fromkeys(str(owners[id(info["photo"])].path) for info in held):
        problems.append(Problem("held_out", path, path, path))
    taken, own = set(map(id, held)), datasets["val"].image_info if "val" in datasets else []
    sides = {"train": [info for info in training.image_info if id(info) not in taken], "val": own + held}
    result = {side: with_images(training, infos) for side, infos in sides.items()}
    return result | {name: each for name, each in datasets.items() if name not in sides}


def _is_predicted(annotations: Annotations) -> bool:
    """Return whether a model wrote these annotations. If it found nothing, only the file's description tells."""
    has_scores = any(each.score is not None for photo in annotations.photos for each in photo.instances)
    return has_scores or is_predictions(annotations.source)


def _common_layout(files: Sequence[Annotations], problems: list[Problem]) -> KeypointLayout | None:
    """Return the keypoint layout of the first file that has one.

    Keypoints of other layouts are reported and dropped.
    """
    layout = next(filter(None, (annotations.keypoint_layout for annotations in files)), None)
    for each in files:
        if layout and (own := each.keypoint_layout) and (own.count, own.names) != (layout.count, layout.names):
            detail = f"all of {each.source.name}, whose keypoints are not those of the other splits"
            problems.append(Problem("bad_keypoints", str(each.source), str(each.source), detail))
            for instance in (instance for photo in each.photos for instance in photo.instances):
                instance.keypoints = None
    return layout


def _number_classes(files: Sequence[Annotations], used: set[str]) -> dict[Any, str]:
    """Return the class names by id: the declared classes in their order, and then the others sorted by name.

    Each name appears once. The files' own ids are kept if all classes have distinct ones.
    """
    ids: dict[str, Any] = {}
    for annotations in files:
        for key, name in annotations.classes.items():
            ids.setdefault(name, key)
    ids |= dict.fromkeys(sorted(used - set(ids), key=_natural_order))
    if None in ids.values() or len(set(ids.values())) < len(ids):
        return dict(enumerate(ids, 1))
    return {key: name for name, key in ids.items()}


def _natural_order(name: str) -> tuple[list[Any], str]:
    """Return a key that sorts "2" before "10", so that classes named 1 to n get those ids."""
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _doubtful_classes(root: Path, datasets: Mapping[str, Dataset]) -> list[Problem]:
    used = {
        split: {x.label for info in each.image_info for x in info["photo"].instances}
        for split, each in datasets.items()
    }
    names = sorted(set().union(*used.values()))
    spellings = Counter(name.casefold() for name in names)
    doubts = [("unlearnable", name) for name in names if name not in used.get("train", names)]
    doubts += [("letter_case", name) for name in names if spellings[name.casefold()] > 1]
    return [Problem(kind, str(root), str(root), name) for kind, name in doubts]


def choose_split(splits: Mapping[str, Dataset], split: str | None) -> Dataset:
    """Return the dataset that `load` gives for `split`, from the result of `load_splits`."""
    if split is None or split == UNSPLIT:
        return _joined(*splits.values())
    name, training = split_named(split), _training_split(splits)
    # A user's own Datasets may depend on their image ids, so they cannot be joined to search for copies.
    is_given = name == "test" or has_validation(splits)
    if name and name in splits and is_given and not all(map(draws_on_demand, splits.values())):
        return splits[name]
    if name in ("train", "val") and training:
        pool = pooled(splits)
        sides = sides_of(splits, pool)
        if name == "val" and not sides.val:
            raise ValueError(sides.obstacle)
        for note in sides.notes:
            warnings.warn(note, stacklevel=3)
        return with_images(pool, [pool.image_info[x] for x in (sides.val if name == "val" else sides.train)])
    if name is None or name not in splits:
        raise ValueError(f"There is no split {split!r}. The data has {', '.join(splits)}. Leave it out for all images.")
    return _fit_for_scoring(splits[name], training if len(splits) > 1 else None)


def held_out(splits: Mapping[str, Dataset]) -> Dataset:
    """Return the images to score on: all of a dataset that is only a validation or a test set, and otherwise "val"."""
    name, first = next(iter(splits.items()))
    if len(splits) == 1 and (name in ("val", "test") or getattr(first, "is_held_out", False)):
        return _fit_for_scoring(first, None)
    return choose_split(splits, "val")


def pooled(splits: Mapping[str, Dataset]) -> Dataset:
    """Return the images that can train or validate, with the data's own validation images last."""
    if (training := _training_split(splits)) is None:
        raise ValueError(f"There is no split 'train'. The data has {', '.join(splits)}. Add training images.")
    return _joined(training, splits["val"]) if has_validation(splits) else training


def sides_of(splits: Mapping[str, Dataset], pool: Dataset, keep_all: bool = False) -> TrainValSplit:
    """Return which images of `pool`, which is `pooled(splits)`, train and which validate.

    `divide` explains `keep_all`.
    """
    if not has_validation(splits):
        return divide(pool, keep_all)
    return keep_apart(pool, pool.num_images - splits["val"].num_images, keep_all)


def has_validation(splits: Mapping[str, Dataset]) -> bool:
    return len(splits) > 1 and "val" in splits


def _training_split(splits: Mapping[str, Dataset]) -> Dataset | None:
    """Return the split to train on. Data of a single split trains, whatever that split is called."""
    return next(iter(splits.values())) if len(splits) == 1 else splits.get("train") or splits.get(UNSPLIT)


def _joined(*datasets: Dataset) -> Dataset:
    return with_images(datasets[0], [info for dataset in datasets for info in dataset.image_info])


def _fit_for_scoring(dataset: Dataset, training: Dataset | None) -> Dataset:
    """Leave out the images that a model labelled, and the copies of training images."""
    infos = dataset.image_info
    predicted = unchanged_predictions(dataset, range(len(infos)))
    if infos and len(predicted) == len(infos):
        raise ValueError(NO_TRUTH.format(len(predicted)))
    leaked = leaks(_joined(dataset, training), range(len(infos)))[0] - predicted if training else set()
    if infos and len(leaked | predicted) == len(infos):
        raise ValueError(
            f"All the images to score, such as {infos[min(leaked)]['path']}, are copies of training images. "
            "Put other photos there, or choose the split val."
        )
    reasons = {"hold a model's outlines that nobody has changed": predicted, "are copies of training images": leaked}
    for reason, ids in reasons.items():
        if names := [str(infos[image_id]["id"]) for image_id in sorted(ids)]:
            warnings.warn(f"{len(names)} image(s) {reason}, and are left out: {some(names)}", stacklevel=4)
    kept = [info for image_id, info in enumerate(infos) if image_id not in leaked and image_id not in predicted]
    return dataset if len(kept) == len(infos) else with_images(dataset, kept)
