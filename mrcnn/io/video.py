"""Reading and writing video frame by frame, with the FFmpeg in PyAV. Frames are upright uint8 RGB [H, W, 3].

From an open video file to the frames of its main stream, with a note of every sign that frames were lost.

FFmpeg passes over most damage without an error, and the gap that is left looks like a varying frame rate.
"""

import contextlib
import heapq
import warnings
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import av
import cv2
import numpy as np

from mrcnn.io.files import atomic_path

_MOST_FAILURES = 100  # reads in a row that fail before the rest of a file is given up
# A packet that gives no frame is normal within this many frame periods of one that does: it holds the second field
# of an interlaced frame, or a picture that only serves as a reference.
_SAME_FRAME = 0.75


def moving_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """The video streams that can be decoded, the largest first, without cover pictures. It may read the whole file."""
    streams = [each for each in container.streams.video if each.codec_context is not None]
    streams = [each for each in streams if not each.disposition & av.stream.Disposition.attached_pic]
    if len(streams) < 2:
        return streams
    packets = Counter(packet.stream.index for packet in Decoder(container, streams[0], 1).packets() if packet.size)
    moving = [each for each in streams if packets[each.index] > 1] or streams[:1]
    return sorted(moving, key=lambda each: (-area_of(each), -packets[each.index]))


def area_of(stream: av.VideoStream) -> int:
    return int(stream.codec_context.width * stream.codec_context.height)


class Decoder:
    """One pass through a stream that has `rate` frames a second on average.

    Attributes:
        lost: how many frames are known to be missing so far.
        reached: the number of frames that the packets so far amount to, for comparing with the header's count.
    """

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream, rate: float) -> None:
        self._container, self._stream, self._rate = container, stream, rate
        self.lost = self.reached = 0
        self._has_errors, self._broken_packets, self._restarts = False, 0, 0
        self._awaited: list[int] = []  # a heap of the timestamps of the packets that have not given a frame yet
        self._last_shown: int | None = None
        # AVI stores only the order of decoding, and its count of frames includes those that were dropped.
        self.is_avi = container.format.name == "avi"

    @property
    def is_damaged(self) -> bool:
        # Where two transport streams were joined, the clock starts again and one packet is marked as broken.
        return bool(self._has_errors or self.lost or self._broken_packets > self._restarts)

    def frames(self) -> Iterator[av.VideoFrame]:
        count, last_dts = 0, None
        for packet in self.packets():
            is_own = packet.stream.index == self._stream.index and packet.size > 0
            count += is_own
            self.reached = max(self.reached, count, self._frames_until(packet, is_own))
            if not is_own:
                continue
            if packet.is_keyframe and packet.dts is not None and last_dts is not None and packet.dts < last_dts:
                # Another recording begins. If its size differs, the decoder would drop the frames that it holds.
                yield from self._decode(None)
                self._stream.codec_context.flush_buffers()
                self._awaited, self._last_shown, self._restarts = [], None, self._restarts + 1
            last_dts = last_dts if packet.dts is None else packet.dts
            self._broken_packets += packet.is_corrupt
            yield from self._decode(packet)
        yield from self._decode(None)

    def packets(self) -> Iterator[av.Packet]:
        """Those of every stream. Reading goes on after a part of the file that cannot be parsed."""
        packets, failures = self._container.demux(), 0
        while failures < _MOST_FAILURES:
            try:
                packet = self._next_of(packets)
            except av.FFmpegError:
                packets, failures, self._has_errors = self._container.demux(), failures + 1, True
                continue
            if packet is None:
                return
            failures = 0
            yield packet

    def _next_of(self, packets: Iterator[av.Packet]) -> av.Packet | None:
        """Matroska's and Ogg's readers only log the damage that they skip. PyAV counts errors while it has a level."""
        level, (errors, _) = av.logging.get_level(), av.logging.get_last_error()
        av.logging.set_level(av.logging.PANIC if level is None else level)
        try:
            return next(packets, None)
        finally:
            av.logging.set_level(level)
            now, last = av.logging.get_last_error()
            self._has_errors |= bool(now > errors and last and last[1] == self._container.format.name)

    def _frames_until(self, packet: av.Packet, is_own: bool) -> int:
        """A count that was estimated from the file's duration covers the sound too."""
        if packet.dts is None or (self._stream.frames and not (is_own and self.is_avi)):
            return 0
        end = float((max(packet.dts, packet.pts or 0) + (packet.duration or 0)) * packet.time_base)
        return round((end - (self._container.start_time or 0) / 1e6) * self._rate)

    def _decode(self, packet: av.Packet | None) -> Iterator[av.VideoFrame]:
        """Without a packet, the frames that the decoder still holds."""
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            self._has_errors, self.lost = True, self.lost + (packet is not None)
            return
        if packet is not None and packet.pts is not None and not (packet.is_discard or self.is_avi):
            heapq.heappush(self._awaited, packet.pts)
        for frame in frames:
            self._has_errors |= frame.is_corrupt
            if frame.pts is not None:
                self._count_passed_over(frame.pts)
            yield frame

    def _count_passed_over(self, shown: int) -> None:
        """A decoder drops, without an error, the frames that refer to a lost one."""
        margin = _SAME_FRAME / self._rate / float(self._stream.time_base or 1)
        while self._awaited and self._awaited[0] <= shown:
            stamp = heapq.heappop(self._awaited)
            self.lost += self._last_shown is not None and self._last_shown + margin < stamp < shown - margin
        self._last_shown = shown


if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mxf"),
    *(".m1v", ".m2t", ".m2ts", ".m2v", ".mpe", ".mpeg", ".mpg", ".mts", ".ts", ".vob", ".ogv", ".qt", ".rm", ".rmvb"),
    *(".webm", ".wmv", ".264", ".265", ".h264", ".h265", ".hevc", ".ivf", ".mjpeg", ".mjpg", ".y4m"),
)
# FFmpeg's names for what a file with another suffix may be. It would also open text, and playlists of other files.
_CONTAINERS = "asf,avi,flv,h264,hevc,matroska,mov,mpeg,mpegts,mxf,nut,ogg"
# A further stream with at most this share of the main one's pixels is taken for a preview of it.
_PREVIEW_SHARE = 0.25
_USUAL_RATE = 25.0
# How far a header may be off. Some have only a duration, which includes the sound's padding.
_DOUBTFUL_FRAMES, _DOUBTFUL_SECONDS = 3, 0.25
_REORDERED_FRAMES = 16  # the most that H.264 and H.265 hold back
_ADVICE = "If it is damaged or cut off, copy it again; or save it as MP4."
_TICK = Fraction(1, 90_000)
# FFmpeg's numbers for BT.709 and for the range of 16 to 235.
_BT709 = _LIMITED_RANGE = 1


class Append(Protocol):
    def __call__(self, frame: np.ndarray, time: float | None = None) -> None:
        """Show `frame` from `time`, in seconds. By default it follows the last one at the video's rate."""


def _upright(frame: "av.VideoFrame") -> np.ndarray:
    """Turned and mirrored as the display matrix says: a phone stores a portrait video on its side."""
    pixels = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    pixels, across, down = (pixels.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (pixels, a, d)
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


def has_video_suffix(path: Path) -> bool:
    """TypeScript shares two of the suffixes. It is told apart by being text, which has no zero bytes."""
    if path.suffix.lower() in (".ts", ".mts") and path.is_file():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return b"\0" in file.read(4096)
    return path.suffix.lower() in VIDEO_SUFFIXES


class VideoReader:
    """The file's largest video stream.

    Attributes:
        rate: the mean number of frames a second.
        count: the number of frames that the header gives, if any. It may be wrong, and does not limit what is read.
    """

    def __init__(self, path: Path) -> None:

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
            self.rate = rate if rate > 0 and (rate < 1000 or stream.frames) else _USUAL_RATE
            # The header of an MP4 or a MOV also counts the frames that were trimmed off. Its index leaves them out.
            is_indexed = stream.frames and "mov" in container.format.name.split(",")
            stated = len(stream.index_entries) if is_indexed else stream.frames
            self.count = stated or round((container.duration or 0) / 1e6 * self.rate) or None
            self._doubtful = max(_DOUBTFUL_FRAMES, 0 if stream.frames else _DOUBTFUL_SECONDS * self.rate)

    def _open(self) -> "av.container.InputContainer":
        import av

        # Earlier ones refuse a video whose title is not UTF-8, and later ones have no such argument.
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
        options = {} if self.path.suffix.lower() in VIDEO_SUFFIXES else {"format_whitelist": _CONTAINERS}
        try:
            return av.open(str(self.path.absolute()), "r", container_options=options, **lenient)
        except av.FFmpegError as error:
            raise OSError(f"Cannot open the video {self.path}: {error.strerror}. {_ADVICE}") from error

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame that decodes, with its number from 0. One that does not is counted too."""
        return ((number, pixels) for number, _, pixels in self.timed_frames())

    def timed_frames(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """(number, the seconds after the first frame at which it is shown, pixels). Times always rise."""

        self.frames_read, origin, last = 0, None, -1 / self.rate
        with self._open() as container:
            stream = next(each for each in container.streams.video if each.index == self._index)
            decoder = Decoder(container, stream, self.rate)
            for frame in decoder.frames():
                stamp, time = frame.dts if decoder.is_avi else frame.pts, last + 1 / self.rate
                if stamp is not None:
                    seconds = float(stamp * (stream.time_base or 0))
                    behind = 0 if origin is None else last - (seconds - origin)
                    # Damage can put a few frames out of order. Any other step back is a clock that starts again.
                    if origin is None or behind >= (_REORDERED_FRAMES / self.rate if decoder.is_damaged else 0):
                        origin = seconds - time
                    time = max(seconds - origin, last + float(_TICK))
                last, self.frames_read = time, self.frames_read + 1
                yield self.frames_read + decoder.lost - 1, time, _upright(frame)
            self._is_damaged, self._reached = decoder.is_damaged, decoder.reached

    def shortfall(self) -> str | None:
        """Once it has been read: what is wrong, if frames are missing or spoilt."""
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
