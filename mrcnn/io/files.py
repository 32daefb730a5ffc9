"""Writing files and folders atomically, and keeping two processes from writing the same ones."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

PARTIAL_PREFIX = ".partial-"
_LOCK = "lock"
# Lustre without its flock option, NFS without its lock service, and some FUSE mounts give these errors.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends without an error.

    Readers see the old file or the whole new one. The scratch file keeps the suffix, since some writers choose a
    format by it. The scratch file is hidden, so a search for `mask_rcnn*` never finds it.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        flush_to_disk(scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Do for a folder what `atomic_path` does for a file.

    An old folder is moved aside first, so for a moment `path` does not exist.
    """
    target = Path(os.path.realpath(path))
    key = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    busy = RuntimeError(f"Another run is writing {path}. Wait for it, or name another folder.")
    with scratch_folder(target.parent, key, busy) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        try:
            yield new
            for name in filter(Path.is_file, new.rglob("*")):
                flush_to_disk(name)
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextlib.contextmanager
def file_lock(path: Path, busy: Exception, wait_seconds: float = 0) -> Iterator[bool]:
    """Hold the operating system's lock on `path`, which ends with this process however that ends.

    It raises `busy` if another process holds the lock for longer than `wait_seconds`. It yields False on a file system
    that has no locks.
    """
    # filelock's fallback is a marker file, which would outlive a job that is killed and requeued on another machine.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise busy from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextlib.contextmanager
def scratch_folder(parent: Path, key: str, busy: Exception, wait_seconds: float = 0) -> Iterator[Path]:
    """Yield an empty hidden folder in `parent`, which only one process at a time can have under this `key`.

    The folder is deleted when the block ends. Scratch folders that killed processes left in `parent` are deleted first.
    """
    for lock in list(parent.glob(f"{PARTIAL_PREFIX}*/{_LOCK}")):
        with contextlib.suppress(OSError), file_lock(lock, BlockingIOError()) as is_abandoned:
            if is_abandoned:
                _remove_scratch(lock.parent)
    folder = parent / f"{PARTIAL_PREFIX}{key}"
    with file_lock(folder / _LOCK, busy, wait_seconds):
        try:
            _empty(folder)
            yield folder
        finally:
            _remove_scratch(folder)


def _empty(scratch: Path) -> None:
    for entry in scratch.glob("*"):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != _LOCK:
            entry.unlink(missing_ok=True)


def _remove_scratch(scratch: Path) -> None:
    """The lock goes last, because another process may take the folder as soon as the lock is gone."""
    with contextlib.suppress(OSError):  # Windows removes no open file.
        _empty(scratch)
        (scratch / _LOCK).unlink(missing_ok=True)
        scratch.rmdir()


def flush_to_disk(path: Path) -> None:
    """Flush a file before it is renamed, or a power cut could leave the name on data that never reached the disk."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def write_json(path: str | os.PathLike[str], value: object) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")
