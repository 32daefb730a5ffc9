"""Losses. Each is a sum and a count, so that the training step can divide by the count of the whole batch."""

from typing import NamedTuple

import tensorflow as tf


class Loss(NamedTuple):
    """A loss as two float32 scalars. Its value is sum(`total`) / sum(`terms`), with both sums over all replicas."""

    total: tf.Tensor
    terms: tf.Tensor

    @classmethod
    def over(cls, values: tf.Tensor, counted: tf.Tensor) -> "Loss":
        """Return the mean of `values` where bool `counted` is True. `counted` covers the leading axes of `values`."""
        values, each = tf.cast(values, tf.float32), 1.0
        if inner := list(range(counted.shape.rank, values.shape.rank)):
            values, each = (
                tf.reduce_sum(values, inner),
                tf.cast(tf.reduce_prod(tf.shape(values)[inner[0] :]), tf.float32),
            )
        return cls(tf.reduce_sum(tf.where(counted, values, 0.0)), tf.reduce_sum(tf.cast(counted, tf.float32)) * each)

    def mean(self) -> tf.Tensor:
        """Return `total` / `terms`, or 0 if there are no terms."""
        return tf.math.divide_no_nan(self.total, self.terms)


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Return the softmax cross-entropy [...] of integer `labels` [...] and `logits` [..., classes]."""
    return -tf.gather(tf.nn.log_softmax(logits), labels, batch_dims=labels.shape.rank)


def smooth_l1_loss(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Return the smooth L1 loss of each element: quadratic up to a difference of 1, and linear beyond."""
    error = y_pred - y_true
    # The loss is the largest value of slope * (error - slope / 2) over slopes from -1 to 1, so `slope` is its gradient.
    slope = tf.stop_gradient(tf.clip_by_value(error, -1, 1))
    return slope * (error - 0.5 * slope)


def rpn_class_loss(labels: tf.Tensor, logits: tf.Tensor) -> Loss:
    """Return the objectness loss of `logits` [batch, K, 2].

    `labels` [batch, K] is 1 on objects, -1 on background, and 0 on anchors that are ignored.
    """
    return Loss.over(cross_entropy(tf.cast(labels > 0, tf.int64), logits), tf.not_equal(labels, 0))


def rpn_bbox_loss(labels: tf.Tensor, targets: tf.Tensor, deltas: tf.Tensor) -> Loss:
    """Return the smooth L1 loss of `deltas` against `targets`, both [batch, K, 4], over the anchors on objects."""
    return Loss.over(smooth_l1_loss(targets, deltas), labels > 0)


def class_loss(class_ids: tf.Tensor, logits: tf.Tensor, active_classes: tf.Tensor) -> Loss:
    """Return the cross-entropy of slots [batch, N], except those predicted as a class that the source does not label.

    `logits` is [batch, N, classes] and `active_classes` [batch, classes].
    """
    return Loss.over(cross_entropy(class_ids, logits), is_labelled(logits, active_classes))


def is_labelled(logits: tf.Tensor, active_classes: tf.Tensor) -> tf.Tensor:
    """Return bool [batch, N]: whether each slot's likeliest class is one that its image's source labels."""
    # The argmax of NaNs may lie outside the classes.
    predicted = tf.clip_by_value(tf.argmax(logits, 2), 0, tf.cast(tf.shape(logits)[2] - 1, tf.int64))
    return tf.gather(active_classes, predicted, batch_dims=1) > 0


def bbox_loss(class_ids: tf.Tensor, targets: tf.Tensor, deltas: tf.Tensor) -> Loss:
    """Return the smooth L1 loss of the positive ROIs, each with its own class's deltas.

    `targets` is [batch, N, 4] and `deltas` is [batch, N, classes, 4].
    """
    return Loss.over(smooth_l1_loss(targets, tf.gather(deltas, class_ids, batch_dims=2)), class_ids > 0)
