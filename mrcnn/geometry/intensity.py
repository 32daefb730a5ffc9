"""Bringing pixels of any type to the scale of 0 to 255 that the network expects."""

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.geometry.blank_frames import keeping_blank, statistics_of
from mrcnn.geometry.intensity_scaling import IntensityScaling
from mrcnn.geometry.pixel_levels import (
    bands,
    bit_depth_range,
    grid_of,
    own_range,
    percentiles_of,
    type_range,
)


class ScaledImage(np.ndarray):
    """Marks uint8 pixels that have been scaled, and the tiles cut from them, so that they are not scaled again."""


def is_scaled(image: object, scaling: IntensityScaling) -> bool:
    """Whether `image` is on the network's scale already."""
    is_uint8 = isinstance(image, np.ndarray) and image.dtype == np.uint8
    return is_uint8 and (scaling.keeps_uint8 or isinstance(image, ScaledImage))


def marked_as_scaled(image: np.ndarray, scaling: IntensityScaling | None) -> np.ndarray:
    """A view that `is_scaled` recognises. Where it needs no mark, `image` itself."""
    return image if scaling is None or scaling.keeps_uint8 else image.view(ScaledImage)


def scale_intensity(pixels: np.ndarray, scaling: IntensityScaling) -> np.ndarray:
    """Return uint8 [H, W, C] from `pixels` of that shape. Values past the range are clipped, and NaN is black."""
    if is_scaled(pixels, scaling):
        return pixels
    return scale_between(pixels, *black_and_white(pixels, scaling))


def scale_between(pixels: np.ndarray, black: ArrayLike, white: ArrayLike) -> np.ndarray:
    """`scale_intensity` for a known black and white, which are numbers or [C] each."""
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
    """The values of `pixels` [H, W, C] that become 0 and 255: float [2], [2, 1] or [2, C]."""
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
    """The parts of `pixels` [H, W, C] that have percentiles of their own: each channel, or the whole image."""
    return list(np.moveaxis(pixels, 2, 0)) if scaling.per_channel else [pixels]


def percentile_range(pixels: np.ndarray, percentiles: tuple[float, float]) -> tuple[float, float]:
    """These are values of the image itself, so scaling a scaled image changes nothing."""
    low, high = percentiles_of(grid_of(pixels), percentiles)
    # The objects may be so few that both percentiles lie in a flat background.
    return (low, high) if high > low else own_range(pixels)
