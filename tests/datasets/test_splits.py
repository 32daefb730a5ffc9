"""Validation images are unseen, and stay on their side."""

import itertools
import shutil
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import yaml

from mrcnn import datasets
from mrcnn.datasets.splits.dividing import divide
from tests.datasets.exports import write

pytestmark = pytest.mark.usefixtures("without_warnings")


def photo(seed, moment=0):
    """A blotchy landscape [48, 48], over which the camera moves by one pixel at each moment."""
    land = np.random.default_rng(seed).integers(0, 255, (8, 80), np.uint8)
    return np.ascontiguousarray(cv2.resize(land, (480, 48), interpolation=cv2.INTER_CUBIC)[:, moment : moment + 48])


def labelled(folder, pictures, classes=None):
    """Write a LabelMe folder with a triangle in each picture. `classes` gives some of them a class of their own."""
    for name, pixels in pictures.items():
        shape = {"label": (classes or {}).get(name, "stone"), "points": [[4, 4], [30, 6], [9, 33]]}
        document = {"imagePath": write(folder / name, pixels).name, "imageHeight": 48, "imageWidth": 48}
        write((folder / name).with_suffix(".json"), document | {"shapes": [shape | {"shape_type": "polygon"}]})
    return folder


def sides(path, key=lambda info: Path(info["path"]).name):
    return [{key(info) for info in datasets.load(path, side).image_info} for side in ("train", "val")]


def pictures_on(path):
    """The pixels of each side, which identify an image whatever it is called."""
    parts = [datasets.load(path, side) for side in ("train", "val")]
    return [{part.load_image(x).tobytes() for x in part.image_ids} for part in parts]


def stretches(numbers, step=1):
    return sum(number - step not in numbers for number in numbers)


@pytest.mark.parametrize("name", ["IMG_{:04d}.JPG", "shelf_{:06d}.png", "{}.png"])
def test_numbered_photos_give_their_fifth_and_keep_their_side_as_more_come(tmp_path, name):
    before = set(), set()
    for count in (5, 10, 25, 60):
        after = sides(labelled(tmp_path, {name.format(n): photo(n) for n in range(count)}))
        assert (len(after[1]), before[0] <= after[0], before[1] <= after[1]) == (count // 5, True, True)
        before = after


def test_augmented_and_exact_copies_stay_with_their_photo_even_after_a_conversion(tmp_path):
    pictures = {f"rock-{n}_jpg.rf.{n:016x}{k:016x}.png": np.rot90(photo(n), k) for n in range(10) for k in range(3)}
    pictures |= {f"{word} {n}.png": photo(50 + n) for n in range(10) for word in ("pebble", "the same, sent again")}
    datasets.write(labelled(tmp_path / "a", pictures), tmp_path / "b", "via")
    train, val = sides(tmp_path / "a")
    photos = [{("rock" in x, x.partition("_jpg")[0].removesuffix(".png")[-1]) for x in side} for side in (train, val)]
    assert [len(photos[0]), len(photos[1]), len(train), len(val)] == [16, 4, 40, 10]
    assert sides(tmp_path / "b") == [train, val]


@pytest.mark.parametrize(
    ("name", "step"), [("out{:03d}.png", 1), ("t{:03d}_ch1.png", 1), ("walk_{:06d}.png", 25), ("frame_{:06d}.png", 1)]
)
def test_one_long_video_gives_a_few_whole_stretches(tmp_path, name, step):
    frames = {name.format(n * step): photo(0, n) for n in range(200)}
    _, val = sides(labelled(tmp_path, frames))
    places = {place for place, each in enumerate(frames) if each in val}
    assert 15 <= len(places) <= 90
    assert stretches(places) <= 4


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"dive2_{n:04d}_{n * 0.04:.2f}s.png",
        lambda n: f"gate 2023-11-09 {n * 67 // 3600:02d}.{n * 67 // 60 % 60:02d}.{n * 67 % 60:02d}.png",
    ],
    ids=["number and time", "time of day"],
)
def test_frames_whose_names_change_in_several_numbers_give_whole_stretches(tmp_path, name):
    frames = {name(n): photo(0, n) for n in range(200)}
    _, val = sides(labelled(tmp_path, frames))
    assert 1 <= stretches({place for place, each in enumerate(frames) if each in val}) <= 4


def test_a_video_that_grows_keeps_what_trained_in_training(tmp_path):
    train, _ = sides(labelled(tmp_path, {f"pan{n}.png": photo(3, n) for n in range(130)}))
    assert train <= sides(labelled(tmp_path, {f"pan{n}.png": photo(3, n) for n in range(130, 260)}))[0]


@pytest.mark.parametrize("name", ["all_{0}{1:02d}.png", "take {0}/{1:05d}.png", "v{0}_mp4-{1:04d}_jpg.rf.{0}a{1}.png"])
def test_short_clips_stay_whole(tmp_path, name):
    frames = {name.format(clip, n): photo(clip, 2 * n) for clip in range(1, 9) for n in range(9)}
    train, val = sides(labelled(tmp_path, frames), lambda info: list(frames).index(relative(info, tmp_path)) // 9)
    assert (train & val, 0 < len(val) <= 4) == (set(), True)


def relative(info, root):
    return Path(info["path"]).relative_to(root).as_posix()


def test_the_planes_of_a_stack_stay_together_when_they_become_files(tmp_path):
    (tmp_path / "a").mkdir()
    for n in range(5):
        planes = np.stack([photo(10 * n + z) for z in range(4)])
        for suffix, pixels in (("", planes), ("_masks", (np.indices(planes.shape)[1] < 9).astype(np.uint8))):
            tifffile.imwrite(tmp_path / f"a/well{n}{suffix}.tif", pixels, imagej=True, metadata={"axes": "ZYX"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [len(side) for side in sides(tmp_path / "a")] == [4, 1]
        datasets.write(tmp_path / "a", tmp_path / "b", "labelme")
        datasets.write(tmp_path / "b", tmp_path / "c", "coco-polygons")
        assert pictures_on(tmp_path / "c") == pictures_on(tmp_path / "a")


@pytest.mark.parametrize("format", ["labelme", "yolo"])
@pytest.mark.parametrize("name", ["day {0}/{1}.png", "case {0}{1}/scan.png", "#{0} {1}%.tif"])
def test_images_keep_their_side_when_an_export_renames_them(tmp_path, name, format):
    labelled(tmp_path / "a", {name.format(a, b): photo(10 * a + b) for a in range(2) for b in range(8 + 2 * a)})
    datasets.write(tmp_path / "a", tmp_path / "b", format)
    assert pictures_on(tmp_path / "b") == (before := pictures_on(tmp_path / "a"))
    assert 2 <= len(before[1]) <= 5


def test_a_written_yolo_set_has_a_validation_folder_of_its_own(tmp_path):
    datasets.write(datasets.Shapes(range(10), 32), tmp_path / "a", "yolo")
    description = yaml.safe_load((tmp_path / "a/data.yaml").read_text())
    assert [len(list((tmp_path / "a" / description[side]).iterdir())) for side in ("train", "val")] == [8, 2]


def test_a_class_that_only_held_out_images_have_goes_to_training(tmp_path):
    pictures = {f"{n}.png": photo(n) for n in range(20)}
    rare, *others = sorted(sides(labelled(tmp_path, pictures))[1])
    assert sides(labelled(tmp_path, pictures, {rare: "fossil"}))[1] == set(others)
    # With every held-out image needed for its class, another one takes their place.
    train, val = sides(labelled(tmp_path, pictures, {name: name for name in (rare, *others)}))
    assert (len(val), {rare, *others} <= train) == (1, True)


class Drawn(datasets.Dataset):
    """A user's own dataset without files, in which each picture comes twice, and only one has the second class."""

    def __init__(self, rare):
        super().__init__()
        self.rare = rare
        for class_id in (1, 2):
            self.add_class("own", class_id, f"kind {class_id}")
        for number in range(40):
            self.add_image("own", number, None)
        self.prepare()

    def load_image(self, image_id):
        return photo(image_id % 20)

    def load_mask(self, image_id):
        return np.ones((48, 48, 1), bool), np.array([1 + (image_id == self.rare)])


def test_a_users_own_dataset_is_divided_by_the_same_rules():
    held = divide(Drawn(None)).val
    assert [x + 20 for x in held[:4]] == held[4:]
    assert divide(Drawn(held[0])).val == [x for x in held if x % 20 != held[0]]


def test_copies_in_the_datas_own_validation_and_test_folders_are_not_scored(tmp_path):
    labelled(tmp_path / "train", {"a.png": photo(0), "b_jpg.rf.01.png": photo(1), "c.png": photo(2)})
    labelled(tmp_path / "valid", {"x.png": photo(0), "b_jpg.rf.02.png": photo(1)[::-1], "c.png": photo(3)})
    labelled(tmp_path / "test", {"y.png": photo(2), "z.png": photo(4)})
    with pytest.warns(UserWarning, match="are copies of training images"):
        train, val = sides(tmp_path, lambda info: relative(info, tmp_path))
    with pytest.warns(UserWarning, match="are copies of training images, and are left out: y.png"):
        assert [info["id"] for info in datasets.load(tmp_path, "test").image_info] == ["z.png"]
    assert (len(train), val) == (5, {"valid/c.png"})


def test_a_yolo_set_whose_val_names_the_training_images_is_divided(tmp_path):
    for n in range(10):
        write(tmp_path / f"images/{n}.png", photo(n))
        write(tmp_path / f"labels/{n}.txt", "0 .1 .1 .8 .1 .5 .7")
    write(tmp_path / "data.yaml", "train: images\nval: images\nnames: [stone]")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [datasets.load(tmp_path, side).num_images for side in ("train", "val")] == [8, 2]


def test_a_video_that_was_dealt_out_at_random_is_divided_anew(tmp_path):
    for n in range(25):
        labelled(tmp_path / ("train", "valid")[n % 5 == 2], {f"belt_mp4-{n:04d}_jpg.rf.{n:x}.png": photo(0, n)})
    with pytest.warns(UserWarning, match="neighbouring frames of one video"):
        _, val = sides(tmp_path, lambda info: int(info["id"][9:13]))
    assert (len(val), stretches(val)) == (5, 1)


def test_merged_datasets_keep_the_copies_that_they_share_together(tmp_path):
    paths = [labelled(tmp_path / x, {f"{x}{n}.png": photo(n) for n in range(10)}) for x in ("lab", "field")]
    train, val = pictures_on(paths)
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_the_copies_of_a_single_photo_cannot_be_divided(tmp_path):
    labelled(tmp_path, {f"a_jpg.rf.{k}.png": np.rot90(photo(0), k) for k in range(3)})
    with pytest.raises(ValueError, match="and its copies cannot be divided"):
        datasets.load(tmp_path, "val")


@pytest.mark.parametrize(
    ("name", "count"), [("Validation", 5), ("test_set", 5), ("stones-val2", 5), ("test rig", 1), ("valves", 1)]
)
def test_a_set_that_is_named_as_held_out_is_scored_whole(tmp_path, name, count):
    labelled(tmp_path / "source", {f"{n}.png": photo(n) for n in range(5)})
    datasets.write(tmp_path / "source", tmp_path / name, "coco-polygons")
    archive = shutil.make_archive(str(tmp_path / name), "zip", tmp_path / name)
    for path in itertools.chain([tmp_path / name, archive], (tmp_path / name).glob("annotations/*.json")):
        assert datasets.held_out(datasets.load_splits(path)).num_images == count


@pytest.mark.parametrize(
    ("name", "count"), [("holdout", 10), ("rocks_held-out", 10), ("eval_set", 10), ("medieval", 2)]
)
def test_other_words_for_a_validation_set_have_it_scored_whole(tmp_path, name, count):
    folder = labelled(tmp_path / name, {f"{n}.png": photo(n) for n in range(10)})
    assert datasets.held_out(datasets.load_splits(folder)).num_images == count


@pytest.mark.parametrize("is_video", [True, False])
def test_roboflow_frames_are_divided_anew_whatever_the_camera_called_them(tmp_path, is_video):
    for n in range(150):
        pictures = {f"DJI0007_{n:04d}_jpg.rf.{n:032x}.png": photo(0, n) if is_video else photo(n)}
        labelled(tmp_path / ("train" if n % 5 else "valid"), pictures)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        numbers = {int(name[8:12]) for name in sides(tmp_path)[1]}
    assert 1 <= stretches(numbers) <= 3 if is_video else numbers == set(range(0, 150, 5))
