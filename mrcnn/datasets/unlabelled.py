"""Photos that may not be labelled yet. Learning their objects as background would cost most of a model's recall.

An empty label file says that a photo holds no object. A photo without a label file says nothing, and neither does a
photo that a tool lists as soon as it is added to a project.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mrcnn.datasets.file_search import IMAGE_SUFFIXES
from mrcnn.datasets.formats.pairing import core_of, mask_word_in, stem_of
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Listing, Options, Photo, argument
from mrcnn.io.images import read_header
from mrcnn.io.outputs.manifest import is_as_written
from mrcnn.io.stacks import describe_stack

# Ultralytics advises up to a tenth of background images, which need no label file there.
_MOST_WITHOUT_A_FILE = 0.1
_MOST_WITHOUT_OBJECTS = 0.5
_FEWEST_TO_STOP = 3
_FEWEST_AT_THE_END = 5
_LAST_WORD = re.compile(r"[-_. ]+[^\W\d_]+$")
_CHOICE = (
    f'Set {argument("unlabelled")} to "skip" if they are not labelled yet, or to "background" if they hold no object'
)
_PhotosByFile = list[tuple[Annotations, list[Photo]]]


def resolve(splits: Mapping[str, Sequence[Annotations]], options: Options) -> None:
    """Keep or leave out a dataset's unlabelled photos, as `options` say. Call this after `sanitizing.report_unlisted`.

    Without the option, a few photos that have no label file are left out, and many are a problem that stops `load`.
    """
    files = [annotations for own in splits.values() for annotations in own]
    unlisted_photos = _take_unlisted_photos(files)
    if options.unlabelled == "background":
        for annotations, photos in unlisted_photos:
            annotations.photos += [plane for photo in photos for plane in _measured(photo, annotations, options.stack)]
        return
    without_file = [
        (each, [x for x in each.photos if not x.has_label_file] + photos) for each, photos in unlisted_photos
    ]
    without_objects = [(each, _perhaps_unopened(each)) for each in files if each.listing == Listing.PROJECT]
    for annotations, photos in without_file:
        _leave_out(annotations, photos, "skipped" if options.unlabelled else "unlabelled")
    if any(photo.instances for annotations in files for photo in annotations.photos):
        for annotations in files:
            _leave_out(annotations, _marked_without_outlines(annotations), "no_outlines")
    if options.unlabelled == "skip":
        for annotations, photos in without_objects:
            _leave_out(annotations, photos, "skipped")
        return
    # A test split often comes without labels, and nothing is learned from it.
    labelled = {split for split, own in splits.items() if any(each.photos for each in own)}
    spared = splits.get("test", ()) if labelled and "test" not in labelled else ()
    _judge_missing_files([(each, photos) for each, photos in without_file if not any(each is x for x in spared)])
    _judge_empty_entries(without_objects)


def _take_unlisted_photos(files: Sequence[Annotations]) -> _PhotosByFile:
    """Turn the reports of unlisted images into photos, for the formats that have one label file for each photo."""
    taken = {stem_of(photo.path) for each in files for photo in each.photos if photo.path}
    mask_words = {None, *map(mask_word_in, taken)}  # The photos may be of face masks or of labels.
    stems = taken | {stem_of(Path(x.file)) for each in files for x in each.problems if x.kind == "unlisted"}
    originals = set(map(core_of, stems)) - {""}
    # A photo whose label file cannot be read has labels all the same.
    faults = (x for each in files for x in each.problems if x.kind in ("malformed", "unreadable"))
    damaged = {core_of(stem_of(Path(problem.file))) for problem in faults}

    def is_photo(path: Path) -> bool:
        """Return False for a picture derived from a photo, as a_flows.tif, a_outlines.png and a.jpg are from a.tif."""
        stem = stem_of(path)
        shorter = _LAST_WORD.sub("", stem)
        names = {core_of(shorter), core_of(_LAST_WORD.sub("", shorter))} - {core_of(stem)}
        is_derived = stem in taken or mask_word_in(stem) not in mask_words or originals & names
        return path.suffix.lower() in IMAGE_SUFFIXES and not is_derived and core_of(stem) not in damaged

    unlisted_photos: _PhotosByFile = []
    for each in (each for each in files if each.listing == Listing.FILE_EACH):
        # The user who names one photo's label file means that photo alone.
        unlisted = (x.file for x in each.problems if x.kind == "unlisted" and each.source.is_dir())
        paths = {file: path for file in unlisted if (path := Path(file)).is_file() and is_photo(path)}
        each.problems = [x for x in each.problems if x.kind != "unlisted" or x.file not in paths]
        has_folders = any("/" in photo.name for photo in each.photos)
        names = (os.path.relpath(x, each.image_folder) if has_folders else x.name for x in paths.values())
        photos = [Photo(name.replace(os.sep, "/"), [], path=x) for name, x in zip(names, paths.values(), strict=True)]
        unlisted_photos.append((each, photos))
    return unlisted_photos


def _measured(photo: Photo, annotations: Annotations, stack: str | None) -> list[Photo]:
    """Return the photo with its size, or one Photo for each plane of a stack.

    The list is empty if it cannot be read.
    """
    path, stack = Path(str(photo.path)), stack or next((x.stack for x in annotations.photos[:1]), None)
    try:
        layout, size = describe_stack(path, stack), read_header(path, stack)[:2]
    except OSError as error:
        annotations.report("unreadable", path, str(error))
        return []
    pages = range(layout.images) if layout and layout.images > 1 else [None]
    return [Photo(photo.name, [], size, path, size_verified=True, page=page, stack=stack) for page in pages]


def _perhaps_unopened(annotations: Annotations) -> list[Photo]:
    """Return the photos without any mark. Even a point or a tag shows that someone has opened a photo."""
    if annotations.source.is_file() and is_as_written(annotations.source):
        return []
    marked = {problem.file for problem in annotations.problems}
    return [x for x in annotations.photos if not x.instances and marked.isdisjoint((x.name, str(x.path)))]


def _marked_without_outlines(annotations: Annotations) -> list[Photo]:
    """Return the photos whose objects are all points or lines. They are not empty, but give nothing to learn."""
    marked = {problem.file for problem in annotations.problems if problem.kind == "no_area"}
    return [x for x in annotations.photos if marked and not (x.instances or x.left_out) and str(x.path) in marked]


def _leave_out(annotations: Annotations, photos: Sequence[Photo], kind: str) -> None:
    left_out = set(map(id, photos))
    annotations.photos = [photo for photo in annotations.photos if id(photo) not in left_out]
    for photo in photos:
        annotations.report(kind, photo.path, photo.title)


def _judge_missing_files(candidates: _PhotosByFile) -> None:
    """Report an error if too many photos have no label file. Those photos have already been left out."""
    names = [photo.title for _, photos in candidates for photo in photos]
    total = len(names) + sum(len(annotations.photos) for annotations, _ in candidates)
    if names and (len(names) == total or len(names) >= _FEWEST_TO_STOP) and len(names) > _MOST_WITHOUT_A_FILE * total:
        first = next(annotations for annotations, photos in candidates if photos)
        for annotations, _ in candidates:
            annotations.problems = [
                x._replace(kind="skipped") if x.kind == "unlabelled" else x for x in annotations.problems
            ]
        detail = f"{len(names)} of {total} photos have no label file ({some(names, 3)}). {_CHOICE}."
        first.report("many_unlabelled", first.source, detail)


def _judge_empty_entries(candidates: _PhotosByFile) -> None:
    names = [photo.title for _, photos in candidates for photo in photos]
    total = sum(len(annotations.photos) for annotations, _ in candidates)
    if len(names) < _FEWEST_TO_STOP or len(names) <= _MOST_WITHOUT_A_FILE * total:
        return
    first, count = next(annotations for annotations, photos in candidates if photos), f"{len(names)} of {total} photos"
    detail = f"{count} have no objects, and the tool does not record whether they were opened ({some(names, 3)})"
    # People label in order, so the photos that they have not reached lie together at the end.
    at_the_end = sum(_count_at_the_end(*each) for each in candidates)
    has_stopped = at_the_end >= _FEWEST_AT_THE_END and at_the_end > _MOST_WITHOUT_A_FILE * total
    if has_stopped or len(names) > _MOST_WITHOUT_OBJECTS * total:
        first.report("many_unlabelled", first.source, f"{detail}. {_CHOICE}.")
    else:
        first.report("assumed", first.source, f"{detail}. They count as background. {_CHOICE}")


def _count_at_the_end(annotations: Annotations, photos: Sequence[Photo]) -> int:
    empty = set(map(id, photos))
    return next((count for count, x in enumerate(reversed(annotations.photos)) if id(x) not in empty), len(photos))
