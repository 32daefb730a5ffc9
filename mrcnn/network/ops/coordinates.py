"""What a normalised box means, which differs between matterport and torchvision. Sizes are (height, width)."""

from collections.abc import Sequence

import tensorflow as tf

from mrcnn.conventions import Conventions
from mrcnn.network.fast import fusion
from mrcnn.network.ops.bilinear import crop_cells, crop_masks
from mrcnn.network.ops.boxes import norm_boxes_graph, off_the_border
from mrcnn.network.ops.tensors import parse_image_meta_graph

_PAST_THE_END = (0, 0, 1, 1)


class Coordinates:
    """matterport's coordinates, in which 0 and 1 are the first and the last pixel.

    A mask's outer cells lie on its box's outer pixels.
    """

    # The span from 0 to 1 is this many pixels shorter than the image.
    inset = 1.0

    def normalise(self, boxes: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Normalise pixel boxes [..., 4] in an image of `size`."""
        return norm_boxes_graph(boxes, size)

    def to_pixels(self, boxes: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Convert normalised boxes [N, 4] to pixels. Returns them as int32, and as float32 for `pasting_frames`."""
        rounded = tf.round(tf.cast(boxes, tf.float64) * tf.cast(tf.tile(size - 1, [2]), tf.float64) + _PAST_THE_END)
        return tf.cast(rounded, tf.int32), tf.cast(rounded, tf.float32)

    def crop_masks(self, masks: tf.Tensor, ids: tf.Tensor, boxes: tf.Tensor, cells: Sequence[int]) -> tf.Tensor:
        """Return float32 [N, *cells]: mask `ids[i]` of `masks` [G, height, width] at the cells of `boxes[i]`."""
        boxes = off_the_border(boxes)
        if fusion.target() == "gpu":
            return crop_masks(masks, boxes, ids, cells)
        masks = tf.expand_dims(tf.cast(masks, tf.float32), 3)
        return tf.squeeze(tf.image.crop_and_resize(masks, boxes, tf.cast(ids, tf.int32), cells), 3)

    def pasting_frames(self, masks: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Adjust predicted `masks` [N, h, w] and pixel `boxes` so that stretching a mask over its box pastes it."""
        return masks, boxes


class ContinuousCoordinates(Coordinates):
    """torchvision's coordinates, in which 0 and 1 are the image's edges, and a mask's cells tile its box."""

    inset = 0.0

    def normalise(self, boxes: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        return norm_boxes_graph(boxes, size, continuous=True)

    def to_pixels(self, boxes: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        exact = boxes * tf.cast(tf.tile(size, [2]), tf.float32)
        rounded = tf.cast(tf.round(exact), tf.int32)
        near = tf.minimum(rounded[:, :2], size - 1)
        return tf.concat([near, tf.maximum(rounded[:, 2:], near + 1)], 1), exact

    def crop_masks(self, masks: tf.Tensor, ids: tf.Tensor, boxes: tf.Tensor, cells: Sequence[int]) -> tf.Tensor:
        return tf.squeeze(crop_cells(tf.expand_dims(masks, 3), boxes, ids, cells), 3)

    def pasting_frames(self, masks: tf.Tensor, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The mask gets a blank border of one cell. Its box grows in proportion, and is cut to whole pixels.
        growth = (masks.shape[1] + 2) / masks.shape[1]
        centres, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2 * growth
        boxes = tf.cast(tf.concat([centres - halves, centres + halves], 1), tf.int32) + _PAST_THE_END
        return tf.pad(masks, [(0, 0), (1, 1), (1, 1)]), tf.cast(boxes, tf.float32)


def coordinates_for(conventions: Conventions) -> Coordinates:
    return ContinuousCoordinates() if conventions.continuous_boxes else Coordinates()


def normalised_windows(metas: tf.Tensor, coordinates: Coordinates) -> tf.Tensor:
    """Return [batch, 4]: the part of each image that is not padding."""
    meta = parse_image_meta_graph(metas)
    return coordinates.normalise(meta["window"], meta["image_shape"][0, :2])
