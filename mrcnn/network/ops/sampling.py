"""Choosing the proposals that the heads learn from."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.ops.boxes import clip_boxes_graph, is_filled, overlaps_graph
from mrcnn.network.ops.tensors import shape_of

POSITIVE_IOU = 0.5
CROWD_IOU = 0.001


class Sample(NamedTuple):
    """Each image's TRAIN_ROIS_PER_IMAGE slots: positives, then negatives, then zeros. The ids are int64."""

    rois: tf.Tensor  # [batch, slots, 4]
    class_ids: tf.Tensor  # [batch, slots], 0 unless positive
    proposal_ids: tf.Tensor  # [batch, slots], the proposal in each slot
    instance_ids: tf.Tensor  # [batch, slots], the object that a positive covers


def positive_slots(config: Config) -> int:
    """Return the largest number of positive ROIs in an image's sample. They take its first slots."""
    return int(config.TRAIN_ROIS_PER_IMAGE * config.ROI_POSITIVE_RATIO)


def object_boxes(gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor) -> tf.Tensor:
    """Return the boxes [..., G, 4] that USE_GT_ROIS adds to the proposals. Crowds and padding become zeros."""
    return tf.where(gt_class_ids[..., None] > 0, gt_boxes, 0.0)


def jittered_boxes(gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor, seeds: tf.Tensor, count: int) -> tf.Tensor:
    """Return boxes [batch, count, 4] of random objects, with each edge moved by up to 0.4 of the side.

    Crowds give zeros.
    """
    # Each seed is reversed, since the sampling priorities are drawn from the seed itself.
    with tf.device("CPU:0"):  # The seeds lie on the host, where this costs a GPU no launches.
        draws = tf.stack([tf.random.stateless_uniform([count, 6], seed[::-1]) for seed in tf.unstack(seeds)])
        choices, strengths, shifts = tf.split(draws, [1, 1, 4], 2)
        shifts = (0.1 + 0.3 * strengths) * (2 * shifts - 1)
    objects = tf.reduce_sum(tf.cast(tf.not_equal(gt_class_ids, 0), tf.float32), 1, keepdims=True)
    chosen = tf.cast(tf.squeeze(choices, 2) * objects, tf.int64)
    boxes = tf.gather(object_boxes(gt_class_ids, gt_boxes), chosen, batch_dims=1)
    near, far = tf.split(boxes, 2, 2)
    return clip_boxes_graph(boxes + tf.concat([far - near] * 2, 2) * shifts, (0, 0, 1, 1))


def best_objects(overlaps: tf.Tensor, gt_class_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each box's highest IoU with an object [batch, N], and that object's index. `overlaps` is [batch, N, G]."""
    with_objects = tf.where(tf.expand_dims(gt_class_ids > 0, 1), overlaps, 0.0)
    return tf.reduce_max(with_objects, 2), tf.argmax(with_objects, 2)


def is_on_a_crowd(overlaps: tf.Tensor, gt_class_ids: tf.Tensor) -> tf.Tensor:
    """Return bool [batch, N] for boxes whose IoUs with the labels are `overlaps` [batch, N, G]."""
    return tf.reduce_max(tf.where(tf.expand_dims(gt_class_ids < 0, 1), overlaps, 0.0), 2) >= CROWD_IOU


def sample_rois(
    proposals: tf.Tensor, priorities: tf.Tensor, gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor, config: Config
) -> Sample:
    """Choose among each image's `proposals` [batch, N, 4], highest `priorities` [batch, N] first, in fixed shapes.

    The priorities are uniform draws from [0, 1). `gt_class_ids` [batch, G] is 0 on padding and negative on crowds,
    which are neither object nor background.
    """
    overlaps, is_object = overlaps_graph(proposals, gt_boxes), gt_class_ids > 0
    best_ious, best_ids = best_objects(overlaps, gt_class_ids)
    is_positive = best_ious >= POSITIVE_IOU
    is_negative = ~(is_positive | is_on_a_crowd(overlaps, gt_class_ids)) & is_filled(proposals)
    # One sort lists the positives, then the negatives. A uniform draw has 23 bits, so adding 1 rounds none away.
    keys = tf.where(is_positive, priorities + 1, tf.where(is_negative, priorities, -1.0))
    order = tf.cast(tf.math.top_k(keys, shape_of(keys)[1]).indices, tf.int64)

    slots = float(config.TRAIN_ROIS_PER_IMAGE)
    positives, negatives = (tf.reduce_sum(tf.cast(x, tf.float32), 1, keepdims=True) for x in (is_positive, is_negative))
    found = tf.minimum(positives, positive_slots(config))
    # Negatives keep the ratio, so few positives leave slots unfilled; an image without objects fills them all.
    filled = tf.where(
        tf.reduce_any(is_object, 1, keepdims=True), tf.floor(1.0 / config.ROI_POSITIVE_RATIO * found), slots
    )
    slot = tf.range(slots)
    positive, real = slot < found, slot < tf.minimum(filled, found + negatives)
    ranks = tf.where(real, tf.where(positive, slot, slot + (positives - found)), 0.0)

    chosen, none = tf.gather(order, tf.cast(ranks, tf.int64), batch_dims=1), np.int64(0)
    instance_ids = tf.where(positive, tf.gather(best_ids, chosen, batch_dims=1), none)
    return Sample(
        tf.where(tf.expand_dims(real, 2), tf.gather(proposals, chosen, batch_dims=1), 0.0),
        tf.where(positive, tf.gather(tf.cast(gt_class_ids, tf.int64), instance_ids, batch_dims=1), none),
        tf.where(real, chosen, none),
        instance_ids,
    )
