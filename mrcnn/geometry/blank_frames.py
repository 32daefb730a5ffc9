"""Telling a frame of camera noise from a dim one with objects, so that percentiles do not stretch the noise.

No test depends on the pixels' unit, so a dimmer exposure, or a copy at another depth, is judged as the original is.
"""

import functools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mrcnn.geometry.intensity_scaling import UsualImage
from mrcnn.geometry.pixel_levels import grid_of, percentiles_of, solid_extremes

# A step is the difference between two pixels that lie this far apart, both down and across.
STEP_LENGTH = 3
STEP_PERCENTILES = (50.0, 99.9)
# Rounding to whole numbers can hide this much of a step.
ROUNDING = 0.5
# For Gaussian noise, white or smooth, edge / grain is 4.9. It was 10 or more in each of 44 photos and micrographs.
DISTINCT_EDGES = 7.0
# For white noise, the span between the percentiles 0.1 and 99.9 is 6.5 grains.
_GRAINS_IN_NOISE = 10
# Noise takes up at most 1 / 16 of the scale.
_ROOM_FOR_NOISE = 16
# Objects that are too few to move the percentiles lie at least this many spans from the median.
_STANDING_OUT = 3
# Smooth noise spans at least this many grains, at most this share of its median, and at least this share of the
# range between its solid extremes.
_GRAINS_IN_MOTTLE, _MOTTLE_CONTRAST, _MOTTLE_FILL = 7, 0.25, 0.7


class Statistics(NamedTuple):
    """These describe an image or a channel in its own units. In an exported graph they are scalar tensors.

    Attributes:
        low, high: the percentiles that would become black and white.
        grain, edge: the median step, and the step that one in a thousand exceeds.
        solid_low, solid_high: the result of `solid_extremes`.
    """

    low: float
    median: float
    high: float
    grain: float
    edge: float
    solid_low: float
    solid_high: float


def statistics_of(pixels: np.ndarray, percentiles: tuple[float, float]) -> Statistics:
    grid = grid_of(pixels).astype(np.result_type(pixels.dtype, np.float32))
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.abs(grid_of(pixels, STEP_LENGTH) - grid)
    steps = steps[np.isfinite(steps)]
    grain, edge = percentiles_of(steps, STEP_PERCENTILES)
    grain += ROUNDING * np.array_equal(steps, np.rint(steps))
    low, median, high = percentiles_of(grid, (percentiles[0], 50, percentiles[1]))
    return Statistics(low, median, high, grain, edge, *solid_extremes(pixels))


def keeping_blank(
    ranges: Sequence[tuple[float, float]],
    planes: Sequence[Statistics],
    usual: Sequence[UsualImage],
    ops: ModuleType = np,
) -> list[tuple[float, float]]:
    """Return the (black, white) of each plane: that in `ranges`, or a wider one if the plane is blank.

    `usual` describes the training images' planes, and is empty if they are not known. `ops` is NumPy or TensorFlow.
    """
    if usual:
        verdicts = [_widened(plane, like, ops) for plane, like in zip(planes, usual, strict=True)]
    else:
        # Such a model has learned from stretched noise in the empty channels of other images.
        is_blank = functools.reduce(operator.and_, [_is_white_noise(x) | _is_faint_mottle(x) for x in planes])
        rooms = [(plane.high - plane.low) * _ROOM_FOR_NOISE for plane in planes]
        verdicts = [(is_blank, x.low, x.low + room) for x, room in zip(planes, rooms, strict=True)]
    return [
        (ops.where(is_blank, wide_black, black), ops.where(is_blank, wide_white, white))
        for (is_blank, wide_black, wide_white), (black, white) in zip(verdicts, ranges, strict=True)
    ]


def _is_white_noise(plane: Statistics) -> bool:
    """Whether neighbouring pixels differ as much as any two do, and no square of pixels stands out."""
    span = plane.high - plane.low
    return (span <= _GRAINS_IN_NOISE * plane.grain) & (plane.solid_high - plane.solid_low < span / 2)


def _is_faint_mottle(plane: Statistics) -> bool:
    """Whether the plane is smooth noise on a much brighter background, with no edge and nothing that stands out."""
    span = plane.high - plane.low
    is_smooth = (span > _GRAINS_IN_MOTTLE * plane.grain) & (plane.edge <= DISTINCT_EDGES * plane.grain)
    is_even = span >= _MOTTLE_FILL * (plane.solid_high - plane.solid_low)
    return is_smooth & is_even & (span < _MOTTLE_CONTRAST * plane.median)


def _widened(plane: Statistics, usual: UsualImage, ops: ModuleType) -> tuple[bool, float, float]:
    """Whether the plane is blank or nearly so, and the range that makes it look like a training image's background."""
    span, is_noise = plane.high - plane.low, _is_white_noise(plane)
    reach = ops.maximum(plane.solid_high - plane.median, plane.median - plane.solid_low)
    has_few_objects = (span <= _GRAINS_IN_NOISE * plane.grain) & (reach > _STANDING_OUT * span)
    gain = ops.where(has_few_objects, ops.minimum(reach / max(usual.below, usual.above), 1.0), 1.0)
    gain = ops.where(is_noise, ops.maximum(_ROOM_FOR_NOISE * span / (usual.below + usual.above), 1.0), gain)
    black = ops.minimum(plane.median - usual.below * gain, plane.low)
    white = ops.maximum(plane.median + usual.above * gain, plane.high)
    return is_noise | has_few_objects | (plane.edge <= usual.edges * plane.grain), black, white
