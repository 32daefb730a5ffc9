"""From a path to prepared datasets, whose class ids agree."""

import contextlib
import copy
import gc
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mrcnn.datasets import sources
from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.caffe import CaffeDataset
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.options import Options
from mrcnn.datasets.photos import listings_remembered, split_named
from mrcnn.datasets.predictions import is_table
from mrcnn.datasets.problems import Problem, summarise
from mrcnn.datasets.records import Annotations, Photo
from mrcnn.datasets.sources import UNSPLIT, validation_places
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
        split: "train", "val", "test", or None for all the images. Without a validation split, a fifth of the training
            images are held out as one, the same on every run. Every split has the same classes and class ids.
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
    """`load` for each split that the data itself has, in one reading. Images of no split are under "all".

    Without `warn`, problems are only listed. Without `strict`, so are malformed annotations, as far as others load.
    """
    options, paths = Options(class_attribute, label_values, masks, run_order, stack, unlabelled), as_paths(path)
    with _collector_paused(), listings_remembered():
        read = [sources.read_source(each, options, strict) for each in paths]
        if databases := [source for source in read if source.files[0].format == "caffe"]:
            if len(read) > 1:
                raise ValueError(f"{databases[0].path} is a Caffe database, with no labels to merge. Leave it out.")
            return {split: CaffeDataset(*(x.source for x in files)) for split, files in read[0].splits.items()}
        sources.name_unnamed_classes(read)
        sources.report_unused_options(read, options)
        datasets, problems = _assemble(paths[0], [x for source in read for x in source.files], sources.merge(read))
        _add_origins(datasets, read)
    for line in summarise(problems) if warn else ():
        warnings.warn(line, stacklevel=3)
    return datasets


def as_paths(data: Paths) -> list[Path]:
    """Absolute ones."""
    listed = data if isinstance(data, list | tuple) else [data]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise TypeError(f"Expected a dataset's path or a list of paths, received {data!r:.100}.")
    paths = [Path(os.path.abspath(os.path.expanduser(each))) for each in listed]
    if repeated := [path for path, count in Counter(map(os.path.realpath, paths)).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is given twice. Name each dataset once.")
    return paths


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """With millions of new objects and no garbage, Python's collector would take half of the time."""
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
    used = {split: {x.label for photo in own for x in photo.instances} for split, own in photos.items()}
    classes = _number_classes(files, set().union(*used.values())) or {1: sources.class_named_after(root)}
    problems += _doubtful_classes(root, used)
    datasets = {split: AnnotatedDataset(files[0].format, classes, own) for split, own in photos.items()}
    keypoint_layout = _common_layout(files, problems)
    mask_files = frozenset[str]().union(*(annotations.mask_files for annotations in files))
    for dataset in datasets.values():
        dataset.problems, dataset.keypoint_layout, dataset.mask_files = problems, keypoint_layout, mask_files
        dataset.boxes_alone = all(annotations.boxes_alone for annotations in files)
    return dict(datasets), problems


def _add_origins(datasets: Mapping[str, Dataset], read: Sequence[sources.Source]) -> None:
    """Add to `image_info`, where they apply, "places" as in Source, and "predicted" if a model labelled it."""
    places = {key: own for source in read for key, own in source.places.items()}
    files = (x for source in read for x in source.files if _is_predicted(x))
    predicted = {id(photo) for annotations in files for photo in annotations.photos}
    for info in (info for dataset in datasets.values() if places or predicted for info in dataset.image_info):
        if id(info["photo"]) in places:
            info["places"] = places[id(info["photo"])]
        if id(info["photo"]) in predicted:
            info["predicted"] = True


def _is_predicted(annotations: Annotations) -> bool:
    """A model may have found nothing at all."""
    has_scores = any(each.score is not None for photo in annotations.photos for each in photo.instances)
    return has_scores or is_table(annotations.source.parent, annotations.source.name)


def _common_layout(files: Sequence[Annotations], problems: list[Problem]) -> KeypointLayout | None:
    """That of the first file with keypoints. Another file's other ones are reported, and left out."""
    layout = next(filter(None, (annotations.keypoint_layout for annotations in files)), None)
    for each in files:
        if layout and (own := each.keypoint_layout) and (own.count, own.names) != (layout.count, layout.names):
            detail = f"all of {each.source.name}, whose keypoints are not those of the other splits"
            problems.append(Problem("bad_keypoints", str(each.source), str(each.source), detail))
            for instance in (instance for photo in each.photos for instance in photo.instances):
                instance.keypoints = None
    return layout


def _number_classes(files: Sequence[Annotations], used: set[str]) -> dict[Any, str]:
    """Declared classes in their order, then the others by name. Each name comes once, under its own id if it can."""
    ids: dict[str, Any] = {}
    for annotations in files:
        for key, name in annotations.classes.items():
            ids.setdefault(name, key)
    ids |= dict.fromkeys(sorted(used - set(ids), key=_natural_order))
    if None in ids.values() or len(set(ids.values())) < len(ids):
        return dict(enumerate(ids, 1))
    return {key: name for name, key in ids.items()}


def _natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts "2" before "10", so that classes named 1 to n get those ids."""
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _doubtful_classes(root: Path, used: Mapping[str, set[str]]) -> list[Problem]:
    names = sorted(set().union(*used.values()))
    spellings = Counter(name.casefold() for name in names)
    doubts = [("unlearnable", name) for name in names if name not in used.get("train", names)]
    doubts += [("letter_case", name) for name in names if spellings[name.casefold()] > 1]
    return [Problem(kind, str(root), str(root), name) for kind, name in doubts]


def choose_split(splits: Mapping[str, Dataset], split: str | None) -> Dataset:
    """`load`'s choice among the results of `load_splits`."""
    first = next(iter(splits.values()))
    if split is None or split == UNSPLIT:
        return with_images(first, [info for dataset in splits.values() for info in dataset.image_info])
    name = split_named(split)
    # Data of one split, whatever that is called, has to serve for both.
    training = first if len(splits) == 1 else splits.get("train") or splits.get(UNSPLIT)
    if name in ("train", "val") and training and (len(splits) == 1 or "val" not in splits):
        return _divide(training)[name == "val"]
    if name == "train" and training:
        return training
    if name is None or name not in splits:
        raise ValueError(f"There is no split {split!r}. The data has {', '.join(splits)}. Leave it out for all images.")
    return splits[name]


def held_out(splits: Mapping[str, Dataset]) -> Dataset:
    """The images to score on: all of them if they are only a validation or a test split, and otherwise "val"."""
    only = next(iter(splits)) if len(splits) == 1 else None
    return splits[only] if only and only in ("val", "test") else choose_split(splits, "val")


def _divide(dataset: Dataset) -> tuple[Dataset, Dataset]:
    infos = dataset.image_info
    if len(infos) < 2:
        raise ValueError(f"One image, {infos[0]['path']}, cannot be divided for training and validation. Add more.")
    held_out = validation_places([str(info["id"]) for info in infos])
    parts = ([info for index, info in enumerate(infos) if (index in held_out) == wanted] for wanted in (False, True))
    return with_images(dataset, next(parts)), with_images(dataset, next(parts))


def with_images(dataset: Dataset, image_info: list[dict[str, Any]]) -> Dataset:
    """A prepared copy of `dataset` with these images."""
    result = copy.copy(dataset)
    result.class_info, result.image_info = list(dataset.class_info), image_info
    result.prepare()
    return result
