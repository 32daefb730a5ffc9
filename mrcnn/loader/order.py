"""The order in which images come, and the cursor that marks a place in that order.

In "fit" mode, images of similar shape form a group, and are padded to one *canvas*, a size (height, width) in pixels.
Each group is an endless series of passes over its images, and a batch takes the next usable images of the group that is
furthest behind. Without canvases there is one group, in the order of the ExampleSource.
"""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from mrcnn.config import Config
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.placement import resizer_for

Size = tuple[int, int]
UNKNOWN_SIZE = (0, 0)
# There are few canvases, since cuDNN tunes its convolutions anew for each shape.
MOST_CANVASES = 4
# A further canvas must save this share of the pixels.
_LEAST_SAVING = 0.01
_EVEN_CUTS = 256

# A cursor is a sample index or, with canvases, the list [size of group 0, position in group 0, size of group 1, ...].
Cursor = int | list[int]
# A place is a group's index, and a position in that group's series.
Place = tuple[int, int]
# A smaller batch is padded only to its largest image, which takes fewer pixels than a shared canvas.
LEAST_BATCH_FOR_CANVASES = 8
# Another group completes a batch if the first cannot fill _LEAST_FILL of it in one pass, or skips _MOST_SKIPS_IN_A_TURN
# samples in a row.
_LEAST_FILL, _MOST_SKIPS_IN_A_TURN = 0.75, 200


def expected_sizes(infos: Sequence[Mapping[str, object]], config: Config) -> np.ndarray:
    """Return [N, 2], each image's size after resizing and padding. It is zeros where `image_info` gives no size."""
    fitted = functools.cache(resizer_for(config).training_size)

    def expected(info: Mapping[str, object]) -> Size:
        try:
            size = tuple(float(str(info[side])) for side in ("height", "width"))
        except (KeyError, ValueError):
            return UNKNOWN_SIZE
        return fitted(size) if all(1 <= side < math.inf for side in size) else UNKNOWN_SIZE

    return np.array([expected(info) for info in infos])


def group_by_canvas(sizes: np.ndarray, least: int) -> list[np.ndarray]:
    """Divide the indices of `sizes` [N, 2] into up to MOST_CANVASES groups, so that padding adds the fewest pixels.

    Each group is a run of the images sorted from tall to wide. If there are several, each has `least` images or more.
    """
    count, (heights, widths) = len(sizes), sizes.T
    if count < 2 * least:
        return [np.arange(count)]
    order = np.lexsort([heights, np.where(heights > 0, widths / np.maximum(heights, 1), np.inf)])
    changes = np.flatnonzero(np.diff(sizes[order], axis=0).any(1)) + 1
    even = np.linspace(0, count, _EVEN_CUTS + 1).astype(int)
    cuts = np.unique([*changes, *even, least, count - least])
    steps = sizes[order[cuts[:-1]]]

    # pixels[k, end] is the fewest padded pixels for the images before cuts[end] in k groups. The last of those groups
    # begins at cuts[starts[k, end]].
    pixels = np.full((MOST_CANVASES + 1, len(cuts)), np.inf)
    pixels[0, 0], starts = 0, np.zeros(pixels.shape, int)
    for end in range(1, len(cuts)):
        areas = np.maximum.accumulate(steps[:end][::-1])[::-1].prod(1)
        members = cuts[end] - cuts[:end]
        totals = pixels[:-1, :end] + np.where(members >= least, members * areas, np.inf)
        pixels[1:, end], starts[1:, end] = totals.min(1), totals.argmin(1)

    groups = int(np.argmax(pixels[:, -1] <= pixels[:, -1].min() * (1 + _LEAST_SAVING)))
    ends = [len(cuts) - 1]
    for k in range(groups, 0, -1):
        ends.append(starts[k, ends[-1]])
    return [np.sort(order[start:end]) for start, end in pairwise(cuts[ends[::-1]])]


def canvas_for(needed: Size, usual: Size, canvases: Sequence[Size]) -> Size:
    """Return the canvas `usual`, grown where `needed` exceeds it.

    A side grows to a side of one of `canvases` if possible, so that shapes recur.
    """
    height, width = (
        side if need <= side else min((x for canvas in canvases for x in canvas if x >= need), default=need)
        for need, side in zip(needed, usual, strict=True)
    )
    return height, width


class Order(Protocol):
    counts: list[int]  # the number of images in each group
    canvases: list[Size]

    def sample_at(self, place: Place) -> tuple[int, int]:
        """Return the number that seeds the example at `place`, and its image id."""

    def positions(self, cursor: Cursor) -> list[int]:
        """Return each group's next position.

        A cursor made for other groups leads to the start of the following pass.
        """

    def cursor(self, positions: Sequence[int]) -> Cursor: ...


def _passes_begun(cursor: list[int]) -> int:
    counts, positions = cursor[::2], cursor[1::2]
    if not counts or len(counts) != len(positions) or min(counts) < 1 or min(positions) < 0:
        raise ValueError(
            f"Expected the loader's cursor to hold a size and a position for each group of images, received {cursor}. "
            "The stored training state is damaged: resume from an earlier checkpoint."
        )
    return max(-(-position // count) for count, position in zip(counts, positions, strict=True))


class PlainOrder:
    """The order of the ExampleSource itself, as a single group."""

    def __init__(self, source: ExampleSource) -> None:
        self._source = source
        self.counts: list[int] = [len(source.image_ids)]
        self.canvases: list[Size] = [UNKNOWN_SIZE]

    def sample_at(self, place: Place) -> tuple[int, int]:
        return place[1], self._source.image_id(place[1])

    def positions(self, cursor: Cursor) -> list[int]:
        return [_passes_begun(cursor) * self.counts[0] if isinstance(cursor, list) else int(cursor)]

    def cursor(self, positions: Sequence[int]) -> Cursor:
        return positions[0]


class CanvasOrder:
    """An order with one group of images for each canvas. `batch_size` counts all machines."""

    def __init__(self, source: ExampleSource, batch_size: int) -> None:
        sizes = expected_sizes([source.dataset.image_info[i] for i in source.image_ids], source.config)
        groups = group_by_canvas(sizes, batch_size)
        self.counts: list[int] = [len(group) for group in groups]
        self.canvases: list[Size] = [tuple(sizes[group].max(0).tolist()) for group in groups]
        self._entropy, self._image_ids = source.entropy, [source.image_ids[group] for group in groups]
        self._passes, self._shuffled = [-1] * len(groups), list(self._image_ids)

    def sample_at(self, place: Place) -> tuple[int, int]:
        group, position = place
        number, index = divmod(position, self.counts[group])
        if number != self._passes[group]:
            rng = np.random.default_rng([*self._entropy, 3, group, number])
            self._passes[group], self._shuffled[group] = number, rng.permutation(self._image_ids[group])
        return number * sum(self.counts) + sum(self.counts[:group]) + index, int(self._shuffled[group][index])

    def positions(self, cursor: Cursor) -> list[int]:
        passes = _passes_begun(cursor) if isinstance(cursor, list) else -(-cursor // sum(self.counts))
        if isinstance(cursor, list) and cursor[::2] == self.counts:
            return cursor[1::2]
        return [passes * count for count in self.counts]

    def cursor(self, positions: Sequence[int]) -> Cursor:
        return [number for pair in zip(self.counts, positions, strict=True) for number in pair]


class BatchPlan:
    """The choice of one batch's samples. It depends only on where it starts and on which places are usable."""

    def __init__(self, order: Order, positions: Sequence[int], batch_size: int) -> None:
        self.counts, self.positions, self.batch_size = order.counts, list(positions), batch_size
        self.taken: list[Place] = []
        self._waiting: Sequence[int] = ()
        self._next_turn()

    def _next_turn(self) -> None:
        waiting = self._waiting or range(len(self.counts))
        self._group = furthest_behind(waiting, self.counts, self.positions, self.batch_size)
        self._waiting = [group for group in waiting if group != self._group]
        self._end_of_pass, self._skips = self.positions[self._group] + self.counts[self._group], 0

    @property
    def place(self) -> Place | None:
        """The place to try next, or None once the batch is full."""
        return (self._group, self.positions[self._group]) if len(self.taken) < self.batch_size else None

    def advance(self, usable: bool) -> None:
        group, position = self._group, self.positions[self._group]
        if usable:
            self.taken.append((group, position))
        self.positions[group], self._skips = position + 1, 0 if usable else self._skips + 1
        too_few = position + 1 == self._end_of_pass and len(self.taken) < _LEAST_FILL * self.batch_size
        if too_few or self._skips == _MOST_SKIPS_IN_A_TURN:
            self._next_turn()

    def fork(self) -> "BatchPlan":
        other = copy.copy(self)
        other.positions, other.taken = list(self.positions), list(self.taken)
        return other


def furthest_behind(groups: Sequence[int], counts: Sequence[int], positions: Sequence[int], batch_size: int) -> int:
    """Return the group that has made the fewest passes, measured at the middle of its next batch.

    Any run of batches then holds each group's due share.
    """
    return min(groups, key=lambda group: (positions[group] + batch_size / 2) / counts[group])


def coming(order: Order, positions: Sequence[int], batch_size: int, count: int) -> list[tuple[int, range]]:
    """Return the next `count` places if none is skipped, as (group, range of positions).

    With several groups, each group's `reserve` for skips follows.
    """
    ends, groups, spans = list(positions), range(len(positions)), []
    for start in range(0, count, batch_size):
        group = furthest_behind(groups, order.counts, ends, batch_size)
        spans.append((group, range(ends[group], ends[group] + min(batch_size, count - start))))
        ends[group] = spans[-1][1].stop
    if len(groups) > 1:
        spans += [(group, range(ends[group], ends[group] + reserve(batch_size))) for group in groups]
    return spans


def reserve(batch_size: int) -> int:
    """Return how many further samples of each group are made ahead, to replace skipped ones."""
    return batch_size // 2
