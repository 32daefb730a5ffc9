"""`Model.stream`, and `mrcnn detect` on a live source."""

import csv
import gc
import itertools
import json
import signal
import threading
import weakref

import numpy as np
import pytest
from PIL import Image

import mrcnn
from mrcnn.cli import detect as command
from mrcnn.cli import main
from mrcnn.inference.detect.recording import Recorder
from mrcnn.inference.tracking.tracker import Moment, Tracker
from mrcnn.io import live_feeds, video
from mrcnn.io.threads import write_behind
from tests.clips import write_clip
from tests.live_servers import RATE, Camera
from tests.support import TRAINED, Data, run_python

PHOTOS = [Data().load_image(index) for index in range(3)]


@pytest.fixture(scope="module")
def model():
    loaded = mrcnn.load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.5)
    loaded(PHOTOS[0])
    return loaded


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", [PHOTOS[0]] * 8 + [PHOTOS[1]] * 8)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("mrcnn-")]


def before_each_search(model, monkeypatch, action):
    real, calls = model.find, itertools.count(1)
    monkeypatch.setattr(model, "find", lambda *x, **y: (action(next(calls)), real(*x, **y))[1])


def test_a_stream_gives_what_detect_writes(model, clip, tmp_path):
    mrcnn.detect(model, clip, tmp_path / "out", track=True, pictures=False)
    written = [
        (x["image"], int(x["frame"]), float(x["time"]), int(x["x1"]), int(x["track_id"] or 0))
        for x in rows_of(tmp_path / "out/detections.csv")
    ]
    streamed = [
        (found.image_name, found.page, round(found.frame_time, 6), one.boxes[0, 1], one.track_ids[0])
        for found in model.stream(clip, track=True)
        for one in found
    ]
    assert streamed == written
    ids = sorted({row[-1] for row in written} - {0})
    assert len(ids) > 1
    assert [int(row["track_id"]) for row in rows_of(tmp_path / "out/tracks.csv")] == ids


def test_a_folder_is_streamed_in_tiles_and_a_bad_file_is_skipped(model, tmp_path):
    Image.fromarray(wide := np.hstack(PHOTOS)).save(tmp_path / "b.png")
    (tmp_path / "a.png").write_text("no picture")
    with pytest.warns(UserWarning, match="Skipped: .*a.png"):
        [found] = model.stream(tmp_path, tile=64, overlap=24)
    assert len(found)
    np.testing.assert_array_equal(found.masks, model(wide, tile=64, overlap=24).masks)
    with pytest.raises(ValueError, match="no order in time"):
        next(model.stream(tmp_path, track=True))
    with pytest.raises(ValueError, match="Give their side too"):
        next(model.stream(tmp_path, overlap=8))
    with pytest.warns(UserWarning, match="Skipped"), pytest.raises(ValueError, match="No image of"):
        next(model.stream(tmp_path / "a.png"))


def test_a_stream_keeps_no_earlier_result_and_closing_it_ends_its_threads(model, clip):
    results = model.stream(clip, track=True)
    earlier = [weakref.ref(next(results)) for _ in range(8)]
    gc.collect()
    assert not any(each() is not None for each in earlier[:-1])
    assert our_threads()
    results.close()
    assert not our_threads()


def test_closing_a_live_stream_hangs_up(model):
    with Camera(lambda _: PHOTOS[0]) as camera:
        results = model.stream(camera.address, track=True)
        assert next(results).track_ids.any()
        results.close()
        assert not our_threads()
        assert camera.left.wait(60)


def test_the_pipeline_needs_no_tensorflow():
    run_python("-c", "import sys, mrcnn.inference.detect.job; assert 'tensorflow' not in sys.modules")


def test_decoding_the_network_and_writing_run_at_the_same_time(model, clip, tmp_path, monkeypatch):
    """The three can pass the barrier only together: frame 2 is decoded, frame 1 searched and frame 0 written."""
    together, searchers = threading.Barrier(3, timeout=60), set()

    def meeting(function, call):
        calls = itertools.count()
        return lambda *x, **y: (next(calls) == call and together.wait(), function(*x, **y))[1]

    before_each_search(model, monkeypatch, lambda _: searchers.add(threading.current_thread()))
    monkeypatch.setattr(video, "upright", meeting(video.upright, 2))
    monkeypatch.setattr(model, "find", meeting(model.find, 1))
    monkeypatch.setattr(Recorder, "add", meeting(Recorder.add, 0))
    assert mrcnn.detect(model, clip, tmp_path / "out").images == 16
    assert searchers == {threading.current_thread()}


def test_writing_stays_close_behind_and_ends_at_its_first_error():
    written = []

    def hand_over_all():
        with write_behind(lambda x: written.append(1 / (5 - x) and x), 2) as write:
            for number in range(20):
                write(number)
                assert len(written) >= number - 1

    with pytest.raises(ZeroDivisionError):
        hand_over_all()
    assert written == [0, 1, 2, 3, 4]


def test_ctrl_c_ends_a_live_run_with_whole_results_and_no_password(model, tmp_path, monkeypatch, capfd):
    def lag_and_stop(call):
        awaited = camera.sent + 4
        while camera.sent < awaited:
            assert not camera.left.wait(0.01)
        if call == 8:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "_open_model", lambda *_: model)
    before_each_search(model, monkeypatch, lag_and_stop)
    with Camera(lambda _: PHOTOS[0], login="me:hunter2") as camera:
        assert main(["detect", str(TRAINED), camera.address, "--track"]) == 0
    [out], printed = (tmp_path / "runs/detect").iterdir(), "".join(capfd.readouterr())
    document = json.loads((out / "detections.json").read_text())
    numbers, times = np.array([(image["frame"], image["time"]) for image in document["images"]]).T
    assert document["info"]["complete"]
    assert not (out / "INCOMPLETE.txt").exists()
    assert len(numbers) == 8 < numbers[-1]
    assert f"Dropped {numbers[-1] - 7:.0f} of {numbers[-1] + 1:.0f} frames" in printed
    np.testing.assert_allclose(times, numbers / RATE, atol=1e-3)
    assert "8" in [row["frames"] for row in rows_of(out / "tracks.csv")]
    [drawn] = (out / "drawn").iterdir()
    np.testing.assert_allclose([time for _, time, _ in video.VideoReader(drawn).timed_frames()], times, atol=1e-3)
    assert "hunter2" not in printed
    assert not [x for x in out.rglob("*") if "hunter2" in str(x) or (x.is_file() and b"hunter2" in x.read_bytes())]


def test_a_stall_is_an_error_and_the_results_so_far_are_kept(model, tmp_path, monkeypatch):
    def stall(call):
        if call == 3:
            camera.stalled.set()
            monkeypatch.setattr(live_feeds, "TIMEOUT_SECONDS", 0.5)

    before_each_search(model, monkeypatch, stall)
    with (
        Camera(lambda _: PHOTOS[0], login="me:hunter2") as camera,
        pytest.warns(UserWarning, match="marked as incomplete"),
        pytest.raises(OSError, match=f"rtsp://{camera.host} sent no frame"),
    ):
        mrcnn.detect(model, camera.address, tmp_path / "out", track=True)
    assert len(rows_of(tmp_path / "out/counts.csv")) >= 3
    explanation = (tmp_path / "out/INCOMPLETE.txt").read_text()
    assert "sent no frame" in explanation
    assert "hunter2" not in explanation


def ids_of(tracker, boxes_by_frame):
    settled = []
    for number, boxes in boxes_by_frame.items():
        ones = np.ones(len(boxes), int)
        settled += tracker.add(None, Moment(number, number / 30), (100, 2000), np.reshape(boxes, (-1, 4)), ones, ones)
    return [ids.tolist() for _, ids in [*settled, *tracker.finish()]]


@pytest.mark.parametrize("options", [{}, {"gap": 1, "min_frames": 3}])
@pytest.mark.parametrize("gaps", [(1, 2), (3, 9, 4), (40, 50)])
def test_dropped_frames_are_no_misses_to_the_tracker(gaps, options):
    numbers = [0, *(90 + np.cumsum(gaps * 6)).tolist()]  # The network's first run is slow.
    speed = 15 / max(gaps)
    frames = {n: [[10, (n - 90) * speed, 40, (n - 90) * speed + 30]] if n else [] for n in numbers}
    assert ids_of(Tracker(rate=30, drops_frames=True, **options), frames)[1:] == [[1]] * (len(numbers) - 1)


def test_the_tracker_hands_over_the_objects_that_are_gone():
    frames = {n: [[10, 10, 40, 40], [10, 100 + n // 6 * 300, 40, 130 + n // 6 * 300]] for n in range(30)}
    ended = []
    tracker = Tracker(gap=1, on_end=ended.append)
    assert ids_of(tracker, frames) == [[1, 2 + n // 6] for n in range(30)]
    assert ([x.id for x in ended], [x.id for x in tracker.tracks]) == ([2, 3, 4, 5], [1, 6])
