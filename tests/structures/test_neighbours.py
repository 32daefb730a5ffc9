import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mrcnn.structures.neighbours import nearest


@pytest.mark.parametrize(("points", "queries"), [(3000, 500), (4, 9), (1, 1), (0, 3), (3, 0)])
@pytest.mark.parametrize(("dimensions", "dtype"), [(2, np.float64), (24, np.float16)])
def test_the_nearest_are_those_of_a_full_table(points, queries, dimensions, dtype):
    rng = np.random.default_rng(0)
    # Whole coordinates give ties and repeated points.
    ours, theirs = (rng.integers(0, 60, (count, dimensions)).astype(dtype) for count in (points, queries))
    table, (distances, rows) = cdist(theirs, ours), nearest(ours, theirs, 6)
    np.testing.assert_allclose(distances, np.sort(table)[:, :6])
    np.testing.assert_allclose(np.take_along_axis(table, rows, 1), distances)
    assert all(len(set(row)) == len(row) for row in rows)
