"""Parsing the setting INTENSITY_SCALING, which `mrcnn.io.pixels.scaling` and the exported graph apply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mrcnn.config import Config
from mrcnn.setting import brief, is_of_type

PERCENTILES = (0.1, 99.9)
_FORMS = (
    'None, "bit_depth", "type", "percentiles", a dict such as {"percentiles": [1, 99], "per_channel": True}, '
    "or a fixed range [black, white], which may be one for each channel"
)


class UsualImage(NamedTuple):
    """What the training images, or one of their channels, looked like.

    Attributes:
        below, above: how far black and white lay from the median in a typical image, in its own units.
        edges: an image is blank if the ratio of its strongest edges to its grain is no more than this.
    """

    below: float
    above: float
    edges: float


@dataclass(frozen=True)
class IntensityScaling:
    """How the pixel values that stand for black and white are found.

    Attributes:
        percentiles: the percentiles of each image that become black and white, from 0 to 100.
        per_channel: whether each channel has percentiles of its own.
        ranges: one fixed (black, white) for all channels, or a pair for each channel.
        keep_blank: whether a frame that holds only noise keeps its low contrast, whatever its percentiles are.
        usual: what `keep_blank` compares with, for the whole image or for each channel. It is empty if not measured.
    """

    method: Literal["bit_depth", "type", "percentiles", "range"]
    percentiles: tuple[float, float] = PERCENTILES
    per_channel: bool = False
    ranges: tuple[tuple[float, float], ...] = ()
    keep_blank: bool = False
    usual: tuple[UsualImage, ...] = ()

    @property
    def keeps_uint8(self) -> bool:
        return self.method in ("bit_depth", "type")


def scaling_of(config: Config) -> IntensityScaling | None:
    return as_scaling(config.INTENSITY_SCALING, config.IMAGE_CHANNEL_COUNT)


def as_scaling(value: object, channels: int) -> IntensityScaling | None:
    """Read a value of INTENSITY_SCALING for images with this many `channels`. A wrong value raises a ValueError."""

    def refusal(expected: str) -> ValueError:
        return ValueError(f"Config.INTENSITY_SCALING is {brief(value)}. Set it to {expected}.")

    if value is None:
        return None
    if isinstance(value, str):
        for method in ("bit_depth", "type", "percentiles"):
            if value == method:
                return IntensityScaling(method)
        raise refusal(_FORMS)
    if isinstance(value, Mapping):
        per_channel = value.get("per_channel", False)
        if set(value) - {"per_channel", "keep_blank"} != {"percentiles"} or not isinstance(per_channel, bool):
            raise refusal(_FORMS)
        pairs = _rising_pairs(value["percentiles"])
        if len(pairs) != 1 or pairs[0][0] < 0 or pairs[0][1] > 100:
            raise refusal("a dict with two percentiles from 0 to 100, the lower first")
        keep_blank, planes = value.get("keep_blank", False), channels if per_channel else 1
        if not isinstance(keep_blank, bool) and len(_usual_images(keep_blank)) != planes:
            raise refusal(f'a dict whose "keep_blank" is True, False, or a list of {planes} as `mrcnn train` writes it')
        usual = _usual_images(keep_blank)
        return IntensityScaling("percentiles", pairs[0], per_channel, keep_blank=bool(keep_blank), usual=usual)
    if len(ranges := _rising_pairs(value)) not in (1, channels):
        raise refusal(f"a range [black, white] with black below white, or one for each of the {channels} channels")
    return IntensityScaling("range", ranges=ranges)


def _usual_images(value: object) -> tuple[UsualImage, ...]:
    """Parse a list of dicts that have UsualImage's fields. Any other value gives an empty tuple."""
    if not isinstance(value, list | tuple):
        return ()
    try:
        images = tuple(UsualImage(**{name: float(number) for name, number in each.items()}) for each in value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return ()
    return images if all(min(x) >= 0 and x.below + x.above > 0 and math.isfinite(sum(x)) for x in images) else ()


def _rising_pairs(value: object) -> tuple[tuple[float, float], ...]:
    """Parse one rising pair of numbers, or a list of such pairs. Any other value gives an empty tuple."""
    if not is_of_type(value, np.ndarray):
        return ()
    try:
        pairs = tuple((float(low), float(high)) for low, high in np.atleast_2d(np.asarray(value, float)))
    except (TypeError, ValueError, OverflowError):
        return ()
    return pairs if all(0 < high - low < math.inf for low, high in pairs) else ()
