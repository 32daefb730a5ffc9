"""Bringing pixels of any type to the scale of 0 to 255 that the network expects.

Percentiles would stretch a frame of camera noise over the whole scale, so such a blank frame is told from a dim frame
with objects. That does not depend on the pixels' unit, so a dimmer exposure or a deeper copy is judged the same way.
"""

import functools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.io.pixels.levels import (
    bands,
    bit_depth_range,
    grid_of,
    own_range,
    percentiles_of,
    solid_extremes,
    type_range,
)
from mrcnn.io.pixels.settings import IntensityScaling, UsualImage

# A step is the difference between two pixels that lie this far apart, both down and across.
# The grain is the median step, the edge is a step near the largest, and the span is high - low (see Statistics).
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
# Smooth noise, or mottle, has span > 7 * grain, span < 0.25 * median and span >= 0.7 * (solid_high - solid_low).
_GRAINS_IN_MOTTLE, _MOTTLE_CONTRAST, _MOTTLE_FILL = 7, 0.25, 0.7


class ScaledImage(np.ndarray):
    """Marks uint8 pixels that have been scaled, and the tiles cut from them, so that they are not scaled again."""


def is_scaled(image: object, scaling: IntensityScaling) -> bool:
    """Whether `image` is on the network's scale already."""
    is_uint8 = isinstance(image, np.ndarray) and image.dtype == np.uint8
    return is_uint8 and (scaling.keeps_uint8 or isinstance(image, ScaledImage))


def marked_as_scaled(image: np.ndarray, scaling: IntensityScaling | None) -> np.ndarray:
    """Return a view that `is_scaled` recognises, or `image` itself if it needs no mark."""
    return image if scaling is None or scaling.keeps_uint8 else image.view(ScaledImage)


def scale_intensity(pixels: np.ndarray, scaling: IntensityScaling) -> np.ndarray:
    """Return uint8 [H, W, C] from `pixels` of that shape. Values past the range are clipped, and NaN is black."""
    if is_scaled(pixels, scaling):
        return pixels
    return scale_between(pixels, *black_and_white(pixels, scaling))


def scale_between(pixels: np.ndarray, black: ArrayLike, white: ArrayLike) -> np.ndarray:
    """Map `black` to 0 and `white` to 255, as uint8. Each is a number or an array [C]."""
    precision = np.result_type(pixels.dtype, np.float32)
    start, end = np.asarray(black, precision), np.asarray(white, precision)
    # A constant image has no range, and comes out black.
    span = np.where(end > start, end - start, np.inf).astype(precision)
    scaled = np.empty(pixels.shape, np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        for rows in bands(pixels):
            band = (pixels[rows].astype(precision) - start) / span * 255
            scaled[rows] = np.rint(np.fmin(np.fmax(band, 0), 255))
    return scaled


def black_and_white(pixels: np.ndarray, scaling: IntensityScaling) -> np.ndarray:
    """Return the values of `pixels` [H, W, C] that become 0 and 255, as float [2], [2, 1] or [2, C]."""
    if scaling.method == "range":
        return np.transpose(scaling.ranges)
    if scaling.method == "type":
        return np.array(type_range(pixels.dtype), float)
    if scaling.method == "bit_depth":
        return np.array(bit_depth_range(pixels), float)
    planes = scaled_together(pixels, scaling)
    ranges = [percentile_range(plane, scaling.percentiles) for plane in planes]
    if scaling.keep_blank:
        ranges = keeping_blank(ranges, [statistics_of(plane, scaling.percentiles) for plane in planes], scaling.usual)
    return np.transpose(ranges)


def scaled_together(pixels: np.ndarray, scaling: IntensityScaling) -> list[np.ndarray]:
    """Return the parts of `pixels` [H, W, C] that have percentiles of their own: each channel, or the whole image."""
    return list(np.moveaxis(pixels, 2, 0)) if scaling.per_channel else [pixels]


def percentile_range(pixels: np.ndarray, percentiles: tuple[float, float]) -> tuple[float, float]:
    """Return (black, white). Both are values that the image has, so scaling a scaled image changes nothing."""
    low, high = percentiles_of(grid_of(pixels), percentiles)
    # The objects may be so few that both percentiles lie in a flat background.
    return (low, high) if high > low else own_range(pixels)


class Statistics(NamedTuple):
    """The statistics of an image or a channel, in its own units. In an exported graph they are scalar tensors.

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
        # This model was trained on stretched noise in empty channels, so only a wholly blank image keeps its contrast.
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
    """Return whether the plane is nearly blank, and the (black, white) that make it look like usual background."""
    span, is_noise = plane.high - plane.low, _is_white_noise(plane)
    reach = ops.maximum(plane.solid_high - plane.median, plane.median - plane.solid_low)
    has_few_objects = (span <= _GRAINS_IN_NOISE * plane.grain) & (reach > _STANDING_OUT * span)
    gain = ops.where(has_few_objects, ops.minimum(reach / max(usual.below, usual.above), 1.0), 1.0)
    gain = ops.where(is_noise, ops.maximum(_ROOM_FOR_NOISE * span / (usual.below + usual.above), 1.0), gain)
    black = ops.minimum(plane.median - usual.below * gain, plane.low)
    white = ops.maximum(plane.median + usual.above * gain, plane.high)
    return is_noise | has_few_objects | (plane.edge <= usual.edges * plane.grain), black, white
