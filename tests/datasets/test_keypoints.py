"""Keypoints in COCO's and YOLO's files."""

import json

import numpy as np
import pytest
from PIL import Image

from mrcnn import datasets
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.keypoint_layout import COCO_PERSON
from mrcnn.training.checking import check
from tests.support import SHARED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load_coco(folder, categories, annotations, photo=None, **saving):
    (photo or Image.new("RGB", (40, 20))).save(folder / "a.png", **saving)
    images = [{"id": 1, "file_name": "a.png", "width": 40, "height": 20}]
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [2, 2, 30, 15], **x} for x in annotations]
    (folder / "x.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    return datasets.load(folder)


def test_coco_categories_share_one_layout(tmp_path):
    categories = [
        {"id": 1, "name": "cat", "keypoints": ["nose", "LeftEar", "RightEar"], "skeleton": [[1, 2], [1, 3]]},
        {"id": 2, "name": "fish", "keypoints": ["fin", "nose"], "skeleton": [[0, 1]]},
    ]
    objects = [{"keypoints": [3, 4, 2, 9, 9, 0, 5.5, 6, 1]}, {"category_id": 2, "keypoints": [7, 8, 2, 9, 10, 2]}, {}]
    data = load_coco(tmp_path, categories, [*objects, {"keypoints": [1, 2, 2]}])
    layout, none = data.keypoint_layout, [0, 0, 0]
    assert (layout.names[3], layout.flip_pairs, layout.skeleton) == ("fin", ((1, 2),), ((0, 1), (0, 2), (3, 0)))
    want = [[[3, 4, 2], none, [5.5, 6, 1], none], [[9, 10, 2], none, none, [7, 8, 2]], [none] * 4, [none] * 4]
    assert (data.load_keypoints(0).tolist(), true_mask_share(data)) == (want, 0)
    assert [x.detail for x in check(data).errors] == ["annotation 4 of a.png has 1 keypoints, and its category has 3"]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_points_turn_with_a_photo_that_was_labelled_as_stored(tmp_path, orientation):
    photo, exif = Image.new("L", (40, 20)), Image.Exif()
    photo.putpixel((7, 3), 255)
    exif[274] = orientation
    data = load_coco(tmp_path, [{"id": 1, "name": "a"}], [{"keypoints": [7, 3, 2]}], photo, exif=exif)
    x, y, _ = data.load_keypoints(0)[0, 0].astype(int)
    assert data.load_image(0)[y, x, 0] == 255


@pytest.mark.parametrize(("depth", "values"), [(3, "0.25 0.5 2 0 0 0"), (2, "0.25 0.5 0 0")])
def test_yolo_pose(tmp_path, depth, values):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (40, 20)).save(tmp_path / "images/a.png")
    (tmp_path / "labels/a.txt").write_text(f"0 0.5 0.5 0.8 0.8 {values}\n0 0.5 0.5 0.2 0.2 0.1\n")
    (tmp_path / "data.yaml").write_text(f"train: images\nnames: [a]\nkpt_shape: [2, {depth}]\nflip_idx: [1, 0]")
    data = datasets.load(tmp_path)
    assert data.load_keypoints(0).tolist() == [[[10, 10, 2], [0, 0, 0]], [[0, 0, 0]] * 2]
    assert data.keypoint_layout.flip_pairs == ((0, 1),)
    assert [x.detail for x in check(data).errors] == [
        f"line 2 of a.png has 1 values after its box, and kpt_shape is [2, {depth}]"
    ]


@pytest.mark.shared
def test_real_files():
    file = SHARED / "data/coco_small/annotations/person_keypoints_val2017.json"
    data, entries = datasets.load(file), json.loads(file.read_text())["annotations"]
    assert (data.keypoint_layout, true_mask_share(data)) == (COCO_PERSON, 1)
    got = np.concatenate([data.load_keypoints(image_id) for image_id in data.image_ids])
    assert sorted(got.reshape(-1, 51).tolist()) == sorted(entry["keypoints"] for entry in entries)
    report = check(datasets.load(SHARED / "data/formats/yolo/coco8-pose"))
    assert report.total.keypoints > 100
    assert not [problem for problem in report.problems if "keypoints" in problem.kind]
