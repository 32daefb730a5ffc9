"""A stored split finds its images again. Nothing here loads TensorFlow."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mrcnn import datasets
from mrcnn.datasets.splits.stored import RunSplit
from tests.datasets import exports
from tests.support import Data


def stems(splits):
    return {side: [Path(info["path"]).stem for info in each.image_info] for side, each in splits.items()}


def as_loaded(path):
    return stems({side: datasets.load(path, side) for side in ("train", "val")})


def test_added_images_are_left_out_and_removed_ones_named_and_none_changes_sides(tmp_path):
    exports.labelme(tmp_path, "photos", exports.scenes(0, 10))
    split, before = RunSplit(tmp_path, None).names(), as_loaded(tmp_path)
    gone = before["train"].pop(2)
    for file in tmp_path.glob(f"photos/{gone}.*"):
        file.unlink()
    exports.labelme(tmp_path, "photos", exports.scenes(2, 6))

    splits, (removed, added) = RunSplit(tmp_path, None).keep_to(split)
    assert stems(splits) == before
    assert removed == f"1 image(s) of training are gone. The run goes on without them: photos/{gone}.png"
    assert added.startswith("6 image(s) were added. This run leaves them out")
    assert all(stem in added for stem in exports.scenes(2, 6))


def test_a_dataset_that_was_copied_elsewhere_and_divided_anew_keeps_the_split(tmp_path):
    # Both splits have files of the same names.
    exports.labelme(tmp_path / "a", "train", exports.scenes(0, 4))
    exports.labelme(tmp_path / "a", "val", exports.scenes(0, 2) | exports.scenes(1, 1))
    for file in tmp_path.glob("a/val/*.png"):
        Image.open(file).rotate(180).save(file)
    split, before = RunSplit(tmp_path / "a", None).names(), as_loaded(tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "scratch/b")
    splits, changes = RunSplit(copy, None).keep_to(split)
    assert (stems(splits), changes) == (before, [])
    assert {Path(info["path"]).parent for info in splits["val"].image_info} == {copy / "val"}

    for file in copy.glob("val/фото 1-0.*"):
        file.rename(copy / "train" / file.name)
    splits, (moved,) = RunSplit(copy, None).keep_to(split)
    assert stems(splits) == before
    assert moved.endswith("stay where they were: b/train/фото 1-0.png")


def test_a_stored_split_is_kept_although_it_would_not_be_chosen_today(tmp_path):
    for split in ("train", "val"):
        exports.labelme(tmp_path / "a", split, exports.scenes(0, 2))
    stored = {split: [f"a/{split}/фото 0-{n}.png" for n in range(2)] for split in ("train", "val")}
    splits, _ = RunSplit(tmp_path / "a", None).keep_to(stored)
    assert {side: [Path(x["path"]).parent.name for x in each.image_info] for side, each in splits.items()} == {
        "train": ["train", "train"],
        "val": ["val", "val"],
    }


def test_a_run_that_stored_no_split_gets_the_one_that_it_began_with():
    # These ids are what the last release held out.
    assert RunSplit(Counted(15), None).names(has_begun=True)["val"] == ["own.8", "own.9", "own.13"]


def test_other_data_is_refused(tmp_path):
    exports.labelme(tmp_path / "a", "photos", exports.scenes(0))
    exports.labelme(tmp_path / "b", "photos", exports.scenes(1))
    with pytest.raises(ValueError, match="none of the run's training images"):
        RunSplit(tmp_path / "b", None).keep_to(RunSplit(tmp_path / "a", None).names())


class Counted(datasets.Dataset):
    """Its images come from a list of its own, by image id."""

    def __init__(self, count):
        super().__init__()
        self.add_class("own", 1, "thing")
        for number in range(count):
            self.add_image("own", number, None)
        self.prepare()

    def load_image(self, image_id):
        return np.full((2, 2, 3), image_id)


def test_one_dataset_of_a_users_is_divided_without_overlap():
    division = RunSplit(Counted(10), None)
    splits, _ = division.keep_to(division.names())
    training, validation = ([each.load_image(x)[0, 0, 0] for x in each.image_ids] for each in splits.values())
    assert (len(validation), sorted(training + validation)) == (2, list(range(10)))


def test_two_datasets_whose_ids_overlap_never_exchange_images():
    split = RunSplit(Data(6), Data(2)).names()
    splits, (added,) = RunSplit(training := Data(6), Data(4)).keep_to(split)
    assert (splits["train"], splits["val"].num_images) == (training, 2)
    assert added.startswith("2 image(s) were added")
