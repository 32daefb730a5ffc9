import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from skimage.color import rgb2gray

from mrcnn.weights.h5 import read_h5
from tests.samples.scripts import FROM_SCRATCH, TINY, checkpoints, make_eager, run_sample, sample, stand_in
from tests.support import SHARED

balloon = sample("balloon")
RED, BLUE = (220, 30, 30), (30, 60, 200)


def scene(left, height=64, width=96):
    image = np.full((height, width, 3), BLUE, np.uint8)
    image[16:40, left : left + 24] = RED
    return image


def find_red(image):
    return (image[..., :1] > 150), np.ones(1, int)


def write_data(folder):
    for subset in ("train", "val"):
        (folder / subset).mkdir(parents=True)
        entries = {"blank": {"filename": "blank.png", "regions": []}}
        for left in (8, 40):
            Image.fromarray(scene(left)).save(folder / subset / f"{left}.png")
            square = {"name": "polygon", "all_points_x": [left, left + 24, left + 24, left]}
            square["all_points_y"] = [16, 16, 40, 40]
            entries[left] = {"filename": f"{left}.png", "regions": [{"shape_attributes": square}]}
        (folder / subset / "via_region_data.json").write_text(json.dumps(entries))
    return folder


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


def read_video(path):
    video, frames = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames), video.get(cv2.CAP_PROP_FPS)


def load(folder, subset):
    dataset = balloon.BalloonDataset()
    dataset.load_balloon(folder, subset)
    dataset.prepare()
    return dataset


def test_masks_cover_the_drawn_squares_and_unmarked_photos_are_left_out(tmp_path):
    dataset = load(write_data(tmp_path), "train")
    assert [info["id"] for info in dataset.image_info] == ["8.png", "40.png"]
    np.testing.assert_equal(dataset.load_mask(1), find_red(scene(40)))


def test_a_missing_photo_or_folder_is_named(tmp_path):
    (write_data(tmp_path) / "val" / "8.png").unlink()
    with pytest.warns(UserWarning, match=r"missing.*8\.png"):
        load(tmp_path, "val")
    with pytest.raises(FileNotFoundError, match="no test/"):
        load(tmp_path, "test")


@pytest.mark.shared
def test_real_masks_agree_with_pycocotools():
    dataset, overlaps = load(SHARED / "data/balloon", "val"), []
    written = json.loads((SHARED / "data/balloon/val/via_region_data.json").read_text())
    for image_id, entry in enumerate(written.values()):
        masks = dataset.load_mask(image_id)[0]
        for mask, region in zip(masks.transpose(2, 0, 1), entry["regions"].values(), strict=True):
            points = np.ravel([region["shape_attributes"][f"all_points_{axis}"] for axis in "xy"], "F")
            expected = rle.frPyObjects([points.tolist()], *mask.shape)
            overlaps.append(rle.iou([rle.encode(np.asfortranarray(mask, np.uint8))], expected, [0]).item())
    assert len(overlaps) == 50
    assert min(overlaps) > 0.95


def test_color_splash_keeps_colour_only_inside_the_masks():
    image = np.random.default_rng(0).integers(0, 256, (8, 9, 4), np.uint8)
    masks = np.zeros((8, 9, 2), bool)
    masks[:3, :, 0] = masks[2:5, :, 1] = True
    grey = np.dstack([rgb2gray(image[..., :3]) * 255] * 3)
    splash = balloon.color_splash(image, masks)
    np.testing.assert_equal(splash[:5], image[:5, :, :3])
    np.testing.assert_allclose(splash[5:], grey[5:], atol=0.51)
    np.testing.assert_allclose(balloon.color_splash(image, masks[..., :0]), grey, atol=0.51)


def test_splashes_in_one_second_do_not_replace_each_other(tmp_path):
    Image.fromarray(scene(8)).save(tmp_path / "in.png")
    paths = {balloon.detect_and_color_splash(stand_in(find_red), tmp_path / "in.png", out=tmp_path) for _ in range(3)}
    assert len(paths) == 3


def test_a_video_keeps_its_frames_their_order_and_its_rate(tmp_path):
    lefts = [0, 16, 32, 48, 64]
    source = write_video(tmp_path / "in.avi", [scene(left) for left in lefts])
    model = stand_in(find_red, IMAGES_PER_GPU=2)
    frames, rate = read_video(balloon.detect_and_color_splash(model, video_path=source, out=tmp_path))
    assert (frames.shape, rate) == ((5, 64, 96, 3), 12)
    for frame, left in zip(frames, lefts, strict=True):
        np.testing.assert_allclose(frame[28, left + 12], RED, atol=20)
        assert np.ptp(frame[50:], axis=2).max() < 10


def test_a_cut_off_video_warns_and_an_unreadable_one_leaves_no_file(tmp_path):
    source = write_video(tmp_path / "in.avi", [scene(left) for left in range(60)])
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    with pytest.warns(UserWarning, match="of its 60 frames"):
        balloon.detect_and_color_splash(stand_in(find_red), video_path=source, out=tmp_path).unlink()
    source.write_text("not a video")
    with pytest.raises(OSError, match=r"Cannot read a frame of the video .*in\.avi"):
        balloon.detect_and_color_splash(stand_in(find_red), video_path=source, out=tmp_path)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.full
def test_train_then_splash_an_image_and_a_video(tmp_path):
    write_data(tmp_path / "data")
    output = run_sample("balloon", tmp_path, "train", "--dataset=data", "--epochs=1", *FROM_SCRATCH)
    assert "Training 1 of" in output
    (checkpoint,) = checkpoints(tmp_path)
    assert read_h5(checkpoint).class_names == ["BG", "balloon"]
    make_eager(checkpoint)

    splash = ["splash", "--weights=last", *TINY, "--set=DETECTION_MAX_INSTANCES=2"]
    output = run_sample("balloon", tmp_path, *splash, "--image=data/val/8.png", "--set=RPN_ANCHOR_SCALES=14,20")
    assert "add: --set 'RPN_ANCHOR_SCALES=[14,24]'" in output
    picture = np.asarray(Image.open(tmp_path / Path(output.split("Wrote ")[1].strip())))
    kept = (picture == scene(8)).all(2)
    assert 0 < kept.mean() < 1
    np.testing.assert_allclose(picture[~kept], np.dstack([rgb2gray(scene(8)) * 255] * 3)[~kept], atol=0.51)

    write_video(tmp_path / "in.avi", [scene(8)] * 3)
    run_sample("balloon", tmp_path, *splash, "--video=in.avi", "--replicas=2", "--out=out")
    frames, rate = read_video(*tmp_path.glob("out/splash_*.avi"))
    assert (frames.shape, rate) == ((3, 64, 96, 3), 12)
    assert all(0 < (np.ptp(frame, axis=2) > 100).mean() < 1 for frame in frames)
