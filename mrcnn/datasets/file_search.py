"""Finding a dataset's files by names that were written on another computer.

Searches pass over hidden files and over the results of `mrcnn detect`, so the names of those results are defined here.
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
# The description in the COCO file of `mrcnn detect` begins with this text.
PREDICTIONS_DESCRIPTION = "Predictions of a model, by mask-rcnn"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
MASK_FOLDERS = ("masks", "labels", "annotations", "instances")
# Label Studio puts such a prefix before the name of each file that is uploaded or exported.
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}(-|__)")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "minival"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_answers = contextvars.ContextVar[dict[Hashable, object] | None]("answers", default=None)


def is_predictions(file: Path) -> bool:
    """Return whether `file` is the COCO file that `mrcnn detect` wrote, and still has that file's name."""
    with contextlib.suppress(OSError):
        if file.name == COCO_FILE and file.is_file():
            with open(file, "rb") as stream:
                return PREDICTIONS_DESCRIPTION.encode() in stream.read(256)
    return False


def holds_predictions(folder: Path | str) -> bool:
    return is_predictions(Path(folder, COCO_FILE))


def fold(name: str) -> str:
    """Return `name` in a form that compares equal across letter cases and Unicode forms."""
    return unicodedata.normalize("NFC", name).casefold()


def split_named(name: str) -> str | None:
    """Return "train", "val" or "test" if a name such as "instances_val2017" mentions exactly one split."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _results(folder: Path | str, names: Iterable[str]) -> set[str]:
    """Return the paths, relative to `folder`, of the files that we wrote. Detections count even if they were edited."""
    listing = set(names)
    has_detections = COCO_FILE in listing and holds_predictions(folder)
    return results_in(Path(folder), listing) | ({COCO_FILE} if has_detections else set())


def names_in(folder: Path | str) -> list[str]:
    """Return the sorted names in a folder, without hidden files and our own results."""
    results = _results(folder, names := os.listdir(folder))
    return [name for name in sorted(names) if not _is_hidden(name) and name not in results]


def contents(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


def cached_while_loading(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache the results of a function that reads the disk, for as long as `caching_listings` is active.

    Readers may ask the same question once for each of a dataset's files.
    """

    def cached(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if (answers := _answers.get()) is None:
            return function(*arguments, **keywords)
        if (key := (function, arguments, tuple(keywords.items()))) not in answers:
            answers[key] = function(*arguments, **keywords)
        return cast(_Result, answers[key])

    return cached


@contextlib.contextmanager
def caching_listings() -> Iterator[None]:
    """Turn on the cache of `cached_while_loading` while a dataset is read, and drop the cache afterwards."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


@cached_while_loading
def _folded_names(folder: Path) -> dict[str, str]:
    return {fold(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}


def child(folder: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` that `folder` holds, in any letter case."""
    present = _folded_names(folder)
    return next((folder / present[fold(name)] for name in names if fold(name) in present), None)


def subfolders(folder: Path) -> list[Path]:
    """Return the visible subfolders, without those whose images are all our own results."""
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
    """Return whether `mrcnn detect --format` wrote the subfolder `name`. It is no part of a dataset around it."""
    return is_written_dataset(Path(folder, name)) and holds_predictions(folder)


def exports_of_results_under(folder: Path) -> list[Path]:
    below = (Path(parent, x) for parent, folders, names in os.walk(folder) if COCO_FILE in names for x in folders)
    return sorted(each for each in below if is_export_of_results(each.parent, each.name))


def by_split(files: Iterable[Path], folder: Path) -> dict[str | None, list[Path]]:
    """Group files by the split that their subfolder of `folder` names. The key is None where it names no split."""
    groups, depth = defaultdict(list), len(folder.parts)
    for file in files:
        first, *below = file.parts[depth:]
        groups[split_named(first) if below else None].append(file)
    return groups


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _walk(folder: Path, frames: bool = False) -> Iterator[tuple[str, str]]:
    """Yield (folder, name) for every file under `folder`. Each link is followed once.

    Our own results are left out. With `frames`, the video frames that `mrcnn detect` saved are included.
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


@cached_while_loading
def holds_images(folder: Path) -> bool:
    return any(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for _, name in _walk(folder))


def holds_only_results(folder: Path) -> bool:
    return not any(_walk(folder)) and any(_results(parent, names) for parent, _, names in os.walk(folder))


def names_listed_in(*folders: Path, numbered: bool = True) -> list[str]:
    """Return the class names in the first classes.txt, or similar file, in these folders.

    With `numbered`, labels refer to classes by line, so a blank line between the names is an error.
    """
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
    """An index of the files under a folder, for finding the photos that annotations name.

    The paths in `without` are left out. With `frames`, the video frames that `mrcnn detect` saved are included.
    """

    def __init__(self, folder: Path, frames: bool = False, without: Collection[str] = ()) -> None:
        self._folder = folder
        # Each file is indexed under every ending of its path, so thousands of files of one name are still found
        # quickly.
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
        """Return the file that the path `written` means, or None.

        The path may differ in its folder, slashes, letter case, Unicode form and %20 escapes, and may lack its suffix.
        Among files of one name, the one whose path ends most like `written` wins, and then the one in `split`'s folder.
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
        """Return the one file whose real name has the outer spaces or the backslashes that `find` would remove."""
        if written == written.strip() and "\\" not in written:
            return None
        entries = self._by_ending.get(fold(written), ())
        return Path(*entries[0]) if len(entries) == 1 else None

    def _choose(
        self, index: dict[str, list[tuple[str, str]]], parts: list[str], split: str | None, written: str
    ) -> Path | None:
        # If the folder that the annotations name exists here, a file of that name in another folder is not the photo.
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
    """Return "a/b/c", "b/c" and "c" for the path a/b/c, each passed through `fold`."""
    return [fold("/".join(parts[start:])) for start in range(len(parts))]
