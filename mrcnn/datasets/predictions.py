"""The names of the files that `mrcnn detect` writes, and recognising its COCO file."""

import contextlib
from pathlib import Path

COCO_FILE, CSV_FILE, COUNTS_FILE = "detections.json", "detections.csv", "counts.csv"
LABEL_NEXT_FILE, TRACKS_FILE, TRACK_COUNTS_FILE = "label_next.csv", "tracks.csv", "track_counts.csv"
INCOMPLETE_FILE, DRAWN_FOLDER, FRAMES_FOLDER = "INCOMPLETE.txt", "drawn", "frames"
# The COCO file's description begins with this.
DESCRIPTION = "Predictions of a model, by mask-rcnn"


def is_predictions(file: Path) -> bool:
    """Whether it is the COCO file of `mrcnn detect`, under its own name."""
    with contextlib.suppress(OSError):
        if file.name == COCO_FILE and file.is_file():
            with open(file, "rb") as stream:
                return DESCRIPTION.encode() in stream.read(256)
    return False


def holds_predictions(folder: Path | str) -> bool:
    return is_predictions(Path(folder, COCO_FILE))
