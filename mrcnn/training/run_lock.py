"""Choosing a run's folder, and keeping other processes out of it."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from mrcnn.io.files import file_lock
from mrcnn.training import runs
from mrcnn.training.run_record import RECORD_FILE, RunRecord, write_record

LOCK_FILE = ".lock"
_SECONDS_TO_CHOOSE = 60


class RunInUseError(RuntimeError):
    """Another process is writing to the run."""


@contextlib.contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Hold the operating system's lock on `folder`, which ends with this process however that ends."""
    busy = f"Another process is training in {folder}. Wait for it or stop it. For a second run, choose another --out."
    with file_lock(folder / LOCK_FILE, RunInUseError(busy), wait_seconds) as is_locked:
        if not is_locked:
            warnings.warn("The file system has no locks. See to it that only one process resumes a run.", stacklevel=1)
        yield


def _latest_run(out: Path, name: str) -> Path | None:
    """The run that resuming means. It is never an earlier one just because the latest has no checkpoint."""
    can_resume, unrecorded = None, None
    for folder in runs.run_folders(out, name):
        if (folder / RECORD_FILE).exists() or runs.checkpoints(folder, name):
            can_resume, unrecorded = folder, None
        elif (folder / runs.HISTORY_FILE).exists():
            unrecorded = folder
    if can_resume and unrecorded:
        raise FileNotFoundError(
            f"The latest run, {unrecorded}, has neither a checkpoint nor a {RECORD_FILE}. Leave --resume out to start "
            f"anew, or delete that folder to continue {can_resume.name}."
        )
    return can_resume


@contextlib.contextmanager
def own_run_folder(out: Path, name: str, resume: bool, record: RunRecord) -> Iterator[tuple[Path, bool]]:
    """Lock the latest run called `name` if there is one to `resume`, or else a new one with `record`.

    Yields the folder, and whether it is new. A new one is removed if an error comes before training begins, so that
    a mistyped command does not hide the run before it.
    """
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Otherwise two processes that resume in an empty folder would each start a run.
        with locked(out, _SECONDS_TO_CHOOSE):
            found = _latest_run(out, name) if resume else None
            folder = found or runs.claim_latest_folder(out, name)
            stack.enter_context(locked(folder))
            if not found:
                write_record(folder, record)
        try:
            yield folder, not found
        except Exception:
            if not found and not (folder / runs.HISTORY_FILE).exists():
                stack.close()
                shutil.rmtree(folder, ignore_errors=True)
            raise
