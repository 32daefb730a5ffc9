"""Figures of several images side by side."""

import itertools
import math
from collections.abc import Iterable

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import Colormap, Normalize
from numpy.typing import ArrayLike

from mrcnn.drawing.artists import literal
from mrcnn.drawing.images import to_rgb8, with_channels
from mrcnn.drawing.inputs import ClassNames, as_masks, class_name, foreground

_WIDTH_INCHES = 14


def display_images(
    images: Iterable[ArrayLike],
    titles: Iterable[object] | None = None,
    cols: int = 4,
    cmap: str | Colormap | None = None,
    norm: Normalize | None = None,
    interpolation: str | None = None,
) -> None:
    """Plot images in a grid of `cols` columns, and call `plt.show()`.

    images: each [H, W] or [H, W, C], of any numeric type.
    titles: one per image; images beyond the last title have none.
    cmap, norm, interpolation: as for `plt.imshow`. The first two apply to one-channel images, whose values are kept.
    """
    if cols < 1:
        raise ValueError(f"cols: expected at least 1, received {cols}. Pass the number of images per row.")
    panels = [_panel(image) for image in images]
    labels = itertools.chain(() if titles is None else titles, itertools.repeat(""))
    rows = max(1, math.ceil(len(panels) / cols))
    # The extra height leaves room for titles when the panels are small.
    plt.figure(figsize=(_WIDTH_INCHES, rows * (_WIDTH_INCHES / cols + 0.3)))
    for place, (panel, label) in enumerate(zip(panels, labels, strict=False), start=1):
        ax = plt.subplot(rows, cols, place)
        # Scaled to its own range, a mask that is true everywhere would look empty.
        scale = Normalize(0, 1) if norm is None and panel.dtype == bool else norm
        plt.imshow(panel, cmap=cmap, norm=scale, interpolation=interpolation)
        ax.set_title("" if label is None else str(label), fontsize=9, **literal(label))
        ax.set_axis_off()
    plt.show()


def _panel(image: ArrayLike) -> np.ndarray:
    """Return the array for `imshow`: [H, W] values for the colour map, or 8-bit colour."""
    pixels = with_channels(np.asarray(image))
    if pixels.shape[2] == 1:
        return pixels[:, :, 0]
    if pixels.shape[2] == 4:
        return np.dstack([to_rgb8(pixels), to_rgb8(pixels[:, :, 3])[:, :, 0]])
    return to_rgb8(pixels)


def display_top_masks(
    image: ArrayLike, mask: ArrayLike, class_ids: ArrayLike, class_names: ClassNames, limit: int = 4
) -> None:
    """Plot an image beside the masks of the `limit` classes that cover most of it, and call `plt.show()`.

    mask: [h, w, N]. Within a class, each instance has its own shade.
    class_ids: [N] indices into `class_names`.
    """
    picture, ids, stack = to_rgb8(image), np.ravel(class_ids), np.asarray(mask)
    # The masks get panels of their own, so they need not have the image's size, and mini masks work too.
    size = stack.shape[:2] if stack.ndim == 3 and stack.size else picture.shape[:2]
    stack = foreground(as_masks(stack, size, len(ids), "mask"))
    areas = stack.sum(axis=(0, 1))
    largest = sorted(np.unique(ids[areas > 0]), key=lambda class_id: -areas[ids == class_id].sum())[:limit]

    panels = np.zeros((limit, *size), dtype=np.int32)
    for panel, class_id in zip(panels, largest, strict=False):
        for shade, index in enumerate(np.flatnonzero(ids == class_id), start=1):
            panel[stack[:, :, index]] += shade
    names = [class_name(class_names, class_id) for class_id in largest] + ["-"] * (limit - len(largest))
    heading = f"H x W={picture.shape[0]}x{picture.shape[1]}"
    display_images([picture, *panels], [heading, *names], cols=limit + 1, cmap="Blues_r")
