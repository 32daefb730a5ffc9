"""A real server on a free loopback port, and plain HTTP clients for it."""

import contextlib
import http.client
import io
import json
import socket
import threading
import time
from typing import NamedTuple

import numpy as np
import uvicorn
from PIL import Image

from mrcnn.datasets import Shapes

# Not square, and in no way symmetric.
PIXELS = np.pad(Shapes([3], 96).load_image(0), [(0, 0), (0, 32), (0, 0)], "edge")
NAMES = ["<img src=x onerror=alert(1)>", 'a "b"\r\nX-Injected: 1', "円 & co"]
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


class Reply(NamedTuple):
    status: int
    json: dict
    headers: http.client.HTTPMessage


def encoded(kind="PNG", pixels=PIXELS, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def sideways(kind="JPEG"):
    """As a phone stores it."""
    exif = Image.Exif()
    exif[274] = 6
    return encoded(kind, np.rot90(PIXELS), exif=exif)


def form(*parts):
    """From pairs of a Content-Disposition's parameters and the content."""
    lines = (f"--cut\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() + x + b"\r\n" for names, x in parts)
    return b"".join(lines) + b"--cut--\r\n"


def begin(port, body, path="/detect", headers=None, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path, body, headers or {})
    return connection


def reply_to(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, json.loads(response.read()), response.headers)


def post(*arguments, **options):
    return reply_to(begin(*arguments, **options))


def get(port, path):
    return post(port, None, path, method="GET")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_queue(port, length):
    wait_until(lambda: get(port, "/health").json["queue"] == length)


def assert_refused(reply, status, cause):
    assert (reply.status, list(reply.json)) == (status, ["detail"]), reply.json
    assert cause in reply.json["detail"]


@contextlib.contextmanager
def running(app):
    """Yield the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
