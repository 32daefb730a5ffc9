"""Reading and writing video frame by frame, with the FFmpeg in PyAV. Frames are upright uint8 RGB [H, W, 3].

PyAV comes with the `video` extra, and is imported only when a video is opened.
"""

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import cv2
import numpy as np

from mrcnn.io.files import atomic_path

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mxf"),
    *(".m1v", ".m2t", ".m2ts", ".m2v", ".mpe", ".mpeg", ".mpg", ".mts", ".ts", ".vob", ".ogv", ".qt", ".rm", ".rmvb"),
    *(".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".mjpeg", ".mjpg", ".y4m"),
)
# A file with another suffix is opened only as one of these, since FFmpeg would also open text and playlists.
_CONTAINERS = "asf,avi,flv,h264,hevc,matroska,mov,mpeg,mpegts,mxf,nut,ogg"
# A further stream with at most this share of the main one's pixels is taken for a preview.
_PREVIEW_SHARE = 0.25
USUAL_RATE = 25.0
# A header's frame count may be off by this much. Some headers have only a duration, which includes the sound's padding.
_DOUBTFUL_FRAMES, _DOUBTFUL_SECONDS = 3, 0.25
_REORDERED_FRAMES = 16  # H.264 and H.265 hold back at most this many frames.
_ADVICE = "If it is damaged or cut off, copy it again; or save it as MP4."
_TICK = Fraction(1, 90_000)
# These are FFmpeg's codes for BT.709 and for the range of 16 to 235.
_BT709 = _LIMITED_RANGE = 1


class Append(Protocol):
    def __call__(self, frame: np.ndarray, time: float | None = None) -> None:
        """Show `frame` from `time`, in seconds. By default it follows the last one at the video's rate."""


def has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


def require_pyav(action: str) -> None:
    """Raise an OSError, as an unreadable file does, so that a folder's photos are still searched."""
    if not has_pyav():
        raise OSError(f"Cannot {action}: PyAV is not installed. In a clone, run: pip install '.[video]'")


def upright(frame: "av.VideoFrame") -> np.ndarray:
    """Turn and mirror a frame as its display matrix says. A phone stores a portrait video on its side."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    pixels, across, down = (pixels.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (pixels, a, d)
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


def has_video_suffix(path: Path) -> bool:
    """Whether `path` is named as a video. A .ts or .mts file without zero bytes is TypeScript, and is no video."""
    if path.suffix.lower() in (".ts", ".mts") and path.is_file():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return b"\0" in file.read(4096)
    return path.suffix.lower() in VIDEO_SUFFIXES


def open_container(name: str, options: dict[str, str], timeout: float | None = None) -> "av.container.InputContainer":
    """Open a file or an address for reading. `timeout` limits the opening and each read, in seconds."""
    import av

    # Before version 19, PyAV needs this argument for a title that is not UTF-8. Later versions do not take it.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(name, "r", container_options=options, timeout=timeout, **lenient)


class FrameClock:
    """Turns the timestamps of a video with `rate` frames a second into times that start at 0 and always rise."""

    def __init__(self, rate: float) -> None:
        self._rate, self._last = rate, -1 / rate
        self._origin: float | None = None

    def time_of(self, stamp: float | None, *, may_be_damaged: bool) -> float:
        """Return the next frame's time. `stamp` is its timestamp in seconds, if it has one."""
        time = self._last + 1 / self._rate
        if stamp is not None:
            behind = 0 if self._origin is None else self._last - (stamp - self._origin)
            # Damage can put a few frames out of order. Any other step back is a clock that starts again.
            if self._origin is None or behind >= (_REORDERED_FRAMES / self._rate if may_be_damaged else 0):
                self._origin = stamp - time
            time = max(stamp - self._origin, self._last + float(_TICK))
        self._last = time
        return time


class VideoReader:
    """Reads the largest video stream of a file.

    Attributes:
        rate: the mean number of frames a second.
        count: the number of frames that the header gives, if any. It may be wrong, and does not limit what is read.
    """

    def __init__(self, path: Path) -> None:
        require_pyav(f"read the video {path}")
        from mrcnn.io.video_decoder import area_of, moving_streams

        self.path, self.frames_read = path, 0
        self._is_damaged, self._reached = False, 0
        with self._open() as container:
            if not (streams := moving_streams(container)):
                raise OSError(f"{self.path} holds no video that FFmpeg can decode. {_ADVICE}")
            stream, self._index = streams[0], streams[0].index
            self._unread = [x.index for x in streams[1:] if area_of(x) > _PREVIEW_SHARE * area_of(stream)]
            if len(streams) - 1 > len(self._unread):
                warnings.warn(
                    f"A much smaller video stream in {path} is taken for a preview, and is not read.", stacklevel=2
                )
            rate = float(stream.average_rate or stream.guessed_rate or 0)
            # A file that states no rate may give its clock's 1,000 ticks a second in place of one.
            self.rate = rate if rate > 0 and (rate < 1000 or stream.frames) else USUAL_RATE
            # The header of an MP4 or a MOV also counts the frames that were trimmed off. Its index leaves them out.
            is_indexed = stream.frames and "mov" in container.format.name.split(",")
            stated = len(stream.index_entries) if is_indexed else stream.frames
            self.count = stated or round((container.duration or 0) / 1e6 * self.rate) or None
            self._doubtful = max(_DOUBTFUL_FRAMES, 0 if stream.frames else _DOUBTFUL_SECONDS * self.rate)

    def _open(self) -> "av.container.InputContainer":
        import av

        options = {} if self.path.suffix.lower() in VIDEO_SUFFIXES else {"format_whitelist": _CONTAINERS}
        try:
            return open_container(str(self.path.absolute()), options)
        except av.FFmpegError as error:
            raise OSError(f"Cannot open the video {self.path}: {error.strerror}. {_ADVICE}") from error

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (number from 0, pixels) for each frame that decodes. A lost frame leaves a gap in the numbers."""
        return ((number, pixels) for number, _, pixels in self.timed_frames())

    def timed_frames(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield each frame's (number, seconds since the first frame, pixels). The times always rise."""
        from mrcnn.io.video_decoder import Decoder

        self.frames_read, clock = 0, FrameClock(self.rate)
        with self._open() as container:
            stream = next(each for each in container.streams.video if each.index == self._index)
            decoder = Decoder(container, stream, self.rate)
            for frame in decoder.frames():
                stamp = frame.dts if decoder.is_avi else frame.pts
                seconds = None if stamp is None else float(stamp * (stream.time_base or 0))
                time = clock.time_of(seconds, may_be_damaged=decoder.is_damaged)
                self.frames_read += 1
                yield self.frames_read + decoder.lost - 1, time, upright(frame)
            self._is_damaged, self._reached = decoder.is_damaged, decoder.reached

    def shortfall(self) -> str | None:
        """After reading, return a message if frames are missing or spoilt, and otherwise None."""
        faults = []
        if not self.frames_read or self._is_damaged or self._reached + self._doubtful < (self.count or 0):
            of_all = f" of the {self.count}" if (self.count or 0) > self.frames_read else ""
            faults.append(
                f"Only {self.frames_read}{of_all} frames of {self.path} could be read. It is damaged or cut off."
                if of_all or not self.frames_read
                else f"{self.path} is damaged or cut off. Some of the {self.frames_read} frames that were read may be "
                "spoilt, and others may be missing."
            )
        if self._unread:
            faults.append(
                f"{self.path} holds {len(self._unread)} more video stream(s), which were not read. Save each to a file "
                f"of its own, as in: ffmpeg -i VIDEO -map 0:{self._unread[0]} -c copy other.mkv"
            )
        return " ".join(faults) or None


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
        raise OSError(f"Cannot write {path} as H.264: {error}. Check the disk, or pass --no-pictures.") from error


@contextlib.contextmanager
def video_writer(path: Path, rate: float, size: tuple[int, ...]) -> Iterator[Append]:
    """Yield a function that appends a frame of `size` (height, width) to an MP4 file that browsers play."""
    require_pyav(f"write the video {path}")
    import av

    # The codec takes only even sides.
    width, height = (side + side % 2 for side in size[1::-1])
    period = round(1 / rate / _TICK)
    with (
        atomic_path(path) as scratch,
        _explaining(path),
        av.open(str(scratch), "w", "mp4", options={"movflags": "+faststart"}) as container,
    ):
        # Without B-frames the frames are stored in their order, and each lasts until the next.
        options = {"crf": "20", "preset": "veryfast", "bf": "0"}
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1001), options)
        codec, last = stream.codec_context, -period
        codec.width, codec.height, codec.pix_fmt, codec.color_range = width, height, "yuv420p", _LIMITED_RANGE
        codec.time_base = stream.time_base = _TICK
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        container.start_encoding()

        def encode(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = period
                container.mux(packet)

        def append(frame: np.ndarray, time: float | None = None) -> None:
            nonlocal last
            even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            picture = av.VideoFrame.from_ndarray(np.asarray(cv2.resize(even, (width, height)), np.uint8), "rgb24")
            picture = picture.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            last = last + period if time is None else max(round(time / _TICK), last + 1)
            picture.pts, picture.time_base = last, _TICK
            with _explaining(path):
                encode(picture)

        yield append
        encode(None)
