import base64
import io

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from mrcnn.io.video import VideoReader, video_writer
from tests.browser import browser_page
from tests.clips import write_clip

COLOURS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [230, 230, 230]]], np.uint8)
QUARTERS = COLOURS.repeat(32, 0).repeat(48, 1)
# As a phone records in changing light.
TIMES = np.cumsum([0, 1, 1, 3, 1, 6, 2, 1, 9, 1, 1, 2]) / 30
GREYS = [np.full((48, 64, 3), 20 * number + 10, np.uint8) for number in range(len(TIMES))]


def corners(pixels):
    return pixels[[8, -8]][:, [8, -8], :3].astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_video_is_read_as_a_player_shows_it(tmp_path, rotation, mirrored):
    clip = write_clip(tmp_path / "a.mov", [QUARTERS] * 3, rotation=rotation, mirrored=mirrored)
    shown = np.rot90(QUARTERS, rotation // 90)[:, :: -1 if mirrored else 1]
    frames = [pixels for _, pixels in VideoReader(clip)]
    assert [frame.shape for frame in frames] == [shown.shape] * 3
    assert np.abs(corners(frames[2]) - corners(shown)).max() < 8


@pytest.mark.parametrize(("name", "sound"), [("a.mp4", 0), ("a.mp4", 3), ("a.mkv", 0), ("a.mkv", 3), ("a.mts", 0)])
def test_frames_have_their_own_times_and_none_is_missed(tmp_path, name, sound):
    video = VideoReader(write_clip(tmp_path / name, GREYS, TIMES, sound=sound))
    numbers, times, frames = zip(*video.timed_frames(), strict=True)
    assert numbers == tuple(range(len(TIMES)))
    np.testing.assert_allclose(times, TIMES, atol=1e-3)
    np.testing.assert_allclose(np.mean(frames, (1, 2, 3)), np.mean(GREYS, (1, 2, 3)), atol=3)
    assert video.shortfall() is None


def test_an_avi_whose_frames_are_stored_out_of_order_has_even_times(tmp_path):
    video = VideoReader(write_clip(tmp_path / "a.avi", [np.roll(QUARTERS, x, 1) for x in range(20)], rate=10))
    np.testing.assert_allclose([time for _, time, _ in video.timed_frames()], np.arange(20) / 10, atol=1e-6)
    assert video.shortfall() is None


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv"])
def test_a_video_that_is_cut_off_says_so(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 255, (30, 48, 64, 3), np.uint8)
    clip = write_clip(tmp_path / name, noise)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    video = VideoReader(clip)
    assert 5 < len(list(video)) < 20
    assert "cut off" in video.shortfall()


def test_a_video_whose_name_and_tags_are_not_utf8_is_read(tmp_path):
    data = write_clip(tmp_path / "a.mp4", GREYS).read_bytes()
    assert b"VideoHandler" in data
    (path := tmp_path / "caf\udce9.mp4").write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(list(VideoReader(path))) == len(GREYS)


def written(path):
    with video_writer(path, len(TIMES) / TIMES[-1], (47, 63)) as append:
        for time, grey in zip(TIMES, GREYS, strict=True):
            frame = grey[:47, :63].copy()
            frame[:16, :16] = COLOURS[0, 1]
            append(frame, time)
    return path


def test_the_written_video_is_h264_with_its_index_first_and_keeps_the_times(tmp_path):
    data = written(path := tmp_path / "50% é:.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    capture, times = cv2.VideoCapture(str(path)), []
    while capture.grab():
        times.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
    np.testing.assert_allclose(times, TIMES, atol=1e-3)


SHOW = """async ([source, time]) => {
    const video = document.createElement("video");
    const event = name => new Promise((done, fail) => { video["on" + name] = done; video.onerror = fail; });
    video.muted = true;
    video.src = source;
    await event("loadeddata");
    if (time === null) { video.play(); await event("ended"); } else { video.currentTime = time; await event("seeked"); }
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [video.videoWidth, video.videoHeight];
    const context = canvas.getContext("2d");
    // On a busy machine, "seeked" can come before there is a frame to draw. The canvas then stays transparent.
    for (let tries = 0; tries < 500 && !context.getImageData(0, 0, 1, 1).data[3]; tries++) {
        await new Promise(done => setTimeout(done, 10));
        context.drawImage(video, 0, 0);
    }
    return canvas.toDataURL().split(",")[1];
}"""


@pytest.mark.slow
def test_a_browser_plays_it_in_time_and_turns_a_portrait_video_as_we_do(tmp_path):
    ours, portrait = written(tmp_path / "a.mp4"), write_clip(tmp_path / "b.mp4", [QUARTERS] * 3, rotation=-90)
    with browser_page() as page:

        def shown(path, time):
            source = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
            return np.asarray(Image.open(io.BytesIO(base64.b64decode(page.evaluate(SHOW, [source, time])))))

        assert shown(ours, None).shape[:2] == (48, 64)  # once it has played to the end
        # Just before the next frame is due.
        for time, grey in zip([*(TIMES[1:] - 0.01).tolist(), TIMES[-1].item() + 0.05], GREYS, strict=True):
            picture = corners(shown(ours, time))
            assert np.abs(picture[1, 1] - grey[0, 0]).max() < 5
            assert np.abs(picture[0, 0] - COLOURS[0, 1]).max() < 8
        in_browser, (_, read) = shown(portrait, 0.01), next(iter(VideoReader(portrait)))
    assert in_browser.shape[:2] == read.shape[:2] == (96, 64)
    np.testing.assert_array_equal(corners(in_browser) > 128, corners(read) > 128)
