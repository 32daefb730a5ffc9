"""Find files and folders by names that were written on another computer."""

from __future__ import annotations

import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from mrcnn.datasets.predictions import holds_predictions, is_drawing, is_saved_frames, is_table
from mrcnn.datasets.records import as_text
from mrcnn.datasets.text import read_text

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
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


def names_in(folder: Path | str) -> list[str]:
    return [name for name in sorted(os.listdir(folder)) if not _is_hidden(name)]


def contents(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that `folder` holds, in any letter case."""
    present = {fold(name): name for name in os.listdir(folder)} if folder.is_dir() else {}
    return next((folder / present[fold(name)] for name in names if fold(name) in present), None)


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _walk(folder: Path, frames: bool = False) -> Iterator[tuple[str, str]]:
    """(folder, name) of every file. Links are followed, each once.

    The results of `mrcnn detect` are left out, except with `frames` the folder of those that it saved.
    """
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not _is_hidden(x) and (frames or not is_saved_frames(parent, x)))
        for name in sorted(names):
            if not (_is_hidden(name) or is_table(parent, name) or is_drawing(parent, name, folder)):
                yield parent, name


def files_under(folder: Path, *suffixes: str, frames: bool = False) -> list[Path]:
    return [Path(*entry) for entry in _walk(folder, frames) if os.path.splitext(entry[1])[1].lower() in suffixes]


def holds_images(folder: Path) -> bool:
    return any(os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES for _, name in _walk(folder))


def holds_only_results(folder: Path) -> bool:
    return not any(_walk(folder)) and any(holds_predictions(parent) for parent, _, _ in os.walk(folder))


def names_listed_in(*folders: Path) -> list[str]:
    """The lines of the first classes.txt or the like in these folders."""
    files = (child(folder, "classes.txt", "labels.txt", "class_names.txt", "obj.names") for folder in folders)
    file = next(filter(None, files), None)
    return [as_text(line) for line in read_text(file).splitlines() if line.strip()] if file else []


class PhotoFolder:
    """The files under a folder. `frames` adds those that `mrcnn detect` saved."""

    def __init__(self, folder: Path, frames: bool = False) -> None:
        self._folder = folder
        self._by_name: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._by_stem: dict[str, list[tuple[str, str]]] = defaultdict(list)
        entries = list(_walk(folder, frames))
        photo_folders = {parent for parent, name in entries if os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES}
        below = {parent: Path(parent).relative_to(folder).parts for parent in photo_folders}
        self._folder_names = {fold(parts[-1]) for parts in below.values() if parts}
        self._splits = {parent: set(map(split_named, parts)) - {None} for parent, parts in below.items()}
        self._all_splits = set[str | None]().union(*self._splits.values())
        for entry in entries:
            name = fold(entry[1])
            self._by_name[name].append(entry)
            stem, suffix = os.path.splitext(name)
            if suffix in IMAGE_SUFFIXES:
                self._by_stem[stem].append(entry)

    def find(self, written: str, split: str | None = None) -> Path | None:
        """Return the file meant, allowing for another folder, backslashes, case, Unicode form, %20 and no suffix.

        Among files of one name, it is the one whose path ends most like `written`, then the one in `split`'s folder.
        """
        parts = written.strip().replace("\\", "/").split("/")
        name = fold(parts[-1])
        entries = self._by_name.get(name) or self._by_name.get(fold(urllib.parse.unquote(parts[-1])))
        entries = entries or self._by_stem.get(name) or []
        # Where the photo's own folder is here, a namesake in another is not the photo.
        if len(parts) > 1 and fold(parts[-2]) in self._folder_names:
            entries = [entry for entry in entries if fold(os.path.basename(entry[0])) == fold(parts[-2])]
        elif split in self._all_splits:
            entries = [entry for entry in entries if split in (self._splits.get(entry[0]) or {split})]
        files = [Path(*entry) for entry in entries]
        if len(files) < 2:
            return files[0] if files else None
        if (exact := self._folder.joinpath(*parts)) in files:
            return exact

        def likeness(file: Path) -> tuple[int, bool]:
            own = file.relative_to(self._folder).parts
            differs = [fold(a) != fold(b) for a, b in zip(reversed(own), reversed(parts), strict=False)]
            in_split = split is not None and split in map(split_named, own[:-1])
            return [*differs, True].index(True), in_split

        best = max(map(likeness, files))
        if len(files := [file for file in files if likeness(file) == best]) > 1:
            raise ValueError(
                f"{written!r} could be {' or '.join(map(str, files[:3]))}. "
                f"Remove the spare, or give its exact path from {self._folder} in the annotations."
            )
        return files[0]
