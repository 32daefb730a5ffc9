"""Photos without a label file, and photos that a tool lists although nobody may have opened them."""

import pytest

from mrcnn import datasets
from mrcnn.inference.sources import open_source
from mrcnn.training import checking
from tests.datasets import all_exports, exports, microscopy_exports, tool_exports
from tests.datasets.exports import scenes, write
from tests.datasets.reading import PHOTO, details, read

FILE_EACH = [exports.yolo, exports.labelme, exports.label_images, exports.mask_files, microscopy_exports.qupath]
FILE_EACH += [microscopy_exports.imagej, all_exports.masks_beside_photos]
PROJECTS = [exports.via, tool_exports.cvat, tool_exports.supervisely]


def partly_labelled(root, writer, labelled, unlabelled):
    writer(root, "train", scenes(0, labelled))
    first = datasets.load_splits(root, warn=False)["train"].image_info[0]["photo"].path
    for number in range(unlabelled):
        folder = first.parents[2] / f"new{number}/images" if writer is exports.mask_files else first.parent
        write(folder / f"new{number}.png", PHOTO)
    return root


def sizes(dataset):
    return dataset.num_images, sum(not len(dataset.load_mask(each)[1]) for each in dataset.image_ids)


@pytest.mark.parametrize("writer", FILE_EACH)
def test_many_photos_without_a_label_file(tmp_path, writer):
    partly_labelled(tmp_path, writer, 4, 3)
    with pytest.raises(ValueError, match=r'3 of 7 photos have no label file.*--unlabelled.*"skip".*"background"'):
        datasets.load(tmp_path)
    assert sizes(read(tmp_path, unlabelled="skip")) == (4, 0)
    assert sizes(read(tmp_path, unlabelled="background")) == (7, 3)
    assert [problem.kind for problem in checking.check(tmp_path).errors] == ["many_unlabelled"]
    searched = [frame.name for side in ("train", "val") for frame in open_source(tmp_path, side).frames()]
    assert len(set(searched)) == 7


@pytest.mark.parametrize(("labelled", "unlabelled"), [(3, 2), (27, 3)])
def test_a_few_are_left_out_and_an_empty_file_is_a_true_negative(tmp_path, labelled, unlabelled):
    partly_labelled(tmp_path, exports.yolo, labelled, unlabelled)
    write(tmp_path / "train/labels/фото 0-0.txt", "")
    write(tmp_path / "data.yaml", "train: train/images\nnames: [a, b]")
    with pytest.warns(UserWarning, match=r"left out as unlabelled.*new1\.png"):
        assert sizes(datasets.load(tmp_path)) == (labelled, 1)


def test_a_test_split_without_labels_does_not_stop_training(tmp_path):
    exports.yolo(tmp_path, "train", scenes(0))
    exports.write_photos(tmp_path / "test/images", scenes(1, 5))
    write(tmp_path / "data.yaml", "train: train/images\ntest: test/images\nnames: [a, b]")
    assert len(details(read(tmp_path), "unlabelled")) == 5
    for file in (tmp_path / "train/labels").iterdir():
        file.unlink()
    with pytest.raises(ValueError, match="8 of 8 photos have no label file"):
        checking.check(tmp_path)


def test_pictures_made_from_a_photo_and_photos_with_damaged_labels_are_no_background(tmp_path):
    all_exports.masks_beside_photos(tmp_path, ".", scenes(0, 4))
    for stem in scenes(0, 4):
        write(tmp_path / f"{stem}_cp_output.png", PHOTO)
    write(tmp_path / "фото 0-3_masks.tif", "damaged")
    assert sizes(read(tmp_path)) == sizes(read(tmp_path, unlabelled="background")) == (3, 0)


def project(pattern):
    return {f"{n:02d}": [("bolt", (2, 2, 9, 9))] * (mark == "x") for n, mark in enumerate(pattern)}


@pytest.mark.parametrize("writer", PROJECTS)
@pytest.mark.parametrize("pattern", ["-x--x--x", "xxxxxxx-----"])
def test_a_project_that_was_labelled_in_part(tmp_path, writer, pattern):
    writer(tmp_path, "train", project(pattern))
    with pytest.raises(
        ValueError, match=f"may be unlabelled: 5 of {len(pattern)} photos have no objects.*--unlabelled"
    ):
        datasets.load(tmp_path)
    assert sizes(read(tmp_path, unlabelled="skip")) == (len(pattern) - 5, 0)
    assert sizes(read(tmp_path, unlabelled="background")) == (len(pattern), 5)


def test_scattered_empty_photos_are_negatives_with_a_warning(tmp_path):
    exports.via(tmp_path, "train", project("x-xx-xx-x"))
    dataset = read(tmp_path)
    assert sizes(dataset) == (9, 3)
    assert any("3 of 9 photos have no objects" in detail for detail in details(dataset, "assumed"))


def test_cocos_empty_entries_and_our_own_exports_are_true_negatives(tmp_path):
    exports.coco(tmp_path / "coco", "train", project("x-----"))
    dataset = read(tmp_path / "coco", unlabelled="skip")
    assert sizes(dataset) == (6, 5)
    datasets.write(dataset, tmp_path / "via", "via")
    assert sizes(read(tmp_path / "via")) == (6, 5)


def test_normalised_outlines_stop_loading(tmp_path):
    write(tmp_path / "a.png", PHOTO)
    write(tmp_path / "a.json", {"shapes": [{"label": "nut", "points": [[0.1, 0.1], [0.9, 0.2], [0.5, 0.95]]}]})
    with pytest.raises(ValueError, match="shares of the sides from 0 to 1"):
        datasets.load(tmp_path)


def test_a_photo_whose_objects_are_only_points_is_not_learned_as_empty(tmp_path):
    partly_labelled(tmp_path, exports.labelme, 3, 1)
    point = {"label": "cell", "shape_type": "point", "points": [[5, 5]]}
    write(tmp_path / "train/new0.json", {"imagePath": "new0.png", "shapes": [point]})
    with pytest.warns(UserWarning, match="only points or lines.*new0"):
        assert sizes(datasets.load(tmp_path)) == (3, 0)
    assert sizes(read(tmp_path, unlabelled="background")) == (4, 1)
