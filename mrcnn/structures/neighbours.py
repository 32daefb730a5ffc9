"""Nearest neighbours among points, by OpenCV's k-d tree, since the installation for exports has no SciPy."""

import cv2
import numpy as np

# This is FLANN's single k-d tree. Its search is exact, unlike that of its default, a forest of random trees.
_EXACT_TREE = 4


def nearest(points: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances [Q, K] and rows [Q, K] of the `points` [N, D] nearest to each of `queries` [Q, D].

    K is the lesser of `count` and N. The nearest point comes first.
    """
    count = min(count, len(points))
    if not (count and len(queries)):
        return np.zeros((len(queries), count)), np.zeros((len(queries), count), int)
    searched = np.ascontiguousarray(points, np.float32)
    tree = cv2.flann.Index(searched, {"algorithm": _EXACT_TREE})
    rows = tree.knnSearch(np.ascontiguousarray(queries, np.float32), count, params={})[0].astype(int)
    # The tree works in float32, so the distances are measured again.
    return np.linalg.norm(points[rows].astype(float) - queries[:, None], axis=-1), rows
