"""Unpacking a downloaded zip or tar file, once, into the user's cache."""

import contextlib
import functools
import hashlib
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import filelock
import platformdirs

from mrcnn.io import limits
from mrcnn.io.files import atomic_folder
from mrcnn.io.text import decode

_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz)$", re.IGNORECASE)
_NAMES_ARE_UTF8 = 0x800  # This is a bit in the flags of a zip's entry.
# zipfile raises a RuntimeError for a password, and for a compression method that it lacks.
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, UnicodeError)


class Member(NamedTuple):
    """A plain file in an archive. `name` has forward slashes, and `size` is in bytes when unpacked."""

    name: str
    size: int
    version: float  # This is a checksum or a time, and changes with the content.
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name)) and path.is_file()


def unpacked(archive: Path) -> Path:
    """Return a folder that holds the archive's files. The folder is kept, so a resumed run finds the same paths."""
    with members_of(archive) as members:
        contents = hashlib.sha256(repr([member[:3] for member in members]).encode()).hexdigest()[:24]
        home = platformdirs.user_cache_path("mask-rcnn") / "unpacked" / contents
        home.mkdir(parents=True, exist_ok=True)
        folder = home / (_SUFFIX.sub("", archive.name).lstrip(".") or "dataset")
        with filelock.FileLock(home / ".lock"):
            if not folder.exists():
                if (needed := sum(member.size for member in members)) > shutil.disk_usage(home).free:
                    raise OSError(f"its {needed:,} bytes do not fit in {home}")
                with atomic_folder(folder) as scratch:
                    for member in members:
                        _write(member, scratch / member.name)
    return folder


def _write(member: Member, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if source := member.open():
        with source, open(file, "xb") as target:
            shutil.copyfileobj(source, target)


@contextlib.contextmanager
def members_of(archive: Path) -> Iterator[list[Member]]:
    """Yield the archive's files. Exceeding a limit raises a ValueError, as does damage found while they are read."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield _within_limits(archive, _zipped_files(zipped))
        else:
            with tarfile.open(archive) as tar:
                yield _within_limits(archive, _tarred_files(tar))
    except (*DAMAGE, OSError) as error:
        raise ValueError(
            f"Cannot unpack {archive}: {str(error)[:300]}. Download it again, or unpack it and pass the folder."
        ) from None


def _zipped_files(zipped: zipfile.ZipFile) -> Iterator[Member]:
    # macOS and Windows write names in their own encodings without saying so, and zipfile reads those as cp437.
    unmarked = {x: x.filename.encode("cp437") for x in zipped.infolist() if not x.flag_bits & _NAMES_ARE_UTF8}
    encoding = decode(b"\n".join(unmarked.values()))[1]
    for entry in zipped.infolist():
        name = unmarked[entry].decode(encoding, "replace") if entry in unmarked else entry.filename
        if not name.endswith(("/", "\\")):
            yield Member(name.replace("\\", "/"), entry.file_size, entry.CRC, functools.partial(zipped.open, entry))


def _tarred_files(tar: tarfile.TarFile) -> Iterator[Member]:
    for entry in tar:
        if entry.isfile():
            yield Member(entry.name, entry.size, entry.mtime, functools.partial(tar.extractfile, entry))
        elif not entry.isdir():
            raise tarfile.TarError(f"{entry.name} is a link or a device")


def _within_limits(archive: Path, members: Iterator[Member]) -> list[Member]:
    grown = max(limits.UNPACKED_BYTES_AT_ANY_RATIO, limits.MOST_UNPACKED_RATIO * os.path.getsize(archive))
    most, total, kept = min(grown, limits.MOST_UNPACKED_BYTES), 0, list[Member]()
    for member in members:
        parts = member.name.split("/")
        if ".." in parts or not parts[0] or os.path.splitdrive(member.name)[0] or "\0" in member.name:
            raise OSError(f"the path {member.name!r} leads out of its folder")
        if len(parts) > limits.DEEPEST_PATH:
            raise OSError(f"it has a path of more than the limit of {limits.DEEPEST_PATH} folders")
        if (total := total + member.size) > most:
            raise OSError(f"it unpacks to more than {most:,} bytes, the limit for an archive of its size")
        if len(kept) == limits.MOST_ARCHIVED_FILES:
            raise OSError(f"it holds more than the limit of {limits.MOST_ARCHIVED_FILES:,} files")
        kept.append(member)
    return kept
