"""Turning a user's image into the network's input: resizing, padding, and subtracting the mean."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.config import Config
from mrcnn.loader.contract import check_finite, conform_image
from mrcnn.loader.placement import resizer_for
from mrcnn.structures.borders import Borders
from mrcnn.structures.image_meta import compose_image_meta, mold_image


class Molded(NamedTuple):
    """One image or tile as the network takes it. Lengths are in pixels.

    Attributes:
        image: the resized and padded pixels [H, W, C], from which the mean is subtracted.
        meta: matterport's image meta.
        window: (y1, x1, y2, x2), the part of `image` that is not padding.
        original_shape: the shape before resizing.
        origin: (y, x) of a tile's corner in the whole image.
        whole_size: (height, width) of the whole image, if this is a tile.
    """

    image: np.ndarray
    meta: np.ndarray
    window: Sequence[int]
    original_shape: Sequence[int]
    origin: Sequence[int] = (0, 0)
    whole_size: Sequence[int] | None = None

    @property
    def frame(self) -> list[int]:
        """The image's row of `Features.frames`."""
        return [*self.window, *self.original_shape[:2], *self.origin]

    @property
    def borders(self) -> Borders:
        """The borders of the original image or tile. A seam between tiles does not count as one."""
        size, (y1, x1, y2, x2) = (int(self.original_shape[0]), int(self.original_shape[1])), self.window
        outer = np.hstack([np.equal(self.origin, 0), np.add(self.origin, size) == (self.whole_size or size)])
        return Borders(size, max(size) / float(max(y2 - y1, x2 - x1)), outer)


def mold_inputs(images: Sequence[np.ndarray], config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the molded images [N, H, W, C], their metas [N, meta size] and their pixel windows [N, 4]."""
    resizer, molded, metas, windows = resizer_for(config), [], [], []
    for index, image in enumerate(images):
        name = f"image {index}" if len(images) > 1 else "the image"
        image = conform_image(image, config, name)
        check_finite(image, name)
        resized, window, scale, _, _ = resizer.resize(image.astype(np.float32) if resizer.keeps_fractions else image)
        molded.append(mold_image(resized, config))
        metas.append(
            compose_image_meta(0, image.shape, resized.shape, window, scale, np.zeros(config.NUM_CLASSES, int))
        )
        windows.append(window)
    if len(sizes := {image.shape[:2] for image in molded}) != 1:
        raise ValueError(f"Expected images that resize to one size, received {sorted(sizes)}. Mold them one by one.")
    return np.stack(molded), np.stack(metas), np.stack(windows)
