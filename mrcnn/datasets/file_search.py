"""Find files and folders by names that were written on another computer.

The names of the files that `mrcnn detect` writes, and recognising its COCO file.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

from mrcnn.datasets.records import as_text
from mrcnn.io import limits
from mrcnn.io.outputs.manifest import is_written_dataset, results_in
from mrcnn.io.text import read_text

COCO_FILE, CSV_FILE, COUNTS_FILE = "detections.json", "detections.csv", "counts.csv"
LABEL_NEXT_FILE, TRACKS_FILE, TRACK_COUNTS_FILE = "label_next.csv", "tracks.csv", "track_counts.csv"
INCOMPLETE_FILE, DRAWN_FOLDER, FRAMES_FOLDER = "INCOMPLETE.txt", "drawn", "frames"
# The COCO file's description begins with this.
DESCRIPTION = "Predictions of a model, by mask-rcnn"


def is_predictions(file: Path) -> bool:
    """Whether it is the COCO file of `mrcnn detect`, under its own name."""
    with contextlib.suppress(OSError):
        if file.name == COCO_FILE and file.is_file():
            with open(file, "rb") as stream:
                return DESCRIPTION.encode() in stream.read(256)
    return False


def holds_predictions(folder: Path | str) -> bool:
    return is_predictions(Path(folder, COCO_FILE))


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MASK_FOLDERS = ("masks", "labels", "annotations", "instances")
# Label Studio puts one before the name of each file that is uploaded or exported.
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}(-|__)")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def split_named(name: str) -> str | None:
    """ "train", "val" or "test", if a name such as "instances_val2017" has the word for exactly one."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _results(folder: Path | str, names: Iterable[str]) -> set[str]:
    """The paths from `folder` of our own results. A model's detections count even if they have been edited."""
    listing = set(names)
    has_detections = COCO_FILE in listing and holds_predictions(folder)
    return results_in(Path(folder), listing) | ({COCO_FILE} if has_detections else set())


def names_in(folder: Path | str) -> list[str]:
    """The names in a folder, without hidden files and our own results."""
    results = _results(folder, names := os.listdir(folder))
    return [name for name in sorted(names) if not _is_hidden(name) and name not in results]


def contents(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


_answers = contextvars.ContextVar[dict[Hashable, object] | None]("answers", default=None)


def remembered(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For what looks at the disk, and may be asked once for each of a dataset's files. See `listings_remembered`."""

    def remembering(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if (answers := _answers.get()) is None:
            return function(*arguments, **keywords)
        if (key := (function, arguments, tuple(keywords.items()))) not in answers:
            answers[key] = function(*arguments, **keywords)
        return cast(_Result, answers[key])

    return remembering


@contextlib.contextmanager
def listings_remembered() -> Iterator[None]:
    """Around the reading of a dataset. Elsewhere, `remembered` functions look at the disk each time."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


@remembered
def _folded_names(folder: Path) -> dict[str, str]:
    return {fold(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds, in any letter case."""
    present = _folded_names(folder)
    return next((folder / present[fold(name)] for name in names if fold(name) in present), None)


def subfolders(folder: Path) -> list[Path]:
    """The visible subfolders, without those whose images are all our own results."""
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries}
    results = _results(folder, is_folder)
    ours = {name.partition("/")[0] for name in results}
    for name in [name for name in ours if is_folder.get(name)]:
        if any(x.relative_to(folder).as_posix() not in results for x in files_under(folder / name, *IMAGE_SUFFIXES)):
            ours.remove(name)
    names = sorted(name for name in is_folder if is_folder[name] and not _is_hidden(name) and name not in ours)
    return [folder / name for name in names if not is_export_of_results(folder, name)]


def is_export_of_results(folder: Path | str, name: str) -> bool:
    """For what `mrcnn detect --format` wrote, which is no part of a dataset that the results lie in."""
    return is_written_dataset(Path(folder, name)) and holds_predictions(folder)


def exports_of_results_under(folder: Path) -> list[Path]:
    below = (Path(parent, x) for parent, folders, names in os.walk(folder) if COCO_FILE in names for x in folders)
    return sorted(each for each in below if is_export_of_results(each.parent, each.name))


def by_split(files: Iterable[Path], folder: Path) -> dict[str | None, list[Path]]:
    """By the name of the subfolder of `folder` in which they lie."""
    groups, depth = defaultdict(list), len(folder.parts)
    for file in files:
        first, *below = file.parts[depth:]
        groups[split_named(first) if below else None].append(file)
    return groups


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _walk(folder: Path, frames: bool = False) -> Iterator[tuple[str, str]]:
    """(folder, name) of every file. Links are followed, each once.

    Our own results are left out, except with `frames` the frames that `mrcnn detect` saved.
    """
    seen, results = set(), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        own = (x for x in _results(parent, names) if not (frames and x.startswith(f"{FRAMES_FOLDER}/")))
        results.update(os.path.join(parent, *name.split("/")) for name in own)
        folders[:] = sorted(x for x in folders if not _is_hidden(x))
        if COCO_FILE in names:
            folders[:] = [x for x in folders if not is_export_of_results(parent, x)]
        for name in sorted(names):
            if not (_is_hidden(name) or (results and os.path.join(parent, name) in results)):
                yield parent, name


def files_under(folder: Path, *suffixes: str, frames: bool = False) -> list[Path]:
    return [Path(*entry) for entry in _walk(folder, frames) if os.path.splitext(entry[1])[1].lower() in suffixes]


@remembered
def holds_images(folder: Path) -> bool:
    return any(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for _, name in _walk(folder))


def holds_only_results(folder: Path) -> bool:
    return not any(_walk(folder)) and any(_results(parent, names) for parent, _, names in os.walk(folder))


def names_listed_in(*folders: Path, numbered: bool = True) -> list[str]:
    """The lines of the first classes.txt or the like in these folders. If `numbered`, labels refer to their places."""
    files = (child(folder, "classes.txt", "labels.txt", "class_names.txt", "obj.names") for folder in folders)
    if (file := next(filter(None, files), None)) is None:
        return []
    lines = [as_text(line) for line in read_text(file).splitlines()]
    filled = [number for number, line in enumerate(lines, 1) if line]
    steps = [later - earlier for earlier, later in itertools.pairwise(filled)]
    # A blank line after every name comes from converting line ends twice.
    double_spaced = len(steps) > 1 and set(steps) == {2}
    if numbered and max(steps, default=1) > 1 and not double_spaced:
        blank = next(number + 1 for number, step in zip(filled, steps, strict=False) if step > 1)
        raise ValueError(
            f"{file}: line {blank} is blank, so the numbers of the classes after it are unclear. "
            "Delete the line, or give that class a name."
        )
    return [line for line in lines if line]


class PhotoFolder:
    """The files under a folder, except those paths in `without`. `frames` adds those that `mrcnn detect` saved."""

    def __init__(self, folder: Path, frames: bool = False, without: Collection[str] = ()) -> None:
        self._folder = folder
        # By every ending of the path, so that thousands of namesakes in their own folders cost no more than others.
        self._by_ending: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._by_stem: dict[str, list[tuple[str, str]]] = defaultdict(list)
        entries = [entry for entry in _walk(folder, frames) if not without or os.path.join(*entry) not in without]
        below = {parent: Path(parent).relative_to(folder).parts for parent in {parent for parent, _ in entries}}
        photo_folders = {parent for parent, name in entries if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES}
        self._folder_names = {fold(below[parent][-1]) for parent in photo_folders if below[parent]}
        self._splits = {parent: set(map(split_named, below[parent])) - {None} for parent in photo_folders}
        self._all_splits = set[str | None]().union(*self._splits.values())
        for entry in entries:
            for ending in _endings([*below[entry[0]], entry[1]]):
                self._by_ending[ending].append(entry)
                stem, suffix = os.path.splitext(ending)
                if suffix in IMAGE_SUFFIXES:
                    for each in {stem, stem.removesuffix(".ome")}:
                        self._by_stem[each].append(entry)

    def find(self, written: str, split: str | None = None) -> Path | None:
        """Return the file meant, allowing for another folder, backslashes, case, Unicode form, %20 and no suffix.

        Among files of one name, it is the one whose path ends most like `written`, then the one in `split`'s folder.
        """
        if exact := self._exactly(written):
            return exact
        *folders, name = written.strip().replace("\\", "/").split("/")[-limits.DEEPEST_PATH :]
        unquoted = urllib.parse.unquote(name)
        for each in dict.fromkeys((name, unquoted, _UPLOAD_PREFIX.sub("", unquoted))):
            for index in (self._by_ending, self._by_stem):
                if fold(each) in index:
                    return self._choose(index, [*folders, each], split, written)
        return None

    def _exactly(self, written: str) -> Path | None:
        """The one file whose real name has the spaces or the backslashes that `find` would tidy away."""
        if written == written.strip() and "\\" not in written:
            return None
        entries = self._by_ending.get(fold(written), ())
        return Path(*entries[0]) if len(entries) == 1 else None

    def _choose(
        self, index: dict[str, list[tuple[str, str]]], parts: list[str], split: str | None, written: str
    ) -> Path | None:
        # Where the photo's own folder is here, a namesake in another is not the photo.
        if len(parts) > 1 and fold(parts[-2]) in self._folder_names:
            entries = next((index[ending] for ending in _endings(parts)[:-1] if ending in index), [])
        else:
            entries = index[fold(parts[-1])]
            if split in self._all_splits:
                entries = [entry for entry in entries if split in (self._splits.get(entry[0]) or {split})]
        files = [Path(*entry) for entry in entries]
        if len(files) < 2:
            return files[0] if files else None
        if (exact := self._folder.joinpath(*parts)) in files:
            return exact
        files = [Path(*entry) for entry in entries if split in self._splits.get(entry[0], ())] or files
        if len(files) > 1:
            raise ValueError(
                f"{written!r} could be {' or '.join(map(str, files[:3]))}. "
                f"Remove the spare, or give its exact path from {self._folder} in the annotations."
            )
        return files[0]


def _endings(parts: list[str]) -> list[str]:
    """The longest first."""
    return [fold("/".join(parts[start:])) for start in range(len(parts))]
