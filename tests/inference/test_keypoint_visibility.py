"""The learned visibility of keypoints, from its loss to the pictures and the tables."""

import csv
import json

import numpy as np
import pytest
import tensorflow as tf

import mrcnn
from mrcnn import datasets
from mrcnn.cli import main
from mrcnn.config import validate
from mrcnn.datasets import ShapeCorners
from mrcnn.extend import KeypointHead
from mrcnn.keypoint_layout import make_layout
from mrcnn.training import recipe
from mrcnn.training.renumbering import with_class_order
from mrcnn.utils import compute_overlaps, extract_bboxes, norm_boxes
from mrcnn.weights.h5 import read_h5
from tests.datasets import exports
from tests.inference.test_keypoints import HEAD
from tests.support import TRAINED, tiny_config

LOSS = "mrcnn_keypoint_visibility_loss"
UNSEEN = ShapeCorners(range(1000, 1020), 64)


def test_a_point_is_there_if_it_is_labelled_and_at_its_box_and_an_unlabelled_object_counts_for_nothing():
    head = KeypointHead(tiny_config(NUM_KEYPOINTS=5, KEYPOINT_POOL_SIZE=2, KEYPOINT_VISIBILITY=True))
    # Visible, hidden but labelled, just outside, far outside, and unlabelled.
    points = np.float32([[[30, 30, 2], [40, 40, 1], [72, 40, 2], [90, 40, 2], [30, 30, 0]]] * 3)
    points[1] = 0
    boxes, real = tf.constant(norm_boxes([[20, 20, 70, 70]] * 3, (100, 100))), tf.constant([True, True, False])
    heatmaps, evidence = np.zeros((3, 8, 8, 5), np.float32), np.full((3, 2, 2, 5), 50, np.float32)
    heatmaps[:, 1, 6], evidence[:, 0, 1] = 100, [1, 2, 3, 4, 5]
    maps, objects = [tf.constant(heatmaps), tf.constant(evidence)], [boxes, tf.constant(points)]
    loss = head.losses_of(maps, boxes * 0.6, real, objects, (100, 100))
    assert tuple(map(float, loss[LOSS])) == pytest.approx((np.log1p(np.exp([-1, -2, -3, 4, 5])).sum(), 5), rel=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A new keypoint head on a trained detector, whose classes the data numbers otherwise."""
    data = with_class_order(ShapeCorners(range(120), 64), ["BG", "circle", "triangle", "square"])
    options = {"size": 64, "epochs": 1, "layers": "mrcnn_keypoint.*", "LEARNING_RATE": 0.01, "STEPS_PER_EPOCH": 150}
    options |= {"device": "cpu", "DATA_WORKERS": 0, "TRAIN_ROIS_PER_IMAGE": 16, "ROI_POSITIVE_RATIO": 0.5}
    options |= HEAD | {"KEYPOINT_HEAD_WIDTH": 16, "POST_NMS_ROIS_INFERENCE": 30, "VALIDATION_STEPS": 0}
    out = tmp_path_factory.mktemp("out")
    return mrcnn.train(data, ShapeCorners([500], 64), weights=TRAINED, out=out, augmentation=[], **options)


@pytest.mark.full
def test_the_recipe_learns_which_points_an_unseen_shape_has(run):
    config = read_h5(run.best).config
    assert (config["KEYPOINT_VISIBILITY"], config["KEYPOINT_CLASSES"]) == (True, [1, 3])
    model, marks, labels = mrcnn.load(run.best, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.3), [], []
    for image_id in UNSEEN.image_ids:
        found = model(UNSEEN.load_image(image_id))
        np.testing.assert_array_equal(found.keypoints[..., 2], found.keypoint_visibility >= 0.5)
        assert not found[found.names == "circle"].keypoint_visibility.any()
        masks, class_ids = UNSEEN.load_mask(image_id)
        overlaps = compute_overlaps(found.boxes, extract_bboxes(masks)) * (found.class_ids[:, None] == class_ids)
        matched = overlaps.max(1) > 0.6
        marks += found.keypoints[matched, :, 2].tolist()
        labels += UNSEEN.load_keypoints(image_id)[overlaps.argmax(1)[matched], :, 2].tolist()
    marks, labelled = np.array(marks), np.array(labels) > 0
    lacking = ~labelled & labelled.any(1, keepdims=True)
    assert min(lacking.sum(), (~labelled.any(1)).sum()) > 3
    assert marks[labelled].mean() > 0.7 > 0.3 > marks[lacking].mean()


@pytest.mark.full
def test_the_command_writes_it_to_both_tables_from_tiles(run, tmp_path):
    exports.write(tmp_path / "a.png", image := np.hstack([UNSEEN.load_image(x) for x in range(3)]))
    flags = [
        "--tile=64",
        "--min-score=0.3",
        "--set=KEYPOINT_MIN_VISIBILITY=0.6",
        "--device=cpu",
        "--out",
        tmp_path / "out",
    ]
    assert main(["detect", *map(str, [run.best, tmp_path / "a.png", *flags])]) == 0
    records = json.loads((tmp_path / "out/detections.json").read_text())["annotations"]
    rows = list(csv.DictReader((tmp_path / "out/detections.csv").read_text().splitlines()))
    points = np.reshape([record["keypoints"] for record in records], (-1, 5, 3))
    visibility = np.array([record["keypoint_visibility"] for record in records])
    assert 0 < points[..., 2].mean() < 1
    assert image.shape[1] > points[..., 0].max() > 64
    np.testing.assert_array_equal(points[..., 2], visibility >= 0.6)
    assert [record["num_keypoints"] for record in records] == points[..., 2].sum(1).tolist()
    tips = [[float(row[f"tip_{column}"]) for column in ("x", "y", "visibility")] for row in rows]
    np.testing.assert_array_equal(tips, np.c_[points[:, 4, :2], visibility[:, 4]])


@pytest.mark.full
def test_other_keypoints_restart_it_too(run):
    layers = recipe.keypoint_layers_to_restart(read_h5(run.best), tiny_config(NUM_KEYPOINTS=3))
    assert layers == ["mrcnn_keypoint", "mrcnn_keypoint_visibility"]


def test_a_picture_leaves_out_an_absent_point_and_its_limb_whatever_the_heatmaps_say():
    found = {"rois": np.int32([[0, 0, 100, 100]]), "class_ids": [1], "scores": [1.0], "masks": None}
    found |= {"keypoints": np.float32([[[20, 50, 1], [50, 50, 1], [80, 50, 0]]]), "keypoint_scores": [[0.1, 0.1, 0.9]]}
    found["keypoint_visibility"] = [[0.9, 0.9, 0.1]]
    layout = make_layout(3, skeleton=((0, 1), (1, 2)))
    picture = np.asarray(mrcnn.Detections(np.zeros((100, 100, 3), np.uint8), found, ["BG", "a"], layout).plot())
    assert picture[50, [20, 35, 50, 65, 80]].any(1).tolist() == [True, True, True, False, False]


def test_the_classes_with_points_are_found_in_a_file_and_checked(tmp_path):
    exports.write_photos(tmp_path, photos := exports.scenes(0))
    document = exports.coco_document(photos)
    for category in document["categories"]:
        category["keypoints"] = ["centre"]
    for annotation in document["annotations"]:
        annotation["keypoints"] = [0, 0, 0]
    [x for x in document["annotations"] if x["category_id"] == 5][-1]["keypoints"] = [20, 10, 1]
    data = datasets.load(exports.write(tmp_path / "labels.json", document))
    assert recipe.for_keypoint_classes(data, tiny_config(NUM_KEYPOINTS=1)) == {"KEYPOINT_CLASSES": [2]}
    with pytest.raises(ValueError, match=r"KEYPOINT_CLASSES.*below NUM_CLASSES \(4\)"):
        validate(tiny_config(KEYPOINT_CLASSES=[4]))


def test_a_head_with_logits_of_its_own_gets_it_too():
    class Flat(KeypointHead):
        def logits(self, crops):
            return tf.zeros([len(crops), self.side, self.side, 5])

    heatmaps, evidence = Flat(tiny_config(**HEAD, KEYPOINT_VISIBILITY=True)).maps(tf.ones([2, 4, 4, 16]))
    assert (np.any(heatmaps), evidence.shape) == (False, (2, 4, 4, 5))
