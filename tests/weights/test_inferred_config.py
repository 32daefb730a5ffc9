"""Files without a stored config, as matterport's code writes them."""

import dataclasses

import numpy as np
import pytest

from mrcnn.model import MaskRCNN
from mrcnn.weights.h5 import read_h5, write_h5
from mrcnn.weights.inferred_config import infer_settings, with_background
from mrcnn.weights.stored import StoredWeights
from tests.support import TRAINED, Data, tiny_config

UNTOLD = {"BACKBONE": "tiny", "RPN_ANCHOR_SCALES": (14, 24), "MASK_POOL_SIZE": 7, "DEVICE": "cpu"}


def plain_copy(source, path, without=(), arrays=None):
    stored = dataclasses.replace(read_h5(source), config=None, class_names=None, backbone=None)
    stored.groups = {name: group for name, group in stored.groups.items() if not name.startswith(without)}
    for key, array in (arrays or {}).items():
        next(group for group in stored.groups.values() if key in group)[key] = array
    write_h5(path, stored)
    return path


def test_a_plain_file_detects_as_the_checkpoint_that_it_came_from(tmp_path, capsys):
    limits = {"DETECTION_MIN_CONFIDENCE": 0.5, "POST_NMS_ROIS_INFERENCE": 30, "IMAGE_MIN_DIM": 64, "IMAGE_MAX_DIM": 64}
    plain = plain_copy(TRAINED, tmp_path / "a.h5")
    model = MaskRCNN.from_checkpoint(plain, class_names=["a", "b", "c"], **UNTOLD, **limits)
    _, read, assumed, *_ = capsys.readouterr().out.splitlines()
    assert "NUM_CLASSES=4" in read
    assert "MEAN_PIXEL=[123.7, 116.8, 103.9]" in assumed
    assert "RPN_ANCHOR_SCALES" not in assumed
    whole = MaskRCNN.from_checkpoint(TRAINED, class_names=["BG", "x", "y", "z"], DEVICE="cpu", **limits)
    assert (model.class_names, whole.class_names) == (["BG", "a", "b", "c"], ["BG", "x", "y", "z"])
    found, expected = (each.detect([Data().load_image(0)])[0] for each in (model, whole))
    assert len(expected["scores"])
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    "told",
    [
        {"NUM_CLASSES": 6, "IMAGE_CHANNEL_COUNT": 4, "POOL_SIZE": 5, "MASK_HEAD_WIDTH": 12, "MASK_SHAPE": [28, 28]},
        {"USE_MASKS": False, "NUM_KEYPOINTS": 3, "KEYPOINT_HEAD_WIDTH": 10, "KEYPOINT_HEAD_DEPTH": 2},
    ],
)
def test_the_sizes_are_read_from_the_shapes(tmp_path, told):
    told = {"TOP_DOWN_PYRAMID_SIZE": 8, "RPN_HEAD_WIDTH": 20, "FPN_CLASSIF_FC_LAYERS_SIZE": 24, **told}
    MaskRCNN("inference", tiny_config(**told), tmp_path).keras_model.save_weights(tmp_path / "whole.h5")
    config = MaskRCNN.from_checkpoint(plain_copy(tmp_path / "whole.h5", tmp_path / "a.h5"), **UNTOLD).config
    assert {name: getattr(config, name) for name in told} == told


@pytest.mark.parametrize(
    ("without", "arrays", "words"),
    [
        (("fpn", "rpn", "mrcnn"), {}, "backbone alone"),
        (("mrcnn_bbox_fc", "mrcnn_mask_conv2"), {}, "lacks mrcnn_bbox_fc, mrcnn_mask_conv2"),
        ((), {"mrcnn_mask/kernel": (1, 1, 16, 9)}, "NUM_CLASSES is 4 in mrcnn_class_logits and 9 in mrcnn_mask"),
        ((), {"mrcnn_bbox_fc/kernel": (16, 17)}, r"mrcnn_bbox_fc has the shape \(16, 17\)"),
        ((), {"rpn_class_raw/kernel": (1, 1, 16, 10), "rpn_bbox_pred/kernel": (1, 1, 16, 20)}, "5 anchors in a cell"),
    ],
)
def test_a_file_that_is_no_whole_detector_is_refused(tmp_path, without, arrays, words):
    path = plain_copy(TRAINED, tmp_path / "a.h5", without, {key: np.ones(x, "f") for key, x in arrays.items()})
    with pytest.raises(ValueError, match=rf"a\.h5.*{words}"):
        MaskRCNN.from_checkpoint(path, **UNTOLD)


@pytest.mark.slow
def test_a_resnet_needs_no_settings(tmp_path):
    model = MaskRCNN("inference", tiny_config(BACKBONE="resnet50", IMAGE_CHANNEL_COUNT=1), tmp_path)
    model.keras_model.save_weights(tmp_path / "whole.h5")
    config = MaskRCNN.from_checkpoint(plain_copy(tmp_path / "whole.h5", tmp_path / "a.h5")).config
    assert (config.BACKBONE, config.IMAGE_CHANNEL_COUNT, config.NUM_CLASSES) == ("resnet50", 1, 4)


def test_an_unknown_backbone_is_asked_for(tmp_path):
    with pytest.raises(ValueError, match="BACKBONE="):
        MaskRCNN.from_checkpoint(plain_copy(TRAINED, tmp_path / "a.h5"))


@pytest.mark.parametrize("names", [["a"], ["a", "b", "c"], ["BG", "a"], ["__background__", "a", "b", "c"], []])
def test_a_wrong_count_of_names_cannot_shift_them(names):
    with pytest.raises(ValueError, match=r"a\.h5 has 2 classes"):
        with_background(names, 3, "a.h5")


def test_one_text_is_not_a_list_of_names():
    with pytest.raises(TypeError, match="list of names"):
        with_background("ab", 3, "a.h5")


@pytest.mark.parametrize(
    ("dropped", "words"),
    [
        (["fc1000_w", "fc.weight", "pred_b"], "holds a backbone alone"),
        (["fc6_w", "conv_rpn_fpn2_w"], r"is a detector with heads \(conv_rpn_fpn2_w\)"),
        (["roi_heads.box_predictor.cls_score.weight"], "is a detector with heads"),
        (["bbox_head.retina_cls.weight"], "is a detector with heads"),
    ],
)
def test_a_foreign_detector_is_told_from_a_backbone(dropped, words):
    stored = StoredWeights("a.pkl", {"res1_stem": {"res1_stem/kernel": np.zeros((7, 7, 3, 64))}}, dropped=dropped)
    with pytest.raises(ValueError, match=words):
        infer_settings(stored, {})
