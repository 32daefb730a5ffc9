"""Turning any image into 8-bit RGB for display."""

import colorsys

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.io.pixels.levels import OVERSHOOT, WHITE_LEVELS, bands, extremes, looks_like_alpha, without_alpha
from mrcnn.io.pixels.scaling import percentile_range, scale_between, scale_intensity
from mrcnn.io.pixels.settings import PERCENTILES, IntensityScaling

# An image of more than 8 bits that uses less than this share of its range has its contrast stretched.
_LEAST_CONTRAST = 0.5
# Two channels are shown in green and magenta, which colour-blind readers can tell apart, and which add up to white.
_TWO_COLORS = ((0, 1, 0), (1, 0, 1))


def with_channels(image: np.ndarray) -> np.ndarray:
    """Return a view of `image` as [H, W, C]: grey (1), grey and alpha (2), RGB (3) or RGBA (4)."""
    view = image[:, :, None] if image.ndim == 2 else image
    if view.ndim != 3 or view.shape[2] > 4 or view.size == 0 or view.dtype.kind not in "buif":
        raise ValueError(
            f"image: expected numbers of shape [H, W] or [H, W, 1 to 4], received {image.dtype} of shape "
            f"{image.shape}. Pass one loaded image, channels last; of more than four channels, choose three."
        )
    return view


def value_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the values that stand for black and white in an array of colour samples.

    The range is the first of 0..1 (floats only), 0..255, 0..4095 and 0..65535 that holds the samples. Anything
    else, such as a mean-subtracted image, runs from its own minimum to its maximum. All-black counts as 0..255.
    """
    if pixels.dtype == np.uint8:
        return 0, 255
    if pixels.dtype == bool:
        return 0, 1
    is_float = pixels.dtype.kind == "f"
    low, high = extremes(pixels)
    slack = OVERSHOOT if is_float else 0
    if low >= -slack * high:
        for white in WHITE_LEVELS if is_float and high > 0 else WHITE_LEVELS[1:]:
            if high <= white * (1 + slack):
                return 0, white
    return (low, high) if high > low else (min(low, 0), max(high, 0))


def to_rgb8(image: ArrayLike) -> np.ndarray:
    """Return a new uint8 [H, W, 3] copy of a grey, RGB or RGBA image of any numeric type.

    Transparent parts are white, values are scaled as `value_range` describes, and NaN is black.
    """
    pixels = _colours(np.asarray(image))
    return _between(pixels, *value_range(pixels))


def _colours(image: np.ndarray) -> np.ndarray:
    """Return the grey or RGB pixels [H, W, 1 or 3] of an image, without its alpha."""
    pixels = with_channels(image)
    return without_alpha(pixels) if pixels.shape[2] in (2, 4) else pixels


def _between(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    """Scale `pixels` from `black`..`white` to a new uint8 array [H, W, 3]. uint8 pixels are not scaled."""
    if pixels.dtype == np.uint8:
        return pixels.copy() if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
    scaled = scale_between(pixels, black, white)
    return scaled if scaled.shape[2] == 3 else scaled.repeat(3, axis=2)


def viewable(image: ArrayLike) -> np.ndarray:
    """Return uint8 [H, W, 3] like `to_rgb8`, but for any bit depth and number of channels, as in microscopy.

    A dim image of more than 8 bits is stretched between its percentiles. Channels that are not grey, RGB or RGBA are
    stretched one by one, and each is shown in a hue of its own.
    """
    pixels = np.asarray(image)
    channels = pixels.shape[2] if pixels.ndim == 3 and pixels.size else 1
    if channels > 4 or (channels in (2, 4) and not looks_like_alpha(pixels[..., -1])):
        return _composite(scale_intensity(pixels, IntensityScaling("percentiles", per_channel=True)))
    pixels = _colours(pixels)
    black, white = value_range(pixels)
    if pixels.dtype.itemsize > 1:
        low, high = percentile_range(pixels, PERCENTILES)
        if 0 < high - low < _LEAST_CONTRAST * (white - black):
            black, white = low, high
    return _between(pixels, black, white)


def _composite(pixels: np.ndarray) -> np.ndarray:
    """Give each channel of uint8 [H, W, C] a hue, and return their maximum as uint8 RGB [H, W, 3]."""
    count = pixels.shape[2]
    colors = _TWO_COLORS if count == 2 else [colorsys.hsv_to_rgb(index / count, 1, 1) for index in range(count)]
    picture = np.zeros((*pixels.shape[:2], 3), np.uint8)
    for plane, color in zip(np.moveaxis(pixels, 2, 0), colors, strict=True):
        shades = np.rint(np.outer(np.arange(256), color)).astype(np.uint8)
        for rows in bands(picture):
            np.maximum(picture[rows], shades[plane[rows]], out=picture[rows])
    return picture
