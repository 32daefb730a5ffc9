"""ROI align over the feature pyramid."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from mrcnn.conventions import Conventions
from mrcnn.network.fast import fusion
from mrcnn.network.ops.bilinear import FlatMaps, Taps, find_taps, flatten_maps, look_up, map_layout
from mrcnn.network.ops.boxes import area, cell_centres, off_the_border
from mrcnn.network.ops.tensors import log2_graph, parse_image_meta_graph, shape_of

# The FPN paper sends a box of this side, in pixels, to P4.
CANONICAL_SIDE = 224.0
Maps: TypeAlias = Sequence[tf.Tensor] | FlatMaps


def _taps(
    boxes: tf.Tensor,
    images: tf.Tensor,
    chosen: tf.Tensor,
    maps: Sequence[tf.Tensor],
    grid: Sequence[int],
    repeat_last_cells: bool = False,
) -> Taps:
    """Locate the samples of each box on its `chosen` level. Pixels are numbered through all `maps`."""
    layout = map_layout(maps)
    first, per_image = look_up([(first, height * width) for first, height, width in layout], chosen)
    sizes = tf.gather(tf.cast([[height, width] for _, height, width in layout], images.dtype), chosen)
    return find_taps(boxes, first + images * per_image, sizes, grid, repeat_last_cells)


def _crop_gradients(
    upstream: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, chosen: tf.Tensor, maps: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Return the gradient of each of `maps`, given the gradient `upstream` of crops [N, height, width, depth].

    TensorFlow's own CPU kernel loses terms at random: its threads add into the same pixels without a lock.
    """
    upstream = tf.convert_to_tensor(upstream)
    taps, shapes = _taps(boxes, images, chosen, maps, upstream.shape[1:3]), [shape_of(level) for level in maps]
    counts = [batch * height * width for batch, height, width, _ in shapes]
    shares = tf.matmul(tf.expand_dims(taps.weights(), 2), tf.reshape(upstream, [-1, 1, upstream.shape[-1]]))
    sums = tf.math.unsorted_segment_sum(shares, tf.reshape(taps.pixels, [-1, 4]), sum(counts))
    return list(map(tf.reshape, tf.split(sums, tf.stack(counts), num=len(maps)), shapes))


def _gather_crops(pixels: tf.Tensor, taps: Taps) -> tf.Tensor:
    """Return crops [N, rows, columns, depth] from `FlatMaps.pixels`."""
    corners, weights = tf.reshape(taps.pixels, [-1, 4]), taps.weights()
    if fusion.target() == "portable":
        terms = [tf.gather(pixels, corners[:, corner]) * weights[:, corner, None] for corner in range(4)]
        samples = sum(terms[1:], terms[0])
    else:
        samples = tf.matmul(tf.expand_dims(weights, 1), tf.gather(pixels, corners))
    return tf.reshape(samples, [-1, *taps.pixels.shape[1:3], pixels.shape[-1]])


def crop_pixels(batch: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, side: int) -> tf.Tensor:
    """Return crops [N, side, side, C] of the images `batch` [batch, H, W, C].

    `boxes` [N, 4] are in continuous coordinates. Each is tiled by side x side cells, which are sampled at their
    centres.
    """
    _, height, width, channels = shape_of(batch)
    sides = tf.cast([height, width] * 2, tf.float32)
    # Sampling measures from the centres of the corner pixels. With a blank border of one pixel, the image's edges lie
    # half a pixel inside those.
    batch = tf.pad(batch, [(0, 0), (1, 1), (1, 1), (0, 0)])
    boxes = (cell_centres(tf.stop_gradient(boxes), (side, side)) * sides + 0.5) / (sides + 1)
    if fusion.target() not in ("gpu", "portable"):
        return tf.image.crop_and_resize(batch, boxes, tf.cast(images, tf.int32), (side, side))
    size = tf.cast([[height + 2, width + 2]], images.dtype)
    taps = find_taps(boxes, images * tf.cast((height + 2) * (width + 2), images.dtype), size, (side, side))
    return _gather_crops(tf.reshape(batch, [-1, channels]), taps)


def _repeat_last_cells(level: tf.Tensor) -> tf.Tensor:
    level = tf.concat([level, level[:, -1:]], 1)
    return tf.concat([level, level[:, :, -1:]], 2)


def _crop_levels(
    levels: Maps,
    chosen: tf.Tensor,
    boxes: tf.Tensor,
    images: tf.Tensor,
    grid: Sequence[int],
    repeat_last_cells: bool,
) -> tf.Tensor:
    """Return samples [N, *grid, depth] from corner to corner of each box, on its `chosen` level."""
    if not isinstance(levels, FlatMaps) and fusion.target() == "portable":
        levels = flatten_maps(levels[:4], tf.float32)
    if isinstance(levels, FlatMaps):
        return _gather_crops(levels.pixels, _taps(boxes, images, chosen, levels.maps, grid, repeat_last_cells))
    levels = [tf.cast(level, tf.float32) for level in levels[:4]]
    images, chosen = tf.cast(images, tf.int32), tf.cast(chosen, tf.int32)

    def cropped(*maps: tf.Tensor) -> tuple[tf.Tensor, Any]:
        members = [tf.where(tf.equal(chosen, index))[:, 0] for index in range(len(maps))]
        crops = [
            tf.image.crop_and_resize(level, tf.gather(boxes, rows), tf.gather(images, rows), grid)
            for level, rows in zip(maps, members, strict=True)
        ]
        in_order = tf.gather(tf.concat(crops, 0), tf.argsort(tf.concat(members, 0)))
        return in_order, lambda upstream: _crop_gradients(upstream, boxes, images, chosen, maps)

    padded = map(_repeat_last_cells, levels) if repeat_last_cells else levels
    return cropped(*padded)[0] if fusion.detecting() else tf.custom_gradient(cropped)(*padded)


@dataclasses.dataclass(frozen=True)
class Pooler:
    """matterport's ROI align: one sample for each cell, from corner to corner of the box."""

    floor_level: bool

    # Keras 2 rewrites what a layer calls, and in TensorFlow 2.10 that breaks zip(strict=True).
    @tf.autograph.experimental.do_not_convert
    def crop(
        self,
        boxes: tf.Tensor,
        images: tf.Tensor,
        metas: tf.Tensor,
        levels: Maps,
        cells: Sequence[int],
        finest: bool = False,
    ) -> tf.Tensor:
        """Return crops [N, *cells, depth] of `boxes` [N, 4]. Box i lies in the batch's image `images[i]`.

        Each crop comes from the level that suits its box's size or, with `finest`, from P2. Given FlatMaps and int64
        `images`, this works in fixed shapes and never makes a GPU wait for the host.
        """
        boxes, shape = tf.stop_gradient(off_the_border(boxes)), parse_image_meta_graph(metas)["image_shape"][0]
        if finest:
            levels = levels if isinstance(levels, FlatMaps) else levels[:1]
            return self._sample(levels, tf.zeros_like(images), boxes, images, cells)
        above_p4 = log2_graph(tf.sqrt(tf.nn.relu(area(boxes))) / (CANONICAL_SIDE / tf.sqrt(shape[0] * shape[1])))
        above_p4 = tf.floor(above_p4 + 1e-6) if self.floor_level else tf.round(above_p4)
        # An empty box has a logarithm of minus infinity, so clip before the cast.
        chosen = tf.cast(tf.clip_by_value(2 + above_p4, 0, 3), images.dtype)
        return self._sample(levels, chosen, boxes, images, cells)

    def _sample(
        self, levels: Maps, chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, cells: Sequence[int]
    ) -> tf.Tensor:
        return _crop_levels(levels, chosen, boxes, images, cells, repeat_last_cells=False)


@dataclasses.dataclass(frozen=True)
class AveragingPooler(Pooler):
    """torchvision's ROI align: the cells tile the box, and each is the mean of `samples` x `samples` points."""

    samples: int

    def _sample(
        self, levels: Maps, chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, cells: Sequence[int]
    ) -> tf.Tensor:
        # Each box is grown to one cell at least. Once a map's last row and column are repeated, its corner samples lie
        # on the image's corners.
        sizes = [shape_of(level)[1:3] for level in (levels.maps if isinstance(levels, FlatMaps) else levels)]
        near, far = tf.split(boxes, 2, 1)
        boxes = tf.concat([near, tf.maximum(far, near + tf.gather(1 / tf.cast(sizes, tf.float32), chosen))], 1)
        grid = tuple(side * self.samples for side in cells)
        crops = _crop_levels(levels, chosen, cell_centres(boxes, grid), images, grid, repeat_last_cells=True)
        return tf.nn.avg_pool2d(crops, self.samples, self.samples, "VALID") if self.samples > 1 else crops


def pooler_for(conventions: Conventions) -> Pooler:
    floor_level, samples = conventions.floor_roi_level, conventions.roi_samples
    return AveragingPooler(floor_level, samples) if samples else Pooler(floor_level)
