"""Painting masks and boxes into an image array, in place."""

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.drawing.colors import Color, as_rgba, luma
from mrcnn.drawing.images import value_range, with_channels
from mrcnn.drawing.inputs import foreground

_BOX_LINE = 2


def _writable(image: np.ndarray) -> np.ndarray:
    """Return a view [H, W, C] through which `image` can be changed."""
    if not isinstance(image, np.ndarray) or not image.flags.writeable:
        received = "a read-only array" if isinstance(image, np.ndarray) else type(image).__name__
        raise ValueError(
            f"image: expected a writable NumPy array to draw into, received {received}. Pass np.array(image)."
        )
    return with_channels(image)


def apply_mask(image: np.ndarray, mask: ArrayLike, color: Color, alpha: float = 0.5) -> np.ndarray:
    """Tint `image` under `mask`, in place, and return it.

    image: [H, W] or [H, W, C] of any numeric type. A grey image takes the colour's brightness; alpha is left alone.
    mask: [H, W]; bool, 0/1, 0/255 or probabilities.
    color: (r, g, b) in 0..1, scaled here to the image's own range.
    alpha: the colour's share of the result, 0..1.
    """
    pixels = _writable(image)
    inside = foreground(np.asarray(mask))
    if inside.shape != pixels.shape[:2]:
        raise ValueError(
            f"mask: expected the image's height and width {pixels.shape[:2]}, received shape {inside.shape}. "
            "Pass one full-size mask, such as masks[:, :, i]."
        )
    rgb = as_rgba(color)[:3]
    tint = np.array(rgb if pixels.shape[2] >= 3 else [luma(rgb)])
    pixels = pixels[:, :, : len(tint)]
    black, white = value_range(pixels)
    pixels[inside] = (1 - alpha) * pixels[inside] + alpha * tint * (white - black) + alpha * black
    return image


def draw_box(image: np.ndarray, box: ArrayLike, color: ArrayLike) -> np.ndarray:
    """Draw a box with 2-pixel lines into `image`, in place, and return it.

    image: [H, W] or [H, W, C]. Whatever part of the box lies outside it is left out.
    box: (y1, x1, y2, x2) in pixels. Each line starts at its coordinate and grows down or to the right.
    color: (r, g, b) in the image's own units, so 0..255 for uint8; or one value, or one per channel.
    """
    pixels = _writable(image)
    corners = np.asarray(box, dtype=float)
    if corners.shape != (4,) or not np.isfinite(corners).all():
        raise ValueError(f"box: expected four finite numbers (y1, x1, y2, x2), received {box!r}. Pass one box.")
    ink = np.ravel(color)
    if ink.dtype.kind not in "buif" or len(ink) not in (1, 3, pixels.shape[2]):
        raise ValueError(
            f"color: expected 3 numbers or one per channel, received {color!r}. Pass, for example, (255, 0, 0)."
        )
    if len(ink) == 3 and pixels.shape[2] < 3:
        ink = np.array([luma(ink) if pixels.dtype.kind == "f" else round(luma(ink))])
    if len(ink) < pixels.shape[2]:
        pixels = pixels[:, :, : 3 if pixels.shape[2] >= 3 else 1]

    def span(start: int, stop: int) -> slice:
        # A negative index would wrap round to the far side.
        return slice(max(start, 0), max(stop, 0))

    top, left, bottom, right = (round(value) for value in corners.tolist())
    for row in (top, bottom):
        pixels[span(row, row + _BOX_LINE), span(left, right)] = ink
    for column in (left, right):
        pixels[span(top, bottom), span(column, column + _BOX_LINE)] = ink
    return image
