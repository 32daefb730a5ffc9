"""The scale at which the network sees the images, chosen from the sizes of their objects. Lengths are in pixels."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mrcnn.config import SIZE_MULTIPLE, SIZE_NAMES, Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.regions import at_full_size
from mrcnn.loader import contract
from mrcnn.loader.placement import resizer_for, tile_side

# This is the long side if no object could be measured.
SIZE = 512
# The scale aims to give nine objects in ten a sqrt(area) of this or more.
_SMALL_OBJECT = 32
_MOST_ENLARGEMENT = 2
# An image that would be longer than _LONGEST is cut into tiles with a side of _TILE.
_LONGEST, _TILE = 1344, 1024
# A crop's side is _CROP_OVER_OBJECT times the 90th percentile of the objects' sides, and at least _SMALLEST_CROP.
_CROP_OVER_OBJECT, _SMALLEST_CROP = 1.5, 384
# An epoch of crops covers the images' area, up to this many crops.
_MOST_CROPS_IN_AN_EPOCH = 1000
_MEASURED_IMAGES, _MEASURED_OBJECTS = 200, 100


@dataclass(frozen=True)
class Sizes:
    """The sizes of some images and of their objects, in the images' own pixels.

    Attributes:
        images: [M, (height, width)].
        counts: [M], the number of objects in each image.
        roots, sides: for each image, its objects' sqrt(area) and the long sides of their boxes.
    """

    images: np.ndarray
    counts: np.ndarray
    roots: list[np.ndarray]
    sides: list[np.ndarray]


def measure(dataset: Dataset, config: Config) -> Sizes:
    """Measure an even sample of the images in `dataset`, and an even sample of each image's objects."""
    images, counts, roots, sides = [], [], [], []
    for image_id in range(0, dataset.num_images, math.ceil(dataset.num_images / _MEASURED_IMAGES) or 1):
        # Whatever is wrong with an image, the check of the data reports it next.
        with contextlib.suppress(Exception):
            shape = contract.read_image(dataset, config, image_id).shape
            masks, class_ids = contract.read_instances(dataset, config, image_id, shape)
            objects = np.flatnonzero(class_ids > 0)
            # The masks are drawn one at a time, since a large image's masks can take gigabytes together.
            drawn = (at_full_size(masks.select(np.array([x]))).pieces[0] for x in _spread(objects))
            if found := [(np.sqrt(piece.sum()), max(piece.shape)) for piece in drawn if piece.size]:
                images.append(shape[:2])
                counts.append(len(objects))
                roots.append(np.array(found)[:, 0])
                sides.append(np.array(found)[:, 1])
    return Sizes(np.array(images).reshape(-1, 2), np.array(counts), roots, sides)


def _spread(objects: np.ndarray) -> np.ndarray:
    return objects[:: math.ceil(len(objects) / _MEASURED_OBJECTS) or 1]


def sized_config(size: int | None) -> Config:
    config = Config()
    config.IMAGE_RESIZE_MODE = "fit"
    vars(config).update(_for_size(size or SIZE))
    return config


def _for_size(size: int) -> dict[str, object]:
    """Return the resizing and the anchors: matterport's 32 to 512 pixels from a size of 1024, and smaller below."""
    anchors = [min(size, 1024) // 32 * 2**level for level in range(5)]
    return {"IMAGE_MIN_DIM": size, "IMAGE_MAX_DIM": size, "RPN_ANCHOR_SCALES": anchors}


def is_scale_given(size: int | None, asked: Mapping[str, object]) -> bool:
    return size is not None or bool(asked.keys() & {*SIZE_NAMES})


def for_objects(sizes: Sizes) -> dict[str, object]:
    """Return the resizing, the training crop and the anchors that suit the objects."""
    if not len(sizes.images):
        return {}
    longs = sizes.images.max(1)

    def percentile(lengths: list[np.ndarray], units: np.ndarray, share: float) -> float:
        return float(np.percentile(np.concatenate([x / unit for x, unit in zip(lengths, units, strict=True)]), share))

    pixels, size = np.ones(len(longs)), _SMALL_OBJECT / percentile(sizes.roots, longs, 10)
    # A tile has to hold the large objects too.
    room = _TILE / 2 / percentile(sizes.sides, pixels, 98)
    # If that is enough, all images get one size, as an object in a photo grows with the picture.
    if size <= _LONGEST or room * np.median(longs) <= _LONGEST:
        size = _rounded_up(min(max(size, SIZE), _LONGEST, _MOST_ENLARGEMENT * np.median(longs)) - SIZE_MULTIPLE / 2)
        crop = max(_rounded_up(_CROP_OVER_OBJECT * size * percentile(sizes.sides, longs, 90)), _SMALLEST_CROP)
        return _for_size(size) | ({"TRAIN_CROP_DIM": crop} if crop < 0.7 * size else {})
    scale = float(f"{min(_SMALL_OBJECT / percentile(sizes.roots, pixels, 10), room, _MOST_ENLARGEMENT):.2g}")
    crop = max(_rounded_up(_CROP_OVER_OBJECT * scale * percentile(sizes.sides, pixels, 90)), _SMALLEST_CROP)
    return _for_size(SIZE) | {"IMAGE_SCALE": scale, "IMAGE_MAX_DIM": _TILE, "TRAIN_CROP_DIM": crop}


def most_in_a_tile(sizes: Sizes | None, config: Config) -> int | None:
    """Estimate the objects in the fullest tile, at twice their image's density. Without tiles, return None."""
    if not (sizes and len(sizes.images) and (side := tile_side(config))):
        return None
    return math.ceil(max(sizes.counts * np.minimum(2 * np.minimum(side / sizes.images, 1).prod(1), 1)))


def _rounded_up(length: float) -> int:
    return max(math.ceil(length / SIZE_MULTIPLE), 1) * SIZE_MULTIPLE


def describe_scale(config: Config) -> str:
    if config.IMAGE_SCALE:
        text = (
            f"images are resized by {config.IMAGE_SCALE:g}, and detected in tiles above {config.IMAGE_MAX_DIM} pixels"
        )
    else:
        text = f"images are resized to a long side of {config.IMAGE_MAX_DIM} pixels"
    crops = f" Training takes crops of {config.TRAIN_CROP_DIM}." if config.TRAIN_CROP_DIM else ""
    return f"To suit the objects, {text}.{crops} --size overrides this."


def images_in_an_epoch(count: int, sizes: Sizes | None, config: Config, least: int) -> int:
    """Return the multiple of `count` at which crops cover the images about once, or `least` if that is more."""
    resizer, crops = resizer_for(config), 1.0
    if config.TRAIN_CROP_DIM and sizes and len(sizes.images):
        crops = float(
            np.mean([np.prod(resizer.fitted_size(x)) / np.prod(resizer.training_size(x)) for x in sizes.images])
        )
    return max(count * max(round(min(crops, _MOST_CROPS_IN_AN_EPOCH / count)), 1), least)
