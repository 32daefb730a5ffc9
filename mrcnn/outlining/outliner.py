"""Turning an image and boxes into outlines."""

import functools
import threading
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from mrcnn.startup import start_tensorflow
from mrcnn.structures.patches import NOTHING, Patches
from mrcnn.weights.sam import SAM, read_sam

if TYPE_CHECKING:
    from mrcnn.outlining.sam import Sam

__all__ = ["SAM", "VERSION", "Outlines", "is_doubtful", "outline"]

# This changes whenever outlines would, so that caches can tell.
VERSION = 0
_LOCK = threading.Lock()


class Outlines(NamedTuple):
    masks: Patches  # in the image's pixels, one for each box; a mask may be empty
    qualities: np.ndarray  # float32 [N], from 0 to 1: SAM's own estimate of each mask's IoU


@functools.cache
def _network() -> "Sam":
    arrays = read_sam()
    start_tensorflow()
    from mrcnn.outlining.sam import Sam

    return Sam(arrays)


def outline(image: np.ndarray, boxes: np.ndarray, *, exact: bool) -> Outlines:
    """Return the outline of the object in each of the pixel `boxes` [N, (y1, x1, y2, x2)]."""
    size = (image.shape[0], image.shape[1])
    placed, qualities = [NOTHING] * len(boxes), np.zeros(len(boxes), np.float32)
    if len(boxes):
        with _LOCK:
            sam = _network()
        rgb = np.atleast_3d(image).astype(np.float32)
        rgb = rgb if rgb.shape[2] == 3 else rgb.mean(2, keepdims=True).repeat(3, 2)
        embedding = sam.encode(cv2.resize(rgb, (512, 512)))
        cells = np.indices((32, 32)).transpose(1, 2, 0)[None]
        for index, box in enumerate(np.asarray(boxes, float)):
            logits, ious = sam.decode(embedding, box[None] * 512 / np.tile(size, 2), cells)
            y1, x1, y2, x2 = np.rint(box).clip(0, np.tile(size, 2)).astype(int)
            placed[index] = y1, x1, cv2.resize(logits[0, :, :, 0], size[::-1])[y1:y2, x1:x2] > 0
            qualities[index] = ious[0, 0]
    return Outlines(Patches.trimmed(size, placed), qualities)


def is_doubtful(outlines: Outlines, boxes: np.ndarray) -> np.ndarray:
    """Return bool [N]: which outlines of labelled boxes a mask head should not learn from."""
    return (outlines.qualities < 0.5) | ~outlines.masks.boxes.any(1)
