"""The part of an image that a training example shows, resampled once from the original pixels."""

from typing import NamedTuple

import numpy as np

from mrcnn.datasets.regions import Regions, at_full_size
from mrcnn.loader.placement import Resizer
from mrcnn.structures.keypoints import keep_inside, move_points
from mrcnn.structures.patches import Patches
from mrcnn.structures.resizing import Rectangle

# This share of crops is placed on an object. The others lie anywhere, so that a sparse image's background is learned
# too.
_ON_AN_OBJECT = 0.75


class View(NamedTuple):
    """`region` of the original image, in its pixels, fills `window` of the canvas `image` [H, W, C]."""

    image: np.ndarray
    window: Rectangle
    scale: float
    region: Rectangle

    def mask_sources(self) -> list[np.ndarray]:
        """Return the original row for each row of the canvas, and likewise for columns. Padding has -1."""
        axes = zip(self.region[:2], self.region[2:], self.window[2:], self.image.shape, strict=False)
        return [
            np.pad((start + (np.arange(filled) + 0.5) * (end - start) / filled).astype(np.intp) + 1, (0, side - filled))
            - 1
            for start, end, filled, side in axes
        ]

    def place_points(self, points: np.ndarray, inset: float) -> np.ndarray:
        """Move keypoints [N, K, 3] from the original image to the canvas. `inset` is `Resizer.inset`."""
        corner, extent = np.array(self.region[1::-1]), np.subtract(self.region[2:], self.region[:2])
        scale = (self.window[2:] / extent)[::-1]
        # A click on the far border is written as the image's size.
        points = keep_inside(move_points(points, 1, -corner), extent.tolist(), margin=1)
        return keep_inside(move_points(points, scale, inset * (scale - 1) / 2), self.image.shape)


def random_view(
    resizer: Resizer, image: np.ndarray, masks: Regions | Patches, class_ids: np.ndarray, zoom: float
) -> View:
    """Return a random crop of `image` that fits its training canvas, at `zoom` times its scale in "fit" mode."""
    size, canvas = np.array(image.shape[:2]), np.array(resizer.training_size(image.shape[:2]))
    scale = resizer.fit(image.shape[:2])[0] * zoom
    extent = np.clip(canvas // scale, 1, size).astype(int)
    first, last = np.zeros(2, int), size - extent
    objects = np.flatnonzero(class_ids > 0)
    if last.any() and objects.size and np.random.random() < _ON_AN_OBJECT:
        box = at_full_size(masks.select(np.random.choice(objects, 1))).boxes[0]
        # The crop holds the whole box, or lies inside a box that is larger.
        first, last = np.sort([box[2:] - extent, box[:2]], 0).clip(0, last)
    top, left = np.random.randint(first, last + 1).tolist()
    bottom, right = np.add((top, left), extent).tolist()
    height, width = np.rint(extent * scale).clip(1, canvas).astype(int).tolist()
    pixels = resizer.blank_canvas((*canvas, image.shape[2]), image.dtype)
    pixels[:height, :width] = resizer.interpolate(image[top:bottom, left:right], height, width)
    return View(pixels, (0, 0, height, width), scale, (top, left, bottom, right))
