"""Augmentation of a resized image [H, W, C] together with its masks, bool [H, W, N].

Every augmentation draws from NumPy's or Python's global generator, which the loader seeds for each example.
"""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.loader.augmentation_libraries import Pair, adapter_for
from mrcnn.loader.point_tracing import follow_tracers, with_tracers
from mrcnn.structures.keypoints import keep_inside, move_points
from mrcnn.structures.patches import NOTHING, Patches, Placed

# A step returns the image, the masks, and the scale and the shift that it applied to (x, y).
Moved = tuple[np.ndarray, Patches, np.ndarray, np.ndarray]


class _BuiltIn:
    """An augmentation that moves each mask within its box. It can also be called as a function (image, masks)."""

    def apply(self, image: np.ndarray, masks: Patches) -> Moved:
        raise NotImplementedError

    def move(self, image: np.ndarray, masks: Patches) -> tuple[np.ndarray, Patches]:
        return self.apply(image, masks)[:2]

    def __call__(self, image: np.ndarray, masks: np.ndarray) -> Pair:
        image, moved = self.move(image, Patches.from_dense(masks))
        return image, moved.dense()


@dataclass(frozen=True)
class Flip(_BuiltIn):
    """Mirror left to right, and top to bottom, each with its own probability."""

    horizontal: float = 0.5
    vertical: float = 0.0

    def apply(self, image: np.ndarray, masks: Patches) -> Moved:
        down, across = (-1 if np.random.random() < chance else 1 for chance in (self.vertical, self.horizontal))
        if -1 in (down, across):
            masks = masks.take(np.arange(masks.size[0])[::down], np.arange(masks.size[1])[::across])
        scale = np.array([across, down])
        return image[::down, ::across], masks, scale, (scale < 0) * (np.array(masks.size[::-1]) - 1)


@dataclass(frozen=True)
class ScaleJitter(_BuiltIn):
    """Zoom by a factor from `smallest` to `largest`, at a random place, on a black canvas of the same size."""

    smallest: float = 0.75
    largest: float = 1.33

    def __post_init__(self) -> None:
        if not 0 < self.smallest <= self.largest:
            raise ValueError(f"ScaleJitter needs 0 < smallest <= largest, received {self.smallest}, {self.largest}.")

    def draw(self) -> float:
        return np.exp(np.random.uniform(np.log(self.smallest), np.log(self.largest)))

    def apply(self, image: np.ndarray, masks: Patches) -> Moved:
        scale = self.draw()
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
        masks = Patches.trimmed(masks.size, (warp_piece(*placed) for placed in masks.placed()))
        return np.dstack(planes), masks, np.full(2, scale), shift


@dataclass(frozen=True)
class Zoom(ScaleJitter):
    """A ScaleJitter that is part of resizing, and so keeps the detail of the original image.

    It works that way only as the first step in "fit" mode. Anywhere else it is a plain ScaleJitter.
    """


@dataclass(frozen=True)
class ColourJitter(_BuiltIn):
    """Multiply the brightness, the contrast and an RGB image's saturation, each by a random factor. Hues stay.

    The factors' logarithms are uniform within +-`light` for the first two, and within +-`saturation` for the third.
    """

    light: float = 0.3
    saturation: float = 0.5

    def apply(self, image: np.ndarray, masks: Patches) -> Moved:
        limits = np.array([self.light, self.light, self.saturation])
        brightness, contrast, saturation = np.exp(np.random.uniform(-limits, limits)).tolist()
        pixels = image.astype(np.float32)
        if image.shape[2] == 3:
            pixels = pixels @ np.float32(saturation * np.eye(3) + (1 - saturation) / 3)
        pixels = brightness * (contrast * pixels + (1 - contrast) * float(pixels.mean()))
        changed = np.rint(pixels).clip(0, 255).astype(np.uint8) if image.dtype == np.uint8 else pixels
        return changed, masks, np.ones(2), np.zeros(2)


# These steps work on Patches. A subclass is called as a function, since it may have changed that call.
BUILT_IN = (Flip, ScaleJitter, Zoom, ColourJitter)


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
    """Apply `augment` to Patches. The masks become a full [H, W, N] stack only for the steps that need one."""
    steps = list(augmentation) if type(augmentation) in (list, tuple) else [augmentation]
    while steps and type(steps[0]) in BUILT_IN:
        image, masks = steps.pop(0).move(image, masks)
    if not steps:
        return image, masks
    image, stack = augment(steps, image, masks.dense())
    return image, Patches.from_dense(stack)


def plain_steps(augmentation: Any) -> list[Any]:
    """Flatten nested lists of augmentations into one list of steps. imgaug's own lists stay whole."""
    if type(augmentation) in (list, tuple):
        return [step for part in augmentation for step in plain_steps(part)]
    return [] if augmentation is None else [augmentation]


def augment_with_points(
    augmentation: Any, image: np.ndarray, masks: Patches, points: np.ndarray, layout: KeypointLayout
) -> tuple[np.ndarray, Patches, np.ndarray]:
    """Apply `augment_patches`, and move the keypoints [N, K, 3] too. In a mirror image, left and right points swap."""
    for step in plain_steps(augmentation):
        mirrored = np.zeros(len(points), bool)
        if type(step) in BUILT_IN:
            image, masks, scale, shift = step.apply(image, masks)
            points, mirrored[:] = move_points(points, scale, shift), scale.prod() < 0
        elif _takes_keypoints(step):
            image, masks, points = _call_with_points(step, image, masks, points)
        elif points[..., 2].any():
            image, stack = augment(step, image, with_tracers(masks.dense(), points))
            before, masks = masks, Patches.from_dense(stack[..., : len(points)])
            if not stack[..., len(points)].any() and np.array_equal(before.boxes, masks.boxes):
                warnings.warn(
                    f"The augmentation {step!r} erased the small extra masks that carry keypoints through it, so they "
                    "count as unlabelled. Let it take and return them: f(image, masks, keypoints).",
                    stacklevel=2,
                )
            points, mirrored = follow_tracers(stack[..., len(points) :], points)
        else:
            image, masks = augment_patches(step, image, masks)
        if mirrored.any():
            points[mirrored] = points[mirrored][:, layout.mirror_order()]
        points = keep_inside(points, masks.size)
    return image, masks, points


def _takes_keypoints(step: Any) -> bool:
    try:
        return not adapter_for(step) and "keypoints" in inspect.signature(step).parameters
    except (TypeError, ValueError):  # `augment` raises the error that explains a bad step.
        return False


def _call_with_points(
    function: Any, image: np.ndarray, masks: Patches, points: np.ndarray
) -> tuple[np.ndarray, Patches, np.ndarray]:
    stack = masks.dense()
    result = function(image, stack, keypoints=points.copy())
    shapes = [np.shape(part) for part in result] if isinstance(result, tuple | list) else type(result).__name__
    if shapes != [image.shape, stack.shape, points.shape]:
        raise ValueError(
            "An augmentation that takes keypoints must return (image, masks, keypoints) with the shapes that it was "
            f"given, {image.shape}, {stack.shape} and {points.shape}, but returned {shapes}."
        )
    return np.asarray(result[0]), Patches.from_dense(np.asarray(result[1]).astype(bool)), np.asarray(result[2])
