"""`tf.image.crop_and_resize`, rewritten with gathers.

That op waits for the host on a GPU, has no deterministic gradient, and becomes a loop over the boxes in ONNX.
Indices here have the type of those passed in: a GPU needs int64, since its int32 kernels run on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.network.ops.tensors import Size, shape_of


class FlatMaps(NamedTuple):
    """Maps [batch, height, width, depth] of several sizes, and all their pixels as one table."""

    maps: Sequence[tf.Tensor]
    pixels: tf.Tensor  # [pixels, depth], by map, then image, row and column


def flatten_maps(maps: Sequence[tf.Tensor], dtype: tf.DType) -> FlatMaps:
    depth = maps[0].shape[-1]
    pixels = tf.cast(tf.concat([tf.reshape(level, [-1, depth]) for level in maps], 0), dtype)
    # This reshape turns the gathers' sparse gradients into one dense gradient. If the concat did that, it would wait
    # for the host.
    return FlatMaps(maps, tf.reshape(pixels, [-1, depth]))


def map_layout(maps: Sequence[tf.Tensor]) -> list[tuple[Size, Size, Size]]:
    """Return each map's first row in FlatMaps.pixels, its height and its width."""
    layout, first = [], 0
    for level in maps:
        batch, height, width, _ = shape_of(level)
        layout.append((first, height, width))
        first = first + batch * height * width
    return layout


def look_up(table: Sequence[Sequence[Size]], rows: tf.Tensor) -> list[tf.Tensor]:
    """Return each column of a small `table` at `rows`, in the type of `rows`.

    The columns are gathered one by one, since a GPU cannot split an int64 tensor.
    """
    return [tf.gather(tf.cast(list(column), rows.dtype), rows) for column in zip(*table, strict=True)]


class Taps(NamedTuple):
    """The four pixels around each sample of N crops, and where the sample lies between them.

    `beyond` and `inside` list the rows of a crop first, and then its columns.
    """

    pixels: tf.Tensor  # [N, rows, columns, upper or lower, left or right]
    beyond: tf.Tensor  # [N, rows + columns], from 0 at the upper or left pixel to 1 at the next
    inside: tf.Tensor  # [N, rows + columns], 0 where the sample misses the map and reads zero, else 1

    def weights(self) -> tf.Tensor:
        """Return the bilinear weights [samples, 4], in the order of `pixels`."""
        rows, columns = self.pixels.shape[1:3]
        both = tf.stack([1 - self.beyond, self.beyond], -1) * tf.expand_dims(self.inside, -1)
        down, across = tf.split(both, [rows, columns], 1)
        return tf.reshape(tf.reshape(down, [-1, rows, 1, 2, 1]) * tf.reshape(across, [-1, 1, columns, 1, 2]), [-1, 4])


def find_taps(
    boxes: tf.Tensor, first: tf.Tensor, sizes: tf.Tensor, grid: Sequence[int], repeat_last_cells: bool = False
) -> Taps:
    """Locate a `grid` (rows, columns) of samples that runs from corner to corner of each of `boxes` [N, 4].

    Box i is in the map that starts at pixel `first[i]` and is `sizes[i]` (height, width); one size may serve all.
    With `repeat_last_cells`, a map counts as one row and one column larger.
    """
    rows, columns = grid
    axes = np.repeat(np.arange(2, dtype=np.int32), grid)
    # A single sample lies in the middle.
    steps = np.concatenate([np.arange(count) if count > 1 else [0.5] for count in grid]).astype(np.float32)
    start, end = (tf.gather(boxes, axes + offset, axis=1) for offset in (0, 2))
    last_pixel = tf.cast(tf.gather(sizes, axes, axis=1), tf.float32) - 1
    last = last_pixel + 1 if repeat_last_cells else last_pixel
    # The division is in float64. In float32, Grappler would multiply by the reciprocal, which rounds differently from
    # crop_and_resize.
    stride = tf.cast((end - start) * last, tf.float64) / np.maximum(np.repeat(grid, grid) - 1.0, 1)
    points = start * last + steps * tf.cast(stride, tf.float32)
    inside = (points >= 0) & (points <= last)
    points = tf.where(inside, points, 0.0)
    lower = tf.floor(points)
    around = tf.stack([lower, tf.math.ceil(points)], -1)
    if repeat_last_cells:
        around = tf.minimum(around, tf.expand_dims(last_pixel, -1))
    down, across = (tf.cast(part, first.dtype) for part in tf.split(around, [rows, columns], 1))
    row_starts = tf.reshape(first, [-1, 1, 1]) + down * tf.reshape(tf.gather(sizes, 1, axis=1), [-1, 1, 1])
    pixels = tf.reshape(row_starts, [-1, rows, 1, 2, 1]) + tf.reshape(across, [-1, 1, columns, 1, 2])
    return Taps(pixels, points - lower, tf.cast(inside, tf.float32))


def crop_masks(masks: tf.Tensor, boxes: tf.Tensor, mask_ids: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Return crops [N, *grid] of `masks` [G, height, width].

    The operations are in the same order as in crop_and_resize, since the caller rounds and many samples are exactly
    0.5.
    """
    _, height, width = shape_of(masks)
    size, area = (tf.cast(x, mask_ids.dtype) for x in ([[height, width]], height * width))
    taps = find_taps(boxes, mask_ids * area, size, grid)
    (down, across), (rows_inside, columns_inside) = (tf.split(x, list(grid), 1) for x in (taps.beyond, taps.inside))
    left, right = tf.unstack(tf.cast(tf.gather(tf.reshape(masks, [-1]), taps.pixels), tf.float32), axis=-1)
    upper, lower = tf.unstack(left + (right - left) * tf.reshape(across, [-1, 1, grid[1], 1]), axis=-1)
    blended = upper + (lower - upper) * tf.expand_dims(down, 2)
    return blended * tf.expand_dims(rows_inside, 2) * tf.expand_dims(columns_inside, 1)


def blending(shares: tf.Tensor, cells: int) -> tf.Tensor:
    """Return the weights [..., cells] that interpolate a row of cells linearly at the positions `shares` [...].

    Positions run from 0 to 1 along the row. Beyond the outermost centres, the end cells are repeated.
    """
    places = tf.maximum(tf.minimum(shares * cells - 0.5, cells - 1), 0)
    return tf.nn.relu(1 - tf.abs(tf.expand_dims(places, -1) - np.arange(cells, dtype=np.float32)))
