"""Decoding a video stream with PyAV, and noting every sign that frames were lost.

FFmpeg passes over most damage without an error, and the gap that is left looks like a varying frame rate.
PyAV is optional, so `mrcnn.io.video` imports this module only when it opens a video.
"""

import heapq
from collections import Counter
from collections.abc import Iterator

import av

# The rest of a file is given up after this many failed reads in a row.
_MOST_FAILURES = 100
# A packet without a frame is no loss if it lies within this many frame periods of a shown frame. Such a packet holds
# the second field of an interlaced frame, or a picture that only serves as a reference.
_SAME_FRAME = 0.75


def moving_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """Return the decodable video streams, largest first, without cover pictures. This may read the whole file."""
    streams = [each for each in container.streams.video if each.codec_context is not None]
    streams = [each for each in streams if not each.disposition & av.stream.Disposition.attached_pic]
    if len(streams) < 2:
        return streams
    packets = Counter(packet.stream_index for packet in Decoder(container, streams[0], 1).packets() if packet.size)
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
        # This heap holds the timestamps of the packets that have not given a frame yet.
        self._awaited: list[int] = []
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
            is_own = packet.stream is self._stream and packet.size > 0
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
        """Yield the packets of every stream. Reading goes on after a part of the file that cannot be parsed."""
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
        """Read the next packet, and note any error that the container's reader logs meanwhile.

        The readers of Matroska and Ogg only log the damage that they skip. PyAV counts errors only if a level is set.
        """
        level, (errors, _) = av.logging.get_level(), av.logging.get_last_error()
        av.logging.set_level(av.logging.PANIC if level is None else level)
        try:
            return next(packets, None)
        finally:
            av.logging.set_level(level)
            now, last = av.logging.get_last_error()
            self._has_errors |= bool(now > errors and last and last[1] == self._container.format.name)

    def _frames_until(self, packet: av.Packet, is_own: bool) -> int:
        """Convert the time at which `packet` ends to a number of frames, or give 0 if packets are counted instead.

        Sound packets count too where the header has only the file's duration, since that includes the sound.
        """
        if packet.dts is None or (self._stream.frames and not (is_own and self.is_avi)):
            return 0
        end = float((max(packet.dts, packet.pts or 0) + (packet.duration or 0)) * packet.time_base)
        return round((end - (self._container.start_time or 0) / 1e6) * self._rate)

    def _decode(self, packet: av.Packet | None) -> Iterator[av.VideoFrame]:
        """Yield the frames that `packet` completes. For None, yield the frames that the decoder still holds."""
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
        """Count earlier packets that gave no frame. A decoder silently drops frames that refer to a lost frame."""
        margin = _SAME_FRAME / self._rate / float(self._stream.time_base or 1)
        while self._awaited and self._awaited[0] <= shown:
            stamp = heapq.heappop(self._awaited)
            self.lost += self._last_shown is not None and self._last_shown + margin < stamp < shown - margin
        self._last_shown = shown
