import numpy as np
import pytest
from pycocotools import mask as rle
from scipy import ndimage

from mrcnn.structures import boxes as ops


def random_boxes(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 90, (count, 2))
    return np.hstack([corners, corners + rng.integers(1, 60, (count, 2))])


def coco_iou(first, second):
    first, second = (np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]).astype(float) for b in (first, second))
    return rle.iou(first, second, [0] * len(second))


@pytest.mark.parametrize("value", [True, np.uint8(1), np.uint8(255), 1.0])
@pytest.mark.parametrize("order", "CF")
def test_extracted_boxes_are_scipys(value, order):
    masks = np.asarray((np.random.default_rng(0).random((17, 23, 600)) < 0.006) * value, order=order)
    boxes = ops.extract_bboxes(masks)
    assert boxes.dtype == np.int32
    for index, box in enumerate(boxes):
        ((rows, columns),) = ndimage.find_objects((masks[..., index] != 0).astype(int)) or [[slice(0, 0)] * 2]
        assert box.tolist() == [rows.start, columns.start, rows.stop, columns.stop]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float64])
@pytest.mark.parametrize("counts", [(600, 7), (7, 600)])
def test_overlaps_are_pycocotools(dtype, counts):
    first, second = random_boxes(0, counts[0]), random_boxes(1, counts[1])
    np.testing.assert_allclose(ops.compute_overlaps(first.astype(dtype), second.astype(dtype)), coco_iou(first, second))


def test_iou_by_hand():
    others = [[0, 0, 2, 2], [1, 1, 3, 3], [2, 0, 4, 2]]
    np.testing.assert_allclose(ops.compute_iou([0, 0, 2, 2], others, 4, [4, 4, 4]), [1, 1 / 7, 0])
    assert ops.compute_iou([0, 0, 0, 0], [[0, 0, 0, 0]], 0, [0]).tolist() == [0]


@pytest.mark.parametrize("threshold", [0, 0.25, 0.5])
def test_suppression_keeps_exactly_the_boxes_that_no_better_kept_box_covers(threshold):
    boxes, scores = random_boxes(2, 600), np.random.default_rng(3).random(600)
    kept = ops.non_max_suppression(boxes, scores, threshold)
    covered = (coco_iou(boxes, boxes[kept]) > threshold) & (scores[kept] > scores[:, None])
    assert sorted(kept) == np.flatnonzero(~covered.any(axis=1)).tolist()
    assert (np.diff(scores[kept]) < 0).all()
    assert kept.dtype == np.int32


def test_the_later_of_equal_boxes_survives():
    assert ops.non_max_suppression([[0, 0, 5, 5]] * 40, [1] * 40, 0.5).tolist() == [39]


def test_deltas_by_hand():
    box, goal, deltas = [[0, 0, 10, 20]], [[0, 0, 20, 10]], [[0.5, -0.25, np.log(2), np.log(0.5)]]
    np.testing.assert_allclose(ops.box_refinement(box, goal), deltas, rtol=1e-6)
    np.testing.assert_allclose(ops.apply_box_deltas(box, deltas), goal, atol=1e-5)


def test_applying_a_refinement_reaches_its_goal_and_changes_no_argument():
    boxes, goals = random_boxes(4, 600).astype(np.float32), random_boxes(5, 600)
    moved = ops.apply_box_deltas(boxes, ops.box_refinement(boxes, goals))
    np.testing.assert_allclose(moved, goals, atol=1e-4)
    np.testing.assert_array_equal(boxes, random_boxes(4, 600))
    assert moved.dtype == np.float32


def test_huge_deltas_stay_finite():
    assert np.isfinite(ops.apply_box_deltas([[0, 0, 1000, 1000]], [[0, 0, 1e4, 1e4]])).all()


def test_normalising_maps_the_last_pixel_to_one_and_back():
    assert ops.norm_boxes([0, 5, 21, 11], (21, 11)).tolist() == [0, 0.5, 1, 1]
    boxes = random_boxes(6, 600)
    np.testing.assert_array_equal(ops.denorm_boxes(ops.norm_boxes(boxes, (150, 170)), (150, 170)), boxes)


def test_trim_zeros_keeps_rows_that_only_sum_to_zero():
    assert ops.trim_zeros([[0, 0], [1, -1], [0, 0], [0, 2]]).tolist() == [[1, -1], [0, 2]]


def test_no_instances():
    none, some = np.zeros((0, 4)), random_boxes(0, 3)
    assert ops.extract_bboxes(np.zeros((0, 0, 0))).shape == ops.extract_bboxes(np.zeros((5, 5, 0))).shape == (0, 4)
    assert ops.compute_overlaps(none, some).shape == (0, 3)
    assert ops.compute_overlaps(some, []).shape == (3, 0)
    assert ops.non_max_suppression(none, [], 0.5).shape == (0,)
    assert ops.apply_box_deltas(none, none).shape == ops.box_refinement(none, none).shape == (0, 4)
    assert ops.denorm_boxes(ops.norm_boxes([], (5, 5)), (5, 5)).shape == (0, 4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ops.extract_bboxes, [np.zeros((4, 5))], r"mask: .*received \(4, 5\).*None"),
        (ops.compute_overlaps, [[0, 0, 1, 1], [[0, 0, 1, 1]]], r"boxes1: expected shape \[N, 4\]"),
        (ops.compute_iou, [np.ones((2, 4)), np.ones((2, 4)), 1, [1, 1]], "compute_overlaps"),
        (ops.non_max_suppression, [np.ones((3, 4)), [1, 2], 0.5], "3 in boxes, 2 in scores"),
        (ops.apply_box_deltas, [np.ones((3, 4)), np.ones((2, 4))], "3 in boxes, 2 in deltas"),
        (ops.norm_boxes, [np.ones((3, 4)), (5, 5, 3)], r"image.shape\[:2\]"),
        (ops.trim_zeros, [[1, 2]], "rows, columns"),
    ],
)
def test_bad_input_is_explained(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
