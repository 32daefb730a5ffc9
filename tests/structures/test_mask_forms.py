import numpy as np
import pytest
from pycocotools import mask as rle

from mrcnn.structures.patches import run_lengths, within


@pytest.mark.parametrize("seed", range(4))
def test_run_lengths_and_crops_equal_those_of_the_whole_mask(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        size = rng.integers(1, 7, 2)
        (top, bottom), (left, right) = (np.sort(rng.integers(0, side + 1, 2)) for side in size)
        piece, whole = rng.random((bottom - top, right - left)) < rng.choice([0.5, 1]), np.zeros(size, bool)
        whole[top:bottom, left:right] = piece
        want = rle.encode(np.asfortranarray(whole, np.uint8))
        assert run_lengths(size, top, left, piece) == {"size": want["size"], "counts": want["counts"].decode()}
        (y1, y2), (x1, x2) = (np.sort(rng.integers(0, side + 1, 2)) for side in size)
        np.testing.assert_array_equal(within((y1, x1, y2, x2), top, left, piece), whole[y1:y2, x1:x2], strict=True)
