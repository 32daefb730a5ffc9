"""The hidden list of the files that one command has written to a folder.

Each command has a manifest of its own, `.written-by-mrcnn-<command>`, so one command never replaces another's results.
A manifest has a line of JSON for each file. The line is added before the file appears, so a run that is killed leaves
no file unlisted.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mrcnn.files import atomic_path

MANIFEST_PREFIX = ".written-by-mrcnn-"


class Entry(NamedTuple):
    """A file as a command wrote it.

    Attributes:
        name: its path from the manifest's folder, with forward slashes.
        size, sha256: None where the content is not known, as for a table that is still growing.
        source: what it was made from, for a command that replaces only its results from the same source.
    """

    name: str
    size: int | None = None
    sha256: str | None = None
    source: str | None = None

    def may_describe(self, file: Path) -> bool:
        """Whether `file` is there and has this size. That is quick to find out, and enough for a reader."""
        with contextlib.suppress(OSError):
            return not file.is_symlink() and file.is_file() and self.size in (None, file.stat().st_size)
        return False

    def describes(self, file: Path) -> bool:
        """Whether nobody has changed `file` since it was written."""
        return self.may_describe(file) and (self.sha256 is None or self.sha256 == digest(file))


def digest(file: Path) -> str:
    sha256 = hashlib.sha256()
    with open(file, "rb") as stream:
        while block := stream.read(2**20):
            sha256.update(block)
    return sha256.hexdigest()


def entry_for(name: str, file: Path, source: str | None = None) -> Entry:
    return Entry(name, file.stat().st_size, digest(file), source)


def manifest_path(folder: str | os.PathLike[str], command: str) -> Path:
    return Path(folder, MANIFEST_PREFIX + command)


def read_manifest(path: Path) -> list[Entry]:
    """The entries, oldest first. A damaged line is passed over, so that its file counts as somebody else's."""
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):
            if isinstance((entry := Entry(**json.loads(line))).name, str):
                entries.append(entry)
    return entries


def add_to_manifest(path: Path, entry: Entry) -> None:
    with open(path, "a") as file:
        file.write(_line(entry))


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text("".join(map(_line, entries)))


def _line(entry: Entry) -> str:
    return json.dumps({key: value for key, value in entry._asdict().items() if value is not None}) + "\n"
