"""Telling callers that a limit on detections or proposals cut a list of detections short."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar


class InstanceLimitWarning(UserWarning):
    """A limit such as DETECTION_MAX_INSTANCES was reached, so an image may hold more objects."""


# Each thread has its own, which `warnings.catch_warnings` cannot offer.
_recording: ContextVar[tuple[list[bool], bool] | None] = ContextVar("recording", default=None)


@contextlib.contextmanager
def recording_capped(*, warn: bool = True) -> Iterator[list[bool]]:
    """Yield a list that gets, for each image that this thread's `detect` returns, whether it reached the limit.

    A caller that tells the user itself passes `warn=False`, and gets no InstanceLimitWarning.
    """
    capped: list[bool] = []
    token = _recording.set((capped, warn))
    try:
        yield capped
    finally:
        _recording.reset(token)


def for_each_image(recorded: list[bool], count: int) -> list[bool]:
    """A subclass's own `detect` may search each of its `count` images several times, or not through ours."""
    return recorded if len(recorded) == count else [any(recorded)] * count


def describe_limits(limits: Mapping[str, int]) -> str:
    return " or ".join(f"{name} ({value})" for name, value in limits.items())


def report_capped(capped: Sequence[bool], limits: Mapping[str, int], *, tiled: bool, stacklevel: int) -> None:
    """Called once by each `detect`, with a value for each of its images. `stacklevel` counts from the caller."""
    record, warn = _recording.get() or ([], True)
    record.extend(capped)
    if warn and any(capped):
        place, fix = ("A tile", "Raise it, or use smaller tiles") if tiled else ("An image", "Raise it, or use tiles")
        message = f"{place} reached {describe_limits(limits)}, so objects may be missing. {fix}."
        warnings.warn(message, InstanceLimitWarning, stacklevel=stacklevel + 1)
