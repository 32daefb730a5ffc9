import cv2
import numpy as np
import pytest

from mrcnn.structures.masks import cut_out
from mrcnn.structures.patches import Patches
from mrcnn.structures.tiles import merge_tiles, tile_boxes


def perfect_detector(labels):
    """Each label of a tile is a detection, however little of it shows. Its score names it."""
    numbers = np.setdiff1d(labels, 0)
    masks = Patches.from_dense(labels[..., None] == numbers)
    return {
        "rois": masks.boxes,
        "class_ids": np.int32(numbers % 2 + 1),
        "scores": np.float32(numbers / 100),
        "masks": masks,
    }


def tiled(labels, side, overlap, form="full"):
    tiles = tile_boxes(labels.shape, side, overlap)
    return merge_tiles(labels.shape, tiles, [perfect_detector(labels[y1:y2, x1:x2]) for y1, x1, y2, x2 in tiles], form)


@pytest.mark.parametrize("size", [(1, 1), (64, 64), (65, 400), (999, 30)])
def test_tiles_cover_the_image_and_overlap(size):
    tiles, seen = tile_boxes(size, 64, 20), np.zeros(size, bool)
    for y1, x1, y2, x2 in tiles:
        seen[y1:y2, x1:x2] = True
        assert (y2 - y1, x2 - x1) == (min(size[0], 64), min(size[1], 64))
    assert seen.all()
    assert all(np.diff(np.unique(tiles[:, axis])).max(initial=0) <= 44 for axis in (0, 1))


@pytest.mark.parametrize("seed", range(8))
def test_objects_of_any_size_come_out_whole_and_once(seed):
    """The objects touch each other, and some span many tiles."""
    rng, labels = np.random.default_rng(seed), np.zeros((230, 310), np.uint8)
    for number in range(1, 40):
        radius, disc = int(rng.integers(70, 90) if number == 1 else rng.integers(3, 25)), np.zeros_like(labels)
        cv2.circle(disc, rng.integers(0, (310, 230)).tolist(), radius, 1, -1)
        if np.count_nonzero(labels[disc > 0]) < 0.1 * disc.sum():
            labels[(disc > 0) & (labels == 0)] = number
    found, numbers = tiled(labels, 64, 16), np.setdiff1d(labels, 0)[::-1]
    np.testing.assert_allclose(found["scores"], numbers / 100)
    np.testing.assert_array_equal(found["masks"], labels[..., None] == numbers)
    np.testing.assert_array_equal(found["rois"], cut_out(found["masks"])[0])


def test_an_object_that_two_tiles_name_differently_comes_out_once():
    labels, tiles = np.zeros((64, 96), np.uint8), tile_boxes((64, 96), 64, 32)
    labels[10:20, 40:50] = 1
    found = merge_tiles((64, 96), tiles, [perfect_detector(labels[:, :64]), perfect_detector(2 * labels[:, 32:])], None)
    assert (found["rois"].tolist(), found["class_ids"].tolist()) == ([[10, 40, 20, 50]], [1])


def test_an_image_without_objects_gives_empty_arrays():
    found = tiled(np.zeros((100, 90), np.uint8), 64, 16)
    assert [found[key].shape for key in ("rois", "class_ids", "masks")] == [(0, 4), (0,), (100, 90, 0)]


def test_each_keypoint_of_a_cut_object_comes_from_the_tile_that_is_surest_of_it():
    def part(box, left, scores):
        points = {
            "keypoints": np.float32([[[left + 5, 6, 1], [left + 50, 7, 1]]]),
            "keypoint_scores": np.float32([scores]),
        }
        return {"rois": np.int32([box]), "class_ids": np.int32([1]), "scores": np.float32([1]), "masks": None, **points}

    parts = [part([2, 2, 20, 64], 0, [0.9, 0.1]), part([2, 0, 20, 60], 48, [0.2, 0.8])]
    found = merge_tiles((64, 112), tile_boxes((64, 112), 64, 16), parts, "full")
    assert (found["rois"].tolist(), found["masks"]) == ([[2, 2, 20, 108]], None)
    assert found["keypoints"].tolist() == [[[5, 6, 1], [98, 7, 1]]]
    for each, visibility in zip(parts, ([0.25, 1], [0.75, 0.5]), strict=True):
        each["keypoint_visibility"] = np.float32([visibility])
    found = merge_tiles((64, 112), tile_boxes((64, 112), 64, 16), parts, "full")
    assert found["keypoints"].tolist() == [[[53, 6, 1], [50, 7, 1]]]
    np.testing.assert_allclose([found["keypoint_visibility"], found["keypoint_scores"]], [[[0.75, 1]], [[0.2, 0.1]]])


@pytest.mark.parametrize(("side", "overlap"), [(8, None), (64.5, None), (64, 64), (64, 0), (64, 0.25)])
def test_impossible_tiles_are_refused(side, overlap):
    with pytest.raises(ValueError, match="expected"):
        tile_boxes((100, 100), side, overlap)
