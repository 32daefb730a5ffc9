import csv
import json
import os
import shutil
import signal
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from mrcnn import Model, datasets, load
from mrcnn.cli import detect as command
from mrcnn.cli import main
from mrcnn.inference.sources import open_source
from tests.datasets import exports
from tests.support import TRAINED, Data

NAMES = ["BG", "=1+1", 'a "b", c', "é"]
PHOTOS = {
    name: cv2.resize(Data().load_image(index), size)
    for index, (name, size) in enumerate({"=a.png": (64, 64), "b/a.png": (150, 99), "b/a.tif": (80, 120)}.items())
}


@pytest.fixture(scope="module")
def model():
    model = load(TRAINED, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3).mask_rcnn
    model.class_names = model.inner_model.class_names = NAMES
    return model


@pytest.fixture
def detect(model, monkeypatch, tmp_path):
    """The command, spared the building of its model."""
    monkeypatch.setattr(command, "_open_model", lambda *_: model.as_model())
    return lambda source, *more: main(["detect", *map(str, [TRAINED, source, "--out", tmp_path / "out", *more])])


@pytest.fixture
def photos(tmp_path):
    for name, pixels in PHOTOS.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_video(path, count):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 96))
    for index in range(count):
        writer.write(cv2.resize(Data(count).load_image(index), (128, 96))[..., ::-1].copy())
    writer.release()
    return path


def test_a_folder_on_two_replicas_gives_what_detect_does_and_bad_files_are_named(model, photos, tmp_path, capsys):
    (photos / "b/cut.png").write_bytes((photos / "=a.png").read_bytes()[:200])
    Image.fromarray(np.full((9, 9), np.nan, np.float32)).save(photos / "nan.tif")
    os.mkfifo(photos / "pipe.jpg")
    model.keras_model.save_weights(checkpoint := tmp_path / "model.h5")
    before, out = contents(photos), tmp_path / "out"
    assert main(["detect", *map(str, [checkpoint, photos, "--out", out, "--replicas", 2, "--device", "cpu"])]) == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("cut.png", "nan.tif", "pipe.jpg"))
    assert contents(photos) == before

    index, rows = (
        COCO(out / "detections.json"),
        csv.DictReader((out / "detections.csv").read_text("utf-8").splitlines()),
    )
    with pytest.warns(UserWarning, match="not listed"):
        read_back = datasets.load(out / "detections.json")
    assert read_back.class_names == NAMES
    for number, (name, pixels) in enumerate(PHOTOS.items()):
        want = model.detect([pixels])[0]
        assert len(want["scores"])
        np.testing.assert_array_equal(read_back.load_image(number), pixels)
        np.testing.assert_equal(read_back.load_mask(number), (want["masks"], want["class_ids"]))
        for i, (record, row) in enumerate(zip(index.imgToAnns[number + 1], rows, strict=False)):
            np.testing.assert_array_equal(index.annToMask(record), want["masks"][..., i])
            assert [int(row[key]) for key in ("y1", "x1", "y2", "x2")] == want["rois"][i].tolist()
            assert (int(row["area"]), float(row["score"])) == (want["masks"][..., i].sum(), record["score"])
            assert row["image"] == name.replace("=", "'=")
            assert row["class"] == NAMES[want["class_ids"][i]].replace("=", "'=")
    assert next(rows, None) is None
    assert '"\'=1+1"' in (out / "detections.csv").read_text("utf-8")
    drawn = {path.relative_to(out / "drawn").as_posix() for path in contents(out / "drawn")}
    assert drawn == {"=a_detected.png", "b/a_detected.png", "b/a_detected.tif.png"}
    assert 0 < np.mean(datasets.read_image(out / "drawn/b/a_detected.png") != PHOTOS["b/a.png"]) < 0.9


def test_a_video_gives_a_video_and_frames_that_the_reader_opens(detect, model, tmp_path):
    assert detect(write_video(tmp_path / "clip.avi", 5), "--save-frames") == 0
    drawn = cv2.VideoCapture(str(tmp_path / "out/drawn/clip_detected.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (5, 12)
    frames, first = datasets.load(tmp_path / "out"), cv2.resize(Data().load_image(0), (128, 96)).astype(int)
    assert frames.num_images == 5
    assert np.abs(frames.load_image(0) - first).mean() < 6
    decoded = next(open_source(tmp_path / "clip.avi").frames()).load()
    picture, want = drawn.read()[1][..., ::-1].astype(int), np.asarray(Model(model)(decoded).plot())
    assert np.abs(picture - want).mean() < np.abs(picture - first).mean() / 3


def test_a_video_that_is_cut_off_is_reported_and_its_start_is_kept(detect, tmp_path, capsys):
    clip = write_video(tmp_path / "clip.avi", 24)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 2 // 3])
    assert detect(clip, "--no-pictures") == 1
    assert "of the 24 frames" in capsys.readouterr().err
    assert 0 < len(COCO(tmp_path / "out/detections.json").imgs) < 24
    assert not (tmp_path / "out/drawn").exists()


def test_ctrl_c_keeps_the_results_so_far(detect, model, photos, tmp_path, monkeypatch):
    real = model.detect
    monkeypatch.setattr(model, "detect", lambda *x, **y: signal.raise_signal(signal.SIGINT) or real(*x, **y))
    assert detect(photos) == 130
    assert len(COCO(tmp_path / "out/detections.json").imgs) == 1


def test_an_input_is_never_overwritten(detect, photos, tmp_path, capsys):
    assert detect(photos / "=a.png") == 0
    before = contents(tmp_path)
    for source in (tmp_path / "out" / x for x in ("drawn", "drawn/=a_detected.png", "detections.json")):
        assert detect(source) == 1
        assert "--out" in capsys.readouterr().err
    assert detect(photos, "--out", photos) == 1
    assert contents(tmp_path) == before
    (link := tmp_path / "out/drawn/=a_detected.png").unlink()
    link.symlink_to(photos / "b/a.png")
    assert detect(photos) == 1
    assert link.is_symlink()
    assert contents(photos).items() <= before.items()


@pytest.mark.usefixtures("detect")
def test_by_default_each_run_has_its_own_folder_and_earlier_results_are_not_read(photos, monkeypatch):
    monkeypatch.chdir(photos)
    assert main(["detect", str(TRAINED), "."]) == 0
    exports.write(photos / "new.png", PHOTOS["=a.png"])
    assert main(["detect", str(TRAINED), "."]) == 0
    assert [len(COCO(f"runs/detect/{name}/detections.json").imgs) for name in ("photos", "photos-2")] == [3, 4]


def yolo_without_yaml(root, split, photos):
    exports.yolo(root, split, photos)
    (root / "data.yaml").unlink()


def yolo_with_labels_in_images(root, split, photos):
    exports.yolo(root, split, photos)
    for file in list((root / split / "labels").iterdir()):
        file.rename(root / split / "images" / file.name)
    (root / split / "labels").rmdir()


def yolo_in_one_folder(root, split, photos):
    yolo_with_labels_in_images(root, split, photos)
    (root / "data.yaml").unlink()
    for file in list((root / split / "images").iterdir()):
        file.rename(root / split / file.name)
    (root / split / "images").rmdir()


def coco_with_one_photo_folder(root, split, photos):
    exports.write_photos(root / "train2017", photos)
    exports.write(root / f"annotations/instances_{split}.json", exports.coco_document(photos))


def everything_in(root):
    splits = datasets.load_splits(root, warn=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*label image")
        names = [frame.name for frame in open_source(root).frames()]
    return {name: (exports.contents_of(each), each.problems) for name, each in splits.items()}, names


@pytest.mark.parametrize("out", [".", "val", "val/images/out", "val/labels", "json", "runs/val"])
@pytest.mark.parametrize(
    "write",
    [*exports.WRITERS, yolo_without_yaml, yolo_with_labels_in_images, yolo_in_one_folder, coco_with_one_photo_folder],
)
def test_a_dataset_reads_the_same_after_results_are_put_in_it(detect, tmp_path, write, out):
    root = tmp_path / "data"
    write(root, "train", exports.scenes(0))
    write(root, "val", exports.scenes(1, 2))
    places = [root, root / "val"] if write in (exports.via, yolo_without_yaml, yolo_in_one_folder) else [root]
    before = [everything_in(place) for place in places]
    assert [len(photos) for photos, _ in before[0][0].values()] == [3, 2]

    exports.write(photo := tmp_path / "new.png", np.zeros((64, 64, 3), np.uint8))
    assert detect(photo, "--out", root / out) == 0
    assert detect(write_video(tmp_path / "clip.avi", 1), "--save-frames", "--out", root / out) == 0
    assert [everything_in(place) for place in places] == before


@pytest.mark.parametrize("own", ["frames/clip_000000.jpg", "detections.csv", "detections.json"])
def test_someones_own_files_are_not_replaced(detect, tmp_path, capsys, own):
    exports.write(tmp_path / "out" / own, "mine")
    assert detect(write_video(tmp_path / "clip.avi", 1), "--save-frames") == 1
    assert own.split("/")[0] in capsys.readouterr().err
    assert contents(tmp_path / "out") == {tmp_path / "out" / own: b"mine"}


def test_someones_own_frames_in_the_place_of_saved_ones_are_not_replaced(detect, tmp_path):
    assert detect(clip := write_video(tmp_path / "clip.avi", 1), "--save-frames") == 0
    shutil.rmtree(tmp_path / "out/frames")
    exports.write(own := tmp_path / "out/frames/clip_000000.jpg", "mine")
    assert detect(clip, "--save-frames") == 1
    assert own.read_text() == "mine"


def test_an_empty_images_folder_does_not_hide_labels_beside_the_photos(tmp_path):
    yolo_in_one_folder(tmp_path, "data", exports.scenes(0))
    before = everything_in(tmp_path / "data")
    (tmp_path / "data/images/out").mkdir(parents=True)
    assert everything_in(tmp_path / "data") == before


def test_someones_own_frames_beside_results_are_still_read(detect, photos, tmp_path):
    exports.labelme(tmp_path / "out", "frames", labelled := exports.scenes(0))
    assert detect(photos) == 0
    assert exports.contents_of(datasets.load(tmp_path / "out")) == labelled


def test_frames_of_a_run_that_never_finished_are_not_photos_and_it_can_run_again(detect, tmp_path):
    yolo_in_one_folder(tmp_path, "data", exports.scenes(0))
    before, out = everything_in(tmp_path / "data"), tmp_path / "data/out"
    assert detect(clip := write_video(tmp_path / "clip.avi", 2), "--save-frames", "--out", out) == 0
    for table in out.glob("detections.*"):
        table.unlink()
    assert everything_in(tmp_path / "data") == before
    assert detect(clip, "--save-frames", "--out", out) == 0


def test_labels_drawn_on_the_saved_frames_are_not_passed_over_in_silence(detect, tmp_path):
    assert detect(write_video(tmp_path / "clip.avi", 1), "--save-frames") == 0
    exports.write(tmp_path / "out/frames/clip_000000.json", {"shapes": [], "imagePath": "clip_000000.jpg"})
    with pytest.warns(UserWarning, match="clip_000000.json"):
        datasets.load(tmp_path / "out")


def test_someones_own_detections_json_is_their_labels(tmp_path):
    exports.write_photos(tmp_path / "train", photos := exports.scenes(0))
    exports.write(tmp_path / "train/detections.json", exports.coco_document(photos))
    exports.write(tmp_path / "train/detections.csv", "a,b\n")
    assert exports.contents_of(datasets.load(tmp_path)) == photos


def test_a_picture_that_cannot_be_written_does_not_cost_the_tables(detect, photos, tmp_path):
    (photos / "=a.png").rename(photos / f"{'a' * 250}.png")
    assert detect(photos) == 1
    assert len(COCO(tmp_path / "out/detections.json").imgs) == 3


def test_nothing_usable_leaves_earlier_results_alone(detect, model, photos, tmp_path, capsys):
    assert detect(photos / "b/a.png", "--tile", 64) == 0
    tiled = model.detect([PHOTOS["b/a.png"]], masks="rle", tile=64)[0]["masks"]
    assert [x["segmentation"] for x in COCO(tmp_path / "out/detections.json").anns.values()] == tiled
    before = contents(tmp_path / "out")
    for name in ("bad.jpg", "bad.mp4"):
        (tmp_path / name).write_text("text")
        assert detect(tmp_path / name) == 1
        assert name in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_a_datasets_photos_are_taken_with_the_unlabelled_ones_but_not_its_masks(tmp_path):
    for name in ("images/a.png", "images/b.png"):
        exports.write(tmp_path / "labels" / name, PHOTOS["=a.png"])
    exports.write(tmp_path / "labels/masks/a.png", np.eye(64, dtype=np.uint8))
    exports.write(tmp_path / "labels/new/c.png", PHOTOS["=a.png"])
    with pytest.warns(UserWarning, match="1 label image"):
        names = [frame.name for frame in open_source(tmp_path / "labels").frames()]
    assert names == ["images/a.png", "images/b.png", "new/c.png"]

    listed = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "gone.png"}]
    (file := tmp_path / "labels/coco.json").write_text(json.dumps({"images": listed, "annotations": []}))
    (tmp_path / "labels/masks/a.png").unlink()
    source = open_source(file)
    assert ([frame.name for frame in source.frames()], len(source.faults)) == (["a.png"], 1)
    assert "gone.png" in source.faults[0]
