"""Find the image files that an annotation file names."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from pathlib import Path

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


class PhotoFolder:
    """The files under a folder, found by names that were written on another computer."""

    def __init__(self, folder: Path) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._folder = folder
        for parent, folders, names in os.walk(folder, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                self._by_name[_fold(name)].append(Path(parent, name))

    def find(self, written: str) -> Path | None:
        """Return the file meant, allowing for another folder, backslashes, letter case and Unicode form."""
        parts = written.strip().replace("\\", "/").split("/")
        files = self._by_name.get(_fold(parts[-1]), [])
        if (exact := self._folder.joinpath(*parts)) in files:
            return exact
        if len(files) > 1:
            raise ValueError(
                f"{written!r} could be {' or '.join(map(str, files[:3]))}. "
                f"Remove the spare, or give its exact path from {self._folder} in the annotations."
            )
        return files[0] if files else None

    def images(self) -> list[Path]:
        """Return every file that looks like an image, hidden ones aside."""
        files = (file for same_name in self._by_name.values() for file in same_name)
        return [file for file in files if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
