"""Naming and opening a camera or a network stream. OpenCV reads cameras, and PyAV reads addresses."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, cast

import cv2
import numpy as np

from mrcnn.io.video import USUAL_RATE, open_container, require_pyav, upright

if TYPE_CHECKING:
    import av

# A source is given up if it takes this long to open, or sends no frame for this long.
TIMEOUT_SECONDS = 15.0
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "tcp", "udp")
# A Path turns "//" into "/", so one slash is enough. A scheme of one letter is a Windows drive.
_ADDRESS = re.compile(r"\s*([a-z][a-z0-9+]+)://?(.*)", re.IGNORECASE | re.DOTALL)
# This finds no host if an "@" follows it, since the supposed host may then be a part of a password.
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d+)?)(?:[/?#][^@]*)?")
# What is left of an address with a password when its beginning is mistyped or missing.
_PASSWORD = re.compile(r":[^\\/].*@|\b(?:password|passwd|pwd)=", re.IGNORECASE | re.DOTALL)
# Prefer TCP, because UDP loses packets on a busy machine. Look at one second of the stream to learn its format.
_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}
_HIGHEST_RATE = 1000  # A stream that states no rate may give its clock's ticks a second in place of one.


class Arrival(NamedTuple):
    """A decoded frame. `seconds` is its time on any clock, if known. `pixels` converts it to uint8 RGB [H, W, 3]."""

    seconds: float | None
    pixels: Callable[[], np.ndarray]


class Connection(NamedTuple):
    """An open source with about `rate` frames a second. `arrivals` gives None for data that is not a frame."""

    rate: float
    arrivals: Iterator[Arrival | None]


class Feed(NamedTuple):
    """A live source that is not open yet. Neither its `name` in messages nor the `stem` of its files has a password."""

    name: str
    stem: str
    connect: Callable[[], AbstractContextManager[Connection]]


def feed_for(source: str | os.PathLike[str]) -> Feed | None:
    """Return the camera or the stream that `source` names, or None for a path. A path that exists is preferred."""
    text = os.fspath(source)
    if re.fullmatch(r"/dev/video\d+", device := os.path.realpath(text)):
        return camera_feed(device)
    if os.path.lexists(text):
        return None
    if isinstance(source, str) and re.fullmatch("[0-9]{1,3}", text):
        return camera_feed(int(text))
    if not (address := _ADDRESS.fullmatch(text)):
        if _PASSWORD.search(text):
            raise FileNotFoundError(
                "The source is neither a file nor an address, and is not shown because it seems to hold a password. "
                "Write an address as rtsp://name:password@host/path."
            )
        return None
    scheme, rest = address[1].lower(), address[2]
    # Cameras also take passwords in the path and in the query, so only the host is ever shown.
    host = found[1] if (found := _HOST.fullmatch(rest)) else ""
    name = f"{scheme}://{host or '...'}"
    if scheme not in _SCHEMES:
        raise ValueError(f"Cannot read {name}. Pass a path, or an address that begins with {', '.join(_SCHEMES)}.")
    require_pyav(f"read the stream {name}")
    stem = re.sub(r"\W+", "_", f"{scheme}_{host}").strip("_")
    return Feed(name, stem, functools.partial(_stream, f"{scheme}://{rest}", name))


def stall_error(name: str) -> OSError:
    return TimeoutError(f"{name} sent no frame for {TIMEOUT_SECONDS:g} seconds. Check the camera and its connection.")


def _plausible(rate: float) -> float:
    return rate if 0 < rate < _HIGHEST_RATE else USUAL_RATE


def camera_feed(device: int | str) -> Feed:
    """`device` is a camera's number, or a path such as /dev/video0."""
    number = str(device).removeprefix("/dev/video")
    return Feed(f"camera {number}", f"camera{number}", functools.partial(_camera, device, f"camera {number}"))


@contextlib.contextmanager
def _camera(device: int | str, name: str) -> Iterator[Connection]:
    def arrivals() -> Iterator[Arrival]:
        while (read := capture.read())[0]:
            yield Arrival(time.perf_counter(), functools.partial(cv2.cvtColor, read[1], cv2.COLOR_BGR2RGB))
        raise OSError(
            f"{name} has stopped giving frames. Check that it is plugged in, and not used by another program."
        )

    capture = cv2.VideoCapture(device, cv2.CAP_ANY if isinstance(device, int) else cv2.CAP_V4L2)
    try:
        if not capture.isOpened():
            raise OSError(
                f"Cannot open {name}. Check that it is plugged in, that no other program is using it, and that you "
                "are allowed to use it. Cameras are numbered from 0."
            )
        yield Connection(_plausible(capture.get(cv2.CAP_PROP_FPS)), arrivals())
    finally:
        capture.release()


@contextlib.contextmanager
def _stream(address: str, name: str) -> Iterator[Connection]:
    import av

    # PyAV's errors quote the address with its password, so they are never chained to ours.
    started = time.perf_counter()
    try:
        container = open_container(address, _OPTIONS, TIMEOUT_SECONDS)
    except av.FFmpegError as error:
        is_late = time.perf_counter() - started >= TIMEOUT_SECONDS  # FFmpeg may report a timeout as invalid data.
        cause = f"No answer came in {TIMEOUT_SECONDS:g} seconds" if is_late else error.strerror
        raise OSError(f"Cannot open {name}: {cause}. Check the address, its user name and its password.") from None
    with container:
        # These arrive faster than they play, so most of their frames would be dropped.
        if name.startswith("http") and (container.duration or container.format.name.endswith(("hls", "_pipe"))):
            raise ValueError(f"{name} serves a file or a playlist, not a live stream. Download it, and pass the file.")
        if not (streams := [each for each in container.streams.video if each.codec_context is not None]):
            raise OSError(f"{name} sends no video that FFmpeg can decode. Set the camera to H.264, H.265 or MJPEG.")
        rate = _plausible(float(streams[0].average_rate or streams[0].guessed_rate or 0))
        yield Connection(rate, _decoded(container, streams[0], name))


def _decoded(container: "av.container.InputContainer", stream: "av.VideoStream", name: str) -> Iterator[Arrival | None]:
    import av

    # For MJPEG over HTTP, FFmpeg makes up timestamps at 25 frames a second. The times of arrival are used instead.
    is_timed = not container.format.flags & cast(int, av.format.Flags.no_timestamps.value)
    cause, heard = None, time.perf_counter()
    try:
        for packet in container.demux():
            frames: list[av.VideoFrame] = []
            if packet.size:
                heard = time.perf_counter()
            if packet.stream is stream:
                with contextlib.suppress(av.FFmpegError):  # The picture recovers at the next keyframe.
                    frames = stream.decode(packet)
            for frame in frames:
                yield Arrival(frame.time if is_timed else heard, functools.partial(upright, frame))
            yield None
    except av.FFmpegError as error:
        cause = error.strerror
    # Some of FFmpeg's readers report a timeout as the end of the stream.
    if time.perf_counter() - heard >= TIMEOUT_SECONDS:
        raise stall_error(name)
    if cause:
        raise OSError(f"The connection to {name} broke: {cause}. Check the camera and the network.")
