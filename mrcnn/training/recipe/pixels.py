"""The number of channels and the intensity scaling, chosen from a sample of the images."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from mrcnn.config import Config, default_mean_pixel
from mrcnn.datasets.annotated import draws_on_demand
from mrcnn.datasets.dataset import Dataset
from mrcnn.io.pixels.levels import (
    OVERSHOOT,
    as_grey,
    is_grey_with_alpha,
    looks_like_alpha,
    solid_extremes,
    without_alpha,
)
from mrcnn.io.pixels.scaling import DISTINCT_EDGES, percentile_range, scaled_together, statistics_of
from mrcnn.io.pixels.settings import PERCENTILES, IntensityScaling, UsualImage, as_scaling, scaling_of
from mrcnn.io.stacks import describe_stack

_SAMPLED_IMAGES = 32
_GREY_OR_RGB = (1, 3)
# A frame is blank only if its edges are weaker than this share of those of the faintest tenth of the training images.
_EDGE_MARGIN = 0.75


class _Sample(NamedTuple):
    """What one image showed. `least` and `greatest` leave out hot and dead pixels."""

    image_id: int
    dtype: np.dtype
    channels: int  # without alpha
    is_stack: bool  # whether its file holds measured channels and not colours
    least: float
    greatest: float


def for_pixels(
    dataset: Dataset, asked: Mapping[str, object], inherited: Mapping[str, object] | None = None
) -> dict[str, object]:
    """Choose INTENSITY_SCALING and IMAGE_CHANNEL_COUNT for `dataset`, and MEAN_PIXEL if the channels change.

    What was `asked` for comes back as it is. `inherited` has the settings of the weights that training starts from.

    Raises:
        ValueError: the files do not say what their pages are, or the weights cannot take so many channels.
    """
    inherited = inherited or {}
    _refuse_guessed_pages(dataset, asked.get("IMAGE_CHANNEL_COUNT"))
    samples, known = _sample(dataset), inherited.get("IMAGE_CHANNEL_COUNT", Config.IMAGE_CHANNEL_COUNT)
    channels = asked["IMAGE_CHANNEL_COUNT"] if "IMAGE_CHANNEL_COUNT" in asked else _channel_count(samples, known)
    settings: dict[str, object] = {"IMAGE_CHANNEL_COUNT": channels}
    if channels != known and "MEAN_PIXEL" in inherited and isinstance(channels, int) and channels > 0:
        settings["MEAN_PIXEL"] = default_mean_pixel(channels)
    mean = {**inherited, **settings, **asked}.get("MEAN_PIXEL", Config.MEAN_PIXEL)
    if "INTENSITY_SCALING" in asked or _is_for_raw_values(mean, "MEAN_PIXEL" in asked, samples):
        settings["INTENSITY_SCALING"] = None
    else:
        scaling = _scaling(samples, inherited.get("INTENSITY_SCALING"), channels == known)
        if isinstance(scaling, Mapping) and isinstance(channels, int):
            scaling = {**scaling, "keep_blank": _usual_images(dataset, samples, scaling, channels) or True}
        settings["INTENSITY_SCALING"] = scaling
    return {name: asked.get(name, value) for name, value in settings.items()}


def _refuse_guessed_pages(dataset: Dataset, asked_channels: object) -> None:
    """Three pages are taken for RGB. Any other number might as well be Z or T, and would train a useless model."""
    guessed = [problem.file for problem in getattr(dataset, "problems", ()) if problem.kind == "unknown_axes"]
    for file in guessed[:: math.ceil(len(guessed) / _SAMPLED_IMAGES) or 1]:
        if (stack := describe_stack(file)) and stack.channels not in (3, asked_channels):
            raise ValueError(
                f"{file} has {stack.channels} pages, and does not say what they are. Pass --stack channels if they are "
                'the channels of one image, or --stack images if they are Z or T planes; in Python, stack="channels".'
            )


def _sample(dataset: Dataset) -> list[_Sample]:
    """Look at an even sample of the images in `dataset`."""
    samples, count = [], len(dataset.image_info)
    for image_id in range(0, count, math.ceil(count / _SAMPLED_IMAGES) or 1):
        # Whatever is wrong with an image, the check of the data reports it next.
        with contextlib.suppress(Exception):
            is_stack = _has_measured_channels(dataset.image_info[image_id].get("path"))
            pixels = _measured_pixels(dataset, image_id, is_stack)
            if np.isfinite(pixels).any():
                samples.append(_Sample(image_id, pixels.dtype, pixels.shape[2], is_stack, *solid_extremes(pixels)))
    return samples


def _measured_pixels(dataset: Dataset, image_id: int, is_stack: bool) -> np.ndarray:
    """Return the image as [H, W, C], without alpha."""
    pixels = np.atleast_3d(dataset.load_image(image_id))
    has_alpha = is_grey_with_alpha(pixels) or (pixels.shape[2] == 4 and looks_like_alpha(pixels[..., 3]))
    return without_alpha(pixels) if has_alpha and not is_stack else pixels


def _usual_images(
    dataset: Dataset, samples: list[_Sample], setting: Mapping[str, object], channels: int
) -> list[dict[str, float]]:
    """Measure the sampled images that have objects, for "keep_blank". The list is empty if there are none."""
    scaling, measured = cast(IntensityScaling, as_scaling({**setting, "keep_blank": False}, channels)), []
    for sample in samples:
        with contextlib.suppress(Exception):  # The check of the data reports what is wrong with this image.
            if not _has_objects(dataset, sample.image_id):
                continue
            pixels = _measured_pixels(dataset, sample.image_id, sample.is_stack)
            if {channels, sample.channels} == set(_GREY_OR_RGB):
                pixels = as_grey(pixels) if channels == 1 else pixels.repeat(3, 2)
            if pixels.shape[2] == channels:
                measured.append([_measure(plane, scaling) for plane in scaled_together(pixels, scaling)])
    return [_summary(planes)._asdict() for planes in zip(*measured, strict=True)]


def _has_objects(dataset: Dataset, image_id: int) -> bool:
    if draws_on_demand(dataset):
        return bool(len(dataset.image_info[image_id]["class_ids"]))
    return bool(np.size(dataset.load_mask(image_id)[1]))


def _measure(plane: np.ndarray, scaling: IntensityScaling) -> UsualImage:
    (black, white), own = percentile_range(plane, scaling.percentiles), statistics_of(plane, scaling.percentiles)
    return UsualImage(own.median - black, white - own.median, own.edge / own.grain if own.grain else math.inf)


def _summary(planes: Sequence[UsualImage]) -> UsualImage:
    # A stain may be absent from most images, so only the images that have it give its scale.
    shown = [plane for plane in planes if plane.edges > DISTINCT_EDGES] or planes
    below, above, _ = sorted(shown, key=lambda plane: plane.below + plane.above)[(len(shown) - 1) // 2]
    faint = sorted(plane.edges for plane in planes)[len(planes) // 10]
    # A channel that is constant in every image has no scale, so any scale will do.
    numbers = max(below, 0), above if below + above > 0 else 1, min(_EDGE_MARGIN * faint, DISTINCT_EDGES)
    return UsualImage(*(float(f"{number:.3g}") for number in numbers))


def _has_measured_channels(path: object) -> bool:
    # The path of someone's own Dataset may be anything, such as a key in a database.
    with contextlib.suppress(OSError):
        stack = describe_stack(str(path)) if str(path).lower().endswith((".tif", ".tiff")) else None
        return stack is not None and stack.channels > 1 and not stack.colour
    return False


def _channel_count(samples: list[_Sample], known: object) -> object:
    """Return most images' channel count. `known` is the starting weights', whose first layer adapts only from RGB."""
    counts = Counter(3 if sample.channels in _GREY_OR_RGB else sample.channels for sample in samples)
    if not counts or ((found := counts.most_common(1)[0][0]) == 3 and known in _GREY_OR_RGB):
        return known
    if known not in (3, found):
        raise ValueError(
            f"The images have {found} channels, and the starting weights were trained on {known}. "
            f"Start from weights for RGB, as the default ones are, or for {found} channels."
        )
    return found


def _is_8_bit(samples: list[_Sample]) -> bool:
    """Tell whether the values run to 255, in any dtype but uint16, where they are more likely a camera's dim frames."""
    deep = [sample for sample in samples if sample.dtype.itemsize > 1]
    if 2 * len(deep) <= len(samples):
        return True
    in_range = all(sample.dtype != np.uint16 and sample.least >= -OVERSHOOT * sample.greatest for sample in deep)
    return in_range and 128 <= max(sample.greatest for sample in deep) <= 255 * (1 + OVERSHOOT)


def _is_for_raw_values(mean: object, is_asked: bool, samples: list[_Sample]) -> bool:
    """Tell whether MEAN_PIXEL was measured on unscaled deep images, so that scaling them would make it wrong."""
    with contextlib.suppress(TypeError, ValueError):  # `validate` reports a MEAN_PIXEL that is no numbers.
        return bool(np.asarray(mean, float).max() > 255) or (is_asked and not _is_8_bit(samples))
    return False


def _scaling(samples: list[_Sample], inherited: object, same_channels: bool) -> object:
    is_8_bit, by_percentiles = _is_8_bit(samples), inherited == "percentiles" or isinstance(inherited, Mapping)
    # The starting weights keep their scaling. But a fixed range suits only deep images with the same channels.
    if inherited not in (None, "bit_depth") and same_channels and (by_percentiles or not is_8_bit):
        return {"percentiles": list(PERCENTILES)} if inherited == "percentiles" else inherited
    if is_8_bit:
        return "bit_depth"
    # Stains differ in brightness, whereas colours have to keep their balance.
    if any(sample.is_stack or sample.channels not in _GREY_OR_RGB for sample in samples):
        return {"percentiles": list(PERCENTILES), "per_channel": True}
    return {"percentiles": list(PERCENTILES)}


def describe_pixels(config: Config) -> str:
    channels, scaling = config.IMAGE_CHANNEL_COUNT, scaling_of(config)
    taken = "as grey" if channels == 1 else f"in {channels} channels"
    # The measured values of "keep_blank" are too long to print.
    value = "" if scaling and scaling.usual else f"={config.INTENSITY_SCALING!r}"
    return f"Images are taken {taken}, {_in_words(scaling)} (INTENSITY_SCALING{value})."


def _in_words(scaling: IntensityScaling | None) -> str:
    if scaling is None:
        return "with their values as they are"
    if scaling.method == "percentiles":
        low, high = scaling.percentiles
        each = "channel" if scaling.per_channel else "image"
        unless = ", unless it is blank" if scaling.keep_blank else ""
        return f"and each {each} is scaled between its percentiles {low:g} and {high:g}{unless}"
    if scaling.method == "range":
        return "and scaled from a fixed range"
    return "and any of more than 8 bits are brought to 8"
