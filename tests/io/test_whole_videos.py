"""Every frame of a video or an animation is read, or its loss is reported."""

import av
import numpy as np
import pytest
from PIL import Image, features

from mrcnn.inference.sources import check_ordered, open_source
from tests.clips import write_clip

GREYS = [np.full((48, 64, 3), 20 * number + 10, np.uint8) for number in range(12)]
NOISE = np.random.default_rng(1).integers(0, 255, (96, 128, 3), np.uint8)


def read(path):
    """The frames that load, with their pixels, and all that is reported."""
    source, frames, faults = open_source(path), [], []
    for frame in source.frames():
        try:
            frames.append((frame, frame.load()))
        except OSError as error:
            faults.append(str(error))
    return frames, faults + list(filter(None, [source.video and source.video.shortfall()]))


def assert_greys(frames, expected=GREYS):
    np.testing.assert_allclose([x.mean() for _, x in frames], [x.mean() for x in expected], atol=4)


def animation(path, kind=None, frames=GREYS, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, kind, save_all=True, append_images=rest, **options)
    return path


def encode(path, codec, form=None, streams=(GREYS,)):
    with av.open(str(path), "w", form) as container:
        opened = [container.add_stream(codec, 25, width=x[0].shape[1], height=len(x[0])) for x in streams]
        for stream, frames in zip(opened, streams, strict=True):
            stream.codec_context.gop_size = 6
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "kind"), [("a.GIF", "GIF"), ("a.png", "PNG"), ("a.webp", "WEBP"), ("a.avif", "AVIF"), ("a.jpg", "GIF")]
)
def test_an_animation_is_a_video_with_its_own_times(tmp_path, name, kind):
    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("This Pillow has no AVIF.")
    durations = [40, 200, 70] * 4
    path = animation(tmp_path / name, kind, duration=durations)
    check_ordered(open_source(path))
    frames, faults = read(path)
    assert not faults
    assert_greys(frames)
    np.testing.assert_allclose([frame.time for frame, _ in frames], np.cumsum([0, *durations[:-1]]) / 1000)


def test_the_poster_of_an_apng_is_no_frame_and_one_frame_is_a_photo(tmp_path):
    assert_greys(read(animation(tmp_path / "a.png", default_image=True))[0], GREYS[1:])
    assert open_source(animation(tmp_path / "a.gif", frames=GREYS[:1])).video is None


def test_transparent_parts_of_an_animation_are_white(tmp_path):
    opacity = np.zeros((48, 64), np.uint8)
    opacity[:, 32:] = 255
    frames, _ = read(animation(tmp_path / "a.png", frames=[np.dstack([grey, opacity]) for grey in GREYS[:2]]))
    assert [pixels[0, [0, -1], 0].tolist() for _, pixels in frames] == [[255, 10], [255, 30]]


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_that_is_cut_off_says_so(tmp_path, name):
    path = animation(tmp_path / name, frames=[np.roll(NOISE, n, 1) for n in range(6)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    frames, (fault,) = read(path)
    assert (len(frames), "cut off" in fault) == (3, True)


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [
        ("a.M2TS", "libx264", "mpegts"),
        ("a.ts", "mpeg2video", None),
        ("a.wmv", "wmv2", None),
        ("a.mpg", "mpeg1video", None),
        ("a.ogv", "libvpx", None),
        ("a.mxf", "mpeg2video", None),
        ("a.h264", "libx264", None),
        ("a.lrv", "libx264", "mp4"),
    ],
)
def test_every_usual_container_is_read_whole(tmp_path, name, codec, form):
    frames, faults = read(encode(tmp_path / name, codec, form))
    assert not faults
    assert_greys(frames)


@pytest.mark.parametrize(("suffix", "codec"), [(".ts", "libx264"), (".mpg", "mpeg2video")])
def test_joined_recordings_of_two_sizes_are_read_whole(tmp_path, suffix, codec):
    path, larger = tmp_path / f"a{suffix}", [x.repeat(2, 0) for x in GREYS]
    path.write_bytes(b"".join(encode(path, codec, streams=[each]).read_bytes() for each in (GREYS, larger)))
    frames, faults = read(path)
    assert not faults
    assert [len(pixels) for _, pixels in frames] == [48] * 12 + [96] * 12
    np.testing.assert_allclose([frame.time for frame, _ in frames], np.arange(24) / 25, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libvpx"), ("a.ts", "mpeg2video"), ("a.mpg", "mpeg1video"), ("a.mp4", "libx264")]
)
def test_damage_in_the_middle_is_reported_and_the_end_is_still_read(tmp_path, name, codec):
    path = encode(tmp_path / name, codec, streams=[[np.roll(NOISE, 3 * n, 1) for n in range(48)]])
    data = bytearray(path.read_bytes())
    start, length = len(data) * 2 // 5, len(data) // 6
    data[start : start + length] = bytes(length)
    path.write_bytes(data)
    frames, (fault,) = read(path)
    assert "damaged" in fault
    assert frames[-1][0].time == pytest.approx(47 / 25)


def test_a_cover_and_a_preview_are_passed_over_and_a_second_camera_is_reported(tmp_path):
    cover, preview = [NOISE], [x[:16, :16].copy() for x in GREYS[:5]]
    with pytest.warns(UserWarning, match="preview"):
        frames, faults = read(encode(tmp_path / "a.mkv", "mpeg4", streams=[cover, preview, GREYS]))
    assert not faults
    assert_greys(frames)
    frames, (fault,) = read(encode(tmp_path / "b.mkv", "mpeg4", streams=[GREYS, GREYS[::-1]]))
    assert_greys(frames)
    assert "-map 0:1" in fault


def test_a_folder_gives_its_photos_and_every_frame_of_its_videos(tmp_path):
    (tmp_path / "day").mkdir()
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    write_clip(tmp_path / "day/b.MP4", GREYS[:3])
    animation(tmp_path / "day/b.gif", frames=GREYS[:2])
    (tmp_path / "broken.mov").write_bytes(b"\0" * 50)
    (tmp_path / "script.ts").write_text("Given: let frames = 0;")
    cut = write_clip(tmp_path / "cut.mkv", [np.roll(NOISE, 40 * n * n) for n in range(30)])
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    frames, faults = read(tmp_path)
    names = [frame.name for frame, _ in frames if not frame.name.startswith("cut.mkv_")]
    videos = [f"day/b.{suffix}_{n:06d}.jpg" for suffix, count in (("MP4", 3), ("gif", 2)) for n in range(count)]
    assert (names, len(frames) > len(names)) == (["a.png", *videos], True)
    assert [("broken.mov" in x, "cut.mkv" in x) for x in faults] == [(True, False), (False, True)]
    with pytest.raises(ValueError, match="one at a time"):
        check_ordered(open_source(tmp_path))


def test_a_video_that_was_trimmed_without_encoding_is_not_called_cut_off(tmp_path):
    path = encode(tmp_path / "a.mov", "libx264", streams=[GREYS * 5])
    data = bytearray(path.read_bytes())
    # An editor such as QuickTime keeps all 60 frames, and shortens the edit list's duration, here to 480 ms.
    duration = data.rindex(b"elst") + 12
    data[duration : duration + 4] = (480).to_bytes(4, "big")
    path.write_bytes(data)
    frames, faults = read(path)
    assert (len(frames), faults) == (12, [])
    assert_greys(frames)
