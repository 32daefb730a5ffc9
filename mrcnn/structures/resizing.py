"""Resizing, padding and cropping of images.

Resampling gives the same values as scikit-image 0.16, which matterport's weights were trained with. Samples sit at
pixel centres, pixels outside the image are zero, and the result is clipped to the input's range.
"""

import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

# OpenCV limits the number of channels, and its fast kernels stop at four.
_CHANNELS_PER_CALL = 4
Rectangle = tuple[int, int, int, int]
Padding = list[tuple[int, int]]
# This is added before truncating, or rounding error would speckle a flat area of 200 with 199.
NUDGE = 1e-3
_MODES = ("none", "square", "fit", "pad64", "crop")
_EDGE_MODES = ("constant", "edge", "symmetric", "reflect", "wrap")


def bilinear(image: np.ndarray, height: int, width: int, dtype: Any = np.float32, clip: bool = True) -> np.ndarray:
    """Resample `image` [H, W] or [H, W, C] to a new array of `height` x `width` and the float type `dtype`."""
    values = np.ascontiguousarray(image, dtype)
    if values.ndim == 3 and values.shape[2] > _CHANNELS_PER_CALL:
        groups = np.split(values, range(_CHANNELS_PER_CALL, values.shape[2], _CHANNELS_PER_CALL), axis=2)
        result = np.dstack([cv2.resize(np.ascontiguousarray(group), (width, height)) for group in groups])
    else:
        result = cv2.resize(values, (width, height)).reshape(height, width, *values.shape[2:])
    _fade_ends(result, values.shape[0])
    _fade_ends(result.swapaxes(0, 1), values.shape[1])
    if clip:
        clip_to_range(result, image)
    return result


def _fade_ends(result: np.ndarray, source_length: int) -> None:
    """Turn OpenCV's repeated edge into a blend with zero, along the first axis and in place."""
    length = len(result)
    if length <= source_length:
        return
    step = source_length / length
    # Only samples beyond the outermost pixel centres change. Each is multiplied by the edge pixel's bilinear weight.
    count = int(np.ceil(0.5 / step - 0.5))
    shares = ((np.arange(count) + 0.5) * step + 0.5).reshape(-1, *[1] * (result.ndim - 1))
    result[:count] *= shares
    result[length - count :] *= shares[::-1]


def clip_to_range(result: np.ndarray, source: np.ndarray) -> None:
    """Clip `result`, in place, to the values that `source` spans."""
    low, high = float(source.min()), float(source.max())
    if not np.isnan(low):
        np.clip(result, low, high, out=result)


def with_scikit_image(
    image: np.ndarray,
    shape: tuple[int, ...],
    order: int,
    mode: str,
    cval: float,
    clip: bool,
    anti_aliasing: bool,
    sigma: Any,
) -> np.ndarray:
    """Resample the float array `image` to `shape`, of the same rank, with any of scikit-image's options."""
    # scikit-image is imported here because it is slow to load, and neither training nor detection calls this.
    from skimage import filters, transform

    steps = np.divide(image.shape, shape)
    if anti_aliasing:
        blur_mode = {"edge": "nearest", "symmetric": "reflect", "reflect": "mirror"}.get(mode, mode)
        sigma = np.maximum(steps - 1, 0) / 2 if sigma is None else sigma
        image = filters.gaussian(image, sigma, mode=blur_mode, cval=cval, preserve_range=True, channel_axis=None)
    options = {"order": order, "mode": mode, "cval": cval, "clip": False, "preserve_range": True}
    if image.ndim in (2, 3) and image.shape[2:] == shape[2:]:
        # warp() has kept the bicubic kernel of 0.16; resize() has since changed to a spline.
        to_source = np.diag([steps[1], steps[0], 1.0])
        to_source[:2, 2] = (steps[1::-1] - 1) / 2
        result = transform.warp(image, to_source, output_shape=shape[:2], **options)
    else:
        result = transform.resize(image, shape, anti_aliasing=False, **options)
    if clip and order:
        clip_to_range(result, image)
    return result


def resize(
    image: ArrayLike,
    output_shape: Sequence[int] | np.ndarray,
    order: int = 1,
    mode: str = "constant",
    cval: float = 0,
    clip: bool = True,
    preserve_range: bool = False,
    anti_aliasing: bool = False,
    anti_aliasing_sigma: Any = None,
) -> np.ndarray:
    """Resize `image` [H, W, ...] to `output_shape` (height, width), with the options and values of scikit-image 0.16.

    The result is float32 for a float32 image and float64 otherwise. Bool becomes 0 and 1 and is interpolated.

    Args:
        order: 0 for nearest, 1 for bilinear, 3 for bicubic, up to 5.
        mode: what lies past the edge, named as in `np.pad`; "constant" puts `cval` there.
        clip: keep the result within the input's range, even where it blends with `cval`.
        preserve_range: keep integer values, instead of mapping their type's range to [0, 1], or [-1, 1] if signed.
        anti_aliasing: blur before shrinking, by `anti_aliasing_sigma` pixels if that is given.
    """
    values = np.asarray(image)
    shape = tuple(round(float(side)) for side in output_shape)
    if not values.size:
        raise ValueError(f"image: expected some pixels, received shape {values.shape}. Skip empty crops.")
    if not shape or min(shape) < 0:
        raise ValueError(f"output_shape: expected sizes of 0 or more, received {shape}. Pass (height, width).")
    if mode not in _EDGE_MODES:
        raise ValueError(f"mode: expected one of {_EDGE_MODES}, received {mode!r}. Use np.pad's name for it.")
    shape += values.shape[len(shape) :]
    values = _to_float(values, preserve_range).reshape(values.shape + (1,) * (len(shape) - values.ndim))
    if 0 in shape:
        return np.zeros(shape, values.dtype)
    planar = values.ndim in (2, 3) and values.shape[2:] == shape[2:]
    if planar and order == 1 and mode == "constant" and cval == 0 and not anti_aliasing:
        return bilinear(values, shape[0], shape[1], values.dtype, clip)
    return with_scikit_image(values, shape, order, mode, cval, clip, anti_aliasing, anti_aliasing_sigma)


def _to_float(image: np.ndarray, preserve_range: bool) -> np.ndarray:
    if image.dtype == np.float32:
        return image
    values = image.astype(np.float64, copy=False)
    if preserve_range or image.dtype.kind not in "iu":
        return values
    limits = np.iinfo(image.dtype)
    return values / limits.max if limits.min == 0 else (values + 0.5) / (limits.max + 0.5)


def scaled_length(length: int, scale: float) -> int:
    """Return the number of pixels that `length` pixels become at `scale`; a thin strip keeps at least one."""
    return max(round(float(length * scale)), min(length, 1))


def resizing_scale(
    size: Sequence[int], min_dim: int | None, max_dim: int | None, min_scale: float | None, mode: str
) -> float:
    """Return the factor by which `resize_image` scales an image of `size` (height, width)."""
    scale = 1 if mode == "none" else max(1, (min_dim or 0) / min(size), min_scale or 0)
    too_long = mode in ("square", "fit") and max_dim and scaled_length(max(size), scale) > max_dim
    return max_dim / max(size) if max_dim and too_long else scale


def resize_image(
    image: ArrayLike,
    min_dim: int | None = None,
    max_dim: int | None = None,
    min_scale: float | None = None,
    mode: str = "square",
    *,
    rng: np.random.Generator | None = None,
) -> tuple[np.ndarray, Rectangle, float, Padding, Rectangle | None]:
    """Scale `image` [H, W] or [H, W, C] without distorting it, then pad it with zeros or crop it.

    Args:
        min_dim: enlarge until the short side has this many pixels.
        max_dim: in "square" and "fit" mode, the limit of the long side, which overrides `min_dim` and `min_scale`.
        min_scale: scale by this factor at least.
        mode: "square" pads to `max_dim` x `max_dim`; "fit" and "pad64" pad each side to a multiple of 64;
            "crop" cuts out `min_dim` x `min_dim` at random; "none" returns the image as it is.
        rng: places the crop. Without it, Python's `random` module does.

    Returns:
        image: in the input's dtype.
        window: (y1, x1, y2, x2), in pixels, of the part that is not padding.
        scale: the factor applied.
        padding: [(top, bottom), (left, right), (0, 0)], in pixels.
        crop: (y, x, height, width) in pixels of the scaled image, or None.
    """
    pixels = np.asarray(image)
    _check_request(pixels, min_dim, max_dim, mode)
    height, width = pixels.shape[:2]
    if mode == "none":
        return pixels, (0, 0, height, width), 1, [(0, 0)] * 3, None

    scale = resizing_scale((height, width), min_dim, max_dim, min_scale, mode)
    height, width = scaled_length(height, scale), scaled_length(width, scale)
    scaled = _scale_pixels(pixels, height, width)

    if mode == "crop" and min_dim:
        side = int(min_dim)
        top, left = (_random_offset(length - side, rng) for length in (height, width))
        patch = scaled[top : top + side, left : left + side].astype(pixels.dtype, order="C")
        return patch, (0, 0, side, side), scale, [(0, 0)] * 3, (top, left, side, side)

    spare = [int(max_dim) - length if mode == "square" and max_dim else -length % 64 for length in (height, width)]
    padding = [(amount // 2, amount - amount // 2) for amount in (*spare, 0)]
    top, left = padding[0][0], padding[1][0]
    canvas = np.zeros((height + spare[0], width + spare[1], *pixels.shape[2:]), pixels.dtype)
    canvas[top : top + height, left : left + width] = scaled
    return canvas, (top, left, top + height, left + width), scale, padding, None


def _check_request(image: np.ndarray, min_dim: int | None, max_dim: int | None, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode: expected one of {_MODES}, received {mode!r}. Check IMAGE_RESIZE_MODE.")
    if image.ndim not in (2, 3) or not image.size:
        raise ValueError(
            f"image: expected a non-empty [height, width] or [height, width, channels] array, received shape "
            f"{image.shape}. Pass one decoded image at a time."
        )
    if mode in ("square", "fit") and (max_dim or 0) < 1:
        raise ValueError(f'max_dim: expected a size in pixels for "{mode}", received {max_dim}. Set IMAGE_MAX_DIM.')
    if mode == "crop" and (min_dim or 0) < 1:
        raise ValueError(f'min_dim: expected a size in pixels for "crop", received {min_dim}. Set IMAGE_MIN_DIM.')
    if mode == "pad64" and min_dim and min_dim % 64:
        raise ValueError(
            f'min_dim: expected a multiple of 64 for "pad64", received {min_dim}. '
            f"Set IMAGE_MIN_DIM to {min_dim + -min_dim % 64}."
        )


def _scale_pixels(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the resampled image, ready to be cast to its own dtype. As in matterport, that cast truncates."""
    if image.shape[:2] == (height, width):
        return image
    narrow = image.dtype.itemsize == 1 or image.dtype in (np.float16, np.float32)
    # A uint8 image needs clipping only when it is enlarged, which blends its edge with the zeros outside. Other errors
    # are too small to survive the cast.
    clip = image.dtype != np.uint8 or height > image.shape[0] or width > image.shape[1]
    scaled = bilinear(image, height, width, np.float32 if narrow else np.float64, clip)
    if image.dtype.kind in "iu":
        nudge = NUDGE if narrow else 10 * NUDGE
        scaled += nudge if image.dtype.kind == "u" else np.copysign(nudge, scaled)
    return scaled


def _random_offset(largest: int, rng: np.random.Generator | None) -> int:
    return random.randint(0, largest) if rng is None else int(rng.integers(largest + 1))
