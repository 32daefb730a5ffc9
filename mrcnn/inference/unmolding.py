"""From the network's outputs to the pixels of the original image."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from mrcnn.conventions import Conventions
from mrcnn.structures.boxes import denorm_boxes, norm_boxes
from mrcnn.structures.masks import stretch_mask
from mrcnn.structures.patches import Placed


class Unmolder:
    """One image's N detections, in matterport's coordinates.

    Attributes:
        size: (height, width) of the original image.
        rows: int [N], their places among the network's slots.
        boxes: int32 [N, 4], in pixels of the original image.
    """

    _continuous = False

    def __init__(
        self, detections: np.ndarray, original_shape: Sequence[int], molded_shape: Sequence[int], window: Sequence[int]
    ) -> None:
        """Takes the padded detections [slots, 6], and the pixel `window` that the image fills in the molded one."""
        self.size = int(original_shape[0]), int(original_shape[1])
        count = int(np.cumprod(detections[:, 4] > 0).sum())
        corners = norm_boxes(window, molded_shape[:2], continuous=self._continuous).reshape(2, 2)
        self._within = (detections[:count, :4] - np.tile(corners[0], 2)) / np.tile(corners[1] - corners[0], 2)
        boxes = self._pixel_boxes()
        self.rows = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
        self.boxes, self.scores = boxes[self.rows], detections[self.rows, 5]
        self.class_ids = detections[self.rows, 4].astype(np.int32)

    def _pixel_boxes(self) -> np.ndarray:
        return denorm_boxes(self._within, self.size)

    def masks(self, probabilities: np.ndarray) -> Iterator[Placed]:
        """From [N, h, w], each made when it is asked for."""
        pairs = zip(probabilities, self.boxes.tolist(), strict=True)
        return (stretch_mask(mask, box, self.size, 0.5) for mask, box in pairs)


class ContinuousUnmolder(Unmolder):
    """In torchvision's coordinates."""

    _continuous = True

    def _pixel_boxes(self) -> np.ndarray:
        self._exact = self._within * np.tile(self.size, 2).astype(np.float32)
        near = np.minimum(np.rint(self._exact[:, :2]), np.subtract(self.size, 1))
        return np.hstack([near, np.maximum(np.rint(self._exact[:, 2:]), near + 1)]).astype(np.int32)

    def masks(self, probabilities: np.ndarray) -> Iterator[Placed]:
        return map(self._stretch, probabilities, self._exact[self.rows])

    def _stretch(self, mask: np.ndarray, box: np.ndarray) -> Placed:
        """The mask gets a blank border, and covers the whole pixels of its box grown to match."""
        centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2 * np.float32((len(mask) + 2) / len(mask))
        (y1, x1), (y2, x2) = (centre - half).astype(int).tolist(), ((centre + half).astype(int) + 1).tolist()
        stretched = cv2.resize(np.pad(mask, 1), (x2 - x1, y2 - y1))
        inside = stretched[max(-y1, 0) : self.size[0] - y1, max(-x1, 0) : self.size[1] - x1]
        return max(y1, 0), max(x1, 0), inside >= 0.5


class ExactUnmolder(ContinuousUnmolder):
    """A mask's cells tile its box to the fraction of a pixel, which small objects need."""

    def _stretch(self, mask: np.ndarray, box: np.ndarray) -> Placed:
        # The pixels whose centres lie in the box.
        y1, x1, y2, x2 = np.ceil(box - 0.5).clip(0, np.tile(self.size, 2)).astype(int).tolist()
        down, across = (
            _blending((np.arange(start, end) + 0.5 - box[axis]) / (box[axis + 2] - box[axis]), mask.shape[axis])
            for axis, (start, end) in enumerate([(y1, y2), (x1, x2)])
        )
        return y1, x1, down @ mask @ across.T >= 0.5


def _blending(shares: np.ndarray, cells: int) -> np.ndarray:
    """[len(shares), cells]: interpolates linearly at `shares`, from 0 to 1, of a row of cells."""
    places = (shares * cells - 0.5).clip(0, cells - 1)
    return (1 - np.abs(places[:, None] - np.arange(cells))).clip(0).astype(np.float32)


def unmolder_for(conventions: Conventions) -> type[Unmolder]:
    if conventions.exact_pasting:
        return ExactUnmolder
    return ContinuousUnmolder if conventions.continuous_boxes else Unmolder
