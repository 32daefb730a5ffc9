"""Finding the detections that repeat an object under another class. Boxes are normalised."""

import numpy as np
import tensorflow as tf

from mrcnn.geometry.masks import SAME_BOX_IOU, SAME_MASK_IOU
from mrcnn.network.ops.bilinear import blending
from mrcnn.network.ops.boxes import overlaps_graph
from mrcnn.network.ops.tensors import in_chunks, pack_slots

# Masks are compared only if their boxes have this IoU. A repeat's box is often much looser than its mask.
_NEAR_IOU = 0.3
_ROWS_IN_A_CHUNK = 128
# Two masks are compared on a grid of this many points a side, which spans both boxes.
_GRID = 48


def repeats(detections: tf.Tensor, masks: tf.Tensor | None = None) -> tf.Tensor:
    """bool [N]: which of one image's `detections` [N, 6], best first, outline the same object as a better one.

    Suppression has done that within each class. `masks` are the probabilities [N, h, w] inside the boxes.
    """
    count = tf.shape(detections)[0]
    places = tf.range(count, dtype=tf.float32)

    def of_chunk(chunk: tf.Tensor) -> tf.Tensor:
        class_ids, ious = chunk[:, 4:5], overlaps_graph(chunk[:, :4], detections[:, :4])
        rivals = (class_ids > 0) & tf.not_equal(class_ids, detections[:, 4]) & (places < chunk[:, 6:])
        if masks is None:
            return tf.reduce_any(rivals & (ious >= SAME_BOX_IOU), 1)
        pairs, real = pack_slots(tf.reshape(rivals & (ious >= _NEAR_IOU), [-1]))
        rows, others = pairs // count, pairs % count
        own = tf.cast(tf.gather(chunk[:, 6], rows), tf.int32)
        same = real & (_mask_ious(detections[:, :4], masks, own, others) >= SAME_MASK_IOU)
        return tf.reduce_any(tf.equal(tf.range(_ROWS_IN_A_CHUNK)[:, None], rows) & same, 1)

    return in_chunks(of_chunk, _ROWS_IN_A_CHUNK, 7)(tf.concat([detections, places[:, None]], 1))[:count]


def _mask_ious(boxes: tf.Tensor, masks: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """[P]: the IoU of each of the masks `first` [P] with its own among `second` [P]."""
    one, other = tf.gather(boxes, first), tf.gather(boxes, second)
    near, far = tf.minimum(one, other)[:, :2, None], tf.maximum(one, other)[:, 2:, None]
    points = near + (far - near) * ((np.arange(_GRID, dtype=np.float32) + 0.5) / _GRID)  # [P, (y, x), _GRID]

    def on_grid(ids: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
        shares = (points - box[:, :2, None]) / tf.maximum(box[:, 2:] - box[:, :2], 1e-12)[..., None]
        inside = tf.cast((shares >= 0) & (shares <= 1), tf.float32)
        down, across = (blending(shares[:, i], masks.shape[i + 1]) * inside[:, i, :, None] for i in (0, 1))
        return tf.cast(tf.matmul(down @ tf.gather(masks, ids), across, transpose_b=True) >= 0.5, tf.float32)

    a, b = on_grid(first, one), on_grid(second, other)
    return tf.reduce_sum(a * b, [1, 2]) / tf.maximum(tf.reduce_sum(tf.maximum(a, b), [1, 2]), 1)
