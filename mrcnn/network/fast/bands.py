"""Winograd's convolution for detection, computed on a band of rows, or a few ROIs, at a time.

The tiles of a whole map would take several times the map's memory. Each function here is traced once for all layers and
sizes, which also shortens the wait for the first result.
"""

from collections.abc import Callable

import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.fast.winograd import TILE_SIDE, convolve_padded, kernel_factors
from mrcnn.network.ops.tensors import KEPT_APART, shape_of

# Larger bands take more memory, and smaller ones make the matrix products too small to be quick.
_TILES_IN_A_BAND = 512
_VECTOR, _MATRIX, _MAPS = (tf.TensorSpec([None] * rank) for rank in (1, 2, 4))


def convolve_in_bands(maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute `tf.nn.conv2d(maps, kernel, 1, "SAME")` for float32 [batch, H, W, in] and [3, 3, in, out]."""
    return _in_turn(_convolved, maps, kernel)


def project_in_bands(maps: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, projection: tf.Tensor) -> tf.Tensor:
    """Compute relu(convolve_in_bands(maps, kernel) + bias) @ projection, where `projection` is [out, depth].

    The intermediate map of `out` channels exists only one band at a time.
    """
    return _in_turn(_projected, maps, kernel, bias, projection)


def _in_turn(function: Callable[..., tf.Tensor], maps: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
    """Call `function` after the previous banded convolution has ended, and join the bands that it returns.

    Running one at a time lets the convolutions reuse the same working memory.
    """
    detection = fusion.cpu_detection()
    turns = detection.turns if detection and not tf.executing_eagerly() else []
    # A user's part may convolve inside a branch or a loop, whose tensors mean nothing outside it.
    earlier = [turn for turn in turns if turn.graph is tf.compat.v1.get_default_graph()]
    shape = [*shape_of(maps)[:3], weights[-1].shape[-1]]
    with tf.control_dependencies(earlier[-1:]):
        bands = function(maps, *weights)
    # The bands are joined outside `function`, where `maps` has already been freed.
    turns.append(tf.reshape(tf.raw_ops.TensorListConcat(input_handle=bands, element_dtype=tf.float32).tensor, shape))
    return turns[-1]


@tf.function(input_signature=[_MAPS, _MAPS], autograph=False, **KEPT_APART)
def _convolved(maps: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return _bands(maps, kernel, lambda pixels: pixels)


@tf.function(input_signature=[_MAPS, _MAPS, _VECTOR, _MATRIX], autograph=False, **KEPT_APART)
def _projected(maps: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, projection: tf.Tensor) -> tf.Tensor:
    return _bands(maps, kernel, lambda pixels: tf.matmul(tf.nn.relu(tf.nn.bias_add(pixels, bias)), projection))


def _bands(maps: tf.Tensor, kernel: tf.Tensor, finish: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Return a TensorList of the bands, in order. `finish` maps a band's convolution [N, out] to [N, depth]."""
    batch, height, width, _ = shape_of(maps)
    rows, columns = -(-height // TILE_SIDE), -(-width // TILE_SIDE)
    # A band is a part of one large map, or several small ones.
    bands_in_a_map = tf.minimum(-(-rows * columns // _TILES_IN_A_BAND), rows)
    maps_in_a_band = tf.maximum(_TILES_IN_A_BAND // (rows * columns), 1)
    count, factors = -(-batch // maps_in_a_band) * bands_in_a_map, kernel_factors(kernel)

    def add_band(index: tf.Tensor, done: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        first = index // bands_in_a_map * maps_in_a_band
        top, end = ((index % bands_in_a_map + step) * rows // bands_in_a_map * TILE_SIDE for step in (0, 1))
        above, below = tf.maximum(top - 1, 0), tf.minimum(end + 1, height)
        margins = [(0, 0), (above + 1 - top, end + 1 - below), (1, columns * TILE_SIDE + 1 - width), (0, 0)]
        padded = tf.pad(maps[first : first + maps_in_a_band, above:below], margins)
        pixels = finish(convolve_padded(padded, factors, tf.minimum(end, height) - top, width))
        return index + 1, tf.raw_ops.TensorListPushBack(input_handle=done, tensor=pixels)

    empty = tf.raw_ops.EmptyTensorList(element_shape=[-1, -1], max_num_elements=-1, element_dtype=tf.float32)
    return tf.while_loop(lambda index, _: index < count, add_band, (0, empty), parallel_iterations=1)[1]
