"""Reading and writing video frame by frame, with the FFmpeg in OpenCV. Frames are uint8 RGB [H, W, 3]."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from mrcnn.files import atomic_path

VIDEO_SUFFIXES = (".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")
_USUAL_RATE = 25.0
# Some containers only estimate their number of frames.
_DOUBTFUL_FRAMES = 3
# OpenCV answers alike to a damaged frame and to the end.
_MOST_FAILURES_IN_A_ROW = 1000


def _for_opencv(path: Path) -> str:
    """It crashes on a name that is not Unicode."""
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"OpenCV cannot take the path {str(path)!r}, which is not UTF-8. Rename it.") from None


class VideoReader:
    """`rate` is in frames a second, and `count` is what the header says, if anything."""

    def __init__(self, path: Path) -> None:
        self.path, self.frames_read = path, 0
        self._capture = cv2.VideoCapture(_for_opencv(path), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise OSError(
                f"Cannot open the video {path}. If it is damaged or cut off, copy it again; or save it as MP4."
            )
        rate, count = (self._capture.get(name) for name in (cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_COUNT))
        self.rate, self.count = rate if 0 < rate < 1000 else _USUAL_RATE, int(count) if 0 < count < 2**31 else None

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame that decodes, with its number from 0. One that does not is counted too."""
        number = failures = 0
        while failures < _MOST_FAILURES_IN_A_ROW:
            frame = self._capture.read()[1]
            failures = failures + 1 if frame is None else 0
            if frame is not None:
                self.frames_read += 1
                yield number, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            number += 1
        self._capture.release()

    def shortfall(self) -> str | None:
        """Once it has been read: what is wrong, if frames are missing."""
        if self.frames_read and self.frames_read + _DOUBTFUL_FRAMES >= (self.count or 0):
            return None
        return (
            f"Only {self.frames_read} of the {self.count or 'unknown number of'} frames of {self.path} could be read. "
            "It is damaged or cut off, its codec is not in this OpenCV, or its frame rate varies and the count is off."
        )


@contextlib.contextmanager
def video_writer(path: Path, rate: float, size: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a frame of `size` (height, width) to an MP4 file."""
    # The codec takes only even sides, and OpenCV drops a frame of any other size without a word.
    width, height = (side + side % 2 for side in size[1::-1])
    with atomic_path(path) as scratch:
        writer = cv2.VideoWriter(
            _for_opencv(scratch), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), rate, (width, height)
        )
        if not writer.isOpened():
            raise OSError(f"OpenCV cannot write {path} at {width} x {height}. Check the folder, or pass --no-pictures.")

        count = 0

        def append(frame: np.ndarray) -> None:
            nonlocal count
            count += 1
            even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            writer.write(cv2.cvtColor(cv2.resize(even, (width, height)), cv2.COLOR_RGB2BGR))

        try:
            yield append
        finally:
            writer.release()
        if cv2.VideoCapture(str(scratch), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise OSError(f"OpenCV did not write all {count} frames of {path}. Check that the disk has room.")
