"""What a Dataset must give, checked where it enters the pipeline."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.annotated import draws_on_demand, has_keypoints
from mrcnn.datasets.dataset import (
    DatasetError,
    KeypointError,
    check_prepared,
    describe_image,
    read_keypoints,
)
from mrcnn.datasets.regions import Regions
from mrcnn.datasets.true_masks import gives_boxes
from mrcnn.io.pixels.levels import as_grey, bands, is_grey_with_alpha, looks_like_alpha, without_alpha
from mrcnn.io.pixels.scaling import is_scaled, marked_as_scaled, scale_intensity
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.keypoint_layout import check_keypoint_order
from mrcnn.structures.patches import Patches

_MASK_CONTRACT = "load_mask must return masks [height, width, N] and N class ids, one of each for every instance."
_POLYGON_FIX = (
    "If load_mask draws polygons, a vertex lies on or past the image's border. Pass the image's size, as in "
    "skimage.draw.polygon(ys, xs, shape=mask.shape[:2])."
)
_IMAGES_SEARCHED = 50


class MaskSizeError(DatasetError):
    """Masks are not of their image's size."""


class UnreadableImageError(OSError):
    """An image or its masks could not be read."""


def check_dataset(dataset: Any, config: Config, role: str) -> None:
    """Raise DatasetError for the faults that show before any image is loaded. `role` is "training" or "validation"."""
    check_prepared(dataset, role)
    if config.NUM_KEYPOINTS:
        _check_keypoint_layout(dataset, config, role)
    if dataset.num_classes > config.NUM_CLASSES:
        # An image that uses the class makes a clearer message than the counts alone.
        for image_id in dataset.image_ids[:_IMAGES_SEARCHED]:
            with contextlib.suppress(OSError):
                _check_class_ids(np.ravel(dataset.load_mask(image_id)[1]), dataset, config, image_id)
        raise DatasetError(
            f"The {role} set has {dataset.num_classes} classes with the background, but NUM_CLASSES is "
            f"{config.NUM_CLASSES}. Set NUM_CLASSES = {dataset.num_classes}."
        )


def _check_keypoint_layout(dataset: Any, config: Config, role: str) -> None:
    if not has_keypoints(dataset):
        raise DatasetError(
            f"NUM_KEYPOINTS is {config.NUM_KEYPOINTS}, but the {role} set has no keypoints. Write its load_keypoints, "
            "load a file that has them, such as COCO's person_keypoints_train2017.json, or set NUM_KEYPOINTS = 0."
        )
    if not (own := getattr(dataset, "keypoint_layout", None)):
        return
    if own.count != config.NUM_KEYPOINTS:
        raise DatasetError(
            f"The {role} set has {own.count} keypoints, but NUM_KEYPOINTS is {config.NUM_KEYPOINTS}. Set it to that."
        )
    check_keypoint_order(own.names, config.KEYPOINT_NAMES)


def conform_image(image: Any, config: Config, name: str) -> np.ndarray:
    """Return `image` as [H, W, IMAGE_CHANNEL_COUNT]: in uint8 with INTENSITY_SCALING, and otherwise at its depth."""
    pixels, scaling = _with_model_channels(image, config, name), scaling_of(config)
    if scaling is None:
        if message := depth_warning(pixels, config):
            warnings.warn(message, stacklevel=2)
        return pixels
    if is_scaled(image, scaling):
        return pixels
    if pixels.dtype.kind == "f" and not any(np.isfinite(pixels[rows]).any() for rows in bands(pixels)):
        raise DatasetError(f"Found only NaN or infinite pixels in {name}. Check how it was made, or leave it out.")
    return scale_intensity(pixels, scaling)


def scaled_once(image: np.ndarray, config: Config, name: str) -> np.ndarray:
    """Return `image` after INTENSITY_SCALING, marked so that `conform_image` does not scale it or its tiles again."""
    scaling = scaling_of(config)
    if scaling is None or is_scaled(image, scaling):
        return image
    return marked_as_scaled(conform_image(image, config, name), scaling)


def _with_model_channels(image: Any, config: Config, name: str) -> np.ndarray:
    """Return `image` with the model's number of channels. Grey and RGB are converted, and alpha is dropped."""
    pixels, wanted = np.asarray(image), config.IMAGE_CHANNEL_COUNT
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise DatasetError(
            f"Expected {name} as an array [height, width, channels], received {type(image).__name__} of shape "
            f"{pixels.shape}. Read the file first, and check that the read succeeded."
        )
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    channels = pixels.shape[2]
    if wanted in (1, 3) and (channels == 4 or is_grey_with_alpha(pixels)):
        if not looks_like_alpha(pixels[..., -1]):
            warnings.warn(
                f"An image has 4 channels and the model takes {wanted}, so the fourth is dropped as alpha, though it "
                "does not look like that. If it holds data, train a model with IMAGE_CHANNEL_COUNT = 4.",
                stacklevel=1,
            )
        pixels, channels = without_alpha(pixels), channels - 1
    if (channels, wanted) == (1, 3):
        pixels = pixels.repeat(3, 2)
    elif (channels, wanted) == (3, 1):
        pixels = as_grey(pixels)
    elif channels != wanted:
        raise DatasetError(
            f"Expected {name} to have IMAGE_CHANNEL_COUNT = {wanted} channels on its last axis, received shape "
            f"{pixels.shape}. Change the setting, or load the image (Dataset.load_image) with that many."
        )
    return pixels


def depth_warning(pixels: np.ndarray, config: Config) -> str | None:
    """Return a warning if a 16-bit image reaches a model for 8 bits unscaled, and otherwise None."""
    is_for_8_bits = config.INTENSITY_SCALING is None and np.max(config.MEAN_PIXEL) <= 255
    if is_for_8_bits and not config.TRAINED_UNSCALED and pixels.dtype.itemsize > 1 and pixels.max() > 1000:
        return (
            "An image has values far above 255, as 16-bit images do, while MEAN_PIXEL is for 8 bits. They are used "
            "as they are. Set INTENSITY_SCALING to bring them to 0-255: 'bit_depth' for a model that was trained on "
            "8-bit images, or 'percentiles' to train one."
        )
    return None


def range_warning(pixels: np.ndarray, config: Config) -> str | None:
    """Return a warning if a float image is not on the scale of MEAN_PIXEL, and otherwise None."""
    if pixels.dtype.kind != "f" or config.INTENSITY_SCALING is not None or np.min(config.MEAN_PIXEL) <= 1:
        return None
    if pixels.min() < -1:
        return (
            "An image has negative values, as mold_image leaves them. The model subtracts the mean itself: "
            "pass the image as it was loaded, or use detect_molded()."
        )
    if 0 < pixels.max() <= 1:
        return (
            "A float image has no value above 1, but values from 0 to 255 are expected, so it looks black to the "
            "model. Multiply it by 255, or set INTENSITY_SCALING = 'bit_depth'."
        )
    return None


def check_finite(image: Any, name: str) -> None:
    """Raise DatasetError for NaN or infinite pixels. The network may hide them, since some kernels turn NaN into 0."""
    if (pixels := np.asarray(image)).dtype.kind == "f" and not np.isfinite(pixels).all():
        raise DatasetError(f"Found NaN or infinite pixels in {name}. Replace them, as np.nan_to_num does.")


def read_image(dataset: Any, config: Config, image_id: int) -> np.ndarray:
    name = describe_image(dataset, image_id)
    try:
        image = dataset.load_image(image_id)
    except Exception as error:  # image libraries report a bad file with every kind of exception
        raise UnreadableImageError(f"Cannot read {name}: {type(error).__name__}: {error}") from error
    if image is None:
        raise UnreadableImageError(f"Cannot read {name}: load_image returned None. Check the path.")
    if message := range_warning(pixels := conform_image(image, config, name), config):
        warnings.warn(message, stacklevel=1)
    return pixels


@contextlib.contextmanager
def reading_masks(dataset: Any, image_id: int) -> Iterator[None]:
    """Add the image's name to the errors that are raised while its masks are read or drawn."""
    try:
        yield
    except OSError as error:
        name = describe_image(dataset, image_id)
        raise UnreadableImageError(f"Cannot read the masks of {name}: {type(error).__name__}: {error}") from error
    except IndexError as error:
        if "out of bounds for axis" in str(error):
            error.args = (f"{error}, in the masks of {describe_image(dataset, image_id)}. {_POLYGON_FIX}",)
        raise


def read_instances(
    dataset: Any, config: Config, image_id: int, image_shape: tuple[int, ...]
) -> tuple[Patches | Regions, np.ndarray]:
    """Return N masks and class ids int32 [N] for an image of `image_shape`.

    Regions may read files when they are drawn, so draw them inside `reading_masks`.
    """
    with reading_masks(dataset, image_id):
        if draws_on_demand(dataset):
            regions, class_ids = dataset.load_regions(image_id)
            _check_class_ids(class_ids, dataset, config, image_id)
            return regions, class_ids
        if gives_boxes(dataset):
            return _read_boxes(dataset, config, image_id, image_shape)
        result = dataset.load_mask(image_id)
    masks, class_ids = _checked_masks(result, dataset, config, image_id, image_shape)
    return Patches.from_dense(masks), class_ids


def _read_boxes(
    dataset: Any, config: Config, image_id: int, image_shape: tuple[int, ...]
) -> tuple[Patches, np.ndarray]:
    boxes, class_ids = map(np.asarray, dataset.load_boxes(image_id))
    if (boxes.size or class_ids.size) and (boxes.shape != (*class_ids.shape, 4) or not class_ids.all()):
        raise DatasetError(
            f"For {describe_image(dataset, image_id)}, load_boxes returned boxes of shape {boxes.shape} and the class "
            f"ids {class_ids}. It must return [N, (y1, x1, y2, x2)] and N ids from 1."
        )
    _check_class_ids(class_ids, dataset, config, image_id)
    return Patches.from_boxes(image_shape, boxes.reshape(-1, 4)), class_ids.astype(np.int32)


def read_points(dataset: Any, image_id: int, instances: int, count: int | None) -> np.ndarray:
    """Call `read_keypoints`, and raise its errors as the loader's own."""
    try:
        with reading_masks(dataset, image_id):
            return read_keypoints(dataset, image_id, instances, count)
    except KeypointError as error:
        raise DatasetError(str(error)) from error


def read_labels(dataset: Any, image_id: int, instances: int, name: str, blank: np.ndarray) -> np.ndarray:
    """Return a custom head's labels from `load_<name>`: a row for each instance, shaped and typed as `blank`."""
    if not hasattr(dataset, f"load_{name}"):
        raise DatasetError(
            f"A head of the model learns from the labels {name!r}, but the dataset has no method load_{name}. "
            f"Write load_{name}(self, image_id), with a row for each instance that load_mask gives."
        )
    with reading_masks(dataset, image_id):
        rows = np.asarray(getattr(dataset, f"load_{name}")(image_id))
    shape = (instances, *blank.shape)
    if not (instances or rows.size):
        return np.zeros(shape, blank.dtype)
    if rows.shape != shape or not np.can_cast(rows.dtype, blank.dtype, "same_kind"):
        raise DatasetError(
            f"For {describe_image(dataset, image_id)}, load_{name} returned {rows.dtype} of shape {rows.shape}. The "
            f"head expects {blank.dtype} of shape {shape}: a row for each instance that load_mask gives, in its order."
        )
    return rows.astype(blank.dtype)


def _checked_masks(
    result: Any, dataset: Any, config: Config, image_id: int, image_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    name = describe_image(dataset, image_id)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DatasetError(f"load_mask returned {type(result).__name__} for {name}, not a pair. {_MASK_CONTRACT}")
    masks, class_ids = np.asarray(result[0]), np.asarray(result[1])
    if not masks.size and not class_ids.size:
        return np.zeros((*image_shape[:2], 0), bool), np.zeros(0, np.int32)
    if masks.ndim != 3 or class_ids.shape != masks.shape[2:]:
        raise DatasetError(
            f"For {name}, load_mask returned masks of shape {masks.shape} and class ids of shape {class_ids.shape}. "
            + _MASK_CONTRACT
        )
    if masks.shape[:2] != image_shape[:2]:
        fix = "Make the masks at the image's size."
        if masks.shape[:2] == image_shape[1::-1]:
            fix = (
                "Height and width are swapped, as EXIF rotation does: Dataset.load_image turns a photo upright, "
                "so make the masks for the upright photo, or override load_image to read it as it was labelled."
            )
        raise MaskSizeError(f"The masks of {name} have shape {masks.shape}, but the image has {image_shape}. {fix}")
    _check_class_ids(class_ids, dataset, config, image_id)
    if any(masks[:, :, index].any() for index in np.flatnonzero(class_ids == 0)):
        raise DatasetError(
            f"For {name}, load_mask returned an instance with class id 0, which is the background. "
            "Number the classes from 1, and leave the background out."
        )
    return masks.astype(bool, copy=False), class_ids.astype(np.int32)


def _check_class_ids(class_ids: np.ndarray, dataset: Any, config: Config, image_id: int) -> None:
    name = describe_image(dataset, image_id)
    if class_ids.dtype.kind not in "buif" or not np.all(class_ids == class_ids.astype(np.int64)):
        raise DatasetError(f"For {name}, load_mask returned the class ids {class_ids}. They must be whole numbers.")
    largest = int(np.abs(class_ids.astype(np.int64)).max(initial=0))
    if largest >= config.NUM_CLASSES:
        fix = (
            f"NUM_CLASSES counts the background too: set it to {dataset.num_classes}."
            if largest < dataset.num_classes
            else "Return ids from dataset.map_source_class_id(), and count the background in NUM_CLASSES."
        )
        raise DatasetError(f"{name} has class id {largest}, but NUM_CLASSES is {config.NUM_CLASSES}. {fix}")


def active_classes(dataset: Any, config: Config, image_id: int) -> np.ndarray:
    """Return int32 [classes], with 1 for each class that the image's source labels."""
    source = dataset.image_info[image_id]["source"]
    if source not in dataset.source_class_ids:
        raise DatasetError(
            f"{describe_image(dataset, image_id)} has the source {source!r}, but the classes' sources are "
            f"{[name for name in dataset.source_class_ids if name]}. Give add_image() and add_class() the same source."
        )
    active = np.zeros(max(dataset.num_classes, config.NUM_CLASSES), np.int32)
    active[dataset.source_class_ids[source]] = 1
    return active
