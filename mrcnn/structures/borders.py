"""Extending the box and the mask of an object that the image's border cuts, so that they reach that border.

The network places an edge only to within a fraction of its own pixels and mask cells. If a photo was shrunk, that
fraction is several of the photo's pixels, and the object would stop short of the border. All lengths here are in the
photo's pixels.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mrcnn.structures.patches import Placed

# A box counts as cut if its gap to the border is less than BOX_REACH of the network's pixels, or BOX_SHARE of its side.
# The network cannot see a narrower gap, and a cut object that is measured as whole does more harm than the reverse.
BOX_REACH, BOX_SHARE = 1, 0.02
# The mask of a cut box is extended over a gap of up to this many times that distance.
MASK_REACH = 2


class Borders(NamedTuple):
    """The borders of an image or a tile.

    Attributes:
        size: the (height, width) of the image or tile.
        pixel: the side of one pixel of the network's input, in the photo's pixels.
        outer: bool [(top, left, bottom, right)], False for a tile's side that lies inside the whole image.
    """

    size: tuple[int, int]
    pixel: float
    outer: np.ndarray

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return `boxes` as int32 [N, 4], with each side that the border cuts moved onto the border."""
        return np.where(self._reaches(boxes) > 0, (0, 0, *self.size), boxes).astype(np.int32)

    def masks(self, boxes: np.ndarray, placed: Iterable[Placed]) -> Iterator[Placed]:
        """Yield each mask, with its outermost row or column repeated up to any border that cuts it.

        `boxes` are the masks' boxes as they were before `Borders.boxes` moved them.
        """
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
        """Return [N, 4]: the largest gap that counts as cut, for each side that is cut, and 0 for the other sides."""
        reach = np.maximum(BOX_REACH * self.pixel, BOX_SHARE * np.tile(boxes[:, 2:] - boxes[:, :2], 2))
        return reach * (self.outer & (self._gaps(boxes) < reach))
