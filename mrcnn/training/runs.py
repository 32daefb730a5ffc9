"""Run folders: <model_dir>/<name><YYYYMMDD>T<HHMM>/mask_rcnn_<name>_<epoch>.h5."""

import contextlib
import datetime
import errno
import re
from pathlib import Path

from mrcnn.config import Config
from mrcnn.io.files import PARTIAL_PREFIX

_STAMP = r"\d{8}T\d{4}"
HISTORY_FILE, BEST_FILE = "history.json", "best.h5"
_CLAIM = ".claimed"
_CHECKPOINT = re.compile(rf"(?:^|[/\\])[^/\\]*({_STAMP})[/\\]mask_rcnn_[^/\\]*?_?(\d{{4,}})\.h5$")


def run_name(config: Config) -> str:
    return (config.NAME or "model").lower()


def parse_checkpoint_path(path: str) -> tuple[str, int] | None:
    """(time stamp, epoch) of a checkpoint in a run folder; None for any other path."""
    match = _CHECKPOINT.search(path)
    return (match[1], int(match[2])) if match else None


def _is_taken(folder: Path) -> bool:
    return (folder / _CLAIM).exists() or any(folder.glob("mask_rcnn*"))


def new_stamp(model_dir: str, name: str) -> str:
    """The time now, or the first later minute whose folder belongs to no other run."""
    moment = datetime.datetime.now()
    while _is_taken(Path(model_dir, f"{name}{moment:%Y%m%dT%H%M}")):
        moment += datetime.timedelta(minutes=1)
    return f"{moment:%Y%m%dT%H%M}"


def claim_stamp(model_dir: str, name: str, stamp: str) -> str:
    """Make the folder of a new run: that of `stamp`, unless another run has started in it meanwhile."""
    while True:
        folder = Path(model_dir, name + stamp)
        folder.mkdir(parents=True, exist_ok=True)
        # A file, not the folder itself, since scripts make the folder before training to put their own logs there.
        with contextlib.suppress(FileExistsError):
            if not _is_taken(folder):
                (folder / _CLAIM).touch(exist_ok=False)
                return stamp
        stamp = new_stamp(model_dir, name)


def run_folders(model_dir: Path, name: str) -> list[Path]:
    """The folders of the runs called `name`, oldest first."""
    pattern = re.compile(re.escape(name) + _STAMP)
    return sorted(path for path in model_dir.glob("*") if pattern.fullmatch(path.name) and path.is_dir())


def claim_latest_folder(model_dir: Path, name: str) -> Path:
    """Make a new run's folder, which sorts after all others even if a clock or a time zone has changed."""
    moments = [datetime.datetime.now()]
    for folder in run_folders(model_dir, name):
        with contextlib.suppress(ValueError):
            stamped = datetime.datetime.strptime(folder.name[len(name) :], "%Y%m%dT%H%M")
            moments.append(stamped + datetime.timedelta(minutes=1))
    return model_dir / (name + claim_stamp(str(model_dir), name, f"{max(moments):%Y%m%dT%H%M}"))


def checkpoints(folder: Path, name: str) -> list[tuple[int, Path]]:
    """(epoch, path) of the run's checkpoints in `folder`, oldest first."""
    pattern = re.compile(rf"mask_rcnn_{re.escape(name)}_(\d+)\.h5")
    return sorted((int(match[1]), path) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))


def last_checkpoint(model_dir: str, name: str) -> str:
    """The highest epoch of the newest run called `name` that has a checkpoint."""
    folders = [path for path in Path(model_dir).glob("*") if path.is_dir() and path.name.startswith(name)]
    stamped = [folder for folder in folders if re.fullmatch(_STAMP, folder.name[len(name) :])]
    # A renamed folder comes last, and counts only if its files name this run.
    for folder in sorted(folders, key=lambda path: (path in stamped, path.name), reverse=True):
        found = [path for _, path in checkpoints(folder, name)]
        if found := found or (sorted(folder.glob("mask_rcnn*.h5")) if folder in stamped else []):
            return str(found[-1])
    raise FileNotFoundError(
        errno.ENOENT,
        f"No checkpoint of a run named {name!r} under {model_dir}. Check model_dir and Config.NAME, or train first.",
    )


def prune(folder: str, name: str, epoch: int, keep: int) -> None:
    """Of the checkpoints up to `epoch`, delete all but the last `keep`."""
    for path in [path for number, path in checkpoints(Path(folder), name) if number <= epoch][:-keep]:
        path.unlink(missing_ok=True)


def remove_partial_files(folder: str) -> None:
    """Delete what a killed run was in the middle of writing."""
    for path in Path(folder).glob(PARTIAL_PREFIX + "*"):
        with contextlib.suppress(OSError):
            path.unlink()
