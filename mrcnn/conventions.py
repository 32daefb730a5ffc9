"""Resizing, anchor and ROI rules that differ between matterport and torchvision."""

import dataclasses
import math
import numbers
import reprlib
from typing import Any


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The value of Config.CONVENTIONS. The defaults are matterport's.

    Attributes:
        pytorch_resizing: in "fit" mode, also shrink to IMAGE_MIN_DIM, round sizes down, repeat the edge when
            interpolating, and pad below and to the right, to a multiple of 32.
        padding_colour: the padding's RGB values from 0 to 255, or () for MEAN_PIXEL.
        continuous_boxes: boxes are normalised by the image's size, and a mask's cells tile its box. If False, they
            are normalised by size - 1, and a mask's first and last cells lie on the box's first and last pixels.
        whole_pixel_anchors: an anchor's corners are rounded, and the grid's step is image size // map size.
        proposals_per_level: PRE_NMS_LIMIT and suppression apply to each level, and proposals leave out the padding.
        floor_roi_level: an ROI's pyramid level is rounded down, not to the nearest.
        roi_samples: each cell of an ROI's crop is the mean of roi_samples x roi_samples samples. With 0, each cell is
            one sample, and the samples run from corner to corner of the box.
        head_batch_norm: the box head and the mask head have batch norm.
        max_log_growth: the limit of a delta's log(dh) and log(dw).
        antialiasing: in "fit" mode, a pixel of a shrunk image is the mean of the area that it covers. The scale is
            matterport's, and the image is padded as with `pytorch_resizing`.
        exact_pasting: with `continuous_boxes`, a mask is pasted at its box's exact place, and not at whole pixels.
    """

    pytorch_resizing: bool = False
    padding_colour: tuple[float, ...] = (0.0, 0.0, 0.0)
    continuous_boxes: bool = False
    whole_pixel_anchors: bool = False
    proposals_per_level: bool = False
    floor_roi_level: bool = False
    roi_samples: int = 0
    head_batch_norm: bool = True
    # This limit is far above any real growth, and still far from overflowing float32.
    max_log_growth: float = 20.0
    antialiasing: bool = False
    exact_pasting: bool = False

    def __post_init__(self) -> None:
        try:
            colour = tuple(map(float, self.padding_colour))
        except (TypeError, ValueError, OverflowError):
            colour = (math.nan,)
        flags = [field.name for field in dataclasses.fields(self) if field.type is bool]
        samples, growth = self.roi_samples, self.max_log_growth
        for name, sound, expected in [
            *((name, getattr(self, name) in (True, False), "True or False") for name in flags),
            ("antialiasing", not (self.pytorch_resizing and self.antialiasing), "False, or pytorch_resizing to False"),
            ("exact_pasting", self.continuous_boxes or not self.exact_pasting, "False, or continuous_boxes to True"),
            ("padding_colour", all(map(math.isfinite, colour)), "a number for each channel"),
            ("roi_samples", isinstance(samples, numbers.Integral) and samples >= 0, "a whole number, 0 or more"),
            ("max_log_growth", isinstance(growth, numbers.Real) and growth > 0, "a number above 0"),
        ]:
            if not sound:
                raise ValueError(f"CONVENTIONS has {name}={reprlib.repr(getattr(self, name))}. Set it to {expected}.")
        object.__setattr__(self, "padding_colour", colour)

    def to_stored(self) -> dict[str, object]:
        """Return the dict that a checkpoint holds."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        """List the fields. The two that refine another rule are left out while they are off."""
        fields = self.to_stored().items()
        shown = [
            f"{name}={value!r}" for name, value in fields if value or name not in ("antialiasing", "exact_pasting")
        ]
        return f"Conventions({', '.join(shown)})"

    def __str__(self) -> str:
        return next((repr(name) for name, known in NAMED.items() if known == self), repr(self))


MATTERPORT = Conventions()
TORCHVISION = Conventions(
    pytorch_resizing=True,
    padding_colour=(123.675, 116.28, 103.53),
    continuous_boxes=True,
    whole_pixel_anchors=True,
    proposals_per_level=True,
    floor_roi_level=True,
    roi_samples=2,
    head_batch_norm=False,
    max_log_growth=math.log(1000 / 16),
)
# New models use these. Nothing is rounded to whole pixels, and where two rules are equally accurate, the cheaper one is
# used.
SUBPIXEL = dataclasses.replace(
    TORCHVISION,
    pytorch_resizing=False,
    padding_colour=(),
    whole_pixel_anchors=False,
    proposals_per_level=False,
    roi_samples=1,
    antialiasing=True,
    exact_pasting=True,
)
NAMED = {"matterport": MATTERPORT, "torchvision": TORCHVISION, "subpixel": SUBPIXEL}


def as_conventions(value: Any) -> Conventions:
    """Return the Conventions for a Conventions object, a name, or the dict that a checkpoint holds."""
    if isinstance(value, Conventions):
        return value
    if isinstance(value, dict) and set(value) <= {field.name for field in dataclasses.fields(Conventions)}:
        return Conventions(**value)
    if isinstance(value, str) and value in NAMED:
        return NAMED[value]
    raise ValueError(
        f"Config.CONVENTIONS is {reprlib.repr(value)}. Set it to {' or '.join(map(repr, NAMED))}, or to a "
        "Conventions object. If it comes from a checkpoint, upgrade mask-rcnn."
    )


def conventions_of(config: Any) -> Conventions:
    return as_conventions(getattr(config, "CONVENTIONS", MATTERPORT))
