"""ROI align over the feature pyramid."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mrcnn.conventions import MATTERPORT, as_conventions
from mrcnn.network import shortcuts
from mrcnn.network.boxes import area, cell_centres, off_the_border
from mrcnn.network.tensors import Float32Layer, log2_graph, parse_image_meta_graph

# The FPN paper sends a box of this side, in pixels, to P4.
CANONICAL_SIDE = 224.0


def _neighbours(start: tf.Tensor, end: tf.Tensor, length: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Along one axis, the pixels [N, count, 2] that crop_and_resize blends into each sample, and their weights."""
    last = tf.cast(length - 1, tf.float32)[:, None]
    if count == 1:
        points = 0.5 * (start + end)[:, None] * last
    else:
        # Divided in float64, or the optimiser's multiplying by the reciprocal would round unlike the kernel.
        stride = tf.cast(tf.cast((end - start)[:, None] * last, tf.float64) / (count - 1), tf.float32)
        points = start[:, None] * last + tf.range(count, dtype=tf.float32) * stride
    inside = (points >= 0) & (points <= last)
    points = tf.where(inside, points, 0.0)
    beyond = points - tf.floor(points)
    pixels = tf.cast(tf.stack([tf.floor(points), tf.math.ceil(points)], -1), tf.int32)
    return pixels, tf.stack([1 - beyond, beyond], -1) * tf.cast(inside, tf.float32)[..., None]


def _taps(
    boxes: tf.Tensor, images: tf.Tensor, chosen: tf.Tensor, maps: Sequence[tf.Tensor], grid: Sequence[int]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each sample's pixels [samples, 4], counted through all `maps`; their weights; and the pixels in each map."""
    shapes = tf.stack([tf.shape(level) for level in maps])
    counts = shapes[:, 0] * shapes[:, 1] * shapes[:, 2]
    height, width = tf.gather(shapes[:, 1], chosen), tf.gather(shapes[:, 2], chosen)
    first = tf.gather(tf.cumsum(counts, exclusive=True), chosen) + images * height * width
    rows, row_weights = _neighbours(boxes[:, 0], boxes[:, 2], height, grid[0])
    columns, column_weights = _neighbours(boxes[:, 1], boxes[:, 3], width, grid[1])
    # The axes are ROI, sample row, sample column, upper or lower, left or right.
    pixels = (first[:, None, None] + rows * width[:, None, None])[:, :, None, :, None] + columns[:, None, :, None]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None]
    return tf.reshape(pixels, [-1, 4]), tf.reshape(weights, [-1, 4]), counts


def _spread(
    upstream: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, chosen: tf.Tensor, maps: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """The gradient of each of `maps`, from that of the crops [N, height, width, depth] taken at the levels `chosen`.

    TensorFlow's own CPU kernel loses terms at random: its threads add into the same pixels without a lock.
    """
    upstream = tf.convert_to_tensor(upstream)
    pixels, weights, counts = _taps(boxes, images, chosen, maps, upstream.shape[1:3])
    shares = tf.matmul(weights[..., None], tf.reshape(upstream, [-1, 1, upstream.shape[-1]]))
    sums = tf.math.unsorted_segment_sum(shares, pixels, tf.reduce_sum(counts))
    return [tf.reshape(part, tf.shape(x)) for part, x in zip(tf.split(sums, counts, num=len(maps)), maps, strict=True)]


def _gather_crops(
    maps: Sequence[tf.Tensor], chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, grid: Sequence[int]
) -> tf.Tensor:
    """`_crop_levels` without crop_and_resize, which becomes a loop over the boxes in ONNX."""
    pixels, weights, _ = _taps(boxes, images, chosen, maps, grid)
    depth = maps[0].shape[-1]
    flat = tf.concat([tf.reshape(level, [-1, depth]) for level in maps], 0)
    terms = [tf.gather(flat, pixels[:, corner]) * weights[:, corner, None] for corner in range(4)]
    return tf.reshape(sum(terms[1:], terms[0]), [-1, *grid, depth])


def _repeat_last_cells(level: tf.Tensor) -> tf.Tensor:
    level = tf.concat([level, level[:, -1:]], 1)
    return tf.concat([level, level[:, :, -1:]], 2)


def _crop_levels(
    levels: Sequence[tf.Tensor], chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, grid: Sequence[int]
) -> tf.Tensor:
    """Samples [N, *grid, depth] from corner to corner of each box, on its `chosen` level."""
    if (allowed := shortcuts.allowed()) and allowed.target == "portable":
        return _gather_crops(levels, chosen, boxes, images, grid)

    @tf.custom_gradient
    def cropped(*maps: tf.Tensor) -> tuple[tf.Tensor, Any]:
        members = [tf.where(tf.equal(chosen, index))[:, 0] for index in range(len(maps))]
        crops = [
            tf.image.crop_and_resize(level, tf.gather(boxes, rows), tf.gather(images, rows), grid)
            for level, rows in zip(maps, members, strict=True)
        ]
        in_order = tf.gather(tf.concat(crops, 0), tf.argsort(tf.concat(members, 0)))
        return in_order, lambda upstream: _spread(upstream, boxes, images, chosen, maps)

    return cropped(*levels)


class PyramidROIAlign(Float32Layer):
    """Takes [boxes [batch, N, 4], image metas, P2, P3, P4, P5]; gives crops [batch, N, *pool_shape, depth]."""

    def __init__(self, pool_shape: Sequence[int], *, conventions: Any = MATTERPORT, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_shape = tuple(pool_shape)
        self.conventions = as_conventions(conventions)

    # Keras 2 rewrites what a layer calls, and in TensorFlow 2.10 that breaks zip(strict=True).
    @tf.autograph.experimental.do_not_convert
    def crop(self, boxes: tf.Tensor, images: tf.Tensor, metas: tf.Tensor, levels: Sequence[tf.Tensor]) -> tf.Tensor:
        """Crops [N, *pool_shape, depth] of `boxes` [N, 4], box i lying in the batch's image `images[i]`."""
        boxes, samples = tf.stop_gradient(off_the_border(boxes)), self.conventions.roi_samples
        shape = parse_image_meta_graph(metas)["image_shape"][0]
        above_p4 = log2_graph(tf.sqrt(tf.nn.relu(area(boxes))) / (CANONICAL_SIDE / tf.sqrt(shape[0] * shape[1])))
        above_p4 = tf.floor(above_p4 + 1e-6) if self.conventions.floor_roi_level else tf.round(above_p4)
        # An empty box has a logarithm of minus infinity, so clip before the cast.
        chosen = tf.cast(tf.clip_by_value(2 + above_p4, 0, 3), tf.int32)
        maps = [tf.cast(level, tf.float32) for level in levels[:4]]
        if not samples:
            return _crop_levels(maps, chosen, boxes, images, self.pool_shape)

        # A box spans a cell at least. With the last cell repeated, a map's corners are the image's.
        one_cell = 1 / tf.cast(tf.gather(tf.stack([tf.shape(level)[1:3] for level in maps]), chosen), tf.float32)
        boxes = tf.concat([boxes[:, :2], tf.maximum(boxes[:, 2:], boxes[:, :2] + one_cell)], 1)
        maps = [_repeat_last_cells(level) for level in maps]
        grid = tuple(side * samples for side in self.pool_shape)
        crops = _crop_levels(maps, chosen, cell_centres(boxes, grid), images, grid)
        return tf.nn.avg_pool2d(crops, samples, samples, "VALID")

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        boxes, metas, *levels = inputs
        batch, count = tf.shape(boxes)[0], tf.shape(boxes)[1]
        crops = self.crop(tf.reshape(boxes, [-1, 4]), tf.range(batch * count) // count, metas, levels)
        crops = tf.reshape(crops, [batch, count, *self.pool_shape, levels[0].shape[-1]])
        crops.set_shape(self.compute_output_shape([tensor.shape for tensor in inputs]))
        return crops

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[0][:2], *self.pool_shape, input_shape[2][-1])

    def get_config(self) -> dict[str, Any]:
        own = {"pool_shape": self.pool_shape, "conventions": dataclasses.asdict(self.conventions)}
        return {**super().get_config(), **own}
