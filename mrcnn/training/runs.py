"""The names of run folders and checkpoints: <model_dir>/<name><YYYYMMDD>T<HHMM>/mask_rcnn_<name>_<epoch>.h5."""

import errno
import re
from pathlib import Path

from mrcnn.config import Config

_STAMP = r"\d{8}T\d{4}"
_CHECKPOINT = re.compile(rf"(?:^|[/\\])[^/\\]*({_STAMP})[/\\]mask_rcnn_[^/\\]*?_?(\d{{4,}})\.h5$")


def run_name(config: Config) -> str:
    return (config.NAME or "model").lower()


def parse_checkpoint_path(path: str) -> tuple[str, int] | None:
    """Return the time stamp and the epoch of a checkpoint in a run folder, or None for any other path."""
    match = _CHECKPOINT.search(path)
    return (match[1], int(match[2])) if match else None


def run_folders(model_dir: Path, name: str) -> list[Path]:
    """List the folders of the runs called `name`, oldest first."""
    pattern = re.compile(re.escape(name) + _STAMP)
    return sorted(path for path in model_dir.glob("*") if pattern.fullmatch(path.name) and path.is_dir())


def checkpoints(folder: Path, name: str) -> list[tuple[int, Path]]:
    """List the epoch and the path of each checkpoint of the run in `folder`, oldest first."""
    pattern = re.compile(rf"mask_rcnn_{re.escape(name)}_(\d+)\.h5")
    return sorted((int(match[1]), path) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))


def last_checkpoint(model_dir: str, name: str) -> str:
    """Return the last checkpoint of the newest run called `name` that has any."""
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
