"""Drawing keypoints and the bones between them."""

import colorsys
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

Skeleton = Sequence[Sequence[int]] | None
_FRACTION_BITS = 4


def as_keypoints(keypoints: ArrayLike, instances: int, skeleton: Skeleton) -> np.ndarray:
    """Return float [N, K, (x, y, visibility)], from that or from [N, K, (x, y)]."""
    points = np.asarray(keypoints, float)
    if points.ndim != 3 or len(points) != instances or points.shape[2] not in (2, 3):
        raise ValueError(
            f"keypoints: expected shape [{instances}, K, (x, y, visibility)], a row for each box, received "
            f'{points.shape}. Pass the result\'s "keypoints".'
        )
    if beyond := [
        bone for bone in (() if skeleton is None else skeleton) if not 0 <= min(bone) <= max(bone) < points.shape[1]
    ]:
        raise ValueError(f"skeleton: {beyond[0]} is not among {points.shape[1]} keypoints. Number them from 0.")
    points = points if points.shape[2] == 3 else np.dstack([points, np.ones(points.shape[:2])])
    return np.where((np.abs(points) < 1e6).all(2, keepdims=True), points, 0)


def _bones(points: np.ndarray, skeleton: Skeleton) -> list[np.ndarray]:
    return [points[[a, b], :2] for a, b in (() if skeleton is None else skeleton) if points[[a, b], 2].all()]


def _dots(points: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[float, ...]]]:
    """Each labelled point with its colour. Neighbours in the list, as left and right are, get far hues."""
    return ((x[:2], colorsys.hsv_to_rgb(index * 0.382 % 1, 0.9, 1)) for index, x in enumerate(points) if x[2] > 0)


def draw_skeleton(canvas: np.ndarray, points: np.ndarray, skeleton: Skeleton, color: np.ndarray, line: int) -> None:
    """Draw one instance's points [K, 3] on uint8 [H, W, 3]."""

    def fixed(point: np.ndarray) -> list[int]:
        return np.rint(point * 2**_FRACTION_BITS).astype(int).tolist()

    style: dict[str, Any] = {"lineType": cv2.LINE_AA, "shift": _FRACTION_BITS}
    for start, end in _bones(points, skeleton):
        cv2.line(canvas, fixed(start), fixed(end), color.tolist(), line + 1, **style)
    for point, hue in _dots(points):
        cv2.circle(canvas, fixed(point), (line + 1) << _FRACTION_BITS, [255 * x for x in hue], -1, **style)


def add_skeleton(ax: Any, points: np.ndarray, skeleton: Skeleton, color: Any) -> None:
    for bone in _bones(points, skeleton):
        ax.plot(*bone.T, color=color, linewidth=2)
    for point, hue in _dots(points):
        ax.plot(*point, "o", color=hue, markeredgecolor="black", markersize=6)
