"""The forms that the network takes for a GPU, run on the CPU against its own and against TensorFlow's ops."""

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.conventions import NAMED
from mrcnn.datasets import ShapeCorners
from mrcnn.loader.batches import collate
from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN, ProposalLayer, compose_image_meta
from mrcnn.network.heads import box
from mrcnn.network.ops.bilinear import crop_masks, flatten_maps
from mrcnn.network.ops.roi_align import pooler_for
from mrcnn.network.ops.sampling import sample_rois
from mrcnn.network.variables import flat_variables
from mrcnn.utils import compute_overlaps
from tests.support import RECIPE, Data, tiny_config

KEYPOINTS = {"NUM_KEYPOINTS": 5, "KEYPOINT_HEAD_WIDTH": 8, "KEYPOINT_HEAD_DEPTH": 1, "KEYPOINT_VISIBILITY": True}


def open_specs(batch):
    """For images of any size, with any number of objects."""
    axes = {name: [1] for name in batch if name.startswith("gt_")} | {"images": [1, 2], "anchors": [0]}
    axes["gt_masks"] = [1, 2, 3]
    return {
        name: tf.TensorSpec([None if i in axes.get(name, ()) else n for i, n in enumerate(x.shape)], x.dtype)
        for name, x in batch.items()
    }


def random_boxes(rng, *shape, low=0.0, high=1.0):
    return np.sort(rng.uniform(low, high, (*shape, 2, 2)), -2).reshape(*shape, 4).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "empty"),
    [
        ({"TRAIN_BN": False}, [1]),
        ({"TRAIN_BN": None, "USE_MINI_MASK": False, "RPN_ANCHOR_STRIDE": 2}, []),
        ({"CONVENTIONS": "torchvision", "USE_GT_ROIS": True, **KEYPOINTS}, []),
        ({"TRAIN_BN": None}, [0, 1]),
        ({**RECIPE, "MASK_SHAPE": [28, 28]}, [1]),
    ],
)
def test_both_targets_give_the_same_rois_losses_and_gradients(settings, empty, monkeypatch):
    config = tiny_config(**settings, TRAIN_ON_EMPTY_IMAGES=True)
    model, rng, samples = MaskRCNN("training", config, None).keras_model, np.random.default_rng(0), []
    for key, variable in flat_variables(model).items():
        if len(variable.shape) == 1:  # or a mistake in folding them would not show
            variable.assign(rng.uniform(0.5, 1, variable.shape) * (1 if key.endswith(("gamma", "variance")) else 0.1))
    data = ShapeCorners(range(2), 64) if config.NUM_KEYPOINTS else Data(2, dict.fromkeys(empty, "empty"))
    network, source = model.network, ExampleSource(data, config, 0, shuffle=False)
    batch = {**collate([source.example(0), source.example(1)]), "anchors": network.pyramid.anchors((64, 64))}
    variables = flat_variables(model, trainable=True)
    monkeypatch.setattr(box, "sample_rois", lambda *x: samples.append(sample_rois(*x)) or samples[-1])

    def run(batch):
        with tf.GradientTape() as tape:
            losses = list(network.losses(batch, True).values())
            total = sum(loss.mean() for loss in losses)
        return samples[-1], losses, tape.gradient(total, variables, unconnected_gradients="zero")

    want_sample, want_losses, want = run(tf.nest.map_structure(tf.constant, batch))
    network.target = "gpu"
    sample, losses, got = tf.function(run, [open_specs(batch)], autograph=False)(batch)
    assert np.all(want_losses) or len(empty) == 2
    np.testing.assert_allclose(losses, want_losses, rtol=1e-5)
    np.testing.assert_array_equal(sample[1:], want_sample[1:])
    np.testing.assert_allclose(sample.rois, want_sample.rois, atol=1e-6)
    # A bias before live batch norm has no gradient apart from rounding error.
    floor = 1e-6 * tf.linalg.global_norm(list(want.values()))
    for key in variables:
        a, b = tf.convert_to_tensor(got[key]), tf.convert_to_tensor(want[key])
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b) + floor, key


@pytest.mark.parametrize("conventions", NAMED)
def test_crops_by_gather_and_their_gradients_equal_crop_and_resizes_on_every_level(conventions):
    rng, pooler = np.random.default_rng(0), pooler_for(NAMED[conventions])
    boxes = random_boxes(rng, 400, low=-0.1, high=1.1)
    boxes[:10], boxes[10:100], boxes[100:200] = 0, boxes[10:100].clip(0, 1), boxes[100:200] / 8
    images, upstream = tf.constant(rng.integers(0, 2, 400)), tf.constant(rng.normal(size=(400, 5, 3, 4)), tf.float32)
    metas = tf.constant([compose_image_meta(0, (900, 700, 3), (900, 700, 3), (0, 0, 900, 700), 1, [1])], tf.float32)
    levels = [tf.constant(rng.normal(size=(2, 40 // step, 24 // step, 4)), tf.float32) for step in (1, 2, 4, 8)]

    def run(prepare):
        with tf.GradientTape() as tape:
            tape.watch(levels)
            crops = pooler.crop(tf.constant(boxes), images, metas, prepare(levels), (5, 3))
        return [crops, *tape.gradient(crops, levels, upstream)]

    for got, want in zip(run(lambda maps: flatten_maps(maps, tf.float32)), run(list), strict=True):
        assert np.any(want)
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_mask_crops_equal_crop_and_resizes_to_the_last_bit():
    rng = np.random.default_rng(0)
    masks, ids = rng.random((3, 15, 22)) < 0.5, rng.integers(0, 3, 300)
    boxes = random_boxes(rng, 300, low=-0.2, high=1.2)
    boxes[:100] = np.round(boxes[:100] * 4) / 4  # which puts samples half-way between pixels
    want = tf.image.crop_and_resize(masks[..., None].astype(np.float32), boxes, ids.astype(np.int32), (29, 7))[..., 0]
    assert np.any(want == 0.5)
    np.testing.assert_array_equal(crop_masks(tf.constant(masks), tf.constant(boxes), tf.constant(ids), (29, 7)), want)


@pytest.mark.parametrize("conventions", NAMED)
@pytest.mark.parametrize("count", [20, 500])
def test_a_batchs_proposals_equal_each_images_own(conventions, count):
    rng, sizes = np.random.default_rng(0), [768, 192]
    layer = ProposalLayer(count, 0.5, tiny_config(CONVENTIONS=conventions, PRE_NMS_LIMIT=300))
    layer.detects = False
    anchors = tf.constant(random_boxes(rng, 960, low=-0.3, high=1.3))
    # Rounded scores tie, and the order of equals must not change either.
    probs, deltas = rng.random((2, 960, 2)).round(2).astype(np.float32), rng.normal(size=(2, 960, 4)).astype(np.float32)
    probs[0, :9] = np.nan
    meta = tf.constant(compose_image_meta(0, (64, 64, 3), (64, 64, 3), (0, 0, 64, 64), 1, [1]), tf.float32)
    boxes, anchor_ids = layer.selector.for_batch(tf.constant(probs[..., 1]), tf.constant(deltas), anchors, sizes)
    for image in range(2):
        want_boxes, want_ids = layer.propose(tf.constant(probs[image]), tf.constant(deltas[image]), anchors, meta)
        assert np.any(want_boxes[-1]) == (count == 20)
        np.testing.assert_array_equal(anchor_ids[image], want_ids)
        np.testing.assert_allclose(boxes[image], want_boxes, atol=1e-6)


@pytest.mark.parametrize(("proposals", "slots"), [(600, 16), (600, 200), (30, 200)])
def test_sampling_takes_the_highest_priorities_of_each_kind(proposals, slots):
    rng, config = np.random.default_rng(0), tiny_config(TRAIN_ROIS_PER_IMAGE=slots)
    class_ids, truth = np.int32([[2, -1, 3, 0], [0, 0, 0, 0], [-1, 1, 1, 3]]), random_boxes(rng, 3, 4)
    boxes, priorities = random_boxes(rng, 3, proposals), (rng.integers(0, 256, (3, proposals)) / 256).astype(np.float32)
    boxes[:, :4], boxes[:, -5:] = truth, 0
    sample = sample_rois(*map(tf.constant, (boxes, priorities, class_ids, truth)), config)
    for image, ids in enumerate(class_ids):
        overlaps, order = compute_overlaps(boxes[image], truth[image]), np.argsort(-priorities[image], kind="stable")
        best, on_crowd = (overlaps * (ids > 0)).max(1), (overlaps * (ids < 0)).max(1) >= 0.001
        positives = [i for i in order if best[i] >= 0.5][: int(slots * 0.33)]
        wanted = min(int(len(positives) / 0.33), slots) if (ids > 0).any() else slots
        negatives = [i for i in order if best[i] < 0.5 and not on_crowd[i] and boxes[image, i].any()]
        chosen, objects = (positives + negatives)[:wanted], (overlaps * (ids > 0)).argmax(1)[positives]
        for got, want in zip(sample, (boxes[image, chosen], ids[objects], chosen, objects), strict=True):
            np.testing.assert_array_equal(got[image, : len(want)], want)
            assert not np.any(got[image, len(want) :])
