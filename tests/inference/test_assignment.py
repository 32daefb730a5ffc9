import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from mrcnn.inference.tracking.motion import _assign


@pytest.mark.parametrize("seed", range(30))
def test_tracks_get_detections_at_the_least_total_cost(seed):
    rng, missed = np.random.default_rng(seed), 20
    tracks, detections = rng.integers(1, 60, 2)
    candidates = np.argsort(rng.random((tracks, detections)))[:, :6]
    costs = rng.uniform(0, rng.choice([15, 40, 100]), candidates.shape)
    # The last columns, one for each track, stand for no detection. The choice -1 is among them.
    table = np.hstack([np.full((tracks, detections), np.inf), np.full((tracks, tracks), missed)])
    np.put_along_axis(table, candidates, costs, 1)

    chosen = _assign(candidates, costs, missed)
    assert len(set(taken := chosen[chosen >= 0])) == len(taken)
    assert table[np.arange(tracks), chosen].sum() == pytest.approx(table[linear_sum_assignment(table)].sum())
