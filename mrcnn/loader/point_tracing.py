"""Following keypoints through an augmentation that knows only images and masks.

The pixels round each point carry their own coordinates through it, one bit in each of some extra masks. Where they come
out tells where the point went, and whether it was mirrored.
"""

import warnings

import numpy as np

from mrcnn.structures.masks import blank_stack

_RADIUS = 6  # in pixels. Some of the pixels within it survive shrinking to a quarter.
_TOLERANCE = 2.5  # pixels by which the map round a point may differ from an affine one
_MOST_STRAYS = 0.04


def _bits(length: int) -> np.ndarray:
    """Return the Gray code of each position, as bool [length, bits].

    Neighbours differ in only one bit, so the code survives interpolation.
    """
    positions = np.arange(length)
    return ((positions ^ positions >> 1)[:, None] >> np.arange(length.bit_length()) & 1).astype(bool)


def _decode(bits: np.ndarray) -> np.ndarray:
    return np.logical_xor.accumulate(bits[:, ::-1], 1) @ (1 << np.arange(bits.shape[1]))[::-1]


def with_tracers(masks: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `masks` [H, W, N], followed by the planes that trace the labelled keypoints in `points` [N, K, 3]."""
    height, width, count = masks.shape
    near = np.zeros((height, width), bool)
    for x, y, _ in np.rint(points[points[..., 2] > 0]).astype(int):
        near[max(y - _RADIUS, 0) : y + _RADIUS + 1, max(x - _RADIUS, 0) : x + _RADIUS + 1] = True
    ys, xs = np.nonzero(near)
    codes = np.hstack([np.ones((len(ys), 1), bool), _bits(width)[xs], _bits(height)[ys]])
    stack = blank_stack((height, width), count + codes.shape[1])
    stack[..., :count], stack[ys, xs, count:] = masks, codes
    return stack


def follow_tracers(planes: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read the extra planes after an augmentation.

    Return the moved points, and bool [N]: which objects were mirrored.
    """
    ys, xs = np.nonzero(planes[..., 0])
    x_bits, y_bits = np.split(planes[ys, xs, 1:], [planes.shape[1].bit_length()], 1)
    sources, places = np.column_stack([_decode(x_bits), _decode(y_bits)]), np.column_stack([xs, ys])
    moved, turns = np.zeros_like(points), np.zeros(points.shape[:2])
    for index in map(tuple, np.argwhere(points[..., 2] > 0)):
        offsets = sources - points[index][:2]
        near = np.abs(offsets).max(1) < _RADIUS - 1
        if near.any() and (fit := _fit(offsets[near], places[near])):
            moved[index], turns[index] = (*fit[0], points[index][2]), np.sign(fit[1])
    mirrored = turns.sum(1) < 0
    # A point that is mirrored unlike the rest of its object is a reflection at the border, and becomes unlabelled.
    moved[turns == np.where(mirrored, 1, -1)[:, None]] = 0
    return moved, mirrored


def _fit(offsets: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Fit an affine map from `offsets` to `places`. Return where offset 0 went, and the map's determinant.

    Return None if the point is gone, or is in several places.
    """
    design, fitting = np.column_stack([offsets, np.ones(len(offsets))]), np.ones(len(offsets), bool)
    # The fit is made twice, to drop the few stray pixels that interpolation makes.
    for _ in range(2):
        solution, _, rank, _ = np.linalg.lstsq(design[fitting], places[fitting], rcond=None)
        errors = np.abs(design @ solution - places).max(1)
        fitting = errors <= max(np.quantile(errors, 1 - _MOST_STRAYS), _TOLERANCE)
    if errors[fitting].max() > _TOLERANCE:
        warnings.warn(
            "An augmentation copies keypoints to several places, as a reflected border does, so those count "
            "as unlabelled. Give it a constant border.",
            stacklevel=2,
        )
        return None
    determinant = float(np.linalg.det(solution[:2]))
    if rank < 3 or abs(determinant) < 1e-3 or np.abs(offsets[fitting]).max(1).min() > 0.5 + abs(determinant) ** -0.5:
        return None
    return solution[2], determinant
