"""Checking that keypoints are [N, K, (x, y, visibility)] in COCO's convention."""

from typing import Any

import numpy as np

from mrcnn.datasets.dataset import describe_image


class KeypointError(ValueError):
    """A dataset's keypoints are not in that convention, or do not go with its masks."""


def checked_points(points: np.ndarray) -> np.ndarray:
    """Raises ValueError, with the end of a sentence, unless [..., 3] is in COCO's convention."""
    if (odd := (points[..., 2] != 0) & (points[..., 2] != 1) & (points[..., 2] != 2)).any():
        raise ValueError(f"has a keypoint of visibility {points[odd][0, 2]:g}, which should be 0, 1 or 2")
    if not np.isfinite(points[points[..., 2] > 0]).all():
        raise ValueError("has a labelled keypoint that is not finite")
    return points


def _as_numbers(given: Any) -> np.ndarray:
    try:
        return np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"is a {type(given).__name__} that makes no array of numbers") from None


def read_keypoints(dataset: Any, image_id: int, instances: int, count: int | None) -> np.ndarray:
    """Return float32 [instances, count, 3], some of which may lie outside the image. With None, any count will do."""
    given = dataset.load_keypoints(image_id)
    try:
        points = _as_numbers([] if given is None else given)
        if not points.size:
            return np.zeros((instances, count or 0, 3), np.float32)
        if points.ndim != 3 or points.shape != (instances, count or points.shape[1], 3):
            raise ValueError(f"has the shape {points.shape}")
        return np.where(checked_points(points)[..., 2:] > 0, points, np.float32(0))
    except ValueError as error:
        raise KeypointError(
            f"For {describe_image(dataset, image_id)}, the result of load_keypoints {error}. It must be "
            f"[{instances}, {count or 'K'}, (x, y, visibility)], with a row for each instance of load_mask."
        ) from None
