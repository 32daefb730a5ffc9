"""The folder that `mrcnn detect` writes."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mrcnn.drawing.detections import draw_detections
from mrcnn.drawing.images import to_rgb8
from mrcnn.files import atomic_path
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.media.sources import Frame, Source
from mrcnn.media.tables import Writer, coco_writer, csv_writer
from mrcnn.media.video import video_writer

COCO_FILE, CSV_FILE, DRAWN, FRAMES = "detections.json", "detections.csv", "drawn", "frames"


def check_apart(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse an `out` in which an input could be overwritten, or from which results would be read next time."""
    real_out = Path(os.path.realpath(out))
    written = [Path(os.path.realpath(out / name)) for name in (COCO_FILE, CSV_FILE, DRAWN, FRAMES)]
    for given in inputs:
        path = Path(os.path.realpath(given))
        if real_out.is_relative_to(path):
            raise ValueError(f"--out {out} is or lies in the input {given}. Choose a folder outside it.")
        if any(path.is_relative_to(each) or Path(os.path.abspath(given)).is_relative_to(each) for each in written):
            raise ValueError(f"The input {given} lies where the results go, and could be overwritten. Change --out.")


def drawn_name(name: str) -> Path:
    """Never a photo's own name, or a reader of the JSON could take the drawing for the photo."""
    path = Path(name)
    keeps_format = path.suffix.lower() in (".jpg", ".jpeg", ".png")
    return path.with_name(f"{path.stem}_detected{path.suffix}{'' if keeps_format else '.png'}")


def _unlinked(path: Path) -> Path:
    """A link that is left in the results' place may point at an input."""
    if path.is_symlink():
        path.unlink()
    return path


def _save(pixels: np.ndarray, path: Path) -> None:
    with atomic_path(_unlinked(path)) as scratch:
        Image.fromarray(pixels).save(scratch, quality=95, compress_level=3)


@contextlib.contextmanager
def writing_results(
    out: Path, source: Source, class_names: Sequence[str], layout: KeypointLayout | None, pictures: bool, frames: bool
) -> Iterator[Writer]:
    """The tables and the video appear when the block ends. `frames` keeps the pixels that have no file of their own."""
    with contextlib.ExitStack() as stack:
        tables = [
            stack.enter_context(coco_writer(out / COCO_FILE, class_names, layout)),
            stack.enter_context(csv_writer(out / CSV_FILE, class_names)),
        ]
        append = None

        def write(frame: Frame, pixels: np.ndarray, found: Mapping[str, Any]) -> None:
            nonlocal append
            for table in tables:
                table(frame, pixels, found)
            visible = np.atleast_3d(pixels)[..., :3]
            if frames and frame.path is None:
                _save(to_rgb8(visible), out / FRAMES / frame.name)
            if not pictures:
                return
            drawn = draw_detections(visible, found, class_names, layout)
            if source.video is None:
                return _save(drawn, out / DRAWN / drawn_name(frame.name))
            if append is None:
                path = _unlinked(out / DRAWN / f"{source.video.path.stem}_detected.mp4")
                append = stack.enter_context(video_writer(path, source.video.rate, drawn.shape))
            append(drawn)

        yield write
