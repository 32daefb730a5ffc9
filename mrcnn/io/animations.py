"""Animated GIF, PNG, WebP and AVIF files, which are read as videos. Pillow decodes them, so PyAV is not needed."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mrcnn.io.image_files import explaining

_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_USUAL_SECONDS = 0.1  # Browsers show a frame that states no duration for this long.


def is_animation(path: str | os.PathLike[str]) -> bool:
    """Read only the header. A file that cannot be opened gives False, and `read_image` then reports the cause."""
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        return False
    Image.init()
    with contextlib.suppress(Exception), Image.open(path, formats=[x for x in _FORMATS if x in Image.OPEN]) as picture:
        return bool(getattr(picture, "is_animated", False))
    return False


class AnimationReader:
    """Reads an animation as VideoReader reads a video. `rate` is 1 / (the first frame's duration)."""

    def __init__(self, path: Path) -> None:
        self.path, self.frames_read, self._fault = path, 0, ""
        self.count: int | None = None
        with explaining(str(path)), Image.open(path) as picture:
            # An APNG may begin with a still picture for viewers that cannot animate. That picture is not a frame.
            self._first = int(bool(picture.info.get("default_image")))
            picture.seek(self._first)
            self.rate = 1 / _seconds_shown(picture)
            with contextlib.suppress(Exception):  # Counting a GIF's frames fails if the file is cut off.
                self.count = getattr(picture, "n_frames", 1) - self._first

    def timed_frames(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield each frame's (number from 0, seconds since the first frame, pixels [H, W, 3])."""
        self.frames_read, self._fault, time = 0, "", 0.0
        with Image.open(self.path) as picture:
            for number in itertools.count():
                try:
                    picture.seek(self._first + number)
                    seconds, pixels = _seconds_shown(picture), _pixels(picture)
                except EOFError:
                    return
                except Exception as error:  # Decoders report damage with a dozen exception types.
                    self._fault = f" ({error})"
                    return
                self.frames_read += 1
                yield number, time, pixels
                time += seconds

    def shortfall(self) -> str | None:
        """After reading, return a message if frames are missing, and otherwise None."""
        if not self._fault and self.frames_read >= (self.count or 1):
            return None
        return f"Only {self.frames_read} frame(s) of {self.path} could be read. It is damaged or cut off{self._fault}."


def _seconds_shown(picture: Image.Image) -> float:
    picture.load()  # WebP and AVIF give a frame's duration only once the frame is loaded.
    return float(picture.info.get("duration") or 0) / 1000 or _USUAL_SECONDS


def _pixels(picture: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(picture) or picture
    if upright.mode.startswith("I"):
        return np.asarray(upright, np.uint16)[..., None].repeat(3, 2)
    # Transparent parts are white, as on a web page.
    shown = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    return np.array(shown.convert("RGB"))
