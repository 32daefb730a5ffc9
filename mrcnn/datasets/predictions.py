"""Telling the results of `mrcnn detect` from the dataset that they may lie in."""

import contextlib
import os
from pathlib import Path

COCO_FILE, CSV_FILE, DRAWN_FOLDER, FRAMES_FOLDER = RESULTS = "detections.json", "detections.csv", "drawn", "frames"
# In the name of each drawing.
DRAWN_MARK = "_detected."
# A file both beside and inside FRAMES_FOLDER: people copy that folder to label it, or put their own in its place.
FRAMES_MARK = ".saved-frames"
# At the start of the COCO file.
DESCRIPTION = "Predictions of a model, by mask-rcnn"


def holds_predictions(folder: Path | str) -> bool:
    path = Path(folder, COCO_FILE)
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                return DESCRIPTION.encode() in file.read(256)
    return False


def is_table(folder: Path | str, name: str) -> bool:
    return name in (COCO_FILE, CSV_FILE) and holds_predictions(folder)


def frames_marks(folder: Path | str) -> tuple[Path, Path]:
    return Path(folder, FRAMES_MARK), Path(folder, FRAMES_FOLDER, FRAMES_MARK)


def is_saved_frames(folder: Path | str, name: str) -> bool:
    return name == FRAMES_FOLDER and all(map(os.path.exists, frames_marks(folder)))


def is_drawing(folder: str, name: str, root: Path) -> bool:
    """For a file found under `root`. A run that was killed leaves drawings and no tables."""
    return DRAWN_MARK in name and DRAWN_FOLDER in Path(os.path.relpath(folder, root)).parts
