"""The box stage and the mask head that `mrcnn train` gives a new model, and the operations that they are made of."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from mrcnn.extend import FineMaskHead, RoiHead, register_part
from mrcnn.model import MaskRCNN
from mrcnn.network.fast import fusion
from mrcnn.network.ops.boxes import generalised_iou
from mrcnn.network.ops.detections import revised
from mrcnn.network.ops.roi_align import crop_pixels
from mrcnn.network.ops.sampling import Sample, jittered_boxes
from mrcnn.network.structures import Proposals, Truth
from mrcnn.structures.image_meta import compose_image_meta
from mrcnn.utils import compute_overlaps, extract_bboxes
from tests.support import RECIPE, TRAINED_BY_RECIPE, Data, tiny_config


def test_generalised_iou_falls_below_zero_as_boxes_part():
    others = [[0, 0, 2, 2], [1, 1, 3, 3], [0, 4, 2, 6], [0, 0, 0, 0]]
    iou, giou = generalised_iou(tf.constant([[0.0, 0, 2, 2]] * 4), tf.constant(others, tf.float32))
    np.testing.assert_allclose(iou, [1, 1 / 7, 0, 0], atol=1e-6)
    np.testing.assert_allclose(giou, [1, 1 / 7 - 2 / 9, -1 / 3, 0], atol=1e-6)


def test_jittered_boxes_lie_on_every_object_and_on_no_crowd_however_the_batch_is_padded():
    boxes = np.float32([[[0.1, 0.1, 0.3, 0.3], [0.1, 0.6, 0.4, 0.9], [0.6, 0.5, 0.9, 0.7]], np.zeros((3, 4))])
    class_ids, seeds = np.int32([[1, -1, 2], [0, 0, 0]]), tf.constant([[1, 2], [3, 4]])
    drawn = jittered_boxes(class_ids, boxes, seeds, 300).numpy()
    overlaps = compute_overlaps(drawn[0][drawn[0].any(1)], boxes[0])
    assert np.bincount(overlaps.argmax(1)) == pytest.approx([100, 0, 100], abs=25)
    assert 0.6 < np.mean(overlaps.max(1) >= 0.5) < 0.95
    assert not drawn[1].any()
    padded = np.pad(class_ids, [(0, 0), (0, 5)]), np.pad(boxes, [(0, 0), (0, 5), (0, 0)])
    np.testing.assert_array_equal(jittered_boxes(*padded, seeds, 300), drawn)


@pytest.mark.parametrize("target", ["cpu", "gpu", "portable"])
def test_pixel_crops_are_the_image_at_the_cells_centres_and_blank_outside(target):
    images = np.random.default_rng(0).normal(size=(2, 20, 30, 3)).astype(np.float32)
    boxes, owners = np.float32([[0.1, 0.2, 0.8, 0.5], [-0.3, 0.61, 0.7, 1.32]]), np.int64([1, 0])
    with fusion.using(fusion.Fusion(target, 64, {})):
        crops = crop_pixels(tf.constant(images), tf.constant(boxes), tf.constant(owners), 8)
    centres = (np.arange(8) + 0.5) / 8
    for crop, (y1, x1, y2, x2), image in zip(crops.numpy(), boxes, images[owners], strict=True):
        grid = np.meshgrid((y1 + centres * (y2 - y1)) * 20 - 0.5, (x1 + centres * (x2 - x1)) * 30 - 0.5, indexing="ij")
        want = [ndimage.map_coordinates(image[..., c], grid, order=1, mode="grid-constant") for c in range(3)]
        np.testing.assert_allclose(crop, np.dstack(want), atol=1e-4)


def test_revised_detections_are_chosen_and_ordered_again_with_their_outputs():
    left, right, low = [0, 0, 0.4, 0.4], [0, 0.5, 0.4, 0.9], [0.6, 0, 0.9, 0.4]
    #      falls behind     now best          a duplicate      other class       unsure         no area     empty
    boxes = [left, right, right, right, low, [0.5, 0.5, 0.4, 0.4], low]
    class_ids, scores = [1, 1, 1, 2, 1, 1, 0], [0.9, 0.8, 0.7, 0.6, 0.6, 0.6, 0]
    outputs = {
        "detections": np.float32([np.c_[np.ones((7, 4)), class_ids, scores]] * 2),
        "revised_boxes": np.float32([boxes] * 2),
        "score_factors": np.float32([[0.6, 1, 1, 0.9375, 0.5, 1, 1], [0] * 6 + [1]]),
        "slot": np.arange(14).reshape(2, 7),
    }
    got = revised(tf.nest.map_structure(tf.constant, outputs), tiny_config(DETECTION_MIN_CONFIDENCE=0.5))
    assert got.keys() == {"detections", "slot"}
    np.testing.assert_allclose(
        got["detections"][0, :3], [[*right, 1, 0.8], [*right, 2, 0.5625], [*left, 1, 0.54]], 1e-6
    )
    assert not np.any(got["detections"][0, 3:])
    assert not np.any(got["detections"][1])
    assert got["slot"][0, :3].numpy().tolist() == [1, 3, 0]


@register_part("test_bright_pixels")
class BrightPixels(FineMaskHead):
    """Its mask is what is bright in the crop, whatever the box."""

    def logits(self, features, frames):
        learned = super().logits(features, frames)
        return 0 * learned + features.crop_image(frames, learned.shape[1])[..., 1] - (125 - 116.8)


@register_part("test_own_box")
class OwnBox(RoiHead):
    def predict(self, features, rois):
        return {"seen_box": rois.boxes}


def test_a_mask_and_its_box_take_in_the_object_where_the_first_box_cut_it(monkeypatch):
    rows, columns = np.mgrid[:64, :64]
    ellipse = ((rows - 30) / 14) ** 2 + ((columns - 25) / 20) ** 2 <= 1
    settings = {"MASK_HEAD": "test_bright_pixels", "MASK_SHAPE": [56, 56], "EXTRA_HEADS": ["test_own_box"]}
    model = MaskRCNN("inference", tiny_config(**RECIPE | settings), None)
    too_small = np.float32([[[18 / 64, 8 / 64, 45 / 64, 44 / 64, 1, 0.9]] + [[0] * 6] * 6])
    monkeypatch.setattr(model.network.box_stage, "predict", lambda *_: tf.constant(too_small))
    (found,) = model.detect([np.uint8(np.dstack([ellipse * 250] * 3))])
    np.testing.assert_array_equal(found["rois"], extract_bboxes(ellipse[..., None]))
    assert np.count_nonzero(found["masks"][..., 0] ^ ellipse) < 0.01 * ellipse.sum()
    assert 0.89 < found["scores"][0] <= 0.9
    np.testing.assert_allclose(found["seen_box"] * 64, found["rois"], atol=0.5)


@pytest.mark.parametrize(("label", "counted", "positive"), [(1, 2, 1), (-1, 1, 0), (0, 2, 0)])
def test_the_second_pass_matches_its_boxes_anew_and_passes_over_crowds_and_padding(label, counted, positive):
    config, image = (
        tiny_config(**RECIPE, TRAIN_ROIS_PER_IMAGE=3, ROI_POSITIVE_RATIO=0.5),
        np.zeros((1, 64, 64, 3), "f4"),
    )
    network = MaskRCNN("training", config, None).network
    stage = network.box_stage
    metas = np.float32([compose_image_meta(0, (64, 64, 3), (64, 64, 3), (0, 0, 64, 64), 1, np.ones(4))])
    features = network.pyramid(image, *map(tf.constant, (metas, network.pyramid.anchors((64, 64)))), training=False)
    # The first box has an IoU of 0.45 with the label, and the second has none.
    boxes = tf.constant([[[0, 0, 0.4, 0.18], [0.6, 0.6, 0.9, 0.9], [0, 0, 0, 0]]])
    truth = Truth(tf.constant([[label]]), tf.constant([[[0, 0, 0.4, 0.4]]]), {"seeds": tf.constant([[1, 2]])})
    # The first pass takes both boxes for background.
    stage.sample = lambda *_: Sample(boxes, *[tf.zeros([1, 3], tf.int64)] * 3)
    losses = stage.losses(features, Proposals(boxes, tf.zeros([1, 3], tf.int64)), truth)[1]
    assert (losses["mrcnn_class_loss"].terms, losses["mrcnn_bbox_loss"].terms) == (2 + counted, positive)
    # An untrained regressor hardly moves a box, and this one lies inside its object, so its GIoU is its IoU.
    assert float(losses["mrcnn_bbox_loss"].total) == pytest.approx(positive * 2 * (1 - 0.45), abs=0.02)


def test_scores_rise_with_the_masks_overlap():
    model, data = MaskRCNN.from_checkpoint(TRAINED_BY_RECIPE, DETECTION_MIN_CONFIDENCE=0.05), Data(60)
    scores, overlaps = [], []
    for image_id in range(30, 60):
        found, truth = model.detect([data.load_image(image_id)])[0], data.load_mask(image_id)[0]
        pairs = found["masks"][..., None], truth[:, :, None]
        overlaps += list((np.logical_and(*pairs).sum((0, 1)) / np.logical_or(*pairs).sum((0, 1))).max(1))
        scores += list(found["scores"])
        assert (np.diff(found["scores"]) <= 0).all()
    assert np.corrcoef(scores, overlaps)[0, 1] > 0.5


def test_a_bad_option_is_named():
    with pytest.raises(ValueError, match="BOX_STAGE has the option head_rois=0"):
        MaskRCNN("training", tiny_config(BOX_STAGE={"name": "two_pass_box", "head_rois": 0}), None)
