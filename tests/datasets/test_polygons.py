import numpy as np
from skimage.measure import points_in_poly

from mrcnn.datasets import regions


def test_random_outlines_match_a_point_in_polygon_test():
    rng = np.random.default_rng(0)
    # They cross themselves and every border.
    outlines = [rng.uniform(-15, 55, (rng.integers(3, 12), 2)) for _ in range(200)]
    masks = regions.rasterise(outlines, 30, 41)
    centres = np.mgrid[:30, :41][::-1].reshape(2, -1).T + 0.5
    for index, outline in enumerate(outlines):
        expected = points_in_poly(centres, outline).reshape(30, 41)
        np.testing.assert_array_equal(masks[..., index], expected)
        assert masks[..., index].flags.c_contiguous


def test_outlines_that_share_an_edge_share_no_pixel():
    halves = [np.array([[0, 0], [9, 9], corner], float) for corner in ([9, 0], [0, 9])]
    assert (regions.rasterise(halves, 9, 9).sum(2) == 1).all()


def test_outlines_without_area():
    outlines = [np.zeros((0, 2)), np.ones((1, 2)), np.array([[0.0, 0], [7, 5]])]
    assert not regions.rasterise(outlines, 8, 8).any()
