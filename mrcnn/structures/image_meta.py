"""What the network is given for an image: mean-subtracted pixels, and a vector that records how it was resized."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from mrcnn.config import Config

# These are the keys of two more outputs of the network. They are no identifiers, so a user's head cannot have them.
CROWDED, CAPPED = "is crowded", "is capped"
META_COLUMNS: dict[str, int | slice] = {
    "image_id": 0,
    "original_image_shape": slice(1, 4),
    "image_shape": slice(4, 7),
    "window": slice(7, 11),
    "scale": 11,
    "active_class_ids": slice(12, None),
}
_FIXED_COLUMNS = 12


def compose_image_meta(
    image_id: int,
    original_image_shape: ArrayLike,
    image_shape: ArrayLike,
    window: ArrayLike,
    scale: float,
    active_class_ids: ArrayLike,
) -> np.ndarray:
    """Pack the facts about one image into a vector [12 + classes], laid out as in META_COLUMNS.

    Args:
        image_id: a number that identifies the image.
        original_image_shape: (height, width, channels) as loaded.
        image_shape: (height, width, channels) after resizing and padding.
        window: (y1, x1, y2, x2), in pixels, of the part of the resized image that is not padding.
        scale: resized size / original size.
        active_class_ids: [classes], 1 for each class that the image's source labels and 0 for the others.
    """
    for name, value, size, meaning in (
        ("original_image_shape", original_image_shape, 3, "(height, width, channels), with 1 channel for grey"),
        ("image_shape", image_shape, 3, "(height, width, channels), with 1 channel for grey"),
        ("window", window, 4, "(y1, x1, y2, x2) in pixels"),
    ):
        if np.shape(value) != (size,):
            raise ValueError(f"{name}: expected {size} numbers, received {value!r}. Pass {meaning}.")
    if np.asarray(image_id).dtype.kind not in "iuf":
        raise ValueError(f"image_id: expected a number, received {image_id!r}. Pass an entry of dataset.image_ids.")
    return np.hstack([image_id, original_image_shape, image_shape, window, scale, active_class_ids])


def parse_image_meta(meta: ArrayLike) -> dict[str, np.ndarray]:
    """Unpack a batch [batch, 12 + classes] of `compose_image_meta` vectors. "scale" is float32, the rest int32."""
    table = np.asarray(meta)
    if table.ndim != 2 or table.shape[1] < _FIXED_COLUMNS:
        raise ValueError(
            f"meta: expected shape [batch, {_FIXED_COLUMNS} + classes], received {table.shape}. "
            "Pass one image's vector as meta[None]."
        )
    return {
        name: table[:, columns].astype(np.float32 if name == "scale" else np.int32)
        for name, columns in META_COLUMNS.items()
    }


def _mean_row(images: np.ndarray, config: Config) -> np.ndarray:
    """Return MEAN_PIXEL for a whole row of `images`: NumPy broadcasts that much faster than a few channels."""
    mean = np.asarray(config.MEAN_PIXEL, np.float32).ravel()
    if mean.size == 1:
        return mean
    if images.shape[-1:] != mean.shape:
        raise ValueError(
            f"Image: expected {mean.size} channels, one for each value of MEAN_PIXEL, received shape {images.shape}. "
            "Convert the image, or set IMAGE_CHANNEL_COUNT and MEAN_PIXEL to match it."
        )
    return np.ascontiguousarray(np.broadcast_to(mean, images.shape[-2:]))


def mold_image(images: ArrayLike, config: Config) -> np.ndarray:
    """Subtract MEAN_PIXEL from one image or a batch, [..., channels]. Returns a new float32 array."""
    molded = np.array(images, np.float32, order="C")
    molded -= _mean_row(molded, config)
    return molded


def unmold_image(normalized_images: ArrayLike, config: Config) -> np.ndarray:
    """Undo `mold_image` on [..., channels]. Returns uint8, or uint16 if MEAN_PIXEL is beyond the 8-bit range."""
    molded = np.asarray(normalized_images)
    mean = _mean_row(molded, config)
    dtype = np.uint16 if np.max(config.MEAN_PIXEL) > 255 else np.uint8
    return np.rint(molded + mean).clip(0, np.iinfo(dtype).max).astype(dtype)
