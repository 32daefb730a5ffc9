"""Telling the user that a limit on detections or proposals may have left objects out."""

import warnings

from mrcnn.config import Config
from mrcnn.inference.counting import LIMITS, Rules


class InstanceLimitWarning(UserWarning):
    """A limit such as DETECTION_MAX_INSTANCES was reached, so an image may hold more objects."""


def describe_limits(config: Config, rules: Rules | None) -> str:
    """Name the limits that can cap an image, with their values."""
    held = [name for name in LIMITS if name not in rules.free] if rules else []
    # Without rules, only the slots are watched. If every limit is free, the slots still cap an untrained network.
    return " or ".join(f"{name} ({getattr(config, name)})" for name in held or ["DETECTION_MAX_INSTANCES"])


def warn_of_limits(config: Config, rules: Rules | None, *, tiled: bool, stacklevel: int) -> None:
    """Warn that an image was capped. `stacklevel` counts from the caller."""
    place, fix = ("A tile", "Raise it, or use smaller tiles") if tiled else ("An image", "Raise it, or use tiles")
    message = f"{place} reached {describe_limits(config, rules)}, so objects may be missing. {fix}."
    warnings.warn(message, InstanceLimitWarning, stacklevel=stacklevel + 1)
