"""Label images under the names that people give them."""

import numpy as np
import pytest

from mrcnn import datasets
from mrcnn.inference.sources import open_source
from tests.datasets.exports import HEIGHT, WIDTH, mask_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*leave something open")
BOXES = {"1": [(2, 2, 20, 20), (20, 5, 40, 30)], "2": [(5, 5, 30, 25), (40, 2, 60, 20), (40, 22, 60, 38)]}


def labels_of(boxes):
    return sum(mask_of(box) * np.uint8(7 * value) for value, box in enumerate(boxes, 1))


def lay_out(root, photo, *masks):
    """Each photo is noise around the brightness 100 times its number."""
    for key, boxes in BOXES.items():
        noise = np.random.default_rng(0).integers(-20, 21, (HEIGHT, WIDTH, 3))
        write(root / photo.format(key), (100 * int(key) + noise).astype(np.uint8))
        for number, mask in enumerate(masks):
            write(root / mask.format(key), labels_of(boxes[number:]))


def boxes_by_brightness(dataset):
    found = {}
    for image_id in dataset.image_ids:
        boxes = dataset.load_boxes(image_id)[0][:, [1, 0, 3, 2]]
        found[str(round(dataset.load_image(image_id).mean() / 100))] = list(map(tuple, boxes.tolist()))
    return found


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("x{}.tif", "x{}_masks.tif"),
        ("{}_img.tif", "{}_masks.tif"),
        ("a{}.JPG", "A{}_Mask.PNG"),
        ("a{}.jpg", "a{}.jpg.png"),
        ("a{}.jpg", "a{}.png"),
        ("a{}.png", "a{}_cell_mask.png"),
        ("img_{}.png", "label_{}.png"),
        ("a{}.ome.tif", "a{}_cp_masks.png"),
        ("plate{}aImage2D.tif", "plate{}aLabel2D.tif"),
        ("well {}/img.png", "well {}/label.png"),
        ("images/a{}.jpg", "masks/a{}.jpg.png"),
        ("images/a{}_img.png", "masks/a{}-gt.png"),
        ("images/video {}/0.png", "masks/video {}/0.png"),
        ("raw/a{}.png", "ground truth/a{}.png"),
        ("Fotos/a{}.png", "Umrisse/a{}.png"),
        ("y/a{}.png", "x/a{}_mask.tif"),
        ("01/t00{}.tif", "01_ST/SEG/man_seg00{}.tif"),
        ("train/X/{}.png", "train/Y/{}.png"),
        ("X/train/{}.png", "Y/train/{}.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("raw/train/{}.png", "gt/{}.png"),
        ("raw/{}.png", "gt/val/{}.png"),
        ("plate{}/a.png", "plate{}_masks/a.png"),
        ("train/{}.png", "train_masks/{}_mask.png"),
    ],
)
def test_each_photo_gets_its_own_masks(tmp_path, photo, mask):
    lay_out(tmp_path, photo, mask)
    assert boxes_by_brightness(datasets.load(tmp_path)) == BOXES


@pytest.mark.parametrize(
    ("photo", "first", "second", "names"),
    [
        ("a{}.png", "a{}_masks.png", "a{}_labels.png", ("_masks", "_labels")),
        ("a{}.png", "a{}_cell_mask.png", "a{}_nuc_mask.png", ("_cell_mask", "_nuc_mask")),
        ("raw/{}.png", "cells/{}.png", "nuclei/{}.png", ("cells", "nuclei/")),
        ("raw/{}.png", "gt/{}.png", "cell masks/{}.png", ("gt", "Cell Masks")),
    ],
)
def test_two_kinds_of_masks_need_the_option(tmp_path, photo, first, second, names):
    lay_out(tmp_path, photo, first, second)
    with pytest.raises(ValueError, match=r"could be .*--masks"):
        datasets.load(tmp_path)
    found = [datasets.load_splits(tmp_path, masks=name, warn=False)["all"] for name in names]
    assert boxes_by_brightness(found[0]) == BOXES
    assert boxes_by_brightness(found[1]) == {key: boxes[1:] for key, boxes in BOXES.items()}


def test_the_option_names_any_ending_and_wins_over_the_usual_folder(tmp_path):
    lay_out(tmp_path / "a", "a{}.png", "a{}_nuclei.png")
    assert boxes_by_brightness(datasets.load(tmp_path / "a", masks="_nuclei")) == BOXES
    lay_out(tmp_path / "b", "images/{}.png", "instances/{}.png", "masks/{}.png")
    assert boxes_by_brightness(datasets.load(tmp_path / "b", masks="instances")) == BOXES


def test_two_folders_of_photos_are_no_dataset(tmp_path):
    for folder in ("left", "right"):
        lay_out(tmp_path, folder + "/{}.png")
    with pytest.raises(FileNotFoundError, match="Found no annotations"):
        datasets.load(tmp_path)


def test_two_splits_with_the_same_names_are_not_paired(tmp_path):
    for split in ("train", "val"):
        lay_out(tmp_path, split + "/{}.png", split + "_masks/{}.png")
    splits = datasets.load_splits(tmp_path)
    assert {name: boxes_by_brightness(each) for name, each in splits.items()} == {"train": BOXES, "val": BOXES}


def test_what_has_no_partner_is_reported(tmp_path):
    lay_out(tmp_path, "x{}.tif", "x{}_masks.tif")
    (tmp_path / "x1.tif").rename(tmp_path / "x3.tif")
    problems = datasets.load_splits(tmp_path, warn=False, label_values="objects")["all"].problems
    assert [(x.kind, x.detail) for x in problems] == [
        ("missing", "the image of x1_masks.tif"),
        ("unlabelled", "x3.tif"),
    ]


def test_detection_takes_the_photos_and_not_their_masks(tmp_path):
    lay_out(tmp_path, "x{}.tif", "x{}_masks.tif")
    with pytest.warns(UserWarning, match="Left out 2 label image"):
        assert [frame.name for frame in open_source(tmp_path).frames()] == ["x1.tif", "x2.tif"]


def test_the_option_chooses_within_a_folder_and_a_slip_in_it_is_an_error(tmp_path):
    lay_out(tmp_path, "images/a{}.png", "masks/a{}_cell.png", "masks/a{}_nucleus.png")
    with pytest.raises(FileNotFoundError, match="--masks"):
        datasets.load(tmp_path)
    assert boxes_by_brightness(datasets.load(tmp_path, masks="_cell")) == BOXES
    with pytest.raises(ValueError, match="are called '_cel1'"):
        datasets.load(tmp_path, masks="_cel1")


@pytest.mark.parametrize("names", [("bottle{}.jpg", "bottle{}_label.png"), ("camaro/{}.png", "mustang_gt/{}.png")])
def test_a_photo_is_no_mask_for_having_such_a_name(tmp_path, names):
    for name in names:
        lay_out(tmp_path, name)
    assert open_source(tmp_path).count == 4


def test_a_split_that_does_not_pair_up_is_reported(tmp_path):
    lay_out(tmp_path, "train/{}.png", "train_masks/{}.png")
    lay_out(tmp_path, "val/{}.png")
    with pytest.warns(UserWarning, match="left out.*all of val/"):
        datasets.load(tmp_path, label_values="objects")
