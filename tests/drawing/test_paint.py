import random

import numpy as np
import pytest

from mrcnn import visualize
from mrcnn.drawing.images import to_rgb8

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
RGB = np.dstack([RAMP] * 3)


@pytest.mark.parametrize(
    "image",
    [
        RAMP,
        RAMP[:, :, None],
        np.dstack([RAMP, RAMP.T]),
        np.dstack([RGB, RAMP.T]),
        RGB / 255,
        (RGB / 255).astype(np.float16),
        RGB.astype(np.float32),
        RGB.astype(np.uint32),
        RGB.astype(np.uint16) * 257,
        np.rint(RGB * (4095 / 255)).astype(np.uint16),
        RGB - 120.5,
        np.where(RGB == 0, np.nan, RGB / 255),
    ],
)
def test_every_encoding_of_a_picture_shows_the_same(image):
    result = to_rgb8(image)
    assert result.dtype == np.uint8
    assert not np.shares_memory(result, image)
    np.testing.assert_array_equal(result, RGB)


def test_float_overshoot_is_clipped():
    assert to_rgb8([[-0.03, 0.2, 1.04]])[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("image", [None, "cat.jpg", np.zeros((1, 8, 8, 3)), np.zeros((3, 8, 8)), np.zeros((0, 8))])
def test_what_is_not_an_image_is_refused(image):
    with pytest.raises(ValueError, match="image: expected"):
        to_rgb8(image)


def test_random_colors_are_spaced_hues_in_seeded_order():
    assert sorted(visualize.random_colors(3)) == [(0, 0, 1), (0, 1, 0), (1, 0, 0)]
    assert visualize.random_colors(1, bright=False) == [(0.7, 0, 0)]
    assert visualize.random_colors(0) == []
    orders = []
    for seed in (1, 1, 2):
        random.seed(seed)
        orders.append(visualize.random_colors(20))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("mask", [[[True, False]], [[1, 0]], [[255, 0]], [[0.9, 0.1]]])
@pytest.mark.parametrize("color", [(1, 0, 0), (255, 0, 0), (1, 0, 0, 0.8), (255, 0, 0, 255), "red"])
def test_apply_mask_blends_in_place(mask, color):
    image = np.full((1, 2, 3), 100, dtype=np.uint8)
    assert visualize.apply_mask(image, mask, color) is image
    assert image.tolist() == [[[177, 50, 50], [100, 100, 100]]]


@pytest.mark.parametrize(
    ("pixel", "expected"),
    [
        (np.uint8(100), 94),
        (np.uint8([100, 100, 100, 9]), [138, 75, 75, 9]),
        (np.float32([0.4, 0.4, 0.4]), [0.55, 0.3, 0.3]),
        (np.float32([100, 100, 100]), [138.75, 75, 75]),
        (np.uint16([40000, 40000, 40000]), [46383, 30000, 30000]),
    ],
)
def test_apply_mask_works_in_the_images_own_range(pixel, expected):
    image = visualize.apply_mask(np.array([[pixel]]), [[1]], (1, 0, 0), alpha=0.25)
    np.testing.assert_allclose(image[0, 0], expected, rtol=1e-6)


def test_draw_box_draws_two_pixel_lines_in_place():
    image = np.zeros((8, 9, 3), dtype=np.uint8)
    assert visualize.draw_box(image, (1, 1, 5, 6), (255, 0, 7)) is image
    assert ["".join(".#"[int(value > 0)] for value in row) for row in image[:, :, 0]] == [
        ".........",
        ".#######.",
        ".#######.",
        ".##...##.",
        ".##...##.",
        ".#####...",
        ".#####...",
        ".........",
    ]
    assert image[1, 1].tolist() == [255, 0, 7]


@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_a_box_over_the_edge_does_not_wrap_round(channels):
    image = visualize.draw_box(np.zeros((20, 20, *channels), np.uint8), (-5.0, -5.0, 8.2, 8.2), (200, 200, 200))
    first = np.atleast_3d(image)[:, :, 0]
    assert first[8, 0] == first[0, 8] == 200
    assert not first[:8, :8].any()
    assert not first[10:].any()
    assert not first[:, 10:].any()


def test_painting_errors_name_the_argument():
    image = np.zeros((4, 4, 3), dtype=np.uint8)
    with pytest.raises(ValueError, match=r"mask: .*\(4, 4\).*\(2, 2\)"):
        visualize.apply_mask(image, np.ones((2, 2)), "red")
    with pytest.raises(ValueError, match="box: expected"):
        visualize.draw_box(image, (1, 2, 3), 255)
    with pytest.raises(ValueError, match="color: expected"):
        visualize.draw_box(image, (0, 0, 2, 2), "red")
    image.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        visualize.draw_box(image, (0, 0, 2, 2), 255)
