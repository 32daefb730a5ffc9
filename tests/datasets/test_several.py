"""Several datasets read as one."""

import json

import pytest

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from tests.datasets import exports
from tests.datasets.exports import contents_of, scenes

pytestmark = pytest.mark.usefixtures("without_warnings")


def test_classes_merge_by_name_and_each_keeps_its_splits(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    for seed, split in enumerate(("train", "val", "test")):
        exports.coco(a, split, scenes(seed))
    exports.labelme(b, ".", scenes(3, 10))
    exports.via(c, "train", renamed := {"nut": [("écrou", (2, 2, 9, 9))]})
    own = {split: contents_of(datasets.load(b, split)) for split in ("train", "val")}
    splits = datasets.load_splits([c, a, b])
    assert contents_of(splits["train"]) == scenes(0) | own["train"] | renamed
    assert contents_of(splits["val"]) == scenes(1) | own["val"]
    assert contents_of(splits["test"]) == scenes(2)
    assert {tuple(each.class_names) for each in splits.values()} == {("BG", "bolt", "écrou")}


def test_folders_that_are_named_as_splits_stay_whole(tmp_path):
    exports.labelme(tmp_path, "train", scenes(0, 5))
    exports.via(tmp_path, "valid", scenes(1))
    splits = datasets.load_splits([tmp_path / "train", tmp_path / "valid"])
    assert {name: contents_of(each) for name, each in splits.items()} == {"train": scenes(0, 5), "val": scenes(1)}


def test_objects_without_a_class_join_the_only_one(tmp_path):
    exports.mask_files(tmp_path / "plate 1", "train", scenes(0))
    exports.mask_files(tmp_path / "plate 2", "train", scenes(1))
    exports.labelme(tmp_path / "named", ".", {"x": [("bolt", (2, 2, 9, 9))]})
    assert datasets.load([tmp_path / "plate 1", tmp_path / "plate 2"]).class_names == ["BG", "plate 1"]
    with pytest.warns(UserWarning, match="no class, and were taken for 'bolt'"):
        assert datasets.load([tmp_path / "plate 1", tmp_path / "named"]).class_names == ["BG", "bolt"]


def test_check_finds_a_photo_that_one_trains_on_and_another_validates_on(tmp_path, capsys):
    for name, seeds in {"a": (0, 1), "b": (2, 0)}.items():
        for split, seed in zip(("train", "val"), seeds, strict=True):
            exports.yolo(tmp_path / name, split, scenes(seed, 2))
    assert not mrcnn.check(tmp_path / "a", size=64).errors
    assert main(["check", str(tmp_path / "a"), str(tmp_path / "b"), "--size", "64", "--json"]) == 1
    problems = [x for x in json.loads(capsys.readouterr().out)["problems"] if x["severity"] == "error"]
    assert [(x["kind"], "фото 0-" in x["file"]) for x in problems] == [("in_two_splits", True)] * 2


def test_images_of_no_split_beside_a_training_split_are_named(tmp_path):
    exports.labelme(tmp_path, "train", scenes(0))
    exports.labelme(tmp_path, "more", scenes(1, 1))
    with pytest.warns(UserWarning, match="not trained on.*фото 1-0"):
        datasets.load(tmp_path)


def test_wrong_lists_are_explained(tmp_path):
    exports.labelme(tmp_path, ".", scenes(0))
    with pytest.raises(ValueError, match="is given twice"):
        datasets.load([tmp_path, f"{tmp_path}/."])
    for wrong in ([], [datasets.load(tmp_path)]):
        with pytest.raises(TypeError, match="a list of paths"):
            datasets.load(wrong)


def test_an_option_that_no_dataset_uses_is_named(tmp_path):
    exports.labelme(tmp_path, ".", scenes(0))
    with pytest.warns(UserWarning, match="no effect.*--run-order"):
        datasets.load(tmp_path, run_order="rows")


def test_a_name_that_only_has_a_splits_word_is_no_split(tmp_path):
    exports.labelme(tmp_path, "load_test_2", scenes(0))
    exports.labelme(tmp_path, "val2017", scenes(1))
    splits = datasets.load_splits([tmp_path / "load_test_2", tmp_path / "val2017"])
    assert {name: contents_of(each) for name, each in splits.items()} == {"train": scenes(0), "val": scenes(1)}
