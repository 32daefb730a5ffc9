"""imgaug augmenters and albumentations transforms, applied to an image [H, W, C] and its masks, bool [H, W, N].

Neither library is imported here: whoever holds one of their objects has imported it already.

A nearest-neighbour warp only copies pixels. So in place of N masks, one plane of pixel numbers is warped, and it then
says where each pixel came from. That is exact however the instances overlap.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np

from mrcnn.structures.boxes import extract_bboxes

# The libraries warp in float32, which holds whole numbers exactly up to this value.
MOST_PIXELS = 2**24

Pair = tuple[np.ndarray, np.ndarray]
Adapter = Callable[[Any, np.ndarray, np.ndarray], Pair]

# This is well under OpenCV's limit of channels. It also limits memory, as imgaug holds each plane as int32.
_PLANES_AT_ONCE = 32


def number_pixels(masks: np.ndarray) -> np.ndarray:
    """Return int32 [H, W]: the pixels that a mask in [H, W, N] covers, numbered by position from 1, and 0 elsewhere."""
    height, width = masks.shape[:2]
    return np.arange(1, height * width + 1, dtype=np.int32).reshape(height, width) * masks.any(2)


def follow_pixels(masks: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Move `masks` [H, W, N] by the warp that turned `number_pixels(masks)` into `warped` [h, w].

    Return bool [h, w, N].
    """
    targets = np.flatnonzero(warped > 0)
    sources = warped.ravel()[targets].astype(np.intp) - 1
    # Sorted by where they came from, the pixels of an instance's rows are one slice.
    order = np.argsort(sources)
    targets, sources = targets[order], sources[order]
    width, count = masks.shape[1:]
    planes = np.zeros((count, warped.size), bool)
    for index, (top, _, bottom, _) in enumerate(extract_bboxes(masks).tolist()):
        band = slice(*np.searchsorted(sources, [top * width, bottom * width]))
        covered = masks[top:bottom, :, index].ravel()[sources[band] - top * width]
        planes[index, targets[band][covered]] = True
    return planes.reshape(count, *warped.shape).transpose(1, 2, 0)


def adapter_for(augmentation: Any) -> Adapter | None:
    """Return the function that applies `augmentation`, or None if it belongs to neither library."""
    imgaug, albumentations = sys.modules.get("imgaug.augmenters"), sys.modules.get("albumentations")
    if imgaug and isinstance(augmentation, imgaug.Augmenter):
        return _apply_imgaug
    if albumentations and isinstance(augmentation, albumentations.BasicTransform | albumentations.BaseCompose):
        return _apply_albumentations
    return None


def _draw_seed() -> int:
    """Return a seed from the generator that the loader seeds, and seed OpenCV's generator, which both libraries use."""
    cv2.setRNGSeed(int(np.random.randint(2**31 - 1)))
    return int(np.random.randint(2**63 - 1, dtype=np.int64))


def _same_shape(image: np.ndarray, result: Any, fix: str) -> np.ndarray:
    # OpenCV drops a lone channel's axis.
    result = np.atleast_3d(np.asarray(result))
    if result.shape != image.shape:
        raise ValueError(
            f"The augmentation turned an image of shape {image.shape} into one of {result.shape}, but the network's "
            f"input has a fixed size and number of channels. {fix}"
        )
    return result


def _check_imgaug(step: Any, augmenters: Any) -> None:
    if isinstance(step, augmenters.pillike.Affine | augmenters.imgcorruptlike.ElasticTransform):
        raise ValueError(
            f"imgaug's {type(step).__module__.rpartition('.')[2]}.{type(step).__name__} moves the image and cannot "
            "move its masks. Use iaa.Affine or iaa.ElasticTransformation instead. RandAugment contains such a step."
        )
    if isinstance(step, augmenters.BlendAlphaSegMapClassIds | augmenters.BlendAlphaBoundingBoxes):
        raise ValueError(
            f"imgaug's {type(step).__name__} selects by class, and an augmentation is given no classes. "
            "Use a function (image, masks) -> (image, masks) to treat objects and background differently."
        )


def _imgaug_only_copies(step: Any, augmenters: Any) -> bool:
    """Return whether `step` is known to move a segmentation map's values without reading or mixing them."""
    if isinstance(step, augmenters.Lambda):
        return step.func_segmentation_maps is None
    methods = step._augment_batch_, step._augment_segmentation_maps
    return all(method.__module__.startswith("imgaug.") for method in methods)


@contextlib.contextmanager
def _imgaug_seeded(seed: int) -> Iterator[None]:
    """Seed imgaug's global generator, and leave it and NumPy's as they were."""
    library = sys.modules["imgaug.random"]
    # The first use in a process draws from NumPy's generator, which would shift the rest of that one example.
    numpy_state = np.random.get_state()
    generator = library.get_global_rng()
    np.random.set_state(numpy_state)
    state = generator.state
    library.seed(seed)
    try:
        yield
    finally:
        generator.state = state


def _apply_imgaug(augmenter: Any, image: np.ndarray, masks: np.ndarray) -> Pair:
    imgaug = sys.modules["imgaug"]
    augmenters = imgaug.augmenters
    steps = [augmenter, *augmenter.get_all_children(flat=True)]
    for step in steps:
        _check_imgaug(step, augmenters)
    seed, global_seed = _draw_seed(), _draw_seed()

    def is_active(values: Any, step: Any, parents: Any, default: bool) -> bool:
        # These two are the only photometric steps that erase a segmentation map.
        erases = isinstance(step, augmenters.TotalDropout | augmenters.Dropout2d)
        return default and not (erases and isinstance(values[0], imgaug.SegmentationMapsOnImage))

    def run(planes: np.ndarray) -> Pair:
        with _imgaug_seeded(global_seed):
            # A deterministic copy ignores the samples that imaug fetches ahead, which seeding would not replace.
            fixed = augmenter.to_deterministic()
            fixed.seed_(seed, deterministic_too=True)
            result, moved = fixed.augment(
                image=image.copy(),
                segmentation_maps=imgaug.SegmentationMapsOnImage(planes, image.shape),
                hooks=imgaug.HooksImages(activator=is_active),
            )
        result = _same_shape(image, result, "Pass keep_size=True, or wrap the steps in iaa.KeepSizeByResize.")
        # Pooling shrinks an image and not its map, so that the two can end at different sizes.
        return result, (moved if moved.arr.shape[:2] == image.shape[:2] else moved.resize(image.shape[:2])).arr

    count = masks.shape[2]
    packable = image[..., 0].size <= MOST_PIXELS and all(_imgaug_only_copies(step, augmenters) for step in steps)
    if packable or not count:
        result, numbers = run(number_pixels(masks))
        return result, follow_pixels(masks, numbers[..., 0])
    moved = np.empty_like(masks)
    states = random.getstate(), np.random.get_state()
    for start in range(0, count, _PLANES_AT_ONCE):
        # A user's own step may draw from the global generators, and must do the same to each group.
        random.setstate(states[0])
        np.random.set_state(states[1])
        group = np.s_[..., start : start + _PLANES_AT_ONCE]
        result, moved[group] = run(masks[group])
    return result, moved


def _albumentations_steps(transform: Any) -> Iterator[Any]:
    yield transform
    for child in getattr(transform, "transforms", ()):
        yield from _albumentations_steps(child)


def _check_albumentations(step: Any) -> None:
    name = type(step).__name__
    # Compose hands its processors down to its steps, so the outermost one with any is the one at fault.
    if getattr(step, "processors", None):
        raise ValueError(
            f"This albumentations {name} has bbox_params or keypoint_params, but an augmentation is given only an "
            "image and masks: boxes are measured from the masks afterwards. Remove those arguments."
        )
    if "BBox" in name and type(step).__module__.startswith("albumentations."):
        raise ValueError(
            f"albumentations' {name} needs boxes, but an augmentation is given only an image and masks. "
            "Use CropNonEmptyMaskIfExists, then Resize, to crop round an object."
        )
    for setting in ("fill_mask", "mask_drop_value"):
        if np.any(value := getattr(step, setting, None)):
            raise ValueError(
                f"albumentations' {name} has {setting}={value!r}, which would add the filled area to every "
                f"instance. Leave {setting} out, or set it to 0."
            )


def _albumentations_only_copies(step: Any, library: Any) -> bool:
    """Return whether `step` is known to move a mask's values unmixed, and to read only where they are 0."""
    if isinstance(step, library.ImageOnlyTransform):
        return True
    return (
        type(step).__module__.startswith("albumentations.")
        and type(step).__name__
        not in ("Lambda", "Morphological", "MaskDropout", "ConstrainedCoarseDropout", "Mosaic", "OverlayElements")
        and getattr(step, "mask_interpolation", None) in (None, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT)
        and getattr(step, "area_for_downscale", None) != "image_mask"
        and not getattr(step, "ignore_values", None)
    )


def _apply_albumentations(transform: Any, image: np.ndarray, masks: np.ndarray) -> Pair:
    library = sys.modules["albumentations"]
    steps = list(_albumentations_steps(transform))
    for step in steps:
        _check_albumentations(step)
    seed = _draw_seed()
    # Early versions draw from the global generators. set_random_seed would give every step the same numbers.
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(np.random.default_rng(seed), random.Random(seed))

    pixels = np.array(image, np.float32 if image.dtype.kind == "f" else image.dtype, order="C")
    packable = image[..., 0].size <= MOST_PIXELS and all(_albumentations_only_copies(step, library) for step in steps)
    packed = packable or not masks.shape[2]
    if packed:
        output = transform(image=pixels, mask=number_pixels(masks).astype(np.float32))
    else:
        # Steps that look for objects read `mask`.
        planes = np.array(masks.transpose(2, 0, 1), np.uint8, order="C")
        output = transform(image=pixels, mask=planes.max(0), masks=planes)

    height, width = image.shape[:2]
    result = _same_shape(image, output["image"], f"End the Compose with Resize({height}, {width}), and no ToTensor.")
    if image.dtype.kind == "f" and result.max() == 1 and image.max() > 2 and result.dtype.kind == "f":
        raise ValueError(
            f"albumentations clipped a float image with values up to {image.max():g} to 1, the top of its range for "
            "floats. Return uint8, or floats from 0 to 1, from load_image, or keep to geometric steps."
        )
    if packed:
        return result, follow_pixels(masks, output["mask"].reshape(height, width))
    return result, (np.asarray(output["masks"]) > 0).reshape(-1, height, width).transpose(1, 2, 0)
