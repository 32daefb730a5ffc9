"""Training and detecting with keypoints."""

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.datasets import ShapeCorners
from mrcnn.evaluation.scoring import score
from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import DatasetError, Flip, MaskRCNN, data_generator, evaluate
from mrcnn.network.heads.keypoint import KeypointHead
from mrcnn.training.feed import step_once
from mrcnn.utils import extract_bboxes, norm_boxes
from tests.support import Data, tiny_config, training_step, update_error, weights_of

HEAD = {"NUM_KEYPOINTS": 5, "KEYPOINT_POOL_SIZE": 4, "KEYPOINT_HEAD_WIDTH": 8, "KEYPOINT_HEAD_DEPTH": 2}


class Sparse(ShapeCorners):
    """Image 1 alone is labelled."""

    def load_keypoints(self, image_id):
        return super().load_keypoints(image_id) * (image_id == 1)


def test_the_other_weights_start_the_same_without_the_head():
    plain, with_head = (weights_of(MaskRCNN("training", tiny_config(**x), None)) for x in ({}, HEAD))
    assert {key.split("_")[1].split("/")[0] for key in with_head.keys() - plain.keys()} == {"keypoint"}
    assert all(np.array_equal(plain[key], with_head[key]) for key in plain)


def test_a_replica_without_labels_changes_nothing_and_a_batch_without_adds_zero():
    results = []
    for replicas in (1, 2):
        config = tiny_config(**HEAD, GPU_COUNT=replicas, IMAGES_PER_GPU=2 // replicas, USE_GT_ROIS=True)
        config.KEYPOINT_VISIBILITY = True
        model, source = (
            MaskRCNN("training", config, None),
            ExampleSource(Sparse(range(4), 64), config, 0, shuffle=False),
        )
        step, start = training_step(model), weights_of(model)
        half, none = (step_once(step, [[source.example(i), source.example(i + 1)]], 0.1) for i in (0, 2))
        assert (half.applied, none.applied, *none.losses[-2:]) == (True, True, 0, 0)
        # Untrained, each of the 16 x 16 cells is as likely; a mean over replicas would give half of this.
        assert half.losses[-2] == pytest.approx(np.log(256), rel=0.02)
        assert half.losses[-1] == pytest.approx(np.log(2))
        results.append(weights_of(model))
    assert update_error(start, *results) < 1e-3
    assert update_error({key: x for key, x in start.items() if "visibility" in key}, *results) < 1e-3


@pytest.mark.parametrize("visibility", [False, True])
def test_the_loss_equals_the_keras_models(visibility):
    roomy = {"POST_NMS_ROIS_TRAINING": 40, "TRAIN_ROIS_PER_IMAGE": 2000, "ROI_POSITIVE_RATIO": 0.02, "POOL_SIZE": 2}
    config, data = tiny_config(**HEAD, **roomy, USE_GT_ROIS=True, USE_MASKS=False), ShapeCorners(range(4), 64)
    config.KEYPOINT_VISIBILITY = visibility
    model, source = MaskRCNN("training", config, None), ExampleSource(data, config, config.SEED, shuffle=False)
    if visibility:
        evidence = model.keras_model.get_layer("mrcnn_keypoint_visibility").kernel
        evidence.assign(np.random.default_rng(0).normal(0, 0.1, evidence.shape))
    kernel = model.keras_model.get_layer("mrcnn_keypoint").kernel
    kernel.assign(kernel * 1000)
    batch = {**collate([source.example(0), source.example(1)]), "anchors": model.get_anchors((64, 64))}
    short = list(model.network.losses(tf.nest.map_structure(tf.constant, batch), True).values())
    dense = next(data_generator(data, config, shuffle=False, batch_size=2))[0]
    assert short[-1].terms > 0
    want = model.keras_model(list(map(tf.constant, dense)))[-5 - visibility :]
    np.testing.assert_allclose([x.mean() for x in short], want, 1e-4)


@pytest.mark.parametrize("conventions", ["matterport", "torchvision"])
def test_a_target_cell_is_read_back_as_its_point(conventions):
    head = KeypointHead(tiny_config(NUM_KEYPOINTS=3, CONVENTIONS=conventions))
    continuous = conventions == "torchvision"
    rois, size = tf.constant(norm_boxes([[10, 20, 66, 132]], (100, 200), continuous=continuous)), (100, 200)
    points = np.float32([[[20, 10, 2], [77, 65, 1], [140, 30, 2]]])
    cells, counted = head.targets(rois, points, size)
    assert counted.numpy().tolist() == [[True, True, False]]
    found = head.locate(tf.reshape(tf.one_hot(cells, 56 * 56, 30.0, 0.0, 1), [1, 56, 56, 3]), rois, size).numpy()
    np.testing.assert_allclose(found[0, :2], [[20, 10, 1], [77, 65, 1]], atol=1.01 + continuous / 2)


@pytest.mark.parametrize("masks", [True, False])
def test_from_training_to_scores(tmp_path, masks):
    model, data = MaskRCNN("training", tiny_config(**HEAD, USE_MASKS=masks), tmp_path), ShapeCorners(range(4), 64)
    with pytest.raises(DatasetError, match="training set has no keypoints"):
        model.train(Data(), None, 0.01, 1, "all")
    model.train(data, None, 0.01, 1, "all", Flip())
    assert {"mrcnn_keypoint_loss", "mrcnn_mask_loss"} & set(model.keras_model.history.history) == {
        "mrcnn_keypoint_loss",
        *["mrcnn_mask_loss"] * masks,
    }
    detector = MaskRCNN.from_checkpoint(model.find_last(), DEVICE="cpu", DETECTION_CLASSES="every")
    assert detector.keypoint_layout == ShapeCorners.keypoint_layout
    found = detector.detect([np.tile(data.load_image(0), (3, 2, 1))])[0]
    assert (found["keypoints"].shape, found["keypoint_scores"].shape, found["masks"] is None) == (
        (7, 5, 3),
        (7, 5),
        not masks,
    )
    assert "keypoint_visibility" not in found
    assert (found["keypoints"][..., 2] == 1).all()
    inside = (found["keypoints"][..., 1::-1] + 3 >= found["rois"][:, None, :2]) & (
        found["keypoints"][..., 1::-1] - 3 < found["rois"][:, None, 2:]
    )
    assert inside.all()
    tiled = detector.detect([np.tile(data.load_image(0), (2, 2, 1))], tile=64)[0]
    points, boxes = tiled["keypoints"][..., 1::-1], tiled["rois"][:, None]
    assert points.max() > 80
    assert ((points + 3 >= boxes[..., :2]) & (points - 3 < boxes[..., 2:])).all()
    assert evaluate(detector, data).kinds == ("box", *["mask"] * masks, "keypoint")


@pytest.mark.parametrize(("error", "want"), [(0, 1), (0.8, 0.5), (2, 0)])
def test_oks_ap_falls_with_the_distance(error, want):
    data = ShapeCorners(range(6))
    image_ids = iter(data.image_ids)

    def detect(_):
        masks, class_ids = data.load_mask(image_id := next(image_ids))
        # OKS = exp(-d^2 / (8 sigma^2 area)), and 0.8 of this distance gives 0.73: five thresholds of ten.
        distance = error * np.sqrt(4 * 0.05**2 * masks.sum((0, 1)))
        points = data.load_keypoints(image_id) + distance[:, None, None] * [1, 0, 0]
        return {
            "rois": extract_bboxes(masks),
            "class_ids": class_ids,
            "scores": class_ids * 0 + 1,
            "masks": None,
            "keypoints": points,
        }

    result = score(detect, data, keypoint_layout=data.keypoint_layout)
    assert (result.keypoint["AP"], result.box["AP"], result.mask["AP"]) == (pytest.approx(want), pytest.approx(1), None)
    assert "keypoint AP50" in str(result)
