"""What `scale_intensity` does in NumPy, as graph operations that ONNX has too."""

import numpy as np
import tensorflow as tf

from mrcnn.io.pixels.levels import COPY_WHITES, FAULTY_RANGE, GRID_SIDE, OVERSHOOT, SOLID_SIDE, type_range, white_levels
from mrcnn.io.pixels.scaling import ROUNDING, STEP_LENGTH, STEP_PERCENTILES, Statistics, keeping_blank
from mrcnn.io.pixels.settings import IntensityScaling

# This stands for infinity. The ONNX converter turns tf.where into products, which would spread infinity and NaN.
_LARGEST = 1e30
_Range = tuple[tf.Tensor, tf.Tensor]


def scale_in_graph(image: tf.Tensor, scaling: IntensityScaling | None) -> tf.Tensor:
    """Return uint8 [H, W, C] for an `image` of that shape and of any numeric type."""
    dtype = np.dtype(image.dtype.as_numpy_dtype)
    if scaling is None or (scaling.keeps_uint8 and dtype == np.uint8):
        return image
    pixels = tf.cast(image, tf.float32)
    pixels = tf.clip_by_value(tf.where(tf.math.is_nan(pixels), -_LARGEST, pixels), -_LARGEST, _LARGEST)
    black, white = _black_and_white(pixels, dtype, scaling)
    has_range = white > black
    scaled = (pixels - black) / tf.where(has_range, white - black, 1.0) * 255
    scaled = tf.round(tf.clip_by_value(scaled, 0, 255)) * tf.cast(has_range, tf.float32)
    return tf.ensure_shape(tf.cast(scaled, tf.uint8), image.shape)


def _black_and_white(pixels: tf.Tensor, dtype: np.dtype, scaling: IntensityScaling) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the values that become 0 and 255, each a scalar or [C]. `dtype` is the image's original type."""
    if scaling.method == "bit_depth":
        return _bit_depth_range(pixels, dtype)
    if scaling.method != "percentiles":
        black, white = np.transpose(scaling.ranges or [type_range(dtype)]).astype(np.float32)
        return tf.constant(black), tf.constant(white)
    planes = [pixels[:, :, i : i + 1] for i in range(pixels.shape[2])] if scaling.per_channel else [pixels]
    statistics = [_statistics(plane, scaling.percentiles) for plane in planes]
    ranges = [
        _chosen(own.high > own.low, (own.low, own.high), _own_range(plane, own.solid_low, own.solid_high))
        for plane, own in zip(planes, statistics, strict=True)
    ]
    if scaling.keep_blank:
        ranges = keeping_blank(ranges, statistics, scaling.usual, tf)
    blacks, whites = zip(*ranges, strict=True)
    return tf.stack(blacks), tf.stack(whites)


def _is_finite(values: tf.Tensor) -> tf.Tensor:
    return tf.abs(values) < _LARGEST


def _extremes(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    finite = _is_finite(values)
    return tf.reduce_min(tf.where(finite, values, _LARGEST)), tf.reduce_max(tf.where(finite, values, -_LARGEST))


def _chosen(condition: tf.Tensor, pair: _Range, other: _Range) -> _Range:
    return tf.where(condition, pair[0], other[0]), tf.where(condition, pair[1], other[1])


def _solid_extremes(pixels: tf.Tensor) -> _Range:
    def brightest(values: tf.Tensor) -> tf.Tensor:
        # The padding leaves a result for an image that is smaller than a square.
        values = tf.where(_is_finite(values), values, -_LARGEST)
        values = tf.pad(values, [(0, SOLID_SIDE - 1), (0, SOLID_SIDE - 1), (0, 0)], constant_values=-_LARGEST)
        for _ in range(SOLID_SIDE - 1):
            values = tf.minimum(values[1:], values[:-1])
            values = tf.minimum(values[:, 1:], values[:, :-1])
        return tf.reduce_max(values)

    low, high = -brightest(-pixels), brightest(pixels)
    return _chosen(_is_finite(high), (low, high), _extremes(pixels))


def _own_range(pixels: tf.Tensor, solid_low: tf.Tensor, solid_high: tf.Tensor) -> _Range:
    (low, high), limit = _extremes(pixels), FAULTY_RANGE * (solid_high - solid_low)
    return _chosen((limit > 0) & (limit < high - low), (solid_low, solid_high), (low, high))


def _bit_depth_range(pixels: tf.Tensor, dtype: np.dtype) -> _Range:
    low, high = _solid_extremes(pixels)
    found = _own_range(pixels, low, high)
    low, high = _chosen(tf.equal(low, 0) & tf.equal(high, 0), _extremes(pixels), (low, high))
    for level in reversed(white_levels(dtype)):
        found = _chosen((low >= -OVERSHOOT * high) & (high <= level * (1 + OVERSHOOT)), (0.0, float(level)), found)
    values = tf.minimum(tf.maximum(_grid(pixels), tf.minimum(low, high)), high)
    for white, exceeded in reversed(COPY_WHITES) if dtype == np.uint16 else ():
        step = white / 255
        is_copy = tf.reduce_max(tf.abs(values - tf.round(values / step) * step)) < 0.99
        found = _chosen(is_copy & (high > exceeded) & (high <= white), (0.0, float(white)), found)
    return found


def _grid(pixels: tf.Tensor, shift: int = 0) -> tf.Tensor:
    """Return the sample of values that `grid_of` takes, flattened."""
    size = tf.shape(pixels)[:2]
    step = (tf.reduce_max(size) + GRID_SIDE - 1) // GRID_SIDE
    rows, columns = (tf.minimum(tf.range(0, size[axis], step) + shift, size[axis] - 1) for axis in (0, 1))
    return tf.reshape(tf.gather(tf.gather(pixels, rows), columns, axis=1), [-1])


def _percentiles(values: tf.Tensor, finite: tf.Tensor, percentiles: tuple[float, ...]) -> list[tf.Tensor]:
    # The values are sorted from the greatest down, and those that are not finite come last.
    falling = tf.math.top_k(tf.where(finite, values, -_LARGEST), tf.size(values)).values
    count = tf.reduce_sum(tf.cast(finite, tf.int32))
    last = tf.maximum(count - 1, 0)
    ranks = tf.cast(tf.cast(last, tf.float64) * np.divide(percentiles, 100) + 0.5, tf.int32)
    return tf.unstack(tf.gather(falling, last - ranks) * tf.cast(count > 0, tf.float32), len(percentiles))


def _statistics(pixels: tf.Tensor, percentiles: tuple[float, float]) -> Statistics:
    """Return every statistic of the values. TensorFlow prunes the ones that a scaling does not use."""
    grid, shifted = _grid(pixels), _grid(pixels, STEP_LENGTH)
    finite = _is_finite(grid) & _is_finite(shifted)
    steps = tf.abs(shifted - grid) * tf.cast(finite, tf.float32)
    grain, edge = _percentiles(steps, finite, STEP_PERCENTILES)
    grain += ROUNDING * tf.cast(tf.reduce_max(tf.abs(steps - tf.round(steps))) <= 0, tf.float32)
    low, median, high = _percentiles(grid, _is_finite(grid), (percentiles[0], 50, percentiles[1]))
    return Statistics(low, median, high, grain, edge, *_solid_extremes(pixels))
