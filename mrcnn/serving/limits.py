"""How much the server takes on. Each limit is also a flag of `mrcnn serve`."""

import math
from dataclasses import dataclass, field, fields
from typing import TypeVar

Number = TypeVar("Number", int, float)


def _limit(default: Number, meaning: str) -> Number:
    return field(default=default, metadata={"description": meaning})


@dataclass(frozen=True)
class Limits:
    """A request that exceeds any of these limits is refused. Mega means a million."""

    max_megabytes: float = _limit(50, "the largest body of a request")
    max_megapixels: float = _limit(64, "the largest image; each channel past the third counts as a third more")
    max_aspect_ratio: float = _limit(100, "the most that an image's long side may be, over its short side")
    max_tiles: int = _limit(100, "for a model with IMAGE_SCALE, the most tiles of one image")
    max_canvas_megapixels: float = _limit(4.2, "for IMAGE_RESIZE_MODE pad64 or none, the largest image once resized")
    max_queue: int = _limit(16, "the most requests that wait or run at once")
    transfer_seconds: float = _limit(30, "the time that a client has to send its image, or to take its answer")

    def __post_init__(self) -> None:
        for limit in fields(self):
            value, is_count = getattr(self, limit.name), limit.type is int
            if not isinstance(value, int if is_count else int | float) or not 0 < value < math.inf:
                expected = "a whole number" if is_count else "a number"
                raise ValueError(f"{limit.name} ({flag(limit.name)}): expected {expected} above 0, received {value!r}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
