"""Atomic file writing."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends without an error.

    Readers see the old file or the whole new one. The scratch file keeps the suffix, for writers that
    choose a format by it, and is hidden, so that a scan for `mask_rcnn*` never meets one.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        _flush_to_disk(scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """`atomic_path` for a folder. An old one is moved aside first, so for a moment there is none."""
    target = Path(os.path.realpath(path))
    scratch, old = (target.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}") for _ in range(2))
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for name in filter(Path.is_file, scratch.rglob("*")):
            _flush_to_disk(name)
        if target.exists():
            target.rename(old)
        scratch.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for folder in (scratch, old):
            shutil.rmtree(folder, ignore_errors=True)


def _flush_to_disk(path: Path) -> None:
    """Without this, a power cut can leave the new name pointing at data that never reached the disk."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def write_json(path: str | os.PathLike[str], value: object) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n")
