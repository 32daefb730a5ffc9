"""Turning classified ROIs into final detections, and finding objects that were detected under two classes.

Boxes are normalised.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.fast import fusion
from mrcnn.network.ops.bilinear import blending
from mrcnn.network.ops.boxes import BoxCoder, area, clip_boxes_graph, overlaps_graph
from mrcnn.network.ops.coordinates import coordinates_for, normalised_windows
from mrcnn.network.ops.tensors import (
    Float32Layer,
    Size,
    in_chunks,
    pack_slots,
    pad_rows,
    per_image,
    shape_of,
)
from mrcnn.structures.masks import SAME_BOX_IOU, SAME_MASK_IOU

# Two masks are compared only if their boxes have this IoU or more. It is low, since a duplicate's box often fits much
# worse than its mask.
_NEAR_IOU = 0.3
_ROWS_IN_A_CHUNK = 128
# Two masks are compared on a grid of this many points a side, which spans both boxes.
_GRID = 48


class Threshold(NamedTuple):
    """DETECTION_MIN_CONFIDENCE, and whether DETECTION_CLASSES is "every"."""

    min_score: float | tf.Tensor
    every_class: bool | tf.Tensor

    @classmethod
    def of(cls, config: Config) -> "Threshold":
        return cls(config.DETECTION_MIN_CONFIDENCE or 0, config.DETECTION_CLASSES != "best")


_replaced = contextvars.ContextVar[tuple[Threshold, Threshold] | None]("threshold", default=None)


@contextlib.contextmanager
def replacing_threshold(config: Config, threshold: Threshold) -> Iterator[None]:
    """Trace with `threshold` in place of that of `config`, so that the threshold can be an input of the graph.

    A custom part that selects by a threshold of its own keeps it.
    """
    token = _replaced.set((Threshold.of(config), threshold))
    try:
        yield
    finally:
        _replaced.reset(token)


def _threshold(config: Config) -> Threshold:
    own, replaced = Threshold.of(config), _replaced.get()
    return replaced[1] if replaced and replaced[0] == own else own


def refine_detections_graph(
    rois: tf.Tensor, probs: tf.Tensor, deltas: tf.Tensor, window: tf.Tensor, config: Config
) -> tf.Tensor:
    """Return one image's detections [DETECTION_MAX_INSTANCES, (y1, x1, y2, x2, class id, score)].

    They come best first, padded with zeros. The arguments are rois [N, 4], probs [N, classes], deltas [N, classes, 4],
    and the normalised `window` of the image that is not padding.
    """
    classes = tf.cast(shape_of(probs)[1], tf.int64)
    class_ids = tf.range(classes)
    min_score, every_class = _threshold(config)
    eligible = (class_ids > 0) & (probs >= min_score) & ((class_ids == tf.argmax(probs, 1)[:, None]) | every_class)
    scores = tf.reshape(tf.where(eligible, probs, -1.0), [-1])
    # A GPU decodes every pair of an ROI and a class, since it would wait for the host to learn how many are eligible.
    pairs = tf.range(tf.size(scores), dtype=tf.int64) if fusion.target() == "gpu" else tf.where(scores >= 0)[:, 0]
    deltas, scores = tf.gather(tf.reshape(deltas, [-1, 4]), pairs), tf.gather(scores, pairs)
    boxes = BoxCoder.of(config, config.BBOX_STD_DEV).decode(tf.gather(rois, pairs // classes), deltas)
    boxes = clip_boxes_graph(boxes, window)
    rows = tf.concat([boxes, tf.stack([tf.cast(pairs % classes, tf.float32), scores], 1)], 1)
    # A box found in the padding has no area left by now, and must not use up a slot.
    return suppress(rows, area(boxes) > 0, config, config.DETECTION_MAX_INSTANCES)


def suppress(rows: tf.Tensor, wanted: tf.Tensor, config: Config, limit: Size) -> tf.Tensor:
    """Apply non-maximum suppression within each class to `rows` [N, (y1, x1, y2, x2, class id, score, ...)].

    Rows that are not `wanted` [N], or have a score of -1, are left out. The result is cut, or padded with zeros, to
    `limit` rows.
    """
    # Each class gets its own tile of a square grid, so that one suppression serves all of them.
    side = math.isqrt(config.NUM_CLASSES) + 1
    tile_row = tf.floor((rows[:, 4] + 0.5) / side)
    tiles, scores = tf.stack([tile_row, rows[:, 4] - tile_row * side] * 2, 1), tf.where(wanted, rows[:, 5], -1.0)
    kept = tf.image.non_max_suppression(rows[:, :4] + tiles, scores, limit, config.DETECTION_NMS_THRESHOLD, -0.5)
    return pad_rows(tf.gather(rows, kept), limit)


def revised(outputs: Mapping[str, tf.Tensor], config: Config) -> dict[str, tf.Tensor]:
    """Apply a head's "revised_boxes" and "score_factors", if there are any, to the "detections" in `outputs`.

    Each output is [batch, slots, ...]. The detections are filtered, suppressed and sorted again, and the other outputs
    are reordered to match.
    """
    others = dict(outputs)
    if not others.keys() & {"revised_boxes", "score_factors"}:
        return others
    boxes, class_ids, scores = tf.split(others.pop("detections"), [4, 1, 1], 2)
    scores *= tf.expand_dims(others.pop("score_factors", 1.0), -1)
    count = shape_of(scores)[1]
    slots = tf.zeros_like(scores) + tf.range(count, dtype=tf.float32)[:, None]

    def choose(rows: tf.Tensor) -> tf.Tensor:
        has_area = (rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])
        sure = (rows[:, 4] > 0) & (rows[:, 5] >= _threshold(config).min_score)
        return suppress(rows, has_area & sure, config, count)

    rows = per_image(choose, [tf.concat([others.pop("revised_boxes", boxes), class_ids, scores, slots], 2)], tf.float32)
    first_slots = tf.cast(tf.range(tf.shape(rows)[0])[:, None] * count, tf.int64)
    order = first_slots + tf.cast(rows[..., 6], tf.int64)
    moved = {name: tf.gather(tf.reshape(x, [-1, *shape_of(x)[2:]]), order) for name, x in others.items()}
    return {"detections": rows[..., :6], **moved}


class DetectionLayer(Float32Layer):
    """Applies `refine_detections_graph` to a batch. It takes [rois, probs, deltas, image metas]."""

    def __init__(self, config: Config | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config or Config()
        self.coordinates = coordinates_for(conventions_of(self.config))

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        windows = normalised_windows(inputs[3], self.coordinates)

        def refine(rois: tf.Tensor, probs: tf.Tensor, deltas: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
            return refine_detections_graph(rois, probs, deltas, window, self.config)

        return per_image(refine, [*inputs[:3], windows], tf.float32)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0][0], self.config.DETECTION_MAX_INSTANCES, 6


def repeats(detections: tf.Tensor, masks: tf.Tensor | None = None) -> tf.Tensor:
    """Return bool [N]: which of one image's `detections` [N, 6] duplicate a better detection of another class.

    `detections` come best first, and suppression has already removed the duplicates within each class. `masks` are the
    probabilities [N, h, w] inside the boxes.
    """
    count = tf.shape(detections)[0]
    places = tf.range(count, dtype=tf.float32)

    def of_chunk(chunk: tf.Tensor) -> tf.Tensor:
        class_ids, ious = chunk[:, 4:5], overlaps_graph(chunk[:, :4], detections[:, :4])
        rivals = (class_ids > 0) & tf.not_equal(class_ids, detections[:, 4]) & (places < chunk[:, 6:])
        if masks is None:
            return tf.reduce_any(rivals & (ious >= SAME_BOX_IOU), 1)
        pairs, real = pack_slots(tf.reshape(rivals & (ious >= _NEAR_IOU), [-1]))
        rows, others = tf.cast(pairs, tf.int32) // count, tf.cast(pairs, tf.int32) % count
        own = tf.cast(tf.gather(chunk[:, 6], rows), tf.int32)
        same = real & (_mask_ious(detections[:, :4], masks, own, others) >= SAME_MASK_IOU)
        return tf.reduce_any(tf.equal(tf.range(_ROWS_IN_A_CHUNK)[:, None], rows) & same, 1)

    return in_chunks(of_chunk, _ROWS_IN_A_CHUNK, 7)(tf.concat([detections, places[:, None]], 1))[:count]


def _mask_ious(boxes: tf.Tensor, masks: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Return the IoU [P] of mask `first[i]` with mask `second[i]`, for P pairs of indices."""
    one, other = tf.gather(boxes, first), tf.gather(boxes, second)
    near, far = tf.minimum(one, other)[:, :2, None], tf.maximum(one, other)[:, 2:, None]
    points = near + (far - near) * ((np.arange(_GRID, dtype=np.float32) + 0.5) / _GRID)  # [P, (y, x), _GRID]

    def on_grid(ids: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
        shares = (points - box[:, :2, None]) / tf.maximum(box[:, 2:] - box[:, :2], 1e-12)[..., None]
        inside = tf.cast((shares >= 0) & (shares <= 1), tf.float32)
        down, across = (blending(shares[:, i], masks.shape[i + 1]) * inside[:, i, :, None] for i in (0, 1))
        return tf.cast(tf.matmul(down @ tf.gather(masks, ids), across, transpose_b=True) >= 0.5, tf.float32)

    a, b = on_grid(first, one), on_grid(second, other)
    return tf.reduce_sum(a * b, [1, 2]) / tf.maximum(tf.reduce_sum(tf.maximum(a, b), [1, 2]), 1)
