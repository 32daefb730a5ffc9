"""From classified ROIs to final detections."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.ops.boxes import BoxCoder, area, clip_boxes_graph
from mrcnn.network.ops.coordinates import coordinates_for
from mrcnn.network.ops.tensors import Float32Layer, Size, normalised_windows, pad_rows, per_image, shape_of


def refine_detections_graph(
    rois: tf.Tensor, probs: tf.Tensor, deltas: tf.Tensor, window: tf.Tensor, config: Config
) -> tf.Tensor:
    """One image's [DETECTION_MAX_INSTANCES, (y1, x1, y2, x2, class id, score)], best first, padded with zeros.

    Takes rois [N, 4], probs [N, classes], deltas [N, classes, 4], and the normalised part of the image that is
    not padding.
    """
    class_ids = tf.range(tf.shape(probs)[1])
    eligible = (class_ids > 0) & (probs >= (config.DETECTION_MIN_CONFIDENCE or 0))
    if config.DETECTION_CLASSES == "best":
        eligible &= class_ids == tf.argmax(probs, 1, tf.int32)[:, None]
    pairs = tf.where(eligible)  # [candidates, (ROI, class)]
    boxes = BoxCoder.of(config, config.BBOX_STD_DEV).decode(tf.gather(rois, pairs[:, 0]), tf.gather_nd(deltas, pairs))
    boxes = clip_boxes_graph(boxes, window)
    rows = tf.concat([boxes, tf.cast(pairs[:, 1:], tf.float32), tf.gather_nd(probs, pairs)[:, None]], 1)
    # A box found in the padding has no area left by now, and must not use up a slot.
    return suppress(tf.boolean_mask(rows, area(boxes) > 0), config, config.DETECTION_MAX_INSTANCES)


def suppress(rows: tf.Tensor, config: Config, limit: Size) -> tf.Tensor:
    """The best of `rows` [N, (y1, x1, y2, x2, class id, score, ...)] that overlap no better one of their class.

    They are cut, or padded with zeros, to `limit` rows.
    """
    # Each class gets its own tile of a square grid, so that one suppression serves all of them.
    side = math.isqrt(config.NUM_CLASSES) + 1
    tile_row = tf.floor((rows[:, 4] + 0.5) / side)
    tiles = tf.stack([tile_row, rows[:, 4] - tile_row * side] * 2, 1)
    kept = tf.image.non_max_suppression(rows[:, :4] + tiles, rows[:, 5], limit, config.DETECTION_NMS_THRESHOLD)
    return pad_rows(tf.gather(rows, kept), limit)


def revised(outputs: Mapping[str, tf.Tensor], config: Config) -> dict[str, tf.Tensor]:
    """`outputs`, each [batch, slots, ...], with any "revised_boxes" and "score_factors" taken into "detections".

    The detections are then chosen and ordered again, and the other outputs follow.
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
        sure = (rows[:, 4] > 0) & (rows[:, 5] >= (config.DETECTION_MIN_CONFIDENCE or 0))
        return suppress(tf.boolean_mask(rows, has_area & sure), config, count)

    rows = per_image(choose, [tf.concat([others.pop("revised_boxes", boxes), class_ids, scores, slots], 2)], tf.float32)
    first_slots = tf.range(tf.shape(rows)[0])[:, None] * count
    order = first_slots + tf.cast(rows[..., 6], tf.int32)
    moved = {name: tf.gather(tf.reshape(x, [-1, *shape_of(x)[2:]]), order) for name, x in others.items()}
    return {"detections": rows[..., :6], **moved}


class DetectionLayer(Float32Layer):
    """`refine_detections_graph` for a batch. Takes [rois, probs, deltas, image metas]."""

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
