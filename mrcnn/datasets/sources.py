"""Reading each dataset that the user names, and merging several."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mrcnn.datasets import discovery, sanitizing, unlabelled
from mrcnn.datasets.file_search import fold, split_named
from mrcnn.datasets.formats.base import FORMATS, Priority
from mrcnn.datasets.problems import refuse, some
from mrcnn.datasets.records import Annotations, Instance, Options, Photo, argument
from mrcnn.io.archives import is_archive

UNSPLIT = "all"
_SPLITS = ("train", UNSPLIT, "val", "test")
_HELD_OUT = re.compile(r"\b(h[eo]ld ?out|eval|evaluation)$")
# These words say nothing of what a dataset shows, as in test_images/ and valid/labels/.
_PLAIN_WORDS = re.compile(r"(data)?(sets?)?|splits?|images?|imgs?|photos|labels?|masks?|annotations?|jsons?|coco|yolo")
_PARTS_OF_A_DATASET = ("annotations", "annotation", "images", "json", "jsons", "labels", "masks")


@dataclasses.dataclass
class SourceDataset:
    """One of the datasets that the user named. `root` is its `path`, or the folder into which that was unpacked."""

    path: Path
    root: Path
    splits: dict[str, list[Annotations]]
    # For each photo that lost objects, by `id(photo)`, this has the original positions of the kept objects, from 1.
    places: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def files(self) -> list[Annotations]:
        return [annotations for files in self.splits.values() for annotations in files]

    @property
    def instances(self) -> list[Instance]:
        return [instance for each in self.files for photo in each.photos for instance in photo.instances]


def read_source(path: Path, options: Options, strict: bool) -> SourceDataset:
    """Read one dataset, find its photos, and label each instance with its class's name, or None if it has none."""
    if not path.exists():
        raise FileNotFoundError(f"There is no {path}. Pass a dataset's folder or its annotation file.")
    root, found = discovery.read_path(path, options)
    malformed = [x.detail for _, each in found for x in each.problems if x.kind == "malformed"]
    if malformed and (strict or not any(each.photos for _, each in found)):
        raise ValueError(malformed[0] + (f" `mrcnn check` lists {len(malformed) - 1} more." * bool(malformed[1:])))
    splits = {name: [each for split, each in found if (split or UNSPLIT) == name] for name in _SPLITS}
    source = SourceDataset(path, root, {name: files for name, files in splits.items() if files})
    if (files := source.files)[0].format == "caffe":
        return source
    for split, own in source.splits.items():
        for annotations in own:
            listed = {id(photo): tuple(photo.instances) for photo in annotations.photos}
            sanitizing.sanitize(annotations, split, root, options.stack, beside=None if root == path else path.parent)
            for photo in (x for x in annotations.photos if len(x.instances) < len(listed.get(id(x), ()))):
                kept = set(map(id, photo.instances))
                source.places[id(photo)] = [n for n, each in enumerate(listed[id(photo)], 1) if id(each) in kept]
    sanitizing.report_unlisted(files)
    unlabelled.resolve(source.splits, options)
    if strict or not any(annotations.photos for annotations in files):
        refuse(problem for annotations in files for problem in annotations.problems)
    sanitizing.report_unused_splits(root, files)
    _split_by_photo_folders(source)
    files = source.files
    if not any(annotations.photos for annotations in files):
        raise _no_images(files)
    for name, format in {each.name: each for each in FORMATS}.items():
        if own := [annotations for annotations in files if annotations.format == name]:
            format(root, root, options).name_classes(own)
    for annotations in files:
        sanitizing.report_duplicates(annotations)
    return source


def _split_by_photo_folders(source: SourceDataset) -> None:
    """Divide annotations that name no split by the folders of their photos, such as train/ and val/.

    This applies only to a tool's own format, whose labels may all lie together.
    """
    common = {each.name for each in FORMATS if each.priority == Priority.COMMON}
    if list(source.splits) != [UNSPLIT] or any(each.format in common for each in source.files):
        return
    splits = defaultdict[str, list[Annotations]](list)
    for each in source.files:
        photos = defaultdict[str, list[Photo]](list)
        for photo in each.photos:
            folders = os.path.relpath(os.path.dirname(str(photo.path)), each.image_folder).split(os.sep)
            photos[next(filter(None, map(split_named, folders)), UNSPLIT)].append(photo)
        for place, (split, own) in enumerate((photos or {UNSPLIT: []}).items()):
            splits[split].append(dataclasses.replace(each, photos=own, problems=[] if place else each.problems))
    if len(splits) > 1 and UNSPLIT not in splits:
        source.splits = {name: splits[name] for name in _SPLITS if name in splits}


def _no_images(files: Sequence[Annotations]) -> Exception:
    problems = [problem for annotations in files for problem in annotations.problems]
    if stacks := [problem.detail for problem in problems if problem.kind == "whole_stack"]:
        return ValueError(
            f"The images of {files[0].source} are stacks, and its labels name no plane: {some(stacks)}. "
            "Give a stack of masks for each, or project each stack to one image. "
            f'If the planes are really channels, set {argument("stack")} to "channels".'
        )
    lost = [
        problem.detail.rstrip(".") for problem in problems if problem.kind in ("missing", "unreadable", "size_mismatch")
    ]
    return FileNotFoundError(
        f"None of the images that {files[0].source} lists is readable in {files[0].image_folder}: "
        f"{some(lost) or 'it lists none'}. Copy them there."
        + f" If the masks' names have an ending of their own, give it as {argument('masks')}."
        * (files[0].format == "labels")
    )


def class_named_after(root: Path) -> str:
    """Return the class name for data that names none: the nearest folder not called train, annotations or the like."""
    folders = [root, *root.parents] if root.is_dir() else root.parents
    names = (x.name for x in folders if not split_named(x.name) and fold(x.name) != "annotations")
    return next(names, "") or "object"


def name_unnamed_classes(sources: Sequence[SourceDataset]) -> None:
    """Give a class to the objects that have none.

    If a dataset names no class at all and the other datasets have exactly one, it takes that class. Otherwise the class
    is named after a folder.
    """
    objects = [(source, source.instances) for source in sources]
    unnamed = [(source, own, len(every)) for source, every in objects if (own := [x for x in every if not x.label])]
    names = {x.label for _, every in objects for x in every if x.label} if unnamed else set()
    for source, instances, total in unnamed:
        if len(names) == 1 and len(instances) == total:
            (name,) = names
        else:
            name = class_named_after((source if names else unnamed[0][0]).root)
        for instance in instances:
            instance.label = name
        if len(sources) > 1:
            source.files[0].report("assumed", source.path, f"its objects have no class, and were taken for {name!r}")


def report_unused_options(sources: Sequence[SourceDataset], options: Options) -> None:
    formats = {annotations.format for source in sources for annotations in source.files}
    used = {"stack", "unlabelled"}.union(*(each.options_used for each in FORMATS if each.name in formats))
    for name, value in dataclasses.asdict(options).items():
        if value is not None and name not in used:
            sources[0].files[0].report("unused_option", sources[0].path, argument(name))


def merge(sources: Sequence[SourceDataset]) -> tuple[dict[str, list[Photo]], list[SourceDataset]]:
    """Return the photos of each split, and the merged datasets from which validation images must still be held out."""
    each = [{name: [x for file in files for x in file.photos] for name, files in s.splits.items()} for s in sources]
    each = [{name: photos for name, photos in splits.items() if photos} for splits in each]
    if len(sources) == 1:
        if "train" in each[0] and (unused := each[0].get(UNSPLIT)):
            sources[0].files[0].report("no_split", sources[0].path, some([photo.title for photo in unused]))
        return each[0], []
    for source, splits in zip(sources, each, strict=True):
        # A path may name its split, as in `mrcnn train data/train data/val`.
        if list(splits) == [UNSPLIT] and (name := split_called(source.path)):
            splits[name] = splits.pop(UNSPLIT)
    merged = defaultdict[str, list[Photo]](list)
    for splits in each:
        for name, photos in splits.items():
            merged["train" if name == UNSPLIT else name] += photos
    undivided = [source for source, splits in zip(sources, each, strict=True) if "val" not in splits]
    is_divided = "train" not in merged or any(list(splits) == ["val"] for splits in each)
    return {name: merged[name] for name in _SPLITS if name in merged}, [] if is_divided else undivided


def split_called(path: Path, loosely: bool = False) -> str | None:
    """Return the split that a dataset's path names, as val2017/, test_set.zip and valid/labels/all.json do.

    A name such as cells_test, holdout or eval need not mean a test set, so it counts only if `loosely` is set.
    """
    for place, each in enumerate((path, *path.parents)[:3]):
        name = each.name.partition(".")[0] if each.is_file() else each.name
        words = re.findall(r"[^\W\d_]+", fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
        telling = [word for word in words if not _PLAIN_WORDS.fullmatch(word)]
        split = split_named(name)
        if split and split_named(telling[-1]) and (len(telling) == 1 or split != "test" or loosely):
            return split
        if loosely and not split and _HELD_OUT.search(" ".join(telling)):
            return "test"
        is_annotation_file = place == 0 and each.is_file() and not is_archive(each)
        if not (is_annotation_file or fold(name) in _PARTS_OF_A_DATASET):
            break
    return None
