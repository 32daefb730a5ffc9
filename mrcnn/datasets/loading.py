"""From a path to prepared datasets, whose class ids agree."""

import contextlib
import copy
import gc
import hashlib
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mrcnn.datasets import layout, vetting
from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.caffe import CaffeDataset
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.formats import mask_images, via
from mrcnn.datasets.photos import contents, fold, split_named
from mrcnn.datasets.problems import Problem, some, summarise
from mrcnn.datasets.records import Annotations
from mrcnn.keypoint_layout import KeypointLayout

FilePath = str | os.PathLike[str]

UNSPLIT = "all"
_VALIDATION_SHARE = 0.2
_FORMATS = "COCO, VIA, LabelMe, YOLO, Pascal VOC, images/ beside masks/, or a Caffe database"


def load(
    path: FilePath, split: str | None = None, *, class_attribute: str | None = None, label_values: str | None = None
) -> Dataset:
    """Return the prepared dataset in a folder or an annotation file, whose format is recognised.

    Whatever is left out or in doubt is named in a warning, and listed in the result's `problems`.

    Args:
        split: "train", "val", "test", or None for all the images. Without a validation split, a fifth of the training
            images are held out as one, the same on every run. Every split has the same classes and class ids.
        class_attribute: for VIA, the region attribute that holds the class, or "" for a single class.
        label_values: for label images, whether their values stand for "objects" or "classes".

    Raises:
        OSError: there are no annotations at `path`, or none of their images.
        ValueError: the annotations are malformed or ambiguous, or there is no such split.
    """
    splits = load_splits(path, class_attribute=class_attribute, label_values=label_values)
    return choose_split(splits, split)


def load_splits(
    path: FilePath,
    *,
    class_attribute: str | None = None,
    label_values: str | None = None,
    warn: bool = True,
    strict: bool = True,
) -> dict[str, Dataset]:
    """`load` for each split that the data itself has, in one reading. Images of no split are under "all".

    Without `warn`, problems are only listed. Without `strict`, so are malformed annotations, as far as others load.
    """
    root = Path(os.path.abspath(os.path.expanduser(path)))
    if not root.exists():
        raise FileNotFoundError(f"There is no {root}. Pass a dataset's folder or its annotation file.")
    if label_values not in (None, *mask_images.LABEL_VALUES):
        raise ValueError(f"label_values: expected one of {mask_images.LABEL_VALUES}, received {label_values!r}.")
    with _collector_paused():
        found = layout.read_path(root)
        if not found:
            held = f" It holds {some([x.name for x in contents(root)]) or 'nothing'}." if root.is_dir() else ""
            raise FileNotFoundError(f"Found no annotations in {root}.{held} Expected {_FORMATS}.")
        malformed = [x.detail for _, each in found for x in each.problems if x.kind == "malformed"]
        if malformed and (strict or not any(each.photos for _, each in found)):
            raise ValueError(malformed[0] + (f" `mrcnn check` lists {len(malformed) - 1} more." * bool(malformed[1:])))
        if label_images := [annotations for _, annotations in found if annotations.format == "labels"]:
            mask_images.interpret(label_images, label_values)
        by_split: dict[str, list[Annotations]] = defaultdict(list)
        for split, annotations in sorted(found, key=lambda each: ("train", None, "val", "test").index(each[0])):
            by_split[split or UNSPLIT].append(annotations)
        if any(annotations.format == "caffe" for _, annotations in found):
            return {split: CaffeDataset(*(x.source for x in files)) for split, files in by_split.items()}
        datasets, problems = _assemble(root, by_split, class_attribute)
    for line in summarise(problems) if warn else ():
        warnings.warn(line, stacklevel=3)
    return datasets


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
    root: Path, by_split: Mapping[str, Sequence[Annotations]], class_attribute: str | None
) -> tuple[dict[str, Dataset], list[Problem]]:
    files = [annotations for split in by_split.values() for annotations in split]
    for split, own in by_split.items():
        for annotations in own:
            vetting.vet(annotations, split, root)
    vetting.report_unlisted(files)
    problems = [problem for annotations in files for problem in annotations.problems]
    photos = {split: [photo for each in own for photo in each.photos] for split, own in by_split.items()}
    if not any(photos.values()):
        lost = [problem.detail for problem in problems if problem.kind in ("missing", "unreadable")]
        raise FileNotFoundError(
            f"None of the images that {files[0].source} lists is readable in {files[0].image_folder}: "
            f"{some(lost) or 'it lists none'}. Copy them there."
        )
    if via_files := [annotations for annotations in files if annotations.format == "via"]:
        via.name_classes(root, via_files, class_attribute)
    only_class, used = _name_for(root), {}
    for split, own_photos in photos.items():
        instances = [instance for photo in own_photos for instance in photo.instances]
        for instance in instances:
            instance.label = instance.label or only_class
        if own_photos:
            used[split] = {instance.label for instance in instances}
    classes = _number_classes(files, set().union(*used.values())) or {1: only_class}
    problems += _doubtful_classes(root, used)
    datasets = {split: AnnotatedDataset(files[0].format, classes, own) for split, own in photos.items() if own}
    keypoint_layout = _common_layout(files, problems)
    for dataset in datasets.values():
        dataset.problems, dataset.keypoint_layout = problems, keypoint_layout
        dataset.boxes_alone = all(annotations.boxes_alone for annotations in files)
    return dict(datasets), problems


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


def _name_for(root: Path) -> str:
    """What to call the class where the data names none: its folder, or the one above train/ and the like."""
    folders = [root, *root.parents] if root.is_dir() else root.parents
    names = (x.name for x in folders if not split_named(x.name) and fold(x.name) != "annotations")
    return next(names, "") or "object"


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
    """By a hash of the names, so that neither their order nor where the data lies changes the result."""
    infos = dataset.image_info
    if len(infos) < 2:
        raise ValueError(f"One image, {infos[0]['path']}, cannot be divided for training and validation. Add more.")
    names = [fold(str(info["id"]).replace("\\", "/").rpartition("/")[2]) for info in infos]
    ranks = sorted(range(len(infos)), key=lambda index: hashlib.sha256(names[index].encode(errors="replace")).digest())
    held_out = set(ranks[: max(round(len(infos) * _VALIDATION_SHARE), 1)])
    parts = ([info for index, info in enumerate(infos) if (index in held_out) == wanted] for wanted in (False, True))
    return with_images(dataset, next(parts)), with_images(dataset, next(parts))


def with_images(dataset: Dataset, image_info: list[dict[str, Any]]) -> Dataset:
    """A prepared copy of `dataset` with these images."""
    result = copy.copy(dataset)
    result.class_info, result.image_info = list(dataset.class_info), image_info
    result.prepare()
    return result
