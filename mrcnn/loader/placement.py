"""Putting an image, and its masks, on the network's canvas as the config says."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import DTypeLike

from mrcnn.config import SIZE_MULTIPLE, Config
from mrcnn.conventions import conventions_of
from mrcnn.structures.keypoints import keep_inside, move_points
from mrcnn.structures.masks import resizing_sources
from mrcnn.structures.resizing import Padding, Rectangle, resize_image, resizing_scale, scaled_length

_GROUPS_PER_DOUBLING = 8


class Resized(NamedTuple):
    """The five results of `resize_image`."""

    image: np.ndarray
    window: Rectangle
    scale: float
    padding: Padding
    crop: Rectangle | None


class Resizer:
    """Resizes and pads as matterport's code does. `resizer_for` chooses the Resizer that a config asks for.

    Attributes:
        multiple: the canvas's sides are multiples of this, where the mode does not fix them.
        keeps_fractions: whether detection converts integer pixels to float32 before it interpolates them.
    """

    multiple = SIZE_MULTIPLE

    def __init__(self, config: Config) -> None:
        conventions = conventions_of(config)
        self.config = config
        self.keeps_fractions = conventions.pytorch_resizing or conventions.antialiasing
        self._colour = np.array(conventions.padding_colour)
        self._pads_black = bool(self._colour.size) and not self._colour.any()
        # The inset is 1 if keypoints scale about the image's corner, and 0 if they scale about the centre of the first
        # pixel, as torchvision's do.
        self.inset = 0 if conventions.continuous_boxes else 1

    def blank_canvas(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Return an image of `shape` [H, W, C] that is filled with the padding's colour."""
        if self._pads_black:
            return np.zeros(shape, dtype)
        colour = self._colour if shape[2] == len(self._colour) else np.broadcast_to(self.config.MEAN_PIXEL, shape[2])
        row = np.tile(colour if np.dtype(dtype).kind == "f" else np.rint(colour), (shape[1], 1)).astype(dtype)
        return np.repeat(row[None], shape[0], 0)

    def resize(self, image: np.ndarray) -> Resized:
        """Resize and pad `image` [H, W, C], keeping its dtype."""
        resized = Resized(*resize_image(image, *self.limits(image.shape[:2]), self.config.IMAGE_RESIZE_MODE))
        if self._pads_black or not np.any(resized.padding):
            return resized
        y1, x1, y2, x2 = resized.window
        canvas = self.blank_canvas(resized.image.shape, image.dtype)
        canvas[y1:y2, x1:x2] = resized.image[y1:y2, x1:x2]
        return resized._replace(image=canvas)

    def fitted_size(self, size: Sequence[float]) -> tuple[int, int]:
        """Return the (height, width), padding included, that `resize` gives an image of `size` in "fit" mode."""
        _, height, width = self.fit(size)
        return height + -height % self.multiple, width + -width % self.multiple

    def training_size(self, size: Sequence[float]) -> tuple[int, int]:
        """Return `fitted_size`, with each side limited to TRAIN_CROP_DIM."""
        height, width = (min(side, self.config.TRAIN_CROP_DIM or side) for side in self.fitted_size(size))
        return height, width

    def interpolate(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        """Resize `image` to [height, width, C], in uint8 or else float32. The edge's values continue past the edge."""
        return np.atleast_3d(cv2.resize(_for_opencv(image), (width, height)))

    def mask_sources(self, original_shape: Sequence[int], resized: Resized) -> tuple[np.ndarray, np.ndarray]:
        """Return the original row for each row of the canvas, and likewise for columns.

        Padding maps outside the image.
        """
        return resizing_sources(original_shape, resized.scale, resized.padding, resized.crop)

    def place_points(self, points: np.ndarray, original_shape: Sequence[int], resized: Resized) -> np.ndarray:
        """Move keypoints [N, K, 3] from the original image to the canvas. Points outside either become unlabelled."""
        y1, x1, y2, x2 = resized.window
        size, corner = np.array([x2 - x1, y2 - y1]), np.array([x1, y1])
        if resized.crop:
            size = np.array([scaled_length(side, resized.scale) for side in original_shape[1::-1]])
            corner = -np.array(resized.crop[1::-1])
        scale = size / original_shape[1::-1]
        # A click on the far border is written as the image's size.
        points = keep_inside(points, original_shape, margin=1)
        return keep_inside(move_points(points, scale, corner + self.inset * (scale - 1) / 2), resized.image.shape)

    def limits(self, size: Sequence[float]) -> tuple[int, int, float]:
        """Return the min_dim, max_dim and min_scale to give `resize_image`, for an image of `size`."""
        if scale := self.config.IMAGE_SCALE:
            return 0, scaled_length(int(max(size)), scale), scale
        return self.config.IMAGE_MIN_DIM, self.config.IMAGE_MAX_DIM, self.config.IMAGE_MIN_SCALE

    def fit(self, size: Sequence[float]) -> tuple[float, int, int]:
        """Return the scale in "fit" mode, and the height and width that it gives."""
        height, width = map(int, size)
        scale = resizing_scale((height, width), *self.limits(size), "fit")
        return scale, scaled_length(height, scale), scaled_length(width, scale)


class TorchvisionResizer(Resizer):
    """Resizes as torchvision does. It also shrinks to IMAGE_MIN_DIM, rounds sizes down, and pads below and right."""

    multiple = 32

    def resize(self, image: np.ndarray) -> Resized:
        scale, height, width = self.fit(image.shape[:2])
        spare = -height % self.multiple, -width % self.multiple
        canvas = self.blank_canvas((height + spare[0], width + spare[1], image.shape[2]), image.dtype)
        canvas[:height, :width] = self.interpolate(image, height, width)
        return Resized(canvas, (0, 0, height, width), scale, [(0, spare[0]), (0, spare[1]), (0, 0)], None)

    def mask_sources(self, original_shape: Sequence[int], resized: Resized) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = (
            np.minimum((np.arange(padded) + 0.5) * original / scaled, original).astype(np.intp)
            for original, scaled, padded in zip(original_shape, resized.window[2:], resized.image.shape, strict=False)
        )
        return rows, columns

    def fit(self, size: Sequence[float]) -> tuple[float, int, int]:
        short, long = self.config.IMAGE_MIN_DIM, self.config.IMAGE_MAX_DIM
        scale = self.config.IMAGE_SCALE or min((short or long) / min(size), long / max(size))
        height, width = (max(int(side * scale), 1) for side in size)
        return scale, height, width


class AveragingResizer(TorchvisionResizer):
    """Scales as matterport does and pads as torchvision does, and shrinks without aliasing."""

    def interpolate(self, image: np.ndarray, height: int, width: int) -> np.ndarray:
        if height > image.shape[0] or width > image.shape[1]:
            return super().interpolate(image, height, width)
        # OpenCV averages four channels at most.
        parts = (_for_opencv(image[..., first : first + 4]) for first in range(0, image.shape[2], 4))
        return np.dstack([cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA) for part in parts])

    def fit(self, size: Sequence[float]) -> tuple[float, int, int]:
        return Resizer.fit(self, size)


def _for_opencv(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)


def resizer_for(config: Config) -> Resizer:
    conventions, fits = conventions_of(config), config.IMAGE_RESIZE_MODE == "fit"
    if fits and conventions.antialiasing:
        return AveragingResizer(config)
    return TorchvisionResizer(config) if fits and conventions.pytorch_resizing else Resizer(config)


def resized_by(config: Config, factor: float) -> dict[str, object]:
    """Return the settings with which images come out about `factor` times as long as with `config`."""
    if config.IMAGE_SCALE:
        return {"IMAGE_SCALE": round(config.IMAGE_SCALE * factor, 3)}
    sides = {name: getattr(config, name) for name in ("IMAGE_MIN_DIM", "IMAGE_MAX_DIM")}
    return {name: x and max(round(x * factor / SIZE_MULTIPLE), 1) * SIZE_MULTIPLE for name, x in sides.items()}


def tile_side(config: Config) -> int | None:
    """Return the side, in an image's own pixels, above which detection tiles it by default, or else None."""
    return max(int(config.IMAGE_MAX_DIM / config.IMAGE_SCALE), 32) if config.IMAGE_SCALE else None


def shape_groups(dataset: Any, image_ids: np.ndarray) -> np.ndarray:
    """Return a number for each image that rises with its aspect ratio. It is 0 if `image_info` gives no size."""

    def proportion(info: dict[str, Any]) -> float:
        try:
            return max(float(info["width"]) / float(info["height"]), 1e-6)
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return 1.0

    return np.rint(np.log2([proportion(dataset.image_info[i]) for i in image_ids]) * _GROUPS_PER_DOUBLING)
