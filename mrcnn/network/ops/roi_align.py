"""ROI align over the feature pyramid."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from mrcnn.conventions import Conventions
from mrcnn.network.fast import fusion
from mrcnn.network.ops.bilinear import (
    FlatMaps,
    Placement,
    Taps,
    centres_of_cells,
    corner_to_corner,
    corners_of,
    crop_cells,
    find_taps,
    flatten_maps,
    gather_crops,
    map_layout,
    with_blank_border,
)
from mrcnn.network.ops.boxes import cell_centres, off_the_border
from mrcnn.network.ops.tensors import parse_image_meta_graph, shape_of

# The FPN paper sends a box of this side, in pixels, to P4.
CANONICAL_SIDE = 224.0
Maps: TypeAlias = Sequence[tf.Tensor] | FlatMaps


def _sizes(maps: Sequence[tf.Tensor], less: int = 0) -> tf.Tensor:
    """Return float32 [maps, (height, width), 1], with `less` subtracted."""
    return tf.cast([[[height - less], [width - less]] for _, height, width in map_layout(maps)], tf.float32)


def _placement(maps: Sequence[tf.Tensor], chosen: tf.Tensor, images: tf.Tensor) -> Placement:
    """Place each crop on its image's `chosen` level. Pixels are numbered through all `maps`."""
    layout, batch = map_layout(maps), shape_of(maps[0])[0]
    firsts = tf.concat([first + tf.range(batch) * (height * width) for first, height, width in layout], 0)
    return Placement(
        tf.gather(tf.cast(firsts, images.dtype), chosen * tf.cast(batch, images.dtype) + images),
        tf.gather(tf.cast([width for _, _, width in layout], images.dtype), chosen),
        tf.gather(_sizes(maps, less=1), chosen),
    )


def _corner_taps(
    boxes: tf.Tensor, images: tf.Tensor, chosen: tf.Tensor, maps: Sequence[tf.Tensor], grid: Sequence[int]
) -> Taps:
    placed = _placement(maps, chosen, images)
    return find_taps(corner_to_corner(boxes, placed.last, grid), placed, grid)


def _crop_gradients(
    upstream: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, chosen: tf.Tensor, maps: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Return the gradient of each of `maps`, given the gradient `upstream` of crops [N, height, width, depth].

    TensorFlow's own CPU kernel loses terms at random: its threads add into the same pixels without a lock.
    """
    upstream = tf.convert_to_tensor(upstream)
    taps, shapes = _corner_taps(boxes, images, chosen, maps, upstream.shape[1:3]), [shape_of(x) for x in maps]
    counts = [batch * height * width for batch, height, width, _ in shapes]
    shares = tf.matmul(tf.expand_dims(taps.weights(), 2), tf.reshape(upstream, [-1, 1, upstream.shape[-1]]))
    sums = tf.math.unsorted_segment_sum(shares, tf.reshape(taps.pixels, [-1, 4]), sum(counts))
    return list(map(tf.reshape, tf.split(sums, tf.stack(counts), num=len(maps)), shapes))


def crop_pixels(batch: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, side: int) -> tf.Tensor:
    """Return `crop_cells` for side x side cells, in the target's quickest form."""
    boxes, grid = tf.stop_gradient(boxes), (side, side)
    if fusion.target() in ("gpu", "portable"):
        return crop_cells(batch, boxes, images, grid)
    sides = tf.cast(shape_of(batch)[1:3] * 2, tf.float32)
    boxes = (cell_centres(boxes, grid) * sides + 0.5) / (sides + 1)
    return tf.image.crop_and_resize(with_blank_border(batch), boxes, tf.cast(images, tf.int32), grid)


def _repeat_last_cells(level: tf.Tensor) -> tf.Tensor:
    level = tf.concat([level, level[:, -1:]], 1)
    return tf.concat([level, level[:, :, -1:]], 2)


def _crop_and_resize(
    levels: Sequence[tf.Tensor], chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, grid: Sequence[int]
) -> tf.Tensor:
    """Return samples [N, *grid, depth] from corner to corner of each box, on its `chosen` level."""
    images, chosen = tf.cast(images, tf.int32), tf.cast(chosen, tf.int32)

    def cropped(*maps: tf.Tensor) -> tuple[tf.Tensor, Any]:
        members = [tf.where(tf.equal(chosen, index))[:, 0] for index in range(len(maps))]
        crops = [
            tf.image.crop_and_resize(level, tf.gather(boxes, rows), tf.gather(images, rows), grid)
            for level, rows in zip(maps, members, strict=True)
        ]
        in_order = tf.gather(tf.concat(crops, 0), tf.argsort(tf.concat(members, 0)))
        return in_order, lambda upstream: _crop_gradients(upstream, boxes, images, chosen, maps)

    return cropped(*levels)[0] if fusion.detecting() else tf.custom_gradient(cropped)(*levels)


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
        finest: bool | tf.Tensor = False,
    ) -> tf.Tensor:
        """Return crops [N, *cells, depth] of `boxes` [N, 4]. Box i lies in the batch's image `images[i]`.

        Each crop comes from the level that suits its box's size or, where `finest` (a bool, or bool [N]) says so, from
        P2. Given FlatMaps and int64 `images`, this works in fixed shapes and never makes a GPU wait for the host.
        """
        boxes = tf.stop_gradient(boxes)
        if not isinstance(levels, FlatMaps):
            levels = [tf.cast(level, tf.float32) for level in levels[:4]]
            levels = flatten_maps(levels, tf.float32) if fusion.target() == "portable" else levels
        chosen = self._levels(boxes, metas, images.dtype) * tf.cast(tf.logical_not(finest), images.dtype)
        return self._sample(levels, chosen, boxes, images, cells)

    def _levels(self, boxes: tf.Tensor, metas: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Return 0 to 3 for P2 to P5. A box's level is 4 + log2(sqrt(area) / CANONICAL_SIDE), rounded."""
        doublings = np.array([-1, 0, 1]) - (1e-6 if self.floor_level else 0.5)
        least_areas = (CANONICAL_SIDE**2 * 4**doublings).astype(np.float32)
        image_area, (near, far) = tf.reduce_prod(parse_image_meta_graph(metas)["image_shape"][0, :2]), corners_of(boxes)
        return tf.reduce_sum(tf.cast(tf.reduce_prod(far - near, 1) >= least_areas / image_area, dtype), 1)

    def _sample(
        self, levels: Maps, chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, cells: Sequence[int]
    ) -> tf.Tensor:
        boxes = off_the_border(boxes)
        if isinstance(levels, FlatMaps):
            return gather_crops(levels.pixels, _corner_taps(boxes, images, chosen, levels.maps, cells))
        return _crop_and_resize(levels, chosen, boxes, images, cells)


@dataclasses.dataclass(frozen=True)
class AveragingPooler(Pooler):
    """torchvision's ROI align: the cells tile the box, and each is the mean of `samples` x `samples` points."""

    samples: int

    def _sample(
        self, levels: Maps, chosen: tf.Tensor, boxes: tf.Tensor, images: tf.Tensor, cells: Sequence[int]
    ) -> tf.Tensor:
        # Each box is grown to one cell at least. Once a map's last row and column are repeated, its corner samples lie
        # on the image's corners.
        grid, (near, far) = tuple(side * self.samples for side in cells), corners_of(boxes)
        sizes = tf.gather(_sizes(levels.maps if isinstance(levels, FlatMaps) else levels), chosen)
        if isinstance(levels, FlatMaps):
            points = centres_of_cells(near * sizes, tf.maximum((far - near) * sizes, 1), grid)
            taps = find_taps(points, _placement(levels.maps, chosen, images), grid, reach=sizes)
            crops = gather_crops(levels.pixels, taps)
        else:
            boxes = cell_centres(tf.reshape(tf.concat([near, tf.maximum(far, near + 1 / sizes)], 1), [-1, 4]), grid)
            crops = _crop_and_resize([_repeat_last_cells(level) for level in levels], chosen, boxes, images, grid)
        return tf.nn.avg_pool2d(crops, self.samples, self.samples, "VALID") if self.samples > 1 else crops


def pooler_for(conventions: Conventions) -> Pooler:
    floor_level, samples = conventions.floor_roi_level, conventions.roi_samples
    return AveragingPooler(floor_level, samples) if samples else Pooler(floor_level)
