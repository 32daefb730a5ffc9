"""Keypoints [N, K, (x, y, visibility)] in pixels, as COCO has them.

Whole coordinates are the centres of pixels. Visibility is 0 for unlabelled, 1 for hidden and 2 for visible.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def within(points: np.ndarray, size: Sequence[int], margin: float = 0.5) -> np.ndarray:
    """Return bool [N, K]: whether each point is at most `margin` past the outermost pixel centres of `size`."""
    return ((points[..., :2] >= -margin) & (points[..., :2] <= np.array(size[1::-1]) - 1 + margin)).all(-1)


def keep_inside(points: np.ndarray, size: Sequence[int], margin: float = 0.5) -> np.ndarray:
    """Return `points` as float32, with those outside an image of `size` (height, width) set to (0, 0, 0)."""
    kept = np.where(((points[..., 2] > 0) & within(points, size, margin))[..., None], points, 0).astype(np.float32)
    kept[..., :2] = kept[..., :2].clip(-0.49, np.array(size[1::-1]) - 0.51)
    return kept


def move_points(points: np.ndarray, scale: ArrayLike, shift: ArrayLike) -> np.ndarray:
    """Return the points at (x, y) * scale + shift."""
    return np.concatenate([points[..., :2] * scale + shift, points[..., 2:]], -1)
