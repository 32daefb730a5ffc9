"""Carrying the box and the mask of an object that the image's border cuts all the way to that border.

The network places an edge to within a fraction of its own pixels and mask cells. In a photo that was shrunk, that
fraction is several of the photo's pixels, by which the object would stop short. Lengths are in the photo's pixels.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mrcnn.structures.patches import Placed

# A box is cut by the border if it ends nearer to it than this many of the network's pixels, or this share of its side.
BOX_REACH, BOX_SHARE = 0.5, 0.01
# Its mask is then carried over a gap of up to this many times that distance.
MASK_REACH = 4


class Borders(NamedTuple):
    """The borders of an image or a tile.

    Attributes:
        size: its (height, width).
        pixel: the side of one of the network's pixels.
        outer: bool [(top, left, bottom, right)], False for a tile's side that lies inside the whole image.
    """

    size: tuple[int, int]
    pixel: float
    outer: np.ndarray

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """int32 [N, 4]: `boxes`, with each side that the border cuts moved to it."""
        return np.where(self._reaches(boxes) > 0, (0, 0, *self.size), boxes).astype(np.int32)

    def masks(self, boxes: np.ndarray, placed: Iterable[Placed]) -> Iterator[Placed]:
        """The masks of the unmoved `boxes`. Each repeats its outermost row or column up to a border that cuts it."""
        for reach, (top, left, piece) in zip(MASK_REACH * self._reaches(boxes), placed, strict=True):
            if reach.any() and piece.any():
                rows, columns = np.flatnonzero(piece.any(1)), np.flatnonzero(piece.any(0))
                piece = piece[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
                top, left = top + int(rows[0]), left + int(columns[0])
                gaps = self._gaps(np.array([top, left, top + piece.shape[0], left + piece.shape[1]]))
                gaps *= gaps <= reach
                top, left, piece = top - int(gaps[0]), left - int(gaps[1]), np.pad(piece, gaps.reshape(2, 2).T, "edge")
            yield top, left, piece

    def _gaps(self, boxes: np.ndarray) -> np.ndarray:
        return np.concatenate([boxes[..., :2], self.size - boxes[..., 2:]], -1)

    def _reaches(self, boxes: np.ndarray) -> np.ndarray:
        """[N, 4]: for each side that the border cuts, the distance within which it has to lie, and otherwise 0."""
        reach = np.maximum(BOX_REACH * self.pixel, BOX_SHARE * np.tile(boxes[:, 2:] - boxes[:, :2], 2))
        return reach * (self.outer & (self._gaps(boxes) < reach))
