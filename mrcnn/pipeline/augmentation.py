"""Augmentation of a resized image [H, W, C] together with its masks, bool [H, W, N].

Every augmentation draws from NumPy's or Python's global generator, which the loader seeds for each example.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mrcnn.geometry.patches import NOTHING, Patches, Placed
from mrcnn.pipeline.augmentation_libraries import Pair, adapter_for


class _BuiltIn:
    """A step that moves masks inside their boxes, and can also be called like any other."""

    def move(self, image: np.ndarray, masks: Patches) -> tuple[np.ndarray, Patches]:
        raise NotImplementedError

    def __call__(self, image: np.ndarray, masks: np.ndarray) -> Pair:
        image, moved = self.move(image, Patches.from_dense(masks))
        return image, moved.dense()


@dataclass(frozen=True)
class Flip(_BuiltIn):
    """Mirror left to right, and top to bottom, each with its own probability."""

    horizontal: float = 0.5
    vertical: float = 0.0

    def move(self, image: np.ndarray, masks: Patches) -> tuple[np.ndarray, Patches]:
        down, across = (-1 if np.random.random() < chance else 1 for chance in (self.vertical, self.horizontal))
        if down == across == 1:
            return image, masks
        return image[::down, ::across], masks.take(np.arange(masks.size[0])[::down], np.arange(masks.size[1])[::across])


@dataclass(frozen=True)
class ScaleJitter(_BuiltIn):
    """Zoom by a factor from `smallest` to `largest`, at a random place, on a black canvas of the same size."""

    smallest: float = 0.75
    largest: float = 1.33

    def __post_init__(self) -> None:
        if not 0 < self.smallest <= self.largest:
            raise ValueError(f"ScaleJitter needs 0 < smallest <= largest, received {self.smallest}, {self.largest}.")

    def move(self, image: np.ndarray, masks: Patches) -> tuple[np.ndarray, Patches]:
        scale = np.exp(np.random.uniform(np.log(self.smallest), np.log(self.largest)))
        size = np.array(image.shape[1::-1])
        # The second term keeps pixel centres, not corners, in step.
        shift = np.random.random(2) * size * (1 - scale) + (scale - 1) / 2

        def warp(plane: np.ndarray, offset: np.ndarray, extent: np.ndarray) -> np.ndarray:
            matrix = np.array([[scale, 0, offset[0]], [0, scale, offset[1]]])
            return cv2.warpAffine(np.ascontiguousarray(plane), matrix, extent.tolist())

        def warp_piece(top: int, left: int, piece: np.ndarray) -> Placed:
            corner = np.array([left, top]) * scale + shift
            start = np.floor(corner - scale).clip(0, size).astype(int)
            extent = np.ceil(corner + np.array(piece.shape[::-1]) * scale + 1).clip(0, size).astype(int) - start
            if not (piece.size and extent.all()):
                return NOTHING
            # Interpolating zeros and ones in uint8 rounds them, which is a threshold at one half.
            return start[1], start[0], warp(piece.view(np.uint8), corner - start, extent).view(bool)

        pixels = image if image.dtype == np.uint8 else image.astype(np.float32)
        planes = [warp(pixels[..., channel], shift, size) for channel in range(pixels.shape[2])]
        return np.dstack(planes), Patches.trimmed(masks.size, (warp_piece(*placed) for placed in masks.placed()))


def _check_function(function: Any) -> None:
    if isinstance(function, type):
        name = function.__name__
        raise TypeError(f"augmentation: received the class {name}, not an object of it. Pass {name}().")
    if not callable(function):
        raise TypeError(
            "augmentation: expected an imgaug augmenter, an albumentations transform, a function (image, masks) -> "
            f"(image, masks) or a list of those, received {function!r}."
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A compiled function may have none.
        return
    try:
        signature.bind("image", "masks")
    except TypeError:
        raise TypeError(
            f"augmentation: a function is called with two arguments, image and masks, but {function!r} takes "
            f"{signature}. Take both and return both, the masks unchanged if nothing moves."
        ) from None


def augment(augmentation: Any, image: np.ndarray, masks: np.ndarray) -> Pair:
    """Apply a function (image, masks) -> (image, masks), an imgaug or albumentations object, or a list of those."""
    # The libraries come first: imgaug's Sequential, SomeOf and OneOf are lists too.
    if adapter := adapter_for(augmentation):
        return adapter(augmentation, image, masks.astype(bool, copy=False))
    if isinstance(augmentation, list | tuple):
        for step in augmentation:
            image, masks = augment(step, image, masks)
        return image, masks
    _check_function(augmentation)
    result = augmentation(image, masks)
    shapes = [np.shape(part) for part in result] if isinstance(result, tuple | list) else type(result).__name__
    if shapes != [image.shape, masks.shape]:
        raise ValueError(
            f"An augmentation must return (image, masks) with the shapes that it was given, {image.shape} and "
            f"{masks.shape}, but returned {shapes}. Pad or resize back to that size."
        )
    return np.asarray(result[0]), np.asarray(result[1]).astype(bool, copy=False)


def augment_patches(augmentation: Any, image: np.ndarray, masks: Patches) -> tuple[np.ndarray, Patches]:
    """`augment`, with whole stacks made only for the steps that need them."""
    steps = list(augmentation) if type(augmentation) in (list, tuple) else [augmentation]
    while steps and type(steps[0]) in (Flip, ScaleJitter):
        image, masks = steps.pop(0).move(image, masks)
    if not steps:
        return image, masks
    image, stack = augment(steps, image, masks.dense())
    return image, Patches.from_dense(stack)
