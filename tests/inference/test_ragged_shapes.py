import numpy as np
import pytest
from skimage.measure import regionprops

from mrcnn.measuring import measure
from mrcnn.structures.patches import Patches


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (7, 2), (40, 55)])
@pytest.mark.parametrize("share", [0.3, 0.9, 1])
def test_thin_masks_and_masks_with_holes_measure_as_in_scikit_image(size, share):
    mask = np.random.default_rng(0).random(size) < share
    mask[0, 0] = True
    (region,) = regionprops(mask.astype(int))
    got = measure(Patches.from_dense(mask[..., None]), mask)
    want = {"perimeter": region.perimeter, "eccentricity": region.eccentricity, "centroid_x": region.centroid[1]}
    want |= {"major_axis_length": region.axis_major_length, "minor_axis_length": region.axis_minor_length}
    assert {name: got[name][0] for name in want} == pytest.approx(want, abs=1e-6)
