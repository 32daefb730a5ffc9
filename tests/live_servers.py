"""A network camera on loopback. It speaks RTSP with H.264 over TCP, or MJPEG over HTTP."""

import base64
import contextlib
import io
import itertools
import re
import socket
import struct
import threading
from fractions import Fraction

import av
from PIL import Image

RATE = 30
_SDP = "v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


class Camera:
    """Serves `picture(number)` to one client, at RATE frames a second.

    Args:
        login: "user:password", which RTSP then demands.
        frames: after this many frames the camera says goodbye.

    Attributes:
        sent: the number of frames so far.
        stalled: set it, and the camera sends nothing more but stays connected.
        left: it is set when the client has gone.
    """

    def __init__(self, picture, scheme="rtsp", login=None, frames=None):
        self._picture, self._login, self._frames, self.sent = picture, login, frames, 0
        self.stalled, self.left, self._closing = threading.Event(), threading.Event(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.1)
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.address = f"{scheme}://{f'{login}@' if login else ''}{self.host}/live"
        self._thread = threading.Thread(target=self._serve, args=[getattr(self, f"_{scheme}")])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()
        self._listener.close()

    def _serve(self, talk):
        while not (self._closing.is_set() or self.left.is_set()):
            with contextlib.suppress(TimeoutError):
                client = self._listener.accept()[0]
                client.settimeout(60)
                with contextlib.suppress(OSError), client, client.makefile("rb") as requests:
                    talk(client, requests)
                self.left.set()

    def _pictures(self):
        for number in itertools.islice(itertools.count(), self._frames):
            if self.stalled.is_set():
                self._closing.wait()
            if self._closing.wait(1 / RATE):
                return
            yield number, self._picture(number)
            self.sent += 1

    def _http(self, client, requests):
        _read_request(requests)
        client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        for _, pixels in self._pictures():
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=95)
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            client.sendall(header.encode() + jpeg.getvalue() + b"\r\n")

    def _rtsp(self, client, requests):
        while request := _read_request(requests):
            method, status, headers, body = request.split()[0], "200 OK", "Session: 1\r\n", ""
            if self._login and f"Basic {base64.b64encode(self._login.encode()).decode()}\r\n" not in request:
                method, status, headers = None, "401 Unauthorized", 'WWW-Authenticate: Basic realm="test"\r\n'
            elif method == "DESCRIBE":
                headers, body = f"Content-Type: application/sdp\r\nContent-Length: {len(_SDP)}\r\n", _SDP
            elif method == "SETUP":
                headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            sequence = re.search(r"CSeq: \d+", request)[0]
            client.sendall(f"RTSP/1.0 {status}\r\n{sequence}\r\n{headers}\r\n{body}".encode())
            if method == "PLAY":
                self._play(client)

    def _play(self, client):
        def send(channel, packet):
            client.sendall(struct.pack(">cBH", b"$", channel, len(packet)) + packet)

        encoder, sequence = av.CodecContext.create("libx264", "w"), itertools.count()
        encoder.height, encoder.width = self._picture(0).shape[:2]
        encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, RATE), Fraction(RATE)
        encoder.options, encoder.thread_count = {"tune": "zerolatency", "crf": "12", "g": "10"}, 1
        for number, pixels in self._pictures():
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            # The frames are small, so each NAL unit fits into one RTP packet. The marker bit ends a frame.
            units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
            for index, unit in enumerate(units, 1):
                kind = 96 | 128 * (index == len(units))
                send(0, struct.pack(">BBHII", 128, kind, next(sequence), number * 90_000 // RATE, 1) + unit)
        send(1, struct.pack(">BBHIBBHI", 128, 201, 1, 1, 129, 203, 1, 1))  # These are RTCP's empty report and BYE.


def _read_request(requests):
    return b"".join(itertools.takewhile(bytes.strip, requests)).decode()
