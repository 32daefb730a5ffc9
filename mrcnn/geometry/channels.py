"""Telling an alpha channel from a measured one, and converting among RGBA, RGB and grey."""

import numpy as np

from mrcnn.geometry.pixel_levels import WHITE_LEVELS, bands, bit_depth_range, extremes, grid_of

# In a cut-out, this share of the pixels that are not transparent is opaque. The others are its soft edge.
_OPAQUE_SHARE = 0.5
# A depth map that is stored as alpha has holes too, but they cover less than this share of it.
_TRANSPARENT_SHARE = 0.25
_LUMA = np.array([0.299, 0.587, 0.114])


def looks_like_alpha(plane: np.ndarray) -> bool:
    """Whether `plane` [H, W] is constant, or mostly opaque where it is not transparent."""
    grid = grid_of(plane)
    if (opaque := grid.max()) == grid.min():
        return True
    return opaque in WHITE_LEVELS and bool(np.count_nonzero(grid == opaque) > _OPAQUE_SHARE * np.count_nonzero(grid))


def is_grey_with_alpha(pixels: np.ndarray) -> bool:
    """Whether `pixels` [H, W, C] are not two measured channels. The second of those may well be constant."""
    return pixels.shape[2] == 2 and looks_like_alpha(pixels[..., 1]) and pixels[..., 1].max() == _opaque(pixels.dtype)


def _opaque(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else 65535 if dtype == np.uint16 else 255


def without_alpha(pixels: np.ndarray, *, declared: bool = False) -> np.ndarray:
    """Return the colours of `pixels` [H, W, 2 or 4] as they look on white, which is how a page shows them.

    A last channel that is constant, or that holds measurements, is only dropped. If a file has `declared` it to be
    alpha, it also counts as that when much of the picture is transparent.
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
    """The brightness [H, W, 1] of RGB `pixels`, in their type."""
    grey = np.empty((*pixels.shape[:2], 1), pixels.dtype)
    for rows in bands(pixels):
        grey[rows, :, 0] = _rounded_for(grey.dtype, pixels[rows] @ _LUMA)
    return grey


def _rounded_for(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    return values if dtype.kind == "f" else np.rint(values)
