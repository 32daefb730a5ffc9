"""A 3x3 "same" convolution by Winograd's F(4x4, 3x3): a quarter of the multiplications, for a CPU.

A tile is 6x6 inputs for 4x4 outputs. Every stage is a gather of whole pixels or one large matrix product, which is what
TensorFlow's CPU kernels do well. On a GPU, cuDNN does this by itself.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.ops.tensors import Size, shape_of

TILE_SIDE, _IN = 4, 6
# With these interpolation points, errors are a few millionths of the result. The usual 0, 1, -1, 2, -2 give several
# times that.
_POINTS = np.array([0, 1, -1, 0.5, -2])


def _powers(count: int) -> np.ndarray:
    """Return the matrix [6, count] that evaluates a polynomial at _POINTS and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_KERNEL, _INPUT, _OUTPUT = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (_powers(3), np.linalg.inv(_powers(_IN)).T, _powers(TILE_SIDE).T)
)


def _mix(matrix: np.ndarray, planes: tf.Tensor) -> tf.Tensor:
    """Multiply `matrix` [rows, columns] with `planes` [columns, A, B], which gives [rows, A, B]."""
    mixed = tf.matmul(matrix, tf.reshape(planes, [matrix.shape[1], -1]))
    return tf.reshape(mixed, [len(matrix), -1, shape_of(planes)[2]])


def _indices(stop: Size, trailing_axes: int = 0) -> np.ndarray | tf.Tensor:
    """Return 0 to `stop` - 1 along the first axis. A known size uses NumPy, which keeps the graph small."""
    shape = [-1] + [1] * trailing_axes
    return (
        np.arange(stop, dtype=np.int32).reshape(shape) if isinstance(stop, int) else tf.reshape(tf.range(stop), shape)
    )


def _tile_pixels(batch: Size, rows: Size, columns: Size, side: int) -> tf.Tensor:
    """Return the index [side * side, tiles] of each tile's pixels in a flattened map of `rows` x `columns` tiles."""
    height, width = rows * TILE_SIDE + (side - TILE_SIDE), columns * TILE_SIDE + (side - TILE_SIDE)
    corners = _indices(batch, 2) * (height * width) + (
        _indices(rows, 1) * (TILE_SIDE * width) + _indices(columns) * TILE_SIDE
    )
    return _indices(side**2, 1) // side * width + _indices(side**2, 1) % side + tf.reshape(corners, [-1])


def _output_pixels(batch: Size, rows: Size, columns: Size, height: Size, width: Size) -> tf.Tensor:
    """Return the index [batch, height, width] of each output pixel in the flattened tiles [16, tiles]."""
    tile_count, ys, xs = batch * rows * columns, _indices(height, 1), _indices(width)
    return tf.add(
        _indices(batch, 2) * (rows * columns) + (ys // TILE_SIDE * columns + ys % TILE_SIDE * (TILE_SIDE * tile_count)),
        xs // TILE_SIDE + xs % TILE_SIDE * tile_count,
    )


def kernel_factors(kernel: tf.Tensor) -> tf.Tensor:
    """Apply Winograd's transform to a kernel [3, 3, in, out], which gives [36, in, out]."""
    return _mix(_KERNEL, tf.reshape(kernel, [9, *shape_of(kernel)[2:]]))


def convolve_padded(padded: tf.Tensor, factors: tf.Tensor, height: Size, width: Size) -> tf.Tensor:
    """Convolve maps that are padded to whole tiles plus a pixel on each side. Returns [batch * height * width, out]."""
    batch, *sides, inputs = shape_of(padded)
    rows, columns = (side // TILE_SIDE for side in sides)
    sources, places = _tile_pixels(batch, rows, columns, _IN), _output_pixels(batch, rows, columns, height, width)
    tiles = tf.gather(tf.reshape(padded, [-1, inputs]), sources)
    # The products are small. Split in two, one half can run while the other waits for its threads.
    halves = zip(np.split(_INPUT, 2), tf.split(factors, 2), np.split(_OUTPUT, 2, 1), strict=True)
    outputs = tf.add_n([_mix(after, tf.matmul(_mix(before, tiles), own)) for before, own, after in halves])
    return tf.gather(tf.reshape(outputs, [-1, shape_of(factors)[2]]), tf.reshape(places, [-1]))


def winograd_convolution(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute `tf.nn.conv2d(features, kernel, 1, "SAME")` for float32 [batch, H, W, in] and [3, 3, in, out]."""
    inputs, outputs = kernel.shape[2:]
    batch, height, width, _ = shape_of(features)
    spare = -height % TILE_SIDE, -width % TILE_SIDE
    rows, columns = (height + spare[0]) // TILE_SIDE, (width + spare[1]) // TILE_SIDE
    sources, places = _tile_pixels(batch, rows, columns, _IN), _output_pixels(batch, rows, columns, height, width)

    def convolve(maps: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
        padded = tf.pad(maps, [(0, 0), (1, 1 + spare[0]), (1, 1 + spare[1]), (0, 0)])
        pixels = tf.reshape(padded, [-1, inputs])
        factors = kernel_factors(weights)
        tiles = _mix(_OUTPUT, tf.matmul(_mix(_INPUT, tf.gather(pixels, sources)), factors))

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.pad(tf.convert_to_tensor(upstream), [(0, 0), (0, spare[0]), (0, spare[1]), (0, 0)])
            upstream, targets = tf.reshape(upstream, [-1, outputs]), _tile_pixels(batch, rows, columns, TILE_SIDE)
            # The losses read a pyramid level only at some anchors and ROIs, so most of its tiles have no gradient.
            touched = tf.gather(tf.reduce_any(tf.not_equal(upstream, 0), 1), targets)
            used = tf.reshape(tf.where(tf.reduce_any(touched, 0)), [-1])
            used_sources = tf.gather(sources, used, axis=1)
            products = _mix(_OUTPUT.T, tf.gather(upstream, tf.gather(targets, used, axis=1)))
            of_factors = tf.matmul(_mix(_INPUT, tf.gather(pixels, used_sources)), products, transpose_a=True)
            of_tiles = _mix(_INPUT.T, tf.matmul(products, factors, transpose_b=True))
            of_padded = tf.math.unsorted_segment_sum(of_tiles, used_sources, shape_of(pixels)[0])
            of_maps = tf.slice(tf.reshape(of_padded, shape_of(padded)), [0, 1, 1, 0], [batch, height, width, inputs])
            return of_maps, tf.reshape(_mix(_KERNEL.T, of_factors), weights.shape)

        return tf.gather(tf.reshape(tiles, [-1, outputs]), places), gradients

    result = convolve(features, kernel)[0] if fusion.detecting() else tf.custom_gradient(convolve)(features, kernel)
    return tf.ensure_shape(result, [*features.shape[:3], outputs])
