"""From the network's outputs to the pixels of the original image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from mrcnn.config import Config
from mrcnn.conventions import Conventions, conventions_of
from mrcnn.inference.engine import Prediction
from mrcnn.inference.molding import Molded
from mrcnn.structures.borders import Borders
from mrcnn.structures.boxes import denorm_boxes, norm_boxes
from mrcnn.structures.masks import stretch_mask
from mrcnn.structures.patches import Patches, Placed


def unmold(
    prediction: Prediction, molded: Molded, config: Config, to_borders: bool
) -> tuple[dict[str, np.ndarray], "SmallMasks | None"]:
    """Return the arrays of `Detections.outputs`, and the masks if the network has any. Empty slots are dropped.

    With `to_borders`, the box and the mask of an object that the image's border cuts are extended to that border.
    """
    place = molded.original_shape, molded.image.shape, molded.window
    found = unmolder_for(conventions_of(config))(prediction.detections, *place)
    borders = molded.borders if to_borders else None
    boxes = borders.boxes(found.boxes) if borders else found.boxes
    outputs = {"rois": boxes, "class_ids": found.class_ids, "scores": found.scores}
    outputs |= {name: values[found.rows] for name, values in prediction.others.items()}
    return outputs, None if prediction.masks is None else SmallMasks(found, prediction.masks[found.rows], borders)


@dataclass(frozen=True)
class SmallMasks:
    """The network's mask `probabilities` [N, h, w], which are stretched to their boxes only when they are read."""

    unmolder: "Unmolder"
    probabilities: np.ndarray
    borders: Borders | None

    @property
    def size(self) -> tuple[int, int]:
        return self.unmolder.size

    def placed(self) -> Iterator[Placed]:
        placed = self.unmolder.masks(self.probabilities)
        return self.borders.masks(self.unmolder.boxes, placed) if self.borders else placed

    def pasted(self) -> Patches:
        return Patches.trimmed(self.size, self.placed())


class Unmolder:
    """One image's N detections in its own pixels, computed as matterport's code computes them.

    Attributes:
        size: (height, width) of the original image.
        rows: int [N], the slot of the network's output that each detection came from.
        boxes: int32 [N, 4], in pixels of the original image.
    """

    _continuous = False

    def __init__(
        self, detections: np.ndarray, original_shape: Sequence[int], molded_shape: Sequence[int], window: Sequence[int]
    ) -> None:
        """`detections` are the network's [slots, 6]. `window` is the pixel box that the image fills once molded."""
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
        """Stretch the `probabilities` [N, h, w] to their boxes. Each mask is made when it is asked for."""
        pairs = zip(probabilities, self.boxes.tolist(), strict=True)
        return (stretch_mask(mask, box, self.size, 0.5) for mask, box in pairs)


class ContinuousUnmolder(Unmolder):
    """Computes boxes and masks as torchvision does, where a coordinate is a position between pixels."""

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
    """Places a mask's cells on its box to a fraction of a pixel, which small objects need."""

    def _stretch(self, mask: np.ndarray, box: np.ndarray) -> Placed:
        # The mask covers the pixels whose centres lie in the box.
        y1, x1, y2, x2 = np.ceil(box - 0.5).clip(0, np.tile(self.size, 2)).astype(int).tolist()
        down, across = (
            blending((np.arange(start, end) + 0.5 - box[axis]) / (box[axis + 2] - box[axis]), mask.shape[axis])
            for axis, (start, end) in enumerate([(y1, y2), (x1, x2)])
        )
        return y1, x1, down @ mask @ across.T >= 0.5


def blending(shares: np.ndarray, cells: int) -> np.ndarray:
    """Return the weights [..., cells] that interpolate a row of cells linearly at `shares`, from 0 to 1."""
    places = (shares * cells - 0.5).clip(0, cells - 1)
    return (1 - np.abs(places[..., None] - np.arange(cells))).clip(0).astype(np.float32)


def unmolder_for(conventions: Conventions) -> type[Unmolder]:
    if conventions.exact_pasting:
        return ExactUnmolder
    return ContinuousUnmolder if conventions.continuous_boxes else Unmolder
