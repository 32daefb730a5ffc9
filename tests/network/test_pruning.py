"""Dropping unlikely boxes before the box stage and between its passes."""

import numpy as np
import pytest
import tensorflow as tf

import mrcnn
from mrcnn.network.ops.proposals import ProposalLayer
from tests.inference.test_counting import UNSCALED, discs, each_is_found_once
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data, tiny_config

PRUNED = {"RPN_MIN_OBJECTNESS": 0.2, "SECOND_PASS_MIN_SCORE": 0.03}
SURE = {"DEVICE": "cpu", "DETECTION_MIN_CONFIDENCE": 0.5}
IMAGES = [Data().load_image(number) for number in range(6)]


@pytest.mark.parametrize(("likely", "kept"), [(200, 200), (3, 128), (0, 128)])
def test_proposals_are_kept_by_their_objectness(likely, kept):
    corners = np.float32(np.argwhere(np.ones((16, 16))) / 16)
    anchors, objectness = np.hstack([corners, corners + 0.05]), np.linspace(0.19, 0.01, 256, dtype=np.float32)
    objectness[:likely] += 0.5
    order = np.random.default_rng(0).permutation(256)
    inputs = np.column_stack([1 - objectness, objectness]), np.zeros((256, 4), np.float32), anchors
    layer = ProposalLayer(250, 0.7, tiny_config(**PRUNED, PRE_NMS_LIMIT=256))
    proposals = layer([tf.constant(x[None, order]) for x in inputs])[0]
    np.testing.assert_allclose(proposals[:kept], anchors[:kept], atol=1e-6)
    assert not proposals[kept:].numpy().any()


def assert_same(found, expected):
    assert sum(map(len, expected)) > 5
    for one, other in zip(found, expected, strict=True):
        assert one.class_ids.tolist() == other.class_ids.tolist()
        np.testing.assert_allclose(one.boxes, other.boxes, atol=1)
        np.testing.assert_allclose(one.scores, other.scores, atol=1e-3)


@pytest.mark.parametrize("checkpoint", [TRAINED, TRAINED_BY_RECIPE], ids=["matterport", "recipe"])
def test_a_batch_and_a_gpus_form_drop_the_same_boxes(checkpoint):
    expected = mrcnn.load(checkpoint, **SURE, **PRUNED)(IMAGES)
    assert_same(mrcnn.load(checkpoint, **SURE, **PRUNED, IMAGES_PER_GPU=3)(IMAGES), expected)
    as_on_a_gpu = mrcnn.load(checkpoint, **SURE, **PRUNED)
    as_on_a_gpu.engine.network.target = "gpu"
    assert_same(as_on_a_gpu(IMAGES), expected)


def test_the_ap_stays():
    pruned, whole = (mrcnn.evaluate(TRAINED_BY_RECIPE, Data(30), DEVICE="cpu", **x).mask["AP"] for x in (PRUNED, {}))
    assert pruned == pytest.approx(whole, abs=0.005)


def test_the_second_pass_gets_only_what_the_first_one_is_sure_enough_of():
    assert not any(map(len, mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu", SECOND_PASS_MIN_SCORE=1)(IMAGES)))


def test_a_crowded_image_keeps_all_its_objects():
    image, centres = discs(8, 9)
    assert each_is_found_once(mrcnn.load(TRAINED_BY_RECIPE, **UNSCALED, **PRUNED)(image).masks, centres)
