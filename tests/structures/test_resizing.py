import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from mrcnn.structures.resizing import resize, resize_image

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


def zoomed(image, shape, mode="grid-constant", **options):
    factors = np.divide((*shape, *image.shape[2:]), image.shape)
    return ndimage.zoom(image.astype(float), factors, order=1, mode=mode, grid_mode=True, **options)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(sizes, sizes, st.sampled_from([(), (1,), (3,), (5,)]), st.booleans())
def test_resize_is_bilinear_with_zero_past_the_edge(source, goal, channels, clip):
    image = np.random.default_rng(0).uniform(0.5, 1, source + channels)
    expected = zoomed(image, goal).clip(*((image.min(), image.max()) if clip else (0, 1)))
    result = resize(image, goal, clip=clip)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_more_channels_than_opencv_takes():
    image = np.random.default_rng(0).random((3, 4, 600))
    np.testing.assert_allclose(resize(image, (6, 8), clip=False), zoomed(image, (6, 8)), atol=1e-6)


def test_bool_is_interpolated():
    assert resize(np.array([[True, False]]), (1, 4)).tolist() == [[0.75, 0.75, 0.25, 0]]


@pytest.mark.parametrize(("dtype", "low"), [(np.uint8, 0), (np.uint16, 0), (np.int16, -1)])
def test_integers_are_rescaled_unless_the_range_is_preserved(dtype, low):
    image = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    assert resize(image, (1, 2)).tolist() == [[low, 1]]
    assert resize(image, (1, 2), preserve_range=True).tolist() == image.tolist()


def test_options_beyond_the_default():
    image = np.random.default_rng(0).random((6, 9))
    np.testing.assert_allclose(resize(image, (11, 13), mode="edge"), zoomed(image, (11, 13), "nearest"))
    np.testing.assert_allclose(resize(image, (11, 13), cval=0.5), zoomed(image, (11, 13), cval=0.5))
    np.testing.assert_array_equal(resize(image > 0.5, (12, 18), order=0), np.kron(image > 0.5, np.ones((2, 2))))
    blurred = ndimage.gaussian_filter(image, 1, mode="constant")
    np.testing.assert_allclose(resize(image, (2, 3), anti_aliasing=True), blurred[1::3, 1::3])


@pytest.mark.parametrize(
    ("options", "shape", "window", "scale"),
    [
        ({"min_dim": 60, "max_dim": 128}, (128, 128), (34, 14, 94, 114), 2),
        ({"min_dim": 600, "max_dim": 25}, (25, 25), (5, 0, 20, 25), 0.5),
        ({"min_dim": 10, "max_dim": 51}, (51, 51), (10, 0, 40, 50), 1),
        ({"min_dim": 64, "min_scale": 3, "max_dim": 8, "mode": "pad64"}, (128, 192), (19, 21, 109, 171), 3),
        ({"mode": "pad64"}, (64, 64), (17, 7, 47, 57), 1),
        ({"min_dim": 64, "mode": "none"}, (30, 50), (0, 0, 30, 50), 1),
    ],
)
def test_layout_by_hand(options, shape, window, scale):
    image, *layout = resize_image(np.full((30, 50, 3), 200, np.uint8), **options)
    y1, x1, y2, x2 = window
    padding = [(y1, shape[0] - y2), (x1, shape[1] - x2), (0, 0)]
    assert layout == [window, scale, padding, None]
    np.testing.assert_array_equal(image, np.pad(np.full((y2 - y1, x2 - x1, 3), 200), padding))


@pytest.mark.parametrize("channels", [(), (1,), (3,), (7,)])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(np.uint8, 0, 255), (np.uint16, 0, 65535), (np.int16, -999, 999), (np.float32, -1, 1)]
)
def test_dtype_channels_and_values_survive_from_a_reversed_view(dtype, low, high, channels):
    image = np.random.default_rng(0).uniform(low, high, (20, 20, *channels)).astype(dtype)[::-1, ..., ::-1]
    result = resize_image(image, 47, 47)[0]
    assert (result.dtype, result.shape) == (dtype, (47, 47, *channels))
    expected = zoomed(image, (47, 47)).clip(image.min(), image.max())
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 if dtype == np.float32 else 1)


def test_a_flat_image_stays_flat_at_every_grey_level():
    levels = np.broadcast_to(np.arange(256, dtype=np.uint8), (7, 7, 256))
    assert (resize_image(levels, 23, 23)[0][2:-2, 2:-2] == np.arange(256)).all()


def test_a_thin_strip_keeps_a_row():
    assert resize_image(np.ones((1, 900)), max_dim=64)[1] == (31, 0, 32, 64)


def test_crops_reach_every_position_and_follow_the_generator():
    image, seen = np.arange(4 * 6).reshape(4, 6), set()
    for seed in range(60):
        patch, window, _, _, crop = resize_image(image, 3, mode="crop", rng=np.random.default_rng(seed))
        assert crop == resize_image(image, 3, mode="crop", rng=np.random.default_rng(seed))[4]
        y, x, height, width = crop
        np.testing.assert_array_equal(patch, image[y : y + height, x : x + width])
        assert window == (0, 0, 3, 3)
        assert not np.shares_memory(patch, image)
        seen.add((y, x))
    assert len(seen) == 2 * 4


def test_without_a_generator_the_crop_follows_the_random_module(monkeypatch):
    monkeypatch.setattr(random, "randint", lambda low, high: high)
    assert resize_image(np.ones((5, 9)), 3, mode="crop")[4] == (2, 6, 3, 3)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8), {"mode": "stretch"}, "'stretch'.*IMAGE_RESIZE_MODE"),
        ((8, 8), {}, "IMAGE_MAX_DIM"),
        ((8, 8), {"mode": "crop"}, "IMAGE_MIN_DIM"),
        ((8, 8), {"mode": "pad64", "min_dim": 800}, "received 800.*832"),
        ((0, 8, 3), {"max_dim": 8}, r"\(0, 8, 3\)"),
        ((2, 8, 8, 3), {"max_dim": 8}, "one decoded image"),
    ],
)
def test_bad_input_is_explained(shape, options, message):
    with pytest.raises(ValueError, match=message):
        resize_image(np.zeros(shape), **options)
