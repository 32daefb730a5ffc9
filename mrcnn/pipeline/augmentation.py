"""Augmentation of a resized image [H, W, C] together with its masks, bool [H, W, N].

Every augmentation draws from NumPy's or Python's global generator, which the loader seeds for each example.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mrcnn.pipeline.augmentation_libraries import Pair, adapter_for


@dataclass(frozen=True)
class Flip:
    """Mirror left to right, and top to bottom, each with its own probability."""

    horizontal: float = 0.5
    vertical: float = 0.0

    def __call__(self, image: np.ndarray, masks: np.ndarray) -> Pair:
        down, across = (-1 if np.random.random() < chance else 1 for chance in (self.vertical, self.horizontal))
        return image[::down, ::across], masks[::down, ::across]


@dataclass(frozen=True)
class ScaleJitter:
    """Zoom by a factor from `smallest` to `largest`, at a random place, on a black canvas of the same size."""

    smallest: float = 0.75
    largest: float = 1.33

    def __post_init__(self) -> None:
        if not 0 < self.smallest <= self.largest:
            raise ValueError(f"ScaleJitter needs 0 < smallest <= largest, received {self.smallest}, {self.largest}.")

    def __call__(self, image: np.ndarray, masks: np.ndarray) -> Pair:
        scale = np.exp(np.random.uniform(np.log(self.smallest), np.log(self.largest)))
        size = np.array(image.shape[1::-1])
        # The second term keeps pixel centres, not corners, in step.
        left, top = np.random.random(2) * size * (1 - scale) + (scale - 1) / 2
        matrix = np.array([[scale, 0, left], [0, scale, top]])

        def warp(stack: np.ndarray) -> np.ndarray:
            planes = np.empty((stack.shape[2], *stack.shape[:2]), stack.dtype)
            for index in range(len(planes)):
                planes[index] = cv2.warpAffine(np.ascontiguousarray(stack[..., index]), matrix, size.tolist())
            return planes.transpose(1, 2, 0)

        pixels = image if image.dtype == np.uint8 else image.astype(np.float32)
        # Interpolating zeros and ones in uint8 rounds them, which is a threshold at one half.
        return warp(pixels), warp(masks.view(np.uint8)).view(bool)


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
