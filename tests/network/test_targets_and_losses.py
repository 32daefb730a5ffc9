import numpy as np
import pytest
import tensorflow as tf

import mrcnn.model as modellib
from mrcnn import utils
from tests.support import tiny_config

OBJECT, CROWD, FAR = [0.1, 0.1, 0.5, 0.5], [0.6, 0.0, 1.0, 0.3], [0.6, 0.6, 0.9, 0.9]


def f32(values):
    return tf.constant(values, tf.float32)


def targets(proposals, class_ids, boxes, masks=None, **settings):
    masks = np.ones((56, 56, len(boxes)), bool) if masks is None else masks
    arguments = f32(proposals), tf.constant(class_ids), f32(boxes), tf.constant(masks), tiny_config(**settings)
    return [x.numpy() for x in modellib.detection_targets_graph(*arguments)]


def test_negatives_keep_the_ratio_and_avoid_crowds_and_padding():
    near = [0.1, 0.1, 0.5, 0.45]
    rois, class_ids, deltas, _ = targets([CROWD] * 20 + [[0] * 4] * 20 + [FAR] * 9 + [near], [2, -1], [OBJECT, CROWD])
    np.testing.assert_allclose(rois, [near, FAR, FAR] + [[0] * 4] * 13)
    assert class_ids.tolist() == [2] + [0] * 15
    want = utils.box_refinement(np.array([near]), np.array([OBJECT])) / [0.1, 0.1, 0.2, 0.2]
    np.testing.assert_allclose(deltas, np.vstack([want, np.zeros((15, 4))]), atol=1e-5)


def test_an_image_without_objects_fills_its_slots_with_real_negatives():
    rois, class_ids, _, masks = targets([FAR] * 30, [0], [[0] * 4])
    np.testing.assert_allclose(rois, [FAR] * 16)
    assert not class_ids.any()
    assert not masks.any()


def test_a_mini_mask_is_cropped_in_its_own_box():
    left_half = np.zeros((56, 56, 1), bool)
    left_half[:, :28] = True
    mask = targets([[0.11, 0.2, 0.49, 0.49]], [1], [OBJECT], left_half)[3][0]
    np.testing.assert_array_equal(mask, np.tile(np.linspace(0.2, 0.49, 14) < 0.3, (14, 1)))


def test_the_class_loss_uses_each_images_own_active_classes():
    logits = np.log(np.array([[[0.2, 0.7, 0.1]], [[0.1, 0.6, 0.3]]], np.float32))
    loss = modellib.mrcnn_class_loss_graph([[0], [2]], logits, f32([[1, 0, 1], [1, 1, 1]]))
    assert float(loss) == pytest.approx(-np.log(0.3))


def test_losses_over_nothing_are_zero_with_finite_gradients():
    ones, ids = tf.Variable(tf.ones((1, 2, 3, 4))), tf.zeros((1, 2), tf.int32)
    with tf.GradientTape() as tape:
        losses = [
            modellib.mrcnn_class_loss_graph(ids, ones[..., 0], tf.zeros((1, 3))),
            modellib.mrcnn_bbox_loss_graph(tf.zeros((1, 2, 4)), ids, ones * 1),
            modellib.mrcnn_mask_loss_graph(tf.zeros((1, 2, 3, 4)), ids, ones[..., None]),
            modellib.rpn_class_loss_graph(ids[..., None], ones[:, :, 0, :2]),
            modellib.rpn_bbox_loss_graph(None, tf.zeros((1, 2, 4)), ids[..., None], ones[:, :, 0]),
        ]
    assert [float(loss) for loss in losses] == [0] * 5
    assert not tape.gradient(losses, ones).numpy().any()


def test_dense_losses_have_worked_values():
    match, deltas = tf.constant([[[0], [1], [-1], [1]]]), np.zeros((1, 4, 4), np.float32)
    deltas[0, 1], deltas[0, 2], deltas[0, 3] = 0.5, 9, 4
    wanted = f32([[[0] * 4, [1] * 4]])
    assert float(modellib.rpn_bbox_loss_graph(None, wanted, match, deltas)) == pytest.approx((0.125 + 2.5) / 2)
    probs = np.tile(np.float32([0.9, 0.2, 0.6]), (1, 2, 2, 2, 1))
    loss = modellib.mrcnn_mask_loss_graph(tf.ones((1, 2, 2, 2)), [[2, 0]], probs)
    assert float(loss) == pytest.approx(-np.log(0.6))


def test_a_huge_delta_gives_a_finite_box():
    assert np.isfinite(modellib.apply_box_deltas_graph(f32([OBJECT]), f32([[0, 0, 500, 500]]))).all()


def test_detections_equal_suppression_class_by_class():
    rng, config = np.random.default_rng(0), tiny_config(NUM_CLASSES=30, DETECTION_MAX_INSTANCES=300)
    corners = rng.uniform(0, 0.5, (300, 2))
    rois, probs = np.hstack([corners, corners + rng.uniform(0.2, 0.5, (300, 2))]), rng.dirichlet([0.2] * 30, 300)
    found = modellib.refine_detections_graph(f32(rois), f32(probs), tf.zeros((300, 30, 4)), [0, 0, 1, 1], config)
    ids, scores = probs.argmax(1), probs.max(1)
    kept = [scores[ids == c][utils.non_max_suppression(rois[ids == c], scores[ids == c], 0.3)] for c in range(1, 30)]
    want = np.sort(np.concatenate(kept))[::-1]
    np.testing.assert_allclose(found[:, 5], np.pad(want, (0, 300 - len(want))), rtol=1e-6)


def test_every_class_over_the_lowest_score_counts_if_asked_even_where_the_background_wins():
    config = tiny_config(DETECTION_CLASSES="every", DETECTION_MIN_CONFIDENCE=0.1, DETECTION_MAX_INSTANCES=3)
    deltas = np.zeros((1, 4, 4), np.float32)
    deltas[0, 1, 0] = 1  # a tenth of the height downwards
    roi, probs = [0.2, 0.2, 0.6, 0.6], f32([[0.5, 0.15, 0.05, 0.3]])
    found = modellib.refine_detections_graph(f32([roi]), probs, deltas, [0, 0, 1, 1], config)
    np.testing.assert_allclose(found, [[*roi, 3, 0.3], [0.24, 0.2, 0.64, 0.6, 1, 0.15], [0] * 6], atol=1e-6)


def test_a_box_in_the_padding_takes_no_slot():
    rois, probs = f32([[0.0, 0.0, 0.05, 0.9], FAR]), f32([[0, 1, 0, 0], [0.1, 0, 0.9, 0]])
    config = tiny_config(DETECTION_MAX_INSTANCES=1)
    found = modellib.refine_detections_graph(rois, probs, tf.zeros((2, 4, 4)), [0.1, 0, 0.9, 1], config)
    np.testing.assert_allclose(found, [[*FAR, 2, 0.9]], atol=1e-6)
