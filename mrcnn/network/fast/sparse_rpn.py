"""Quicker forms of the built-in RPN.

`rpn_everywhere` scores all anchors and needs no gradient. `rpn_at_anchors` recomputes the few anchors that the losses
read, and only that is differentiated.
"""

import contextlib
import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.fast.bands import project_in_bands
from mrcnn.network.layers.convolution import convolve, suits_winograd
from mrcnn.network.ops.bilinear import FlatMaps, Layout, look_up, map_layout
from mrcnn.network.ops.tensors import Size, shape_of


def _convolutions(rpn: keras.Model) -> list[keras.layers.Conv2D]:
    return [rpn.get_layer(name) for name in ("rpn_conv_shared", "rpn_class_raw", "rpn_bbox_pred")]


def _leading_convolutions(rpn: keras.Model) -> list[keras.layers.Conv2D]:
    """Return the convolutions that a deeper RPN has before "rpn_conv_shared", in order."""
    return [layer for layer in rpn.layers if re.fullmatch(r"rpn_conv\d", layer.name)]


def _weights(layer: keras.layers.Conv2D) -> list[tf.Tensor]:
    """Return the kernel and the bias, in the type that the layer computes in."""
    return [tf.cast(tf.convert_to_tensor(weight), layer.compute_dtype) for weight in (layer.kernel, layer.bias)]


def rpn_everywhere(rpn: keras.Model, levels: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, list[Size]]:
    """Return all anchors' probabilities [batch, A, 2] and deltas [batch, A, 4], and each level's anchor count."""
    # Both outputs come from one convolution, and what follows is done once for all levels.
    shared, scorer, refiner = _convolutions(rpn)
    shared_kernel, shared_bias = _weights(shared)
    kernel, bias = (tf.concat(pair, -1) for pair in zip(_weights(scorer), _weights(refiner), strict=True))
    batch, cells, leading = shape_of(levels[0])[0], [], [_weights(layer) for layer in _leading_convolutions(rpn)]
    for level in levels:
        for own_kernel, own_bias in leading:
            level = tf.nn.relu(tf.nn.bias_add(convolve(level, own_kernel, 1, "SAME", large=True), own_bias))
        if fusion.cpu_detection() and suits_winograd(shared_kernel, shared.strides[0], "SAME"):
            outputs = project_in_bands(level, shared_kernel, shared_bias, kernel[0, 0])
        else:
            hidden = tf.nn.bias_add(tf.nn.conv2d(level, shared_kernel, shared.strides, "SAME"), shared_bias)
            outputs = tf.nn.conv2d(tf.nn.relu(hidden), kernel, 1, "SAME")
        cells.append(tf.reshape(outputs, [batch, -1, bias.shape[0]]))
    logits, deltas = tf.split(tf.cast(tf.concat(cells, 1) + bias, tf.float32), [scorer.filters, refiner.filters], 2)
    counts = [shape_of(level)[1] * (scorer.filters // 2) for level in cells]
    return tf.nn.softmax(tf.reshape(logits, [batch, -1, 2])), tf.reshape(deltas, [batch, -1, 4]), counts


def rpn_at_anchors(rpn: keras.Model, levels: FlatMaps, anchor_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the RPN's logits [batch, K, 2] and deltas [batch, K, 4] at `anchor_ids` [batch, K] only.

    The losses read a few hundred anchors of some 260,000. Differentiating this in place of the dense head gives
    the same gradients for a small fraction of the work.
    """
    shared, scorer, refiner = _convolutions(rpn)
    per_cell, leading = scorer.filters // 2, _leading_convolutions(rpn)
    (batch, count), layout = shape_of(anchor_ids), map_layout(levels.maps)
    # The loader's ids are int32, and so lie on the host, where working out the indices costs a GPU no launches.
    with tf.device("CPU:0") if anchor_ids.dtype == tf.int32 else contextlib.nullcontext():
        pixels, inside = _patches(layout, anchor_ids // per_cell, shared.strides[0], margin=len(leading))
        inside = tf.cast(inside, shared.compute_dtype)
        first_rows = tf.range(0, batch * count * per_cell, per_cell, anchor_ids.dtype)
        own = tf.reshape(first_rows, [batch, count]) + anchor_ids % per_cell
    patches = tf.cast(tf.gather(levels.pixels, pixels), inside.dtype) * tf.expand_dims(inside, 3)
    if leading:
        patches = _convolve_patches(leading, patches, inside)

    def apply(layer: keras.layers.Conv2D, rows: tf.Tensor) -> tf.Tensor:
        kernel, bias = _weights(layer)
        return tf.nn.bias_add(tf.matmul(rows, tf.reshape(kernel, [-1, layer.filters])), bias)

    hidden = tf.nn.relu(apply(shared, tf.reshape(patches, [-1, 9 * patches.shape[-1]])))

    def own_rows(layer: keras.layers.Conv2D, columns: int) -> tf.Tensor:
        return tf.gather(tf.reshape(tf.cast(apply(layer, hidden), tf.float32), [-1, columns]), own)

    return own_rows(scorer, 2), own_rows(refiner, 4)


def _convolve_patches(layers: Sequence[keras.layers.Conv2D], patches: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """Apply 3x3 `layers` to the result of `_patches`. Each uses up a pixel of margin, leaving [N, 3, 3, depth]."""
    side = 3 + 2 * len(layers)
    patches, inside = tf.reshape(patches, [-1, side, side, patches.shape[-1]]), tf.reshape(inside, [-1, side, side, 1])
    for layer in layers:
        kernel, bias = _weights(layer)
        # Outside the map, the next layer must read its padding of zeros, and not this layer's response to padding.
        inside = inside[:, 1:-1, 1:-1]
        patches = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(patches, kernel, 1, "VALID"), bias)) * inside
    return patches


def _patches(layout: Layout, cells: tf.Tensor, stride: int, margin: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Locate the 3x3 inputs of a "same" convolution at `cells`, with `margin` more pixels on each side.

    `cells` are numbered through all levels. Returns rows of `FlatMaps.pixels` [batch, K, side * side], and whether each
    lies inside its map.
    """
    table, cells_before = [], 0
    for pixels_before, height, width in layout:
        rows, columns = (height + stride - 1) // stride, (width + stride - 1) // stride
        # "Same" pads one pixel before the map where the last window is centred on the last pixel, and else none.
        above, left = (1 - ((size - 1) % stride + stride - 1) // stride for size in (height, width))
        table.append([cells_before, columns, pixels_before, height, width, above, left])
        cells_before = cells_before + rows * columns
    starts, cells = tf.cast([row[0] for row in table], cells.dtype), tf.expand_dims(cells, 2)
    level = tf.reduce_sum(tf.cast(cells >= starts, cells.dtype), 2, keepdims=True) - 1
    first_cell, columns, first_pixel, height, width, above, left = look_up(table, level)

    cells -= first_cell
    side = 3 + 2 * margin
    down, across = (steps - margin for steps in np.divmod(np.arange(side**2), side))
    y, x = cells // columns * stride - above + down, cells % columns * stride - left + across
    inside = (tf.minimum(y, x) >= 0) & (y < height) & (x < width)
    images = tf.reshape(tf.range(shape_of(cells)[0], dtype=cells.dtype), [-1, 1, 1])
    return tf.where(inside, first_pixel + (images * height + y) * width + x, first_pixel), inside
