"""Counting, measuring, tracking, exporting and ending early, from the command and from `mrcnn.detect`."""

import csv
import json
import signal
import subprocess
import sys
import warnings

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import mrcnn
from mrcnn import datasets
from mrcnn.cli import detect as command
from mrcnn.cli import main
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.drawing.colors import class_color
from mrcnn.inference.limit import InstanceLimitWarning
from mrcnn.inference.sources import open_source
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import growing_table
from tests.clips import Mover, draw, write_clip
from tests.datasets import exports
from tests.support import ROOT, TRAINED_BY_RECIPE, Data

PHOTOS, BLANK = [Data().load_image(index) for index in range(3)], np.full((64, 64, 3), 30, np.uint8)
# The first two cross at frame 16, as they pass through the picture. The third comes later.
MOVERS = [
    Mover(1, 9, (240, 120, 120), (32, 30), 16, (2.5, 0)),
    Mover(2, 10, (120, 240, 130), (32, 34), 16, (-2.5, 0.5)),
    Mover(3, 11, (130, 140, 250), (30, 32), 48, (0, 2.5)),
]


@pytest.fixture(scope="module")
def model():
    return mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.7, INTENSITY_SCALING="bit_depth")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def detect(model, monkeypatch, out):
    """The command, spared the building of its model."""
    monkeypatch.setattr(command, "_open_model", lambda *_: model)
    return lambda source, *more: main(["detect", *map(str, [TRAINED_BY_RECIPE, source, "--out", out, *more])])


@pytest.fixture
def refusal(monkeypatch, out, capsys):
    """The error of a command that must fail before it opens a model."""
    monkeypatch.setattr(command, "_open_model", lambda *_: pytest.fail("The model was opened."))

    def run(source, *more):
        assert main(["detect", *map(str, [TRAINED_BY_RECIPE, source, "--out", out, *more])]) == 1
        return capsys.readouterr().err

    return run


@pytest.fixture
def photos(tmp_path):
    for name, pixels in zip("abcd", [*PHOTOS, BLANK], strict=True):
        exports.write(tmp_path / f"photos/{name}.png", pixels)
    return tmp_path / "photos"


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def document(out):
    return json.loads((out / "detections.json").read_text())


def test_every_image_is_counted_and_awkward_class_names_keep_their_own_columns(model, photos, out, monkeypatch):
    monkeypatch.setattr(model, "known_names", ["BG", "Total", "=x", "=x"])
    run, found = mrcnn.detect(model, photos, out), model([*PHOTOS, BLANK])
    rows = rows_of(out / "counts.csv")
    assert list(rows[0]) == ["image", "total", "capped", "Total (2)", "'=x", "'=x (2)"]
    assert [list(map(int, list(row.values())[1:])) for row in rows] == [
        [len(each), 0, *np.bincount(each.class_ids, minlength=4)[1:]] for each in found
    ]
    assert (rows[3]["image"], rows[3]["total"]) == ("d.png", "0")
    assert (run.images, run.objects) == (4, sum(map(len, found)))
    ranking = datasets.least_sure(out / "detections.json")
    assert [row["image"] for row in rows_of(out / "label_next.csv")] == [each.image for each in ranking]


def test_capped_images_are_named_and_marked(photos, out):
    with pytest.warns(InstanceLimitWarning, match=r"3 image.*a\.png, b\.png, c\.png\. "):
        run = mrcnn.detect(TRAINED_BY_RECIPE, photos, out, min_score=0.7, DEVICE="cpu", DETECTION_MAX_INSTANCES=1)
    assert [row["capped"] for row in rows_of(out / "counts.csv")] == ["1", "1", "1", "0"]
    assert run.capped == ["a.png", "b.png", "c.png"]


def test_a_mixed_folder_is_measured_in_its_own_values_and_ids_are_the_label_images(detect, model, tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    grey, deep = PHOTOS[0].max(2), PHOTOS[1].astype(np.uint16) * 257
    Image.fromarray(grey).save(folder / "a.png")
    calibration = {"resolution": (0.002, 0.004), "metadata": {"unit": "nm", "axes": "CYX"}}
    tifffile.imwrite(folder / "b.tif", np.moveaxis(deep, 2, 0), imagej=True, **calibration)
    assert detect(folder, "--measure", "--format", "labels") == 0
    rows = rows_of(out / "detections.csv")
    assert ",".join(rows[0]).startswith("image,class_id,class,score,x1,y1,x2,y2,area,id,centroid_x,centroid_y,")
    for name, pixels, pixel_area in [("a.png", grey[..., None], None), ("b.tif", deep, 0.125)]:
        found, own = model(folder / name), [row for row in rows if row["image"] == name]
        np.testing.assert_array_equal(tifffile.imread(out / f"labels/masks/{name[0]}.tif"), found.label_image())
        assert [int(row["id"]) for row in own] == list(range(1, len(found) + 1)) != []
        for row, mask in zip(own, found.masks, strict=True):
            means = [float(row[key]) for key in row if "intensity" in key and row[key]]
            assert means == pytest.approx(pixels[mask].mean(0).tolist())
            assert float(row["area_um2"] or 0) == pytest.approx(mask.sum() * (pixel_area or 0))
    assert detect(folder, "--pixel-size", "2mm") == 0
    assert all(float(row["area_mm2"]) == 4 * int(row["area"]) for row in rows_of(out / "detections.csv"))


def test_a_video_is_measured_in_pixels(model, tmp_path, out):
    run = mrcnn.detect(model, write_clip(tmp_path / "a.mp4", PHOTOS), out, measure=True, pictures=False)
    rows = rows_of(out / "detections.csv")
    assert (run.images, {row["frame"] for row in rows}) == (3, {"0", "1", "2"})
    assert all(int(row["x1"]) < float(row["centroid_x"]) < int(row["x2"]) for row in rows)


def test_slices_that_are_said_to_be_channels_are_exported(model, tmp_path, out):
    tifffile.imwrite(stack := tmp_path / "a.tif", np.moveaxis(PHOTOS[0], 2, 0), imagej=True, metadata={"axes": "ZYX"})
    mrcnn.detect(model, stack, out, stack="channels", format="labels")
    np.testing.assert_array_equal(tifffile.imread(out / "labels/masks/a.tif"), model(PHOTOS[0]).label_image())
    np.testing.assert_array_equal(datasets.read_image(next((out / "labels/images").iterdir())), PHOTOS[0])


def test_an_image_that_cannot_be_used_has_a_row_without_counts(detect, photos, tmp_path, out):
    def uncounted():
        return [row["image"] for row in rows_of(out / "counts.csv") if row["total"] == row["square"] == ""]

    assert detect(photos) == 0
    assert uncounted() == []
    dataset = (out / "detections.json").rename(tmp_path / "labels.json")
    (out / "detections.csv").unlink()
    (photos / "b.png").write_text("no picture")
    tifffile.imwrite(photos / "e.tif", np.zeros((5, 64, 64), np.uint8), metadata={"axes": "CYX"})
    assert detect(photos) == 1
    assert (uncounted(), len(rows_of(out / "counts.csv"))) == (["b.png", "e.tif"], 5)
    (photos / "c.png").unlink()
    assert detect(dataset) == 1
    assert (sorted(uncounted()), len(rows_of(out / "counts.csv"))) == (["b.png", "c.png"], 4)


def test_an_export_that_is_not_this_runs_is_pointed_out(model, photos, out, monkeypatch):
    assert mrcnn.detect(model, photos, out, format="labels").notes == []
    assert f"{out / 'labels'} is from an earlier run" in str(mrcnn.detect(model, photos / "a.png", out))
    assert not (out / "INCOMPLETE.txt").exists()
    monkeypatch.setattr(datasets, "write", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        mrcnn.detect(model, photos, out, format="labels")
    assert "labels/ has not been written" in (out / "INCOMPLETE.txt").read_text()


def test_a_table_that_widens_keeps_its_earlier_rows(tmp_path):
    with OutputFolder(tmp_path, "detect").claimed() as out, growing_table(out, "a.csv") as table:
        table.add([("image", ['a "\r\n b', "=c"]), ("x", [1, 2.5])])
        table.add([("image", ["d"]), ("y", [3])])
    rows = [list(row.values()) for row in rows_of(tmp_path / "a.csv")]
    assert rows == [['a "\r\n b', "1", ""], ["'=c", "2.5", ""], ["d", "", "3"]]


def test_a_portrait_clip_with_a_crossing_is_counted_right(detect, tmp_path, out, capsys):
    steps = [step for step in range(66) if step % 7 != 3]
    upright = [draw(MOVERS, step, (64, 64)) for step in steps]
    times = np.divide(steps, 30)
    clip = write_clip(tmp_path / "a.mov", [np.rot90(pixels) for pixels, _ in upright], times, rotation=-90)
    assert detect(clip, "--track") == 0
    assert "Tracked 3 distinct object(s): 1 square, 1 circle, 1 triangle." in capsys.readouterr().out
    assert [row["count"] for row in rows_of(out / "track_counts.csv")] == ["1", "1", "1"]
    np.testing.assert_allclose([float(row["time"]) for row in rows_of(out / "counts.csv")], times, atol=1e-3)

    class_of = {row["track_id"]: int(row["class_id"]) for row in rows_of(out / "tracks.csv")}
    capture, seen = cv2.VideoCapture(str(out / "drawn/a_detected.mp4")), set()
    drawn = [capture.read()[1][..., ::-1] for _ in steps]
    for row in rows_of(out / "detections.csv"):
        frame, (x1, y1, x2, y2) = int(row["frame"]), (int(row[key]) for key in ("x1", "y1", "x2", "y2"))
        if steps[frame] in (8, 25, 44, 53):  # each is whole, before and after the crossing
            x, y = (x1 + x2) // 2, (y1 + 3 * y2) // 4  # clear of the caption
            mover = MOVERS[upright[frame][1][y, x] - 1]
            assert class_of[row["track_id"]] == mover.class_id
            tints = (np.array([class_color(number) for number in range(4)]) * 255 + mover.colour) / 2
            assert np.abs(drawn[frame][y, x] - tints).sum(1).argmin() == int(row["track_id"])
            seen.add((steps[frame], mover.class_id))
    assert seen == {(8, 1), (8, 2), (25, 1), (25, 2), (44, 3), (53, 3)}


def test_a_short_time_series_is_tracked_and_a_later_run_leaves_no_old_tracks(detect, tmp_path, out):
    planes = np.moveaxis([draw(MOVERS, step, (64, 64))[0] for step in (46, 47, 48)], 3, 1)
    tifffile.imwrite(stack := tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "TCYX", "finterval": 90})
    assert detect(stack, "--track") == 0
    (track,) = rows_of(out / "tracks.csv")
    assert [track[key] for key in ("class", "frames", "last_frame", "last_time")] == ["triangle", "3", "2", "180.0"]
    assert sum(each.get("track_id") == 1 for each in document(out)["annotations"]) == 3
    assert detect(stack) == 0
    assert not list(out.glob("track*"))


def test_what_cannot_work_is_refused_before_the_model_is_opened(refusal, photos, tmp_path, out):
    volumes = np.zeros((2, 2, 8, 8), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", volumes, imagej=True, metadata={"axes": "TZYX"})
    assert "no order in time" in refusal(photos, "--track")
    assert "no order in time" in refusal(photos / "a.png", "--track")
    assert "along T and Z" in refusal(tmp_path / "a.tif", "--track")
    assert "--track too" in refusal(photos, "--track-gap", 3)
    assert "furlong" in refusal(photos, "--pixel-size", "2furlong")
    exports.write(out / "via/mine.json", "mine")
    assert "mine.json" in refusal(photos, "--format", "via")
    exports.write(out / "counts.csv", "image,total\n")
    assert "counts.csv was not written by mrcnn detect" in refusal(photos)


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_a_videos_export_is_read_by_its_own_path_and_not_as_part_of_a_dataset(model, tmp_path, format):
    for split in ("train", "val"):
        exports.yolo(root := tmp_path / "data", split, exports.scenes(0))

    def contents():
        names = [frame.name for frame in open_source(root).frames()]
        return exports.contents_of(datasets.load_splits(root)["train"]), names

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        before = contents()
    run = mrcnn.detect(model, write_clip(tmp_path / "a.mp4", PHOTOS), root / "train/images/out", format=format)
    with pytest.warns(UserWarning, match=f"left out.* Found 1: those in train/images/out/{format}/") as caught:
        assert contents() == before
    assert len(caught) == 1
    export = datasets.load(run.folder / format)
    assert export.num_images == 3
    assert sum(len(export.load_mask(index)[1]) for index in range(3)) == run.objects > 0


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (RuntimeError("GPU"), 1)])
def test_a_run_that_ends_early_is_kept_and_marked_until_one_finishes(
    detect, model, tmp_path, out, monkeypatch, capsys, ending, status
):
    clip, real, calls = write_clip(tmp_path / "a.mp4", PHOTOS[:1] * 6), model.find, []

    def ends(*arguments, **options):
        calls.append(None)
        if len(calls) == 3 and status > 1:
            signal.raise_signal(ending)
        if len(calls) == 4 and status == 1:
            raise ending
        return real(*arguments, **options)

    monkeypatch.setattr(model, "find", ends)
    assert detect(clip, "--track") == status
    assert "incomplete" in "".join(capsys.readouterr())
    assert "3 of 6" in (out / "INCOMPLETE.txt").read_text()
    assert document(out)["info"]["complete"] is False
    assert len(document(out)["images"]) == len(rows_of(out / "counts.csv")) == 3
    assert cv2.VideoCapture(str(out / "drawn/a_detected.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    assert detect(clip) == 0
    assert document(out)["info"]["complete"] is True
    assert document(out)["info"]["description"].endswith(f"mask-rcnn {mrcnn.__version__}")
    left = sorted(x.name for x in out.iterdir())
    assert left == [".written-by-mrcnn-detect", "counts.csv", "detections.csv", "detections.json", "drawn"]


def test_from_python_ctrl_c_is_raised_once_the_results_are_safe(model, photos, out, monkeypatch):
    real = model.find
    monkeypatch.setattr(model, "find", lambda *x, **y: signal.raise_signal(signal.SIGINT) or real(*x, **y))
    with pytest.raises(KeyboardInterrupt):
        mrcnn.detect(model, photos, out)
    assert len(document(out)["images"]) == 1
    with pytest.raises(ValueError, match="loaded already"):
        mrcnn.detect(model, photos, out, min_score=0.1)


def test_two_runs_do_not_share_a_folder(model, photos, out):
    with OutputFolder(out, "detect").claimed(), pytest.raises(RuntimeError, match="Another run"):
        mrcnn.detect(model, photos, out)


KILLED = """
import itertools, signal, sys, mrcnn
model, calls = mrcnn.load(sys.argv[1], DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.7), itertools.count()
real = model.find
model.find = lambda *x, **y: real(*x, **y) if next(calls) < 2 else signal.raise_signal(signal.SIGKILL)
mrcnn.detect(model, *sys.argv[2:])
"""


@pytest.mark.slow
def test_a_killed_run_leaves_its_rows_and_the_mark_and_the_next_one_clears_up(detect, tmp_path, out):
    clip = write_clip(tmp_path / "a.mp4", PHOTOS)
    killed = subprocess.run([sys.executable, "-c", KILLED, TRAINED_BY_RECIPE, clip, out], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert "killed" in (out / "INCOMPLETE.txt").read_text()
    rows = rows_of(out / "detections.partial.csv")
    # Frame 1 is being written while the network searches frame 2.
    assert {row["frame"] for row in rows} in ({"0"}, {"0", "1"})
    assert detect(clip) == 0
    assert rows_of(out / "detections.csv")[: len(rows)] == rows
    left = sorted(x.name for x in out.rglob("*") if x.is_file())
    assert left == [".written-by-mrcnn-detect", "a_detected.mp4", "counts.csv", "detections.csv", "detections.json"]
