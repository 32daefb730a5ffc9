"""Turning any image into 8-bit RGB for display."""

import numpy as np
from numpy.typing import ArrayLike

# 12-bit cameras store their samples in 16-bit files, and would look black on the 16-bit scale.
_WHITE_LEVELS = (255, 4095, 65535)
# Cubic resizing and sharpening push float images a little past their range.
_FLOAT_OVERSHOOT = 0.2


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
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        finite = pixels[np.isfinite(pixels)]
        return value_range(finite) if finite.size else (0, 255)
    slack = _FLOAT_OVERSHOOT if is_float else 0
    if low >= -slack * high:
        for white in (1, *_WHITE_LEVELS) if is_float and high > 0 else _WHITE_LEVELS:
            if high <= white * (1 + slack):
                return 0, white
    return (low, high) if high > low else (min(low, 0), max(high, 0))


def to_rgb8(image: ArrayLike) -> np.ndarray:
    """Return a new uint8 [H, W, 3] copy of a grey, RGB or RGBA image of any numeric type.

    Alpha is dropped, values are scaled as `value_range` describes, and NaN is black.
    """
    pixels = with_channels(np.asarray(image))
    pixels = pixels[:, :, : 3 if pixels.shape[2] >= 3 else 1]
    if pixels.dtype != np.uint8:
        black, white = value_range(pixels)
        scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
        pixels = np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels.copy()
