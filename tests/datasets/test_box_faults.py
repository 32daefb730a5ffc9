"""Boxes and outlines whose numbers are in another convention than their format's, and YOLO's longer lines."""

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from mrcnn import datasets
from mrcnn.training import checking
from tests.datasets import exports
from tests.datasets.exports import HEIGHT, WIDTH, flat, mask_of, write
from tests.datasets.reading import PHOTO, assert_objects, details, read

BOX = (36, 6, 56, 18)
_RUNS = coco_mask.encode(np.asfortranarray(mask_of(BOX), np.uint8))
OUTLINES = {"polygon": [flat(BOX)], "runs": _RUNS | {"counts": _RUNS["counts"].decode()}}


def coco(root, *annotations):
    write(root / "a.png", PHOTO)
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "nut"}],
        "annotations": [{"image_id": 1, "category_id": 1} | each for each in annotations],
    }
    return write(root / "a.json", document)


@pytest.mark.parametrize("outline", OUTLINES)
@pytest.mark.parametrize(
    ("box", "kind", "cause"),
    [
        ([36, 6, 56, 18], "wrong_box", "written as two corners"),
        ([46, 12, 20, 12], "wrong_box", "written as a centre and a size"),
        ([36 / 64, 6 / 40, 20 / 64, 12 / 40], "wrong_box", "written as shares"),
        ([46 / 64, 12 / 40, 20 / 64, 12 / 40], "wrong_box", "a centre and a size in shares"),
        ([20, 0, 44, 30], "wrong_box", "5.5 times the area"),
        ([6, 36, 12, 20], "box_elsewhere", "x and y swapped"),
        ([6, 36, 18, 56], "box_elsewhere", "x and y swapped"),
        ([18, 3, 10, 6], "box_elsewhere", "its outline spans [36, 6, 56, 18]"),
    ],
)
def test_a_box_that_does_not_fit_is_named_and_not_scored(tmp_path, outline, box, kind, cause):
    dataset = read(coco(tmp_path, {"segmentation": OUTLINES[outline], "bbox": box, "area": 0.09}))
    (detail,) = details(dataset, kind)
    assert cause in detail
    (instance,) = dataset.load_file_annotations(0).instances
    assert (instance.box, instance.area) == (None, None)


@pytest.mark.parametrize("outline", OUTLINES)
@pytest.mark.parametrize("box", [(36, 6, 20, 12), (35, 5, 21, 13), (33, 4, 26, 16)])
def test_a_loose_box_is_scored_as_it_is(tmp_path, outline, box):
    dataset = read(coco(tmp_path, {"segmentation": OUTLINES[outline], "bbox": box}))
    assert not dataset.problems
    assert dataset.load_file_annotations(0).instances[0].box == box


def test_no_box_is_scored_where_most_are_wrong(tmp_path):
    boxes = [(1, 1, 5, 5), (2, 20, 9, 9), (33, 4, 26, 16)]
    dataset = read(coco(tmp_path, *({"segmentation": OUTLINES["polygon"], "bbox": box} for box in boxes)))
    assert [instance.box for instance in dataset.load_file_annotations(0).instances] == [None] * 3


def test_corners_without_outlines_are_refused_unless_the_file_says_so(tmp_path):
    boxes = [BOX, (30, 20, 50, 38), (44, 25, 60, 35), (2, 2, 9, 9)]
    with pytest.raises(ValueError, match='each "bbox" fits its image as two corners'):
        datasets.load(coco(tmp_path / "coco", *({"bbox": box} for box in boxes)))
    dataset = read(coco(tmp_path / "detectron", *({"bbox": box, "bbox_mode": 0} for box in boxes)))
    assert_objects(dataset, [("bolt", mask_of(box)) for box in boxes])
    with pytest.raises(ValueError, match="each box fits its image as two corners"):
        yolo(tmp_path / "yolo", "0 .1 .1 .8 .5\n0 .05 .3 .5 .6\n0 .3 .1 .5 .9\n0 .5 .5 .6 .6")


@pytest.mark.parametrize("writer", [exports.coco, exports.via, exports.labelme])
def test_check_finds_normalised_and_swapped_outlines(tmp_path, writer):
    cases = {"normalised": (0.1, 0.2, 0.9, 0.95), "swapped_axes": (6, 30, 18, 60), "past_border": (50, 30, 70, 60)}
    for kind, box in cases.items():
        writer(tmp_path / kind, "train", {"a": [("bolt", BOX if kind == "normalised" else (1, 1, 9, 9))]})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exports, "mask_of", lambda _: mask_of(BOX))
            writer(tmp_path / kind, "val", {"b": [("bolt", box)]})
        kinds = {problem.kind for problem in checking.check(tmp_path / kind).problems}
        assert kinds & {"normalised", "swapped_axes"} == {kind} - {"past_border"}


def test_masks_turn_with_photos_that_were_labelled_without_their_exif_rotation(tmp_path):
    boxes = {"tells": BOX, "fits either way": (3, 5, 20, 30)}
    exports.via(tmp_path, ".", {stem: [("bolt", box)] for stem, box in boxes.items()})
    exif = Image.Exif()
    exif[274] = 6
    for stem in boxes:
        Image.fromarray(PHOTO).save(tmp_path / f"{stem}.png", exif=exif)
    dataset = read(tmp_path)
    for image_id, box in enumerate(boxes.values()):
        np.testing.assert_array_equal(dataset.load_image(image_id), np.rot90(PHOTO, -1))
        assert_objects(dataset, [("bolt", np.rot90(mask_of(box), -1))], image_id)


def test_check_names_crowds_that_leave_nothing_to_learn(tmp_path):
    crowd = {"segmentation": OUTLINES["runs"], "iscrowd": 1}
    assert [problem.kind for problem in checking.check(coco(tmp_path, crowd)).errors] == ["only_crowds"]
    report = checking.check(coco(tmp_path, crowd, {"segmentation": OUTLINES["polygon"], "category_id": 2}))
    assert [(problem.kind, problem.detail) for problem in report.problems] == [("crowd_class", "bolt")]


def yolo(root, text, more=""):
    write(root / "images/a.png", PHOTO)
    write(root / "labels/a.txt", text)
    write(root / "data.yaml", f"train: images\nnames: [bolt]\n{more}")
    return read(root)


AS_BOX, AS_POLYGON = "0 0.5 0.5 0.25 0.5", "0 0.375 0.25 0.625 0.25 0.625 0.75 0.375 0.75"


@pytest.mark.parametrize("line", [AS_BOX, AS_POLYGON])
@pytest.mark.parametrize(
    ("endings", "scores"), [(["0.83", "1"], [0.83, 1]), (["0.4 1", "0.7 12"], [0.4, 0.7]), (["3", "1"], [None, None])]
)
def test_scores_and_tracks_after_yolo_lines(tmp_path, line, endings, scores):
    dataset = yolo(tmp_path, "".join(f"{line} {ending}\n" for ending in endings))
    assert_objects(dataset, [("bolt", mask_of((24, 10, 40, 30)))] * 2)
    assert [instance.score for instance in dataset.load_file_annotations(0).instances] == scores


def test_a_predicted_pose(tmp_path):
    dataset = yolo(tmp_path, f"{AS_BOX} 0.5 0.25 0.98 0.1 0.1 0.02 0.77", "kpt_shape: [2, 3]")
    assert dataset.load_keypoints(0).tolist() == [[[32, 10, 2], [0, 0, 0]]]
    assert dataset.load_file_annotations(0).instances[0].score == 0.77


@pytest.mark.parametrize("text", [f"{AS_POLYGON}\n{AS_POLYGON[:-5]}", f"{AS_BOX} .5 .5 1 .4 .4 0 .6 .6 1"])
def test_a_cut_line_or_undeclared_keypoints_are_not_taken_for_a_score(tmp_path, text):
    with pytest.raises(ValueError, match="should have a class and then a box or x y pairs"):
        yolo(tmp_path, text)
