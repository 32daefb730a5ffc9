"""What an image's values show: its darkest and brightest levels, its bit depth, and whether a channel is alpha."""

from collections.abc import Iterator

import numpy as np

# These are the whites of floats and of 8, 12 and 16 bits. 12-bit cameras store their samples in 16-bit files.
WHITE_LEVELS = (1, 255, 4095, 65535)
# Cubic resizing and sharpening push an image a little past its range.
OVERSHOOT = 0.2
# A uint16 copy of an 8-bit image has only multiples of white / 255, which shows its depth however dark it is. Each
# pair is the white of such a copy, multiplied or shifted, and a value that the image must exceed to count as one.
# Below that value, a flat drawing at the next lower depth could have those multiples by chance.
COPY_WHITES = ((65535, 0), (65280, 0), (16320, 4095), (16383, 4095), (4080, 0), (4095, 0), (1020, 255), (1023, 255))
# Statistics are taken on a grid with at most this many pixels a side, since an exported graph has to sort them.
GRID_SIDE = 512
# Hot and dead pixels, and columns of them, fill no square of this side.
SOLID_SIDE = 3
# An image has hot or dead pixels if its full range is more than this many times the range of its `solid_extremes`.
FAULTY_RANGE = 2
_VALUES_AT_ONCE = 2**20

# In a cut-out, this share of the pixels that are not transparent is opaque. The others are its soft edge.
_OPAQUE_SHARE = 0.5
# A depth map that is stored as alpha has holes too, but they cover less than this share of it.
_TRANSPARENT_SHARE = 0.25
_LUMA = np.array([0.299, 0.587, 0.114])


def bands(pixels: np.ndarray, overlap: int = 0) -> Iterator[slice]:
    """Split the rows into slices that are small enough to convert to floats. Neighbours share `overlap` rows."""
    rows = max(_VALUES_AT_ONCE // max(pixels[:1].size, 1), 1)
    return (slice(top, top + rows + overlap) for top in range(0, len(pixels) - overlap, rows))


def grid_of(pixels: np.ndarray, shift: int = 0) -> np.ndarray:
    """Sample `pixels` [H, W, ...] on an even grid, which is moved `shift` pixels down and to the right."""
    step = -(-max(pixels.shape[:2]) // GRID_SIDE)
    return pixels[np.ix_(*(np.minimum(np.arange(0, side, step) + shift, side - 1) for side in pixels.shape[:2]))]


def percentiles_of(values: np.ndarray, percentiles: tuple[float, ...]) -> list[float]:
    """Return percentiles of the finite values, without interpolating. They are zeros if no value is finite."""
    if not (finite := values[np.isfinite(values)]).size:
        return [0.0] * len(percentiles)
    ranks = [int((finite.size - 1) * (percentile / 100) + 0.5) for percentile in percentiles]
    return [float(value) for value in np.partition(finite, ranks)[ranks]]


def extremes(pixels: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest finite value, or zeros if there is none."""
    low, high = np.inf, -np.inf
    for rows in bands(pixels):
        low, high = min(low, _finite_or(pixels[rows], np.inf).min()), max(high, _finite_or(pixels[rows], -np.inf).max())
    return (float(low), float(high)) if low <= high else (0, 0)


def solid_extremes(pixels: np.ndarray) -> tuple[float, float]:
    """Return the darkest and the brightest value that a whole square of SOLID_SIDE finite pixels reaches in a channel.

    An image that has no such square gives its `extremes`.
    """
    low, high = np.inf, -np.inf
    for rows in bands(pixels, SOLID_SIDE - 1) if min(pixels.shape[:2]) >= SOLID_SIDE else ():
        low = min(low, _over_squares(np.maximum, _finite_or(pixels[rows], np.inf)).min())
        high = max(high, _over_squares(np.minimum, _finite_or(pixels[rows], -np.inf)).max())
    return (float(low), float(high)) if np.isfinite(high) else extremes(pixels)


def own_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the image's `extremes`, or its `solid_extremes` if it has hot or dead pixels."""
    (low, high), (solid_low, solid_high) = extremes(pixels), solid_extremes(pixels)
    return (solid_low, solid_high) if 0 < FAULTY_RANGE * (solid_high - solid_low) < high - low else (low, high)


def _finite_or(values: np.ndarray, other: float) -> np.ndarray:
    return np.where(np.isfinite(values), values, other) if values.dtype.kind == "f" else values


def _over_squares(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
    for _ in range(SOLID_SIDE - 1):
        values = combine(values[1:], values[:-1])
        values = combine(values[:, 1:], values[:, :-1])
    return values


def type_range(dtype: np.dtype) -> tuple[int, int]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def white_levels(dtype: np.dtype) -> tuple[int, ...]:
    return WHITE_LEVELS[1:] if dtype.kind in "iu" else WHITE_LEVELS


def bit_depth_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return (0, white) for the bit depth that the values show, or `own_range` if they fit no bit depth."""
    low, high = solid_extremes(pixels)
    if low == high == 0:  # The image may be thin lines on black.
        low, high = extremes(pixels)
    if pixels.dtype == np.uint16 and high > 0:
        values = np.flatnonzero(np.bincount(grid_of(pixels).ravel())).clip(min(low, high), high)
        for white, exceeded in COPY_WHITES:
            step = white / 255
            if exceeded < high <= white and (np.abs(values - np.rint(values / step) * step) < 0.99).all():
                return 0, white
    for white in white_levels(pixels.dtype):
        if low >= -OVERSHOOT * high and high <= white * (1 + OVERSHOOT):
            return 0, white
    return own_range(pixels)


def looks_like_alpha(plane: np.ndarray) -> bool:
    """Whether `plane` [H, W] is constant, or mostly opaque where it is not transparent."""
    grid = grid_of(plane)
    if (opaque := grid.max()) == grid.min():
        return True
    return opaque in WHITE_LEVELS and bool(np.count_nonzero(grid == opaque) > _OPAQUE_SHARE * np.count_nonzero(grid))


def is_grey_with_alpha(pixels: np.ndarray) -> bool:
    """Whether `pixels` [H, W, C] are grey and alpha. A constant second channel is alpha only if it is opaque."""
    return pixels.shape[2] == 2 and looks_like_alpha(pixels[..., 1]) and pixels[..., 1].max() == _opaque(pixels.dtype)


def _opaque(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else 65535 if dtype == np.uint16 else 255


def without_alpha(pixels: np.ndarray, *, declared: bool = False) -> np.ndarray:
    """Return the colours of `pixels` [H, W, 2 or 4] as they look on white, which is how a web page shows them.

    A last channel that is constant, or that holds measurements, is only dropped. `declared` says that the file
    calls that channel alpha. The channel then also counts as alpha if much of the picture is transparent.
    """
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    least, greatest = extremes(alpha)
    if least == greatest or least < 0:
        return colours
    if not (looks_like_alpha(alpha) or (declared and np.mean(grid_of(alpha) == 0) > _TRANSPARENT_SHARE)):
        return colours
    opaque = next((level for level in WHITE_LEVELS if greatest <= level), greatest)
    white = 255 if pixels.itemsize == 1 else bit_depth_range(colours)[1] if colours.any() else opaque
    shown = np.empty(colours.shape, colours.dtype)
    for rows in bands(pixels):
        cover = alpha[rows, :, None].astype(np.float32) / opaque
        shown[rows] = _rounded_for(shown.dtype, np.where(cover > 0, colours[rows], 0) * cover + white * (1 - cover))
    return shown


def as_grey(pixels: np.ndarray) -> np.ndarray:
    """Return the brightness [H, W, 1] of RGB `pixels`, in their dtype."""
    grey = np.empty((*pixels.shape[:2], 1), pixels.dtype)
    for rows in bands(pixels):
        grey[rows, :, 0] = _rounded_for(grey.dtype, pixels[rows] @ _LUMA)
    return grey


def _rounded_for(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    return values if dtype.kind == "f" else np.rint(values)
