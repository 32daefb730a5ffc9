"""Cameras and network streams, without a model."""

import functools
import http.server
import socket
import threading
import traceback
from pathlib import Path

import cv2
import numpy as np
import pytest

from mrcnn.inference.sources import open_source
from mrcnn.io import live_feeds
from mrcnn.io.live import LiveReader
from mrcnn.io.live_feeds import feed_for
from tests.clips import write_clip
from tests.live_servers import RATE, Camera


def numbered(number):
    """A red picture whose lower half has a stripe for each bit of `number`."""
    pixels = np.full((32, 96, 3), (200, 0, 0), np.uint8)
    pixels[16:] = np.repeat(255 * (number >> np.arange(12) & 1), 8)[:, None]
    return pixels


def number_in(pixels):
    return int((pixels[24, 4::8, 1] > 128) @ 2 ** np.arange(12))


def take_slowly(reader, count):
    """Take frames, and after each one wait until the reader has received five more."""
    taken = []
    for number, seconds, pixels in reader.timed_frames():
        taken.append((number, seconds, pixels))
        if len(taken) == count:
            return taken
        for _ in range(5):
            with reader._changed:
                assert reader._changed.wait(60)


def live_threads():
    return [thread for thread in threading.enumerate() if thread.name == "mrcnn-live"]


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_slow_reader_gets_the_newest_frames_with_their_true_numbers(scheme):
    with Camera(numbered, scheme) as camera:
        reader = LiveReader(feed_for(camera.address))
        numbers, times, pictures = zip(*take_slowly(reader, 4), strict=True)
        reader.close()
        assert camera.left.wait(60)
    assert not live_threads()
    assert numbers == tuple(number_in(x) - number_in(pictures[0]) for x in pictures)
    assert min(np.diff(numbers)) >= 5
    assert reader.dropped == numbers[-1] - 3
    assert pictures[0][4, 4].tolist() == pytest.approx([200, 0, 0], abs=8)
    assert (times[0], min(np.diff(times)) > 0) == (0, True)
    if scheme == "rtsp":
        assert times == pytest.approx(np.array(numbers) / RATE, abs=1e-3)
    else:  # These would be the times that FFmpeg makes up.
        assert times != pytest.approx(np.array(numbers) / 25, abs=1e-6)


def test_a_stream_that_says_goodbye_ends_without_an_error():
    with Camera(numbered, frames=50) as camera:
        reader = LiveReader(feed_for(camera.address))
        assert number_in(list(reader.timed_frames())[-1][2]) == 49
        reader.close()


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:secret@cam.invalid:554/a", "rtsp://cam.invalid:554"),
        ("RTSP://me:sec@ret@[::1]/a", "rtsp://[::1]"),
        (Path("rtsp://me:secret@cam.invalid/a"), "rtsp://cam.invalid"),
        ("rtsp://cam.invalid/user=me&password=secret", "rtsp://cam.invalid"),
        ("http://cam.invalid?password=secret", "http://cam.invalid"),
        ("http://cam.invalid/a?password=a@secret", "http://..."),
        ("rtsp://me:123/secret@cam.invalid", "rtsp://..."),
        ("rtsp://me:secret", "rtsp://..."),
    ],
)
def test_an_address_is_named_by_its_host_alone(address, name):
    feed = feed_for(address)  # This opens nothing.
    assert feed.name == name
    assert "sec" not in feed.stem


def test_an_unknown_scheme_is_refused_without_its_password():
    with pytest.raises(ValueError, match=r"Cannot read rstp://cam\.invalid\. .*rtsp"):
        open_source("rstp://me:secret@cam.invalid/a")


@pytest.mark.parametrize(
    "address",
    ["rtsp//me:secret@cam.invalid/a", "rtsp:me:secret@cam.invalid", "me:sec/ret@cam.invalid", "cam.invalid?pwd=secret"],
)
def test_a_mistyped_address_is_refused_without_its_password(address):
    with pytest.raises(FileNotFoundError, match="Write an address as") as refusal:
        open_source(address)
    assert "sec" not in str(refusal.value)


def test_a_missing_file_with_an_at_sign_is_named():
    with pytest.raises(FileNotFoundError, match=r"There is no .*photo@2x\.png"):
        open_source("photo@2x.png")


def test_a_wrong_password_is_explained_and_not_shown():
    with Camera(numbered, login="me:right") as camera:
        address = camera.address.replace("right", "hunter2")
        with pytest.raises(OSError, match=f"Cannot open rtsp://{camera.host}: .*401") as caught:
            open_source(address)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "answer")])
def test_a_server_that_refuses_or_never_answers_is_given_up(listens, cause, monkeypatch):
    monkeypatch.setattr(live_feeds, "TIMEOUT_SECONDS", 0.5)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        with pytest.raises(OSError, match=f"Cannot open rtsp://127.0.0.1:.*{cause}"):
            open_source(f"rtsp://127.0.0.1:{server.getsockname()[1]}/live")
    assert not live_threads()


def test_a_file_on_a_web_server_is_not_taken_for_a_live_stream(tmp_path):
    write_clip(tmp_path / "a.mkv", [numbered(0)] * 5)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            with pytest.raises(ValueError, match="Download it"):
                open_source(f"http://127.0.0.1:{server.server_port}/a.mkv")
        finally:
            server.shutdown()


def test_a_path_wins_over_a_camera_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("by-id").symlink_to("/dev/video7")
    assert [feed_for(x).name for x in ("0", "/dev/video12", "by-id")] == ["camera 0", "camera 12", "camera 7"]
    assert feed_for("./0") is feed_for(Path("0")) is None
    Path("0").mkdir()
    cv2.imwrite("0/a.png", numbered(0))
    assert [frame.name for frame in open_source("0").frames()] == ["a.png"]


def test_a_camera_that_is_not_there_is_explained():
    with pytest.raises(OSError, match=r"Cannot open camera 987\. Check that it is plugged in"):
        open_source("/dev/video987")


def test_a_camera_is_read_in_rgb_until_it_is_unplugged(tmp_path, monkeypatch):
    """OpenCV's own capture reads a clip here, in place of a device."""
    clip, capture, asked = write_clip(tmp_path / "a.mp4", [numbered(n) for n in range(9)]), cv2.VideoCapture, []
    monkeypatch.setattr(cv2, "VideoCapture", lambda device, _: asked.append(device) or capture(str(clip)))
    source, frames = open_source(3), []
    with pytest.raises(OSError, match="camera 3 has stopped giving frames"):
        frames.extend(source.frames())
    source.close()
    assert (asked, frames[0].name, number_in(frames[-1].load())) == ([3], "camera3_000000.jpg", 8)
    assert frames[0].load()[4, 4].tolist() == pytest.approx([200, 0, 0], abs=8)
