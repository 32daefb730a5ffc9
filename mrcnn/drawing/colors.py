"""Choosing and reading colours."""

import colorsys
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

Color = str | Sequence[float] | np.ndarray
RGB = tuple[float, float, float]
RGBA = tuple[float, float, float, float]

# Hues that are this far apart on the colour circle keep consecutive class ids easy to tell apart.
_GOLDEN_STEP = (5**0.5 - 1) / 2
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def random_colors(N: int, bright: bool = True) -> list[RGB]:
    """Return N evenly spaced hues as (r, g, b) in 0..1, in an order that `random.seed` fixes."""
    palette = [colorsys.hsv_to_rgb(step / N, 1.0, 1.0 if bright else 0.7) for step in range(N)]
    random.shuffle(palette)
    return palette


def class_color(class_id: int) -> RGB:
    """Return the colour of a class as (r, g, b) in 0..1: the same in every picture and every process."""
    return colorsys.hsv_to_rgb(abs(int(class_id)) * _GOLDEN_STEP % 1, 0.85, 1.0)


def as_rgba(color: Color) -> RGBA:
    """Return (r, g, b, a) in 0..1 for a matplotlib colour name, or 3 or 4 numbers in 0..1 or in 0..255."""
    # Matplotlib is slow to import, and `class_color`'s colours, with which detections are drawn, need no reading.
    if isinstance(color, tuple) and len(color) == 3 and all(isinstance(x, float) and 0 <= x <= 1 for x in color):
        return float(color[0]), float(color[1]), float(color[2]), 1.0
    from matplotlib.colors import to_rgba

    try:
        if isinstance(color, str):
            return to_rgba(color)
        values: Any = np.array(color, dtype=float)
        if values.ndim == 1 and values.max() > 1:
            # An alpha of at most 1 is a fraction even beside 8-bit channels, as in CSS.
            values[: 3 if values[-1] <= 1 else 4] /= 255
        return to_rgba(tuple(values.tolist()))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"color: expected a name or 3 or 4 numbers in 0..1 or 0..255, received {color!r}. "
            "Pass, for example, 'red' or (1, 0, 0); `colors` takes a list with one of these per instance."
        ) from error


def luma(color: Sequence[float] | np.ndarray) -> float:
    """Return the perceived brightness of (r, g, b), in the same units."""
    return float(np.dot(color[:3], _LUMA_WEIGHTS))
