"""The region proposal network's head: an object score and box deltas for each anchor."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.convolution import Conv2D
from mrcnn.network.tensors import Float32Layer


class _RowPerAnchor(Float32Layer):
    """[batch, H, W, anchors * columns] to [batch, H * W * anchors, columns]."""

    def __init__(self, columns: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = columns

    def call(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.reshape(grid, [tf.shape(grid)[0], -1, self.columns])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0], None, self.columns

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": self.columns}


def rpn_graph(feature_map: Any, anchors_per_location: int, anchor_stride: int, width: int = 512) -> list[Any]:
    """Logits [batch, anchors, (background, object)], their softmax, and deltas [batch, anchors, 4] for one level."""
    shared = Conv2D(width, 3, anchor_stride, "same", activation="relu", map_stride=4, name="rpn_conv_shared")
    hidden = shared(feature_map)
    logits = _RowPerAnchor(2)(keras.layers.Conv2D(2 * anchors_per_location, 1, name="rpn_class_raw")(hidden))
    deltas = _RowPerAnchor(4)(keras.layers.Conv2D(4 * anchors_per_location, 1, name="rpn_bbox_pred")(hidden))
    return [logits, keras.layers.Activation("softmax", dtype="float32", name="rpn_class_xxx")(logits), deltas]


def build_rpn_model(anchor_stride: int, anchors_per_location: int, depth: int, width: int = 512) -> Any:
    """`rpn_graph` as a model, so that all pyramid levels share its weights."""
    level = keras.Input((None, None, depth), name="input_rpn_feature_map")
    return keras.Model(level, rpn_graph(level, anchors_per_location, anchor_stride, width), name="rpn_model")


def rpn_at_anchors(rpn: Any, levels: Sequence[tf.Tensor], anchor_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What `rpn` gives at `anchor_ids` [batch, K] alone: logits [batch, K, 2] and deltas [batch, K, 4].

    The losses read a few hundred anchors of some 260,000. Differentiating this in place of the dense head gives
    the same gradients for a small fraction of the work.
    """
    shared, scorer, refiner = (rpn.get_layer(name) for name in ("rpn_conv_shared", "rpn_class_raw", "rpn_bbox_pred"))
    per_cell = scorer.filters // 2
    patches = _patches(levels, anchor_ids // per_cell, shared.strides[0])
    kernel, bias = (tf.cast(tf.convert_to_tensor(weight), patches.dtype) for weight in (shared.kernel, shared.bias))
    kernel = tf.reshape(kernel, [-1, shared.filters])
    hidden = tf.nn.relu(tf.matmul(tf.reshape(patches, [-1, kernel.shape[0]]), kernel) + bias)

    def own_row(layer: Any, columns: int) -> tf.Tensor:
        rows = tf.reshape(tf.cast(layer(hidden[:, None, None]), tf.float32), [-1, per_cell, columns])
        rows = tf.gather(rows, tf.reshape(anchor_ids % per_cell, [-1]), batch_dims=1)
        return tf.reshape(rows, [tf.shape(anchor_ids)[0], -1, columns])

    return own_row(scorer, 2), own_row(refiner, 4)


def _patches(levels: Sequence[tf.Tensor], cells: tf.Tensor, stride: int) -> tf.Tensor:
    """The 3x3 inputs [batch, K, 9, depth] of a "same" convolution at `cells`, which count through all levels."""
    sizes = tf.stack([tf.shape(level)[1:3] for level in levels])
    grids = (sizes + stride - 1) // stride
    padding = tf.maximum((grids - 1) * stride + 3 - sizes, 0) // 2
    first_cell, first_pixel = (tf.cumsum(side[:, 0] * side[:, 1], exclusive=True) for side in (grids, sizes))

    level = tf.reduce_sum(tf.cast(cells[..., None] >= first_cell, tf.int32), -1) - 1
    cell = cells - tf.gather(first_cell, level)
    columns = tf.gather(grids[:, 1], level)
    corner = tf.stack([cell // columns, cell % columns], -1) * stride - tf.gather(padding, level)
    points = corner[:, :, None] + [[y, x] for y in range(3) for x in range(3)]
    size = tf.gather(sizes, level)[:, :, None]
    inside = tf.reduce_all((points >= 0) & (points < size), -1)
    pixels = tf.gather(first_pixel, level)[..., None] + points[..., 0] * size[..., 1] + points[..., 1]

    flat = tf.concat([tf.reshape(x, [tf.shape(x)[0], -1, x.shape[-1]]) for x in levels], 1)
    return tf.gather(flat, tf.where(inside, pixels, 0), batch_dims=1) * tf.cast(inside, flat.dtype)[..., None]
