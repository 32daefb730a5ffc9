"""What `mold_inputs` and `image_anchors` do in NumPy, as graph operations on an image of any size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.loader.placement import AveragingResizer, Resizer, TorchvisionResizer, resizer_for
from mrcnn.network.ops.boxes import norm_boxes_graph
from mrcnn.network.ops.tensors import along_rows
from mrcnn.structures.anchors import anchor_layout
from mrcnn.structures.resizing import NUDGE


class MoldedTensors(NamedTuple):
    image: tf.Tensor  # float32 [H, W, C], the mean subtracted
    window: tf.Tensor  # int32 [4], in pixels
    meta: tf.Tensor


def _resample(pixels: tf.Tensor, length: tf.Tensor, fade: bool = False) -> tf.Tensor:
    """Interpolate linearly between rows. Beyond the edge lies zero with `fade`, or else the edge's value."""
    source = tf.shape(pixels)[0]
    step = tf.cast(source, tf.float64) / tf.cast(length, tf.float64)
    places = tf.cast((tf.cast(tf.range(length), tf.float64) + 0.5) * step - 0.5, tf.float32)
    before, terms = tf.floor(places), []
    for offset, weights in enumerate((1 - (places - before), places - before)):
        taps = tf.cast(before, tf.int32) + offset
        inside = tf.maximum(tf.minimum(taps, source - 1), 0)
        weights *= tf.cast(tf.equal(taps, inside), tf.float32) if fade else 1
        terms.append(tf.cast(tf.gather(pixels, inside), tf.float32) * tf.reshape(weights, [-1, 1, 1]))
    return terms[0] + terms[1]


def _average(pixels: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Shrink to `length` rows, each of which is the mean of the span that it covers."""
    source = tf.shape(pixels)[0]
    step = tf.cast(source, tf.float64) / tf.cast(length, tf.float64)
    edges = tf.cast(tf.range(length + 1), tf.float64) * step
    within = tf.minimum(tf.cast(edges, tf.int32), source - 1)
    past = tf.reshape(tf.cast(tf.cast(within + 1, tf.float64) - edges, tf.float32), [-1, 1, 1])
    # The values are centred on zero, so that the running sums stay small enough for float32.
    values = tf.cast(pixels, tf.float32) - 128
    sums = tf.gather(tf.cumsum(values), within) - past * tf.gather(values, within)
    return (sums[1:] - sums[:-1]) / tf.cast(step, tf.float32) + 128


def _resized(image: tf.Tensor, size: tf.Tensor, to_rows: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Resize both axes with `to_rows`. ONNX Runtime is several times as quick on whole rows as on single pixels."""

    def transposed(pixels: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.transpose(to_rows(pixels, size[axis]), [1, 0, 2])

    is_kept = tf.reduce_all(tf.equal(size, tf.shape(image)[:2]))
    return tf.cond(is_kept, lambda: tf.cast(image, tf.float32), lambda: transposed(transposed(image, 0), 1))


def _canvas_for(size: tf.Tensor, resizer: Resizer) -> tf.Tensor:
    if resizer.config.IMAGE_RESIZE_MODE == "square":
        return tf.constant([resizer.config.IMAGE_MAX_DIM] * 2)
    return (size + resizer.multiple - 1) // resizer.multiple * resizer.multiple


def _size_as_matterport(image: tf.Tensor, config: Config) -> tf.Tensor:
    """Return the scaled (height, width). It is computed in float64, so that it is rounded as in Python."""
    sides = tf.cast(tf.shape(image)[:2], tf.float64)
    short, long = tf.reduce_min(sides), tf.reduce_max(sides)
    scale = tf.maximum((config.IMAGE_MIN_DIM or 0) / short, max(config.IMAGE_MIN_SCALE or 0, 1))
    if config.IMAGE_SCALE:
        longest = tf.maximum(tf.round(long * config.IMAGE_SCALE), 1)
        scale = tf.constant(config.IMAGE_SCALE, tf.float64) if config.IMAGE_SCALE >= 1 else longest / long
    elif config.IMAGE_RESIZE_MODE != "pad64":
        scale = tf.where(tf.round(long * scale) > config.IMAGE_MAX_DIM, config.IMAGE_MAX_DIM / long, scale)
    return tf.maximum(tf.cast(tf.round(sides * scale), tf.int32), 1)


def _resize_as_matterport(image: tf.Tensor, resizer: Resizer) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the scaled pixels, their (height, width), and their corner on the canvas."""
    size = _size_as_matterport(image, resizer.config)
    pixels = _resized(image, size, functools.partial(_resample, fade=True))
    return tf.maximum(pixels, tf.cast(tf.reduce_min(image), tf.float32)), size, (_canvas_for(size, resizer) - size) // 2


def _resize_as_torchvision(image: tf.Tensor, resizer: Resizer) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    config, sides = resizer.config, tf.cast(tf.shape(image)[:2], tf.float64)
    short, long = tf.reduce_min(sides), tf.reduce_max(sides)
    scale = tf.minimum((config.IMAGE_MIN_DIM or config.IMAGE_MAX_DIM) / short, config.IMAGE_MAX_DIM / long)
    size = tf.maximum(tf.cast(sides * (config.IMAGE_SCALE or scale), tf.int32), 1)
    return _resized(image, size, _resample), size, tf.zeros(2, tf.int32)


def _resize_by_averaging(image: tf.Tensor, resizer: Resizer) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    size = _size_as_matterport(image, resizer.config)
    shrinks = tf.reduce_all(size <= tf.shape(image)[:2])
    pixels = tf.cond(shrinks, lambda: _resized(image, size, _average), lambda: _resized(image, size, _resample))
    return pixels, size, tf.zeros(2, tf.int32)


_RESIZE_IN_GRAPH = {
    Resizer: _resize_as_matterport,
    TorchvisionResizer: _resize_as_torchvision,
    AveragingResizer: _resize_by_averaging,
}


def mold(image: tf.Tensor, config: Config) -> MoldedTensors:
    """Resize and pad a uint8 image [H, W, C], and subtract the mean."""
    resizer, original, channels = resizer_for(config), tf.shape(image), config.IMAGE_CHANNEL_COUNT
    pixels, size, corner = _RESIZE_IN_GRAPH[type(resizer)](image, resizer)
    if not resizer.keeps_fractions:
        pixels = tf.floor(pixels + NUDGE)
    canvas = _canvas_for(size, resizer)
    colour = resizer.blank_canvas((1, 1, channels), "float32" if resizer.keeps_fractions else "uint8").astype("float32")
    padding = tf.concat([tf.stack([corner, canvas - size - corner], 1), [[0, 0]]], 0)
    pixels = tf.ensure_shape(pixels, shape := [None, None, channels])
    padded = tf.ensure_shape(tf.pad(pixels - along_rows(colour, pixels), padding), shape)
    molded = padded + along_rows(colour - np.float32(config.MEAN_PIXEL), padded)
    window = tf.concat([corner, corner + size], 0)
    # The network reads neither the id, the scale nor the active classes.
    meta = tf.concat([[0], original, canvas, [channels], window, [0] * (1 + config.NUM_CLASSES)], 0)
    return MoldedTensors(molded, window, tf.cast(meta, tf.float32))


def anchors_for(size: tf.Tensor, config: Config) -> tf.Tensor:
    """Return normalised anchors [A, 4] for a molded image of `size` (height, width)."""
    layout, levels = anchor_layout(config), []
    for level, stride in enumerate(layout.strides[: len(layout.scales)]):
        cells = (size + stride - 1) // stride
        around, step = layout.around_origin(level).astype(np.float32), layout.step(level, size, cells)
        ys, xs = (tf.cast(tf.range(0, cells[i], layout.anchor_stride) * step[i], tf.float32) for i in (0, 1))
        centres = ys[:, None, None, None] * [1, 0, 1, 0] + xs[:, None, None] * [0, 1, 0, 1]
        levels.append(tf.reshape(centres + around, [-1, 4]))
    return norm_boxes_graph(tf.concat(levels, 0), size, continuous=conventions_of(config).continuous_boxes)
