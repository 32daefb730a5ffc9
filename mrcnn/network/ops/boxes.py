"""Box arithmetic on tensors. Boxes are [..., (y1, x1, y2, x2)] and deltas [..., (dy, dx, log(dh), log(dw))]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import MATTERPORT, conventions_of
from mrcnn.network.ops.tensors import shape_of


def _halves(boxes: tf.Tensor) -> list[tf.Tensor]:
    """Split boxes into their two corners. One split has a gradient of one op, which two slices do not."""
    return tf.split(tf.convert_to_tensor(boxes, dtype_hint=tf.float32), 2, -1)


def _centre_and_size(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    near, far = _halves(boxes)
    size = far - near
    return near + 0.5 * size, size


def area(boxes: tf.Tensor) -> tf.Tensor:
    near, far = _halves(boxes)
    return tf.reduce_prod(far - near, -1)


def apply_box_deltas_graph(
    boxes: tf.Tensor, deltas: tf.Tensor, *, max_log_growth: float = MATTERPORT.max_log_growth
) -> tf.Tensor:
    """Move and stretch `boxes` by `deltas`."""
    (near, far), (shift, growth) = (_halves(tf.expand_dims(x, -2)) for x in (boxes, deltas))
    # Both corners [..., 2, (y, x)] are found at once, in units of the old size and from the old near corner.
    reach = tf.exp(tf.minimum(growth, max_log_growth)) * np.array([[-0.5], [0.5]], np.float32)
    corners = near + (far - near) * (shift + 0.5 + reach)
    return tf.reshape(corners, [*shape_of(corners)[:-2], 4])


def box_refinement_graph(box: tf.Tensor, gt_box: tf.Tensor) -> tf.Tensor:
    """Return the deltas that turn `box` into `gt_box`."""
    centre, size = _centre_and_size(tf.cast(box, tf.float32))
    gt_centre, gt_size = _centre_and_size(tf.cast(gt_box, tf.float32))
    return tf.concat([(gt_centre - centre) / size, tf.math.log(gt_size / size)], -1)


class BoxCoder(NamedTuple):
    """Converts between boxes and the deltas that a head learns, which are divided by `deviations`."""

    deviations: Sequence[float]
    max_log_growth: float

    @classmethod
    def of(cls, config: Config, deviations: Sequence[float]) -> "BoxCoder":
        return cls(deviations, conventions_of(config).max_log_growth)

    def encode(self, boxes: tf.Tensor, targets: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
        """Return the deltas [..., 4] from `boxes` to `targets`; zero where bool `counted` [...] is False."""
        # Boxes that do not count are replaced first, since a NaN that is masked afterwards still reaches the gradient.
        boxes, targets = (tf.where(tf.expand_dims(counted, -1), x, [0.0, 0.0, 1.0, 1.0]) for x in (boxes, targets))
        return box_refinement_graph(boxes, targets) / tf.constant(self.deviations, tf.float32)

    def decode(self, boxes: tf.Tensor, deltas: tf.Tensor) -> tf.Tensor:
        deltas *= tf.constant(self.deviations, tf.float32)
        return apply_box_deltas_graph(boxes, deltas, max_log_growth=self.max_log_growth)


def clip_boxes_graph(boxes: tf.Tensor, window: Any) -> tf.Tensor:
    """Cut `boxes` to `window`, a [4] box in the same units."""
    window = tf.cast(window, tf.float32)
    return tf.maximum(tf.minimum(boxes, tf.tile(window[2:], [2])), tf.tile(window[:2], [2]))


def overlaps_graph(boxes1: tf.Tensor, boxes2: tf.Tensor) -> tf.Tensor:
    """Return the IoU [..., N, M] of boxes [..., N, 4] with boxes [..., M, 4]. It is 0 where both are empty."""
    rows, columns = tf.expand_dims(boxes1, -2), tf.expand_dims(boxes2, -3)
    (near, far), (other_near, other_far) = _halves(rows), _halves(columns)
    height, width = tf.unstack(tf.nn.relu(tf.minimum(far, other_far) - tf.maximum(near, other_near)), 2, -1)
    shared = height * width
    return tf.math.divide_no_nan(shared, area(rows) + area(columns) - shared)


def generalised_iou(boxes: tf.Tensor, others: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the IoU [...] and the GIoU [...] (Rezatofighi et al., 2019) of `boxes[i]` with `others[i]`."""
    # With the near corners negated, an intersection is a minimum, a hull is a maximum, and a side is a sum.
    boxes, others = (x * np.array([-1, -1, 1, 1], np.float32) for x in (boxes, others))
    shared = tf.minimum(boxes, others)
    corners = tf.stack([boxes, others, shared, boxes + others - shared])
    sides = tf.nn.relu(tf.reduce_sum(tf.reshape(corners, [4, -1, 2, 2]), 2))
    own, other, shared, hull = tf.unstack(tf.reshape(tf.multiply(*tf.unstack(sides, 2, 2)), tf.shape(corners)[:-1]), 4)
    union = own + other - shared + 1e-12
    iou = shared / union
    return iou, iou - 1 + union / (hull + 1e-12)


def enlarged(boxes: tf.Tensor, factor: float) -> tf.Tensor:
    """Return `boxes` with sides that are `factor` times as long, about the same centres."""
    # Each new corner is a weighted sum of the two old ones.
    weights = (1 + factor * np.array([[[1], [-1]], [[-1], [1]]], np.float32)) / 2
    return tf.reshape(tf.reduce_sum(tf.reshape(boxes, [-1, 1, 2, 2]) * weights, 2), tf.shape(boxes))


def _scale_and_shift(shape: Any) -> tuple[tf.Tensor, tf.Tensor]:
    # In pixels (y2, x2) lies just outside the box; normalised, it is the last point inside.
    return tf.tile(tf.cast(shape, tf.float32) - 1, [2]), tf.constant([0.0, 0.0, 1.0, 1.0])


def norm_boxes_graph(boxes: tf.Tensor, shape: Any, *, continuous: bool = False) -> tf.Tensor:
    """Normalise pixel boxes in an image of `shape` (height, width), as `norm_boxes` does."""
    if continuous:
        return tf.cast(boxes, tf.float32) / tf.tile(tf.cast(shape, tf.float32), [2])
    scale, shift = _scale_and_shift(shape)
    return (tf.cast(boxes, tf.float32) - shift) / scale


def denorm_boxes_graph(boxes: tf.Tensor, shape: Any) -> tf.Tensor:
    """Convert normalised boxes to int32 pixel boxes in an image of `shape` (height, width)."""
    scale, shift = _scale_and_shift(shape)
    return tf.cast(tf.round(boxes * scale + shift), tf.int32)


def is_filled(boxes: tf.Tensor) -> tf.Tensor:
    """Return false for the all-zero rows that pad a list of boxes."""
    return tf.reduce_any(tf.not_equal(boxes, 0), -1)


def off_the_border(boxes: tf.Tensor) -> tf.Tensor:
    """Move edges at exactly 1 just inside the image, so that rounding cannot push a crop's last samples outside."""
    return tf.where(tf.equal(boxes, 1), 1 - 1e-6, boxes)


def cell_centres(boxes: tf.Tensor, cells: Any) -> tf.Tensor:
    """Divide each box into `cells` (rows, columns), and return the box from the first cell's centre to the last's."""
    near, far = _halves(boxes)
    half_cell = (far - near) / (2 * tf.cast(cells, tf.float32))
    return tf.concat([near + half_cell, far - half_cell], -1)
