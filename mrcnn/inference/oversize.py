"""Noticing an image whose objects vanish when it is shrunk to the network's size. Lengths are in its own pixels.

A large image may equally show large objects, which tiles would cut to pieces. So the size alone decides nothing: a few
tiles are searched to see whether they hold objects that the whole image did not show.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mrcnn.config import Config

# An image is suspect if it is at least this many times as long as the training images and as the network's input.
_MUCH_LARGER = 2
# The sample tiles' corners (y, x), from 0 to 1 of how far a tile can move. The second set settles a doubtful case.
_PLACES = (
    np.array([(0.5, 0.5), (0.15, 0.15), (0.15, 0.85), (0.85, 0.15), (0.85, 0.85)]),
    np.array([(0, 0), (0, 0.5), (0, 1), (0.5, 0), (0.5, 1), (1, 0), (1, 0.5), (1, 1)]),
)
# The tiles have to hold this many small objects, and this many times as many as the whole image showed in them.
_FEWEST_OBJECTS, _GAIN = 3, 2
# Only detections with at least this score are counted.
SURE = 0.5


class LargeImageWarning(UserWarning):
    """An image was shrunk so far that its objects may have vanished."""


@dataclass
class OversizeWatch:
    """Warns once for each size of image, to the nearest doubling, over the life of one model."""

    _suspects: Counter[int] = field(default_factory=Counter)
    _warned: set[int] = field(default_factory=set)

    def check(
        self,
        config: Config,
        trained_side: int | None,
        size: tuple[int, int],
        shrinking: float,
        boxes: np.ndarray,
        search: Callable[[np.ndarray], list[np.ndarray]],
    ) -> str | None:
        """Warn if tiles would suit an image of `size`, in which `boxes` [N, 4] were found.

        Returns advice if the image shows no objects or only tiny ones, and otherwise None. A server sends the advice to
        its client, so it depends on this image alone and not on the sample tiles of earlier ones.

        Args:
            trained_side: the longest side of the training images, if it is known.
            shrinking: the factor by which the image's sides were divided.
            search: a function from tiles [T, 4] to the boxes of the sure detections in each, in the tile's pixels.
        """
        side, group = max(trained_side or config.IMAGE_MAX_DIM, 32), round(math.log2(max(size)))
        if min(shrinking, max(size) / side) < _MUCH_LARGER:
            return None
        # Objects are easily found from the size of the second level's anchors.
        small = 2 * min(config.RPN_ANCHOR_SCALES) * shrinking
        if len(boxes) and np.median(_sides(boxes)) >= small:
            return None
        fact = (
            f"An image of {size[1]} x {size[0]} pixels was shrunk {shrinking:.2g} times, and its objects may have "
            "vanished"
        )
        # Only the 1st, 2nd, 4th, 8th... such image is searched, so that a folder or a video costs next to nothing more.
        self._suspects[group] += 1
        if group not in self._warned and self._suspects[group].bit_count() == 1:
            evidence = _evidence_from_tiles(side, size, small, boxes, search)
            if not evidence and trained_side and not len(boxes):
                evidence = f"nothing was found, and the training images were {trained_side} pixels long at most"
            if evidence:
                self._warned.add(group)
                advice = f"To count them, cut such images into tiles with --tile {side}, or with tile={side} in Python."
                warnings.warn(f"{fact}: {evidence}. {advice}", LargeImageWarning, stacklevel=1)
        is_hard = not len(boxes) or np.median(_sides(boxes)) < small / 2
        return f"{fact}. If it holds small ones, send it in tiles of {side} pixels." if is_hard else None


def _evidence_from_tiles(
    side: int, size: tuple[int, int], small: float, boxes: np.ndarray, search: Callable[[np.ndarray], list[np.ndarray]]
) -> str | None:
    """Search sample tiles, and say so if they hold far more `small` objects than the whole image's `boxes` do."""
    extent = np.minimum(side, size)
    sampled = in_tiles = before = 0
    for places in _PLACES:
        corners = np.unique(np.rint(places * (size - extent)).astype(int), axis=0)
        tiles, inner = np.hstack([corners, corners + extent]), np.hstack([(2, 2), extent - 2])
        # An object that a tile's edge cuts may be a part of a large one.
        in_tiles += sum(int((_within(x, inner) & (_sides(x) < small)).sum()) for x in search(tiles))
        before += sum(int(_within(boxes, tile).sum()) for tile in tiles)
        sampled += len(tiles)
        if not 0 < in_tiles < _FEWEST_OBJECTS:
            break
    if in_tiles < max(_FEWEST_OBJECTS, _GAIN * before):
        return None
    return f"{sampled} sample tiles hold {in_tiles} objects, where the whole image showed {before}"


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], 1, dtype=float))


def _within(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return np.asarray(((boxes[:, :2] >= frame[:2]) & (boxes[:, 2:] <= frame[2:])).all(1))
