"""`tf.image.crop_and_resize`, rewritten with gathers.

That op waits for the host on a GPU, has no deterministic gradient, and becomes a loop over the boxes in ONNX.
Indices here have the type of those passed in: a GPU needs int64, since its int32 kernels run on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.ops.tensors import Size, shape_of

# For each map: its first row in FlatMaps.pixels, its height and its width.
Layout = list[tuple[Size, Size, Size]]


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


def map_layout(maps: Sequence[tf.Tensor]) -> Layout:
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

    `beyond` and `inside` are [N, (y, x), S], where S is the larger of the crop's rows and columns.
    """

    pixels: tf.Tensor  # [N, rows, columns, upper or lower, left or right]
    beyond: tf.Tensor  # from 0 at the upper or left pixel to 1 at the next
    inside: tf.Tensor  # False where the sample misses the map and reads zero

    def weights(self) -> tf.Tensor:
        """Return the bilinear weights [samples, 4], in the order of `pixels`."""
        rows, columns = grid = self.pixels.shape[1:3]
        both = tf.where(tf.expand_dims(self.inside, -1), tf.stack([1 - self.beyond, self.beyond], -1), 0.0)
        down, across = _by_axis(both, grid)
        return tf.reshape(tf.reshape(down, [-1, rows, 1, 2, 1]) * tf.reshape(across, [-1, 1, columns, 1, 2]), [-1, 4])


def _by_axis(values: tf.Tensor, grid: Sequence[int]) -> list[tf.Tensor]:
    """Split [N, (y, x), S, ...] into [N, rows, ...] and [N, columns, ...]."""
    halves = zip(tf.unstack(values, 2, 1), grid, strict=True)
    return [half if count == max(grid) else half[:, :count] for half, count in halves]


def corners_of(boxes: tf.Tensor) -> list[tf.Tensor]:
    """Split `boxes` [N, 4] into their near and their far corners, each [N, (y, x), 1]."""
    return tf.split(tf.reshape(boxes, [-1, 4, 1]), 2, 1)


def corner_to_corner(boxes: tf.Tensor, last: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Return the points [N, (y, x), S], in pixels, at which crop_and_resize samples normalised `boxes` [N, 4].

    `last` [N or 1, (y, x), 1] is each map's last row and column.
    """
    start, end = corners_of(boxes)
    # A single sample lies in the middle.
    steps = np.array([np.arange(max(grid)) + 0.5 * (count == 1) for count in grid], np.float32)
    # The division is in float64. In float32, Grappler would multiply by the reciprocal, which rounds differently from
    # crop_and_resize.
    stride = tf.cast((end - start) * last, tf.float64) / np.maximum(np.reshape(grid, [2, 1]) - 1.0, 1)
    return start * last + steps * tf.cast(stride, tf.float32)


def centres_of_cells(near: tf.Tensor, size: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Return the centres [N, (y, x), S] of a `grid` of cells that tile boxes of `size`, whose corners are `near`."""
    return near + size * np.array([(np.arange(max(grid)) + 0.5) / count for count in grid], np.float32)


class Placement(NamedTuple):
    """Where each of N crops finds its map in a table of pixels. An axis of 1 in place of N serves all crops."""

    first: tf.Tensor  # [N], the map's first row in the table
    width: tf.Tensor  # [N], of the same type
    last: tf.Tensor  # float32 [N, (y, x), 1], the map's last row and column

    @classmethod
    def in_stack(cls, indices: tf.Tensor, height: Size, width: Size) -> "Placement":
        """Place crops on the maps `indices` [N] of a stack in which all have one size."""
        area, row = (tf.cast(x, indices.dtype) for x in (height * width, width))
        return cls(indices * area, row, tf.cast([[[height - 1], [width - 1]]], tf.float32))


def find_taps(points: tf.Tensor, maps: Placement, grid: Sequence[int], reach: tf.Tensor | None = None) -> Taps:
    """Find the pixels around `points` [N, (y, x), S], of which the first `grid` (rows, columns) count.

    A point past its map's last pixel reads zero, unless it is within `reach`, up to which that pixel is repeated.
    """
    rows, columns = grid
    inside = (points >= 0) & (points <= (maps.last if reach is None else reach))
    points = tf.where(inside, points, 0.0)
    lower = tf.floor(points)
    around = tf.minimum(tf.expand_dims(lower, -1) + np.arange(2, dtype=np.float32), tf.expand_dims(maps.last, -1))
    down, across = (tf.cast(part, maps.first.dtype) for part in _by_axis(around, grid))
    row_starts = tf.reshape(maps.first, [-1, 1, 1]) + down * tf.reshape(maps.width, [-1, 1, 1])
    pixels = tf.reshape(row_starts, [-1, rows, 1, 2, 1]) + tf.reshape(across, [-1, 1, columns, 1, 2])
    return Taps(pixels, points - lower, inside)


def gather_crops(pixels: tf.Tensor, taps: Taps) -> tf.Tensor:
    """Return float32 crops [N, rows, columns, depth] from a table of `pixels` [pixels, depth]."""
    corners, weights = tf.reshape(taps.pixels, [-1, 4]), taps.weights()
    if fusion.target() == "portable":
        terms = [tf.cast(tf.gather(pixels, corners[:, n]), tf.float32) * weights[:, n, None] for n in range(4)]
        samples = sum(terms[1:], terms[0])
    else:
        samples = tf.matmul(tf.expand_dims(weights, 1), tf.cast(tf.gather(pixels, corners), tf.float32))
    return tf.reshape(samples, [-1, *taps.pixels.shape[1:3], pixels.shape[-1]])


def with_blank_border(batch: tf.Tensor) -> tf.Tensor:
    """Add a pixel of zeros around images [batch, H, W, C], so that samples fade out across the images' edges."""
    return tf.pad(batch, [(0, 0), (1, 1), (1, 1), (0, 0)])


def crop_cells(batch: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Return crops [N, *grid, C] of the `images` [N] in `batch` [batch, H, W, C].

    `boxes` [N, 4] are in continuous coordinates. A `grid` of cells tiles each, and is sampled at the cells' centres.
    """
    (_, height, width, channels), (near, far) = shape_of(batch), corners_of(boxes)
    # Points count from the centre of the border's corner pixel, which is half a pixel before the image's edge.
    points = centres_of_cells(near, far - near, grid) * tf.cast([[height], [width]], tf.float32) + 0.5
    taps = find_taps(points, Placement.in_stack(images, height + 2, width + 2), grid)
    return gather_crops(tf.reshape(with_blank_border(batch), [-1, channels]), taps)


def crop_masks(masks: tf.Tensor, boxes: tf.Tensor, mask_ids: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Return crops [N, *grid] of `masks` [G, height, width].

    The operations are in the same order as in crop_and_resize, since the caller rounds and many samples are exactly
    0.5.
    """
    maps = Placement.in_stack(mask_ids, *shape_of(masks)[1:])
    taps = find_taps(corner_to_corner(boxes, maps.last, grid), maps, grid)
    down, across = _by_axis(taps.beyond, grid)
    rows_inside, columns_inside = _by_axis(tf.cast(taps.inside, tf.float32), grid)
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
