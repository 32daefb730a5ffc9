"""Move any number of masks through a nearest-neighbour warp at the price of one plane.

Such a warp only copies pixels. So one plane of pixel numbers is warped, and it then says where each pixel came from.
That is exact however the instances overlap.
"""

import numpy as np

from mrcnn.geometry.boxes import extract_bboxes

# Libraries warp in float32, which counts exactly up to here.
MOST_PIXELS = 2**24


def number_pixels(masks: np.ndarray) -> np.ndarray:
    """Return int32 [H, W]: the pixels that a mask in [H, W, N] covers, numbered by position from 1, and 0 elsewhere."""
    height, width = masks.shape[:2]
    return np.arange(1, height * width + 1, dtype=np.int32).reshape(height, width) * masks.any(2)


def follow_pixels(masks: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Return `masks` [H, W, N] as bool [h, w, N], moved as `number_pixels(masks)` was to give `warped` [h, w]."""
    targets = np.flatnonzero(warped > 0)
    sources = warped.ravel()[targets].astype(np.intp) - 1
    # Sorted by where they came from, the pixels of an instance's rows are one slice.
    order = np.argsort(sources)
    targets, sources = targets[order], sources[order]
    width, count = masks.shape[1:]
    planes = np.zeros((count, warped.size), bool)
    for index, (top, _, bottom, _) in enumerate(extract_bboxes(masks).tolist()):
        band = slice(*np.searchsorted(sources, [top * width, bottom * width]))
        covered = masks[top:bottom, :, index].ravel()[sources[band] - top * width]
        planes[index, targets[band][covered]] = True
    return planes.reshape(count, *warped.shape).transpose(1, 2, 0)
