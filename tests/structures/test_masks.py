import numpy as np
import pytest
from pycocotools import mask as rle
from scipy import ndimage

from mrcnn.structures import masks as ops
from mrcnn.structures.boxes import extract_bboxes

each_encoding = pytest.mark.parametrize("value", [True, np.uint8(1), np.uint8(255), 1.0])
NO_PADDING = [(0, 0)] * 3


def ragged_masks(seed, count):
    rng = np.random.default_rng(seed)
    masks = np.zeros((40, 50, count), bool)
    for index in range(count):
        (y, x), (height, width) = rng.integers(0, 25, 2), rng.integers(4, 16, 2)
        masks[y : y + height, x : x + width, index] = rng.random((height, width)) < 0.7
    return masks


def stretched(mask, shape):
    values = mask.astype(float)
    result = ndimage.zoom(values, np.divide(shape, mask.shape), order=1, mode="grid-constant", grid_mode=True)
    return result.clip(values.min(), values.max()).round(9)


@each_encoding
def test_overlaps_are_pycocotools(value):
    first, second = ragged_masks(0, 600), ragged_masks(1, 9)
    first[..., 0] = second[..., 0] = False
    expected = rle.iou(*(rle.encode(np.asfortranarray(m, np.uint8)) for m in (first, second)), [0] * 9)
    overlaps = ops.compute_overlaps_masks(first * value, second * value)
    np.testing.assert_array_equal(overlaps, expected.astype(np.float32), strict=True)


def test_soft_masks_are_cut_at_a_half():
    assert ops.compute_overlaps_masks([[[0.4], [0.5], [0.6]]], [[[1], [1], [1]]]) == np.float32(1 / 3)


@each_encoding
@pytest.mark.parametrize("scale", [0.13, 0.5, 1, 1.6, 3])
def test_resized_masks_are_scipys(value, scale):
    masks, padding = ragged_masks(2, 12) * value, [(1, 2), (3, 0), (0, 0)]
    expected = ndimage.zoom(masks, (scale, scale, 1), order=0)
    np.testing.assert_array_equal(ops.resize_mask(masks, scale, padding), np.pad(expected, padding), strict=True)
    np.testing.assert_array_equal(ops.resize_mask(masks, scale, padding, (1, 2, 18, 19)), expected[1:19, 2:21])


def test_every_size_picks_scipys_pixels():
    for height in range(3, 150):
        rows = np.arange(1, height + 1).reshape(-1, 1, 1).repeat(2, axis=1)
        for scale in (0.37, 1.5):
            expected = ndimage.zoom(rows, (scale, scale, 1), order=0)
            np.testing.assert_array_equal(ops.resize_mask(rows, scale, NO_PADDING), expected)


@each_encoding
@pytest.mark.parametrize("mini_shape", [(28, 20), [5, 6]])
def test_minimising_and_expanding_round_the_bilinear_value(value, mini_shape):
    masks = ragged_masks(3, 60)
    boxes = extract_bboxes(masks)
    minis = ops.minimize_mask(boxes, masks * value, mini_shape)
    expanded = ops.expand_mask(boxes, minis * value, (40, 50, 3))
    assert minis.dtype == expanded.dtype == bool
    for index, (y1, x1, y2, x2) in enumerate(boxes):
        np.testing.assert_array_equal(minis[..., index], stretched(masks[y1:y2, x1:x2, index], mini_shape) > 0.5)
        expected = np.pad(stretched(minis[..., index], (y2 - y1, x2 - x1)) > 0.5, [(y1, 40 - y2), (x1, 50 - x2)])
        np.testing.assert_array_equal(expanded[..., index], expected)


def test_600_rectangles_survive_the_round_trip_with_their_corners():
    boxes = extract_bboxes(ragged_masks(4, 600))
    masks = np.zeros((40, 50, 600), bool)
    for index, (y1, x1, y2, x2) in enumerate(boxes):
        masks[y1:y2, x1:x2, index] = True
    np.testing.assert_array_equal(ops.expand_mask(boxes, ops.minimize_mask(boxes, masks, (56, 56)), (40, 50)), masks)


def test_unmolding_thresholds_after_stretching_and_drops_what_is_outside():
    soft = np.random.default_rng(5).random((7, 7), np.float32)
    expected = stretched(soft, (20, 30)) >= 0.5
    np.testing.assert_array_equal(
        ops.unmold_mask(soft, [3, 4, 23, 34], (25, 40, 3)), np.pad(expected, [(3, 2), (4, 6)])
    )
    np.testing.assert_array_equal(ops.unmold_mask(soft, [-3, -4, 17, 26], (10, 12)), expected[3:13, 4:16])
    assert ops.unmold_mask(np.full((2, 2), 0.5), [0, 0, 9, 9], (9, 9)).all()
    assert not ops.unmold_mask(soft, [3, 4, 3, 9], (25, 40)).any()


def test_no_instances():
    none = np.zeros((8, 6, 0), bool)
    assert ops.compute_overlaps_masks(none, np.ones((28, 28, 2))).shape == (0, 2)
    assert ops.resize_mask(none, 2, [(0, 0), (2, 2), (0, 0)]).shape == (16, 16, 0)
    assert ops.minimize_mask([], none, (4, 4)).shape == (4, 4, 0)
    assert ops.expand_mask([], none, (9, 9, 3)).shape == (9, 9, 0)
    assert ops.unmold_masks(np.zeros((0, 28, 28)), [], (9, 9, 3)).shape == (9, 9, 0)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ops.compute_overlaps_masks, [np.ones((4, 6, 1)), np.ones((6, 4, 1))], r"\(4, 6\) and \(6, 4\).*expand_mask"),
        (ops.resize_mask, [np.ones((4, 4, 1)), 0, NO_PADDING], "scale: expected a positive"),
        (ops.resize_mask, [np.ones((4, 4, 1)), 1, [(0, -1), (0, 0)]], "padding: "),
        (ops.minimize_mask, [[[0, 0, 0, 0]], np.ones((4, 4, 1)), (2, 2)], r"bbox\[0\].*\[0, 0, 0, 0\]"),
        (ops.minimize_mask, [[[0, 0, 2, 2]], np.ones((4, 4, 2)), (2, 2)], "1 in bbox, 2 in mask"),
        (ops.minimize_mask, [[[0, 0, 2, 2]], np.ones((4, 4, 1)), 56], "MINI_MASK_SHAPE"),
        (ops.unmold_mask, [np.ones((4, 4)), [0.1, 0.1, 0.9, 0.9], (8, 8)], "denorm_boxes"),
        (ops.unmold_mask, [np.ones((4, 4, 81)), [0, 0, 2, 2], (8, 8)], "mask of its class"),
    ],
)
def test_bad_input_is_explained(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
