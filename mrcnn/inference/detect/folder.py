"""The folder that `mrcnn detect` writes."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from mrcnn.datasets.file_search import COCO_FILE, COUNTS_FILE, CSV_FILE, DRAWN_FOLDER, FRAMES_FOLDER, INCOMPLETE_FILE
from mrcnn.detections import Detections
from mrcnn.drawing.detections import draw_detections
from mrcnn.drawing.images import to_rgb8
from mrcnn.inference.detect.tables import Writer, own_file
from mrcnn.inference.sources import Source
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import partial_name
from mrcnn.io.video import Append, has_pyav, video_writer

PARTIAL_TABLES = partial_name(CSV_FILE), partial_name(COUNTS_FILE)
# A drawing never has its photo's own name, or a reader of the JSON could take the drawing for the photo.
_DRAWN_MARK = "_detected."


def check_room(out: OutputFolder, inputs: Iterable[Path], also: Sequence[str], *, pictures: bool, frames: bool) -> None:
    """Refuse a folder in which the results would replace an input or any other file of the user's.

    `also` names the tables and the folders that this run writes, besides those that every run does.
    """
    tables = [COCO_FILE, CSV_FILE, COUNTS_FILE, INCOMPLETE_FILE, *PARTIAL_TABLES, *also]
    written = [Path(os.path.realpath(out.path / name)) for name in (*tables, DRAWN_FOLDER, FRAMES_FOLDER)]
    real_out = Path(os.path.realpath(out.path))
    for given in inputs:
        path = Path(os.path.realpath(given))
        if real_out == path:
            raise ValueError(f"--out {out.path} is the input itself. Choose another folder.")
        if any(path.is_relative_to(each) or Path(os.path.abspath(given)).is_relative_to(each) for each in written):
            raise ValueError(f"The input {given} lies where the results go, and could be overwritten. Change --out.")
    out.check(name for name in tables if name.endswith((".json", ".csv", ".txt")))
    out.check(out.names(f"{DRAWN_FOLDER}/**/*{_DRAWN_MARK}*") if pictures else ())
    # Labels that were drawn on earlier frames would no longer fit the new ones.
    out.check(out.names(f"{FRAMES_FOLDER}/**/*") if frames else ())


def mark_incomplete(out: OutputFolder, explanation: str) -> None:
    """Write INCOMPLETE_FILE. A run does so before its first result, so that even a killed run leaves the file."""
    with out.writing(INCOMPLETE_FILE) as path:
        path.write_text(f"These results of mrcnn detect are incomplete.\n{explanation}\n", "utf-8", "backslashreplace")


def _drawn_name(name: str) -> str:
    path = PurePosixPath(DRAWN_FOLDER, name)
    keeps_format = path.suffix.lower() in (".jpg", ".jpeg", ".png")
    return str(path.with_name(f"{path.stem}{_DRAWN_MARK}{path.suffix[1:]}{'' if keeps_format else '.png'}"))


def _save(pixels: np.ndarray, out: OutputFolder, name: str) -> None:
    with out.writing(name) as scratch:
        Image.fromarray(pixels).save(scratch, quality=95, compress_level=3)


def _save_plane(pixels: np.ndarray, out: OutputFolder, name: str) -> None:
    """Write a TIFF that keeps the depth and the channels of `pixels` [H, W, C]."""
    import tifffile  # It is imported late, because few sources need it.

    with out.writing(name) as scratch:
        if pixels.shape[2] == 3:
            tifffile.imwrite(scratch, pixels, photometric="rgb")
        else:
            tifffile.imwrite(scratch, np.moveaxis(pixels, 2, 0), photometric="minisblack", metadata={"axes": "CYX"})


@contextlib.contextmanager
def picture_writer(
    out: OutputFolder, source: Source, report: Callable[[str], None], threads: int, *, pictures: bool, frames: bool
) -> Iterator[Writer]:
    """Draw the detections if `pictures` is set, and save the images that have no file of their own if `frames` is.

    A video's pictures become one video, which appears when the block ends. A picture that cannot be written is only
    reported, so that the tables are not lost with it. Separate pictures are drawn on up to `threads` threads.
    """
    # Without PyAV, a GIF is drawn as separate pictures.
    rate = source.rate if pictures and has_pyav() else None
    threads, under_way = 1 if rate else threads, deque[tuple[str | None, Future[None]]]()
    with contextlib.ExitStack() as video, ThreadPoolExecutor(threads, "mrcnn-picture") as pool:
        append: Append | None = None

        def write_pictures(found: Detections) -> None:
            nonlocal append, pictures
            if frames and not own_file(found):
                name = f"{FRAMES_FOLDER}/{found.image_name}"
                if found.path:
                    _save_plane(found.image, out, name)
                else:
                    _save(to_rgb8(np.atleast_3d(found.image)[..., :3]), out, name)
            if not pictures:
                return
            drawn = draw_detections(found)
            if rate is None:
                return _save(drawn, out, _drawn_name(str(found.image_name)))
            if append is None:
                pictures = False  # If the video fails to open, it is not tried again.
                path = video.enter_context(out.writing(f"{DRAWN_FOLDER}/{source.stem}{_DRAWN_MARK}mp4"))
                append, pictures = video.enter_context(video_writer(path, rate, drawn.shape)), True
            append(drawn, found.frame_time)

        def wait_for_all_but(count: int) -> None:
            while len(under_way) > count:
                name, written = under_way.popleft()
                try:
                    written.result()
                except (OSError, MemoryError) as error:
                    report(f"the picture of {name}: {error}")

        def write(found: Detections) -> None:
            under_way.append((found.image_name, pool.submit(write_pictures, found)))
            wait_for_all_but(threads - 1)

        yield write
        wait_for_all_but(0)
        try:
            video.close()
        except OSError as error:
            report(str(error))
