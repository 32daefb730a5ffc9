"""A 3x3 "same" convolution by Winograd's F(4x4, 3x3): a quarter of the multiplications, for a CPU.

A tile is 6x6 inputs for 4x4 outputs. Every stage is a gather of whole pixels or one large matrix product, which is what
TensorFlow's CPU kernels do well. On a GPU, cuDNN does this by itself.
"""

from typing import Any

import numpy as np
import tensorflow as tf

_OUT, _IN = 4, 6
# With these, errors are a few millionths of the result. The usual 0, 1, -1, 2, -2 give several times that.
_POINTS = np.array([0, 1, -1, 0.5, -2])


def _powers(count: int) -> np.ndarray:
    """[6, count]: evaluates a polynomial at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_KERNEL, _INPUT, _OUTPUT = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (_powers(3), np.linalg.inv(_powers(_IN)).T, _powers(_OUT).T)
)


def _mix(matrix: np.ndarray, planes: tf.Tensor) -> tf.Tensor:
    """[rows, A, B] from `matrix` [rows, columns] and `planes` [columns, A, B]."""
    shape = tf.shape(planes)
    mixed = tf.matmul(matrix, tf.reshape(planes, [matrix.shape[1], shape[1] * shape[2]]))
    return tf.reshape(mixed, [len(matrix), shape[1], shape[2]])


def _tile_pixels(grid: tf.Tensor, side: int) -> tf.Tensor:
    """[side * side, tiles]: the tiles' pixels in a flattened map that `grid` (batch, rows, columns) just covers."""
    height, width = (grid[axis] * _OUT + side - _OUT for axis in (1, 2))
    first_rows = tf.range(grid[0])[:, None] * height + tf.range(grid[1]) * _OUT
    corners = first_rows[..., None] * width + tf.range(grid[2]) * _OUT
    return tf.reshape(tf.range(side)[:, None] * width + tf.range(side), [-1, 1]) + tf.reshape(corners, [-1])


def winograd_convolution(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d(features, kernel, 1, "SAME")` for float32 [batch, H, W, in] and [3, 3, in, out]."""
    inputs, outputs = kernel.shape[2:]
    batch, height, width = tf.unstack(tf.shape(features)[:3])
    spare = -height % _OUT, -width % _OUT
    grid = tf.stack([batch, (height + spare[0]) // _OUT, (width + spare[1]) // _OUT])

    @tf.custom_gradient
    def convolve(maps: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
        padded = tf.pad(maps, [(0, 0), (1, 1 + spare[0]), (1, 1 + spare[1]), (0, 0)])
        pixels, sources = tf.reshape(padded, [-1, inputs]), _tile_pixels(grid, _IN)
        factors = _mix(_KERNEL, tf.reshape(weights, [9, inputs, outputs]))
        tiles = _mix(_OUTPUT, tf.matmul(_mix(_INPUT, tf.gather(pixels, sources)), factors))
        ys, xs = tf.range(height)[:, None], tf.range(width)
        tile = (tf.range(batch)[:, None, None] * grid[1] + ys // _OUT) * grid[2] + xs // _OUT
        places = (ys % _OUT * _OUT + xs % _OUT) * tf.reduce_prod(grid) + tile

        def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.pad(tf.convert_to_tensor(upstream), [(0, 0), (0, spare[0]), (0, spare[1]), (0, 0)])
            upstream, targets = tf.reshape(upstream, [-1, outputs]), _tile_pixels(grid, _OUT)
            # The losses read a pyramid level only at some anchors and ROIs, so most of its tiles have no gradient.
            touched = tf.gather(tf.reduce_any(tf.not_equal(upstream, 0), 1), targets)
            used = tf.where(tf.reduce_any(touched, 0))[:, 0]
            used_sources = tf.gather(sources, used, axis=1)
            products = _mix(_OUTPUT.T, tf.gather(upstream, tf.gather(targets, used, axis=1)))
            of_factors = tf.matmul(_mix(_INPUT, tf.gather(pixels, used_sources)), products, transpose_a=True)
            of_tiles = _mix(_INPUT.T, tf.matmul(products, factors, transpose_b=True))
            of_padded = tf.math.unsorted_segment_sum(of_tiles, used_sources, tf.shape(pixels)[0])
            of_maps = tf.slice(tf.reshape(of_padded, tf.shape(padded)), [0, 1, 1, 0], tf.shape(maps))
            return of_maps, tf.reshape(_mix(_KERNEL.T, of_factors), weights.shape)

        return tf.gather(tf.reshape(tiles, [-1, outputs]), places), gradients

    return tf.ensure_shape(convolve(features, kernel), [*features.shape[:3], outputs])
