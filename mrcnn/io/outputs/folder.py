"""The folder that a command writes to."""

import contextlib
import itertools
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from mrcnn.io.files import atomic_folder, flush_to_disk, scratch_folder
from mrcnn.io.outputs.manifest import Entry, add_to_manifest, entry_for, manifest_path, write_manifest, written_files

FilePath = str | os.PathLike[str]
# File managers leave these in a folder that was only looked at.
_FILE_MANAGER_FILES = (".DS_Store", "Thumbs.db", "desktop.ini")
_NAMES_SHOWN = 5
SECONDS_TO_WAIT = 60  # This is long enough for another process to write a few files and release the folder.


class OutputFolder:
    """A folder in which `command` replaces or deletes only the files that it wrote and that nobody has changed.

    The methods that check can be called at any time. The methods that write must be called inside `claimed`.

        with OutputFolder("results", "evaluate").claimed() as out, out.writing("metrics.json") as path:
            path.write_text("{}")

    Args:
        fix: what the user can do about a file that is in the way, besides moving that file.
    """

    _scratch: Path

    def __init__(self, path: FilePath, command: str, fix: str = "choose another --out") -> None:
        self.path, self.command, self._fix = Path(path).expanduser(), command, fix
        self._manifest, self._is_ours = manifest_path(self.path, command), not os.path.lexists(self.path)
        if not self._is_ours and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, and a folder is needed. Move it away, or {fix}.")
        self._read()

    @classmethod
    def new(cls, parent: Path, name: str, command: str) -> "OutputFolder":
        """Make a folder called `name` in `parent`, with a number if that is taken. Each caller gets its own."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := parent / (f"{name}-{number}" if number > 1 else name)).mkdir()
                break
        folder = cls(path, command)
        folder._is_ours = True
        return folder

    def _read(self) -> None:
        self._written = written_files(self.path)
        self._entries = defaultdict[str, list[Entry]](list)
        for entry in self._written.get(self.command, ()):
            self._entries[entry.name].append(entry)

    @contextlib.contextmanager
    def claimed(self, wait_seconds: float = 0) -> Iterator["OutputFolder"]:
        """Keep other runs of this command out of the folder. A new folder that stays empty is removed again."""
        busy = RuntimeError(f"Another run is writing its results to {self.path}. Wait for it, or {self._fix}.")
        try:
            with scratch_folder(self.path, self.command, busy, wait_seconds) as self._scratch:
                self._read()
                self._tidy_manifest()
                try:
                    yield self
                finally:
                    with contextlib.suppress(OSError):  # The untidy manifest is right too.
                        self._tidy_manifest()
        finally:
            if self._is_ours:
                with contextlib.suppress(OSError):
                    self.path.rmdir()

    def _tidy_manifest(self) -> None:
        """Drop the entries of files that are gone, and those of earlier versions of a file."""
        present = (name for name in sorted(self._entries) if os.path.lexists(self.path / name))
        if entries := [self._present_entry(name) for name in present]:
            write_manifest(self._manifest, entries)
        else:
            self._manifest.unlink(missing_ok=True)

    def _present_entry(self, name: str) -> Entry:
        """Return the entry that matches the file. A run that was killed may have listed a version it never wrote."""
        entries = self._entries[name]
        matching = (entry for entry in reversed(entries) if len(entries) > 1 and entry.describes(self.path / name))
        return next(matching, entries[-1])

    # Checking

    def is_free(self, name: str) -> bool:
        """Whether writing `name` would destroy nothing but an unchanged result of this command."""
        file = self.path / name
        return not os.path.lexists(file) or any(entry.describes(file) for entry in self._entries.get(name, ()))

    def names(self, pattern: str) -> list[str]:
        """List the files and links in the folder that match a glob pattern."""
        files = (
            x
            for x in self.path.glob(pattern)
            if x.name not in _FILE_MANAGER_FILES and (x.is_symlink() or not x.is_dir())
        )
        return sorted(file.relative_to(self.path).as_posix() for file in files)

    def check(self, names: Iterable[str]) -> None:
        """Raise a FileExistsError unless all of `names` are free. Call it before the long part of a job."""
        if not (taken := [name for name in names if not self.is_free(name)]):
            return
        writers = [command for command, entries in self._written.items() if any(x.name == taken[0] for x in entries)]
        if taken[0] in self._entries:
            cause = f"has been changed since mrcnn {self.command} wrote it, and may hold corrections"
        elif writers:
            cause = f"is a result of mrcnn {writers[0]}"
        else:
            cause = f"was not written by mrcnn {self.command}"
        others = ", ".join(taken[1:_NAMES_SHOWN]) + (
            f" and {len(taken) - _NAMES_SHOWN} more" if taken[_NAMES_SHOWN:] else ""
        )
        raise FileExistsError(
            f"{self.path / taken[0]} {cause}, so it is not replaced.{others and f' The same holds for {others}.'} "
            f"Move {'them' if others else 'it'} away, or {self._fix}."
        )

    def check_whole(self, source: str | None = None) -> None:
        """Raise unless `replacing` may replace the whole folder with one that is made from `source`."""
        if Path.cwd().is_relative_to(self.path.resolve()):
            raise ValueError(f"{self.path} is the current folder, or holds it, and would be replaced. Name a new one.")
        self._read()
        self.check(name for name in self.names("**/*") if name != self._manifest.name)
        present = (entries[-1] for name, entries in self._entries.items() if (self.path / name).exists())
        if other := next((entry.source for entry in present if entry.source not in (None, source)), None):
            raise FileExistsError(
                f"{self.path} was written from other data ({other}), and may be its only copy, so it is not replaced. "
                f"Delete it, or {self._fix}."
            )

    # Writing

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a scratch path, which atomically becomes the file `name` if the block ends without an error."""
        self.check([name])
        scratch, target = self._scratch / f"{uuid.uuid4().hex}{Path(name).suffix}", self.path / name
        try:
            yield scratch
            flush_to_disk(scratch)
            self.check([name])  # Somebody may have saved the file meanwhile.
            self._list(entry := entry_for(name, scratch))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch, target)  # A subfolder may be a link to another disk.
            self._entries[name] = [entry]
        finally:
            scratch.unlink(missing_ok=True)

    def mark_as_growing(self, name: str) -> None:
        """Declare that a written file will be appended to. From now on it counts as unchanged, whatever it holds."""
        self.check([name])
        self._list(Entry(name))

    def copy(self, file: Path, name: str) -> None:
        with self.writing(name) as scratch:
            shutil.copyfile(file, scratch)

    def remove(self, name: str) -> None:
        """Delete an earlier result, unless somebody has changed it."""
        if name in self._entries and self.is_free(name):
            (self.path / name).unlink(missing_ok=True)

    def _list(self, entry: Entry) -> None:
        add_to_manifest(self._manifest, entry)
        self._entries[entry.name].append(entry)

    @contextlib.contextmanager
    def replacing(self, source: str | None = None) -> Iterator[Path]:
        """Yield a scratch folder, which atomically takes this folder's place if the block ends without an error.

        This method is called without `claimed`. An earlier result from another `source` is not replaced.
        """
        self.check_whole(source)
        with atomic_folder(self.path) as scratch:
            yield scratch
            files = (file for file in sorted(scratch.rglob("*")) if file.is_file())
            entries = [entry_for(file.relative_to(scratch).as_posix(), file, source) for file in files]
            write_manifest(manifest_path(scratch, self.command), entries)
            self.check_whole(source)  # Somebody may have saved a file there meanwhile.


def check_file(path: FilePath, command: str) -> OutputFolder:
    """Raise a FileExistsError unless `command` may write the file `path`. Return the folder that holds the file."""
    path = Path(path).expanduser()
    folder = OutputFolder(path.parent, command, "choose another name")
    if not _is_placeholder(path):
        folder.check([path.name])
    return folder


def _is_placeholder(path: Path) -> bool:
    """`tempfile.mkstemp` and `touch` reserve a name with an empty file."""
    return Entry(path.name, size=0).describes(path)


@contextlib.contextmanager
def output_file(path: FilePath, command: str) -> Iterator[Path]:
    """Do what `OutputFolder.writing` does, for a command whose whole result is the one file `path`."""
    path = Path(path).expanduser()
    with check_file(path, command).claimed(SECONDS_TO_WAIT) as folder:
        if was_reserved := _is_placeholder(path):
            path.unlink()
        try:
            with folder.writing(path.name) as scratch:
                yield scratch
        finally:
            if was_reserved and not path.exists():  # An empty file can mean something, as an empty label file does.
                path.touch()


def copy_latest(folder: OutputFolder, names: Iterable[str]) -> list[str]:
    """Copy results to the parent folder, which shows the latest run. Return the names that could not be replaced."""
    with OutputFolder(folder.path.parent, folder.command).claimed(SECONDS_TO_WAIT) as above:
        taken = []
        for name in names:
            if above.is_free(name):
                above.copy(folder.path / name, name)
            else:
                taken.append(name)
    return taken
