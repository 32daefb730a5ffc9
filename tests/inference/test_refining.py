"""DETECTION_EXTRA_SCALES and OUTLINES, the two slow steps after the network."""

import h5py
import numpy as np
import pytest

import mrcnn
from mrcnn.detections import Detections
from mrcnn.inference.voting import merge_sizes
from mrcnn.model import MaskRCNN
from mrcnn.outlining import outliner
from mrcnn.serving.answers import warm_up
from mrcnn.structures.boxes import extract_bboxes
from mrcnn.structures.masks import compute_overlaps_masks
from mrcnn.weights.h5 import read_h5, write_h5
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data

IMAGE = np.zeros((40, 40, 3), np.uint8)
MERGED = {"DETECTION_EXTRA_SCALES": [1, 2]}


def load(**settings):
    return mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu", **settings)


def view(*objects, with_masks=True):
    """Each object is (box, score, class id), and fills its box."""
    masks = np.zeros((40, 40, len(objects)), bool)
    for index, ((y1, x1, y2, x2), _, _) in enumerate(objects):
        masks[y1:y2, x1:x2, index] = True
    found = {"rois": extract_bboxes(masks), "masks": masks if with_masks else None}
    found |= {"scores": np.array([x[1] for x in objects], np.float32), "class_ids": np.int32([x[2] for x in objects])}
    return Detections(IMAGE, found | {"tags": found["scores"] * 10}, ["BG", "a", "b"])


@pytest.mark.parametrize("with_masks", [True, False])
def test_an_object_gets_what_most_sizes_say(with_masks):
    objects = [((0, 0, 10, 20), 0.8, 1), ((0, 0, 10, 16), 0.9, 1), ((0, 4, 10, 20), 0.6, 1)]
    merged = merge_sizes([view(each, with_masks=with_masks) for each in objects], 0)
    assert merged.boxes.tolist() == [[0, 0, 10, 20]]
    assert merged.masks is None if not with_masks else merged.masks.sum() == 200
    # The votes are 0.9, 0.8 * 16 / 20 and 0.6 * 12 / 20. Other outputs are the best detection's.
    assert (merged.scores[0], merged.tags[0]) == pytest.approx((0.64, 9))


def test_an_object_of_one_size_alone_scores_low_and_classes_stay_apart():
    both, lone, other_class = ((0, 0, 10, 10), 0.6, 1), ((20, 20, 30, 30), 0.9, 1), ((0, 0, 10, 10), 0.3, 2)
    views = [view(lone, both), view(both), view(other_class)]
    merged = merge_sizes(views, 0)
    assert merged.scores == pytest.approx([0.6, 0.3, 0.1])
    assert (merged.names.tolist(), merged.boxes[:, 0].tolist()) == (["a", "a", "b"], [0, 20, 0])
    assert len(merge_sizes(views, 0.5)) == 1
    assert merge_sizes([view(), view()], 0).masks.shape == (0, 40, 40)


def test_sizes_that_disagree_on_the_class_give_one_object_if_repeats_are_dropped():
    views = [view(((0, 0, 10, 10), score, class_id)) for score, class_id in ((0.6, 1), (0.9, 2), (0.3, 1))]
    assert merge_sizes(views, 0).names.tolist() == ["a", "b"]
    merged = merge_sizes(views, 0, other_class=0.7)
    assert (merged.names.tolist(), merged.scores.tolist()) == (["b"], [pytest.approx(0.6)])


@pytest.mark.slow
def test_a_threshold_keeps_the_same_objects_whether_it_is_applied_in_the_model_or_afterwards():
    data, low, high = (
        Data(8),
        load(DETECTION_MIN_CONFIDENCE=0.1, **MERGED),
        load(DETECTION_MIN_CONFIDENCE=0.5, **MERGED),
    )
    images = list(map(data.load_image, data.image_ids))
    afterwards, within = (np.concatenate([x.scores for x in model(images)]) for model in (low, high))
    assert 4 <= len(within) < len(afterwards)
    assert within == pytest.approx(afterwards[afterwards >= 0.5])


def test_a_limit_that_was_set_holds_for_the_merged_objects():
    with pytest.warns(UserWarning, match="DETECTION_MAX_INSTANCES"):
        found = load(DETECTION_MAX_INSTANCES=2, DETECTION_EXTRA_SCALES=[2, 4])(list(map(Data().load_image, range(3))))
    assert [len(each) for each in found] == [2, 2, 2]


@pytest.mark.slow
def test_the_sizes_that_suit_the_objects_outvote_one_that_does_not_in_tiles_too():
    # The model learned from 64 pixels.
    too_large, data = {"IMAGE_MIN_DIM": 256, "IMAGE_MAX_DIM": 256, "DETECTION_MIN_CONFIDENCE": 0.5}, Data(6)

    def matched(model):
        pairs = ((model(data.load_image(x), tile=64), data.load_mask(x)[0]) for x in data.image_ids)
        return sum((compute_overlaps_masks(x.to_dict()["masks"], y) > 0.7).any(0).sum() for x, y in pairs)

    assert matched(load(**too_large, DETECTION_EXTRA_SCALES=[0.25, 0.25])) >= 5 + matched(load(**too_large))


def test_extra_scales_need_a_mode_with_a_size():
    with pytest.raises(ValueError, match=r"DETECTION_EXTRA_SCALES is \[2\]. Set it to \[\], since .*'pad64'"):
        load(IMAGE_RESIZE_MODE="pad64", DETECTION_EXTRA_SCALES=[2])


def test_only_a_checkpoint_that_needs_the_steps_is_closed_to_older_readers(tmp_path):
    stored, versions = read_h5(TRAINED_BY_RECIPE), []
    for settings in ({"OUTLINES": None, "DETECTION_EXTRA_SCALES": []}, {"OUTLINES": "sam"}, MERGED):
        stored.config = read_h5(TRAINED_BY_RECIPE).config | settings
        write_h5(tmp_path / "a.h5", stored)
        with h5py.File(tmp_path / "a.h5") as file:
            versions.append(file.attrs["mrcnn_format_version"])
    assert versions == [2, 3, 3]


def test_a_server_does_not_start_with_a_file_that_is_not_sam(tmp_path, monkeypatch):
    (file := tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    monkeypatch.setenv("MRCNN_SAM_WEIGHTS", str(file))
    monkeypatch.setattr(outliner, "_load", outliner._load.__wrapped__)
    with pytest.raises(OSError, match="git lfs pull"):
        warm_up(load(OUTLINES="sam", DETECTION_MIN_CONFIDENCE=0.99))


@pytest.mark.slow
def test_an_export_says_that_it_leaves_the_steps_out(tmp_path):
    with pytest.warns(UserWarning, match="without DETECTION_EXTRA_SCALES and OUTLINES"):
        load(OUTLINES="sam", **MERGED).export(tmp_path / "saved")


@pytest.mark.slow
def test_sam_gives_a_detector_of_boxes_its_masks_at_any_bit_depth_and_in_matterports_class():
    data, settings = Data(3), {"OUTLINES": "sam", "USE_MASKS": False, "DETECTION_MIN_CONFIDENCE": 0.5}
    model, plain, ious = load(**settings), load(**settings | {"OUTLINES": None}), []
    for image_id in data.image_ids:
        found = model(image := data.load_image(image_id))
        assert (np.diff(found.scores) <= 0).all()
        assert found.scores.min() >= 0.5
        assert len(found) == len(plain(image))
        assert np.array_equal(found.boxes, extract_bboxes(found.to_dict()["masks"]))
        ious += compute_overlaps_masks(found.to_dict()["masks"], data.load_mask(image_id)[0]).max(1).tolist()
    assert np.median(ious) > 0.85
    assert np.array_equal(model(image.astype(np.uint16) * 257).masks, found.masks)
    holed = np.float32(image / 255)
    holed[0, 0] = np.nan
    alone = outliner.outline(holed, found.boxes, exact=False).masks.dense()
    assert compute_overlaps_masks(alone, found.to_dict()["masks"]).diagonal().min() > 0.9
    assert len(model(np.zeros_like(image))) == 0
    (result,) = MaskRCNN.from_checkpoint(TRAINED_BY_RECIPE, DEVICE="cpu", **settings).detect([image])
    assert compute_overlaps_masks(result["masks"], found.to_dict()["masks"]).max(0).min() > 0.9


@pytest.mark.slow
def test_sams_outlines_raise_the_ap_of_coarse_masks():
    own, redrawn = (mrcnn.evaluate(TRAINED, Data(6), DEVICE="cpu", OUTLINES=x) for x in (None, "sam"))
    assert redrawn.mask["AP"] > own.mask["AP"] + 0.05
    assert "OUTLINES = sam in place of None" in redrawn.notes[0]
