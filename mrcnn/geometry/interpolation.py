"""Resampling that gives the values of scikit-image 0.16, which matterport's weights were trained with.

Samples sit at pixel centres, the world outside the image is zero, and the result is clipped to the input's range.
"""

from typing import Any

import cv2
import numpy as np

# OpenCV limits the number of channels, and its fast kernels stop at four.
_CHANNELS_PER_CALL = 4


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
    # Only samples outside the outermost pixel centres are affected: each keeps the share that the edge pixel has.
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
    # Imported here: it is slow to load, and neither training nor detection comes this way.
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
