"""Sums over the replicas of the current strategy.

ReplicaContext.all_reduce does the same, but searches the other replicas' whole graphs for variables at every call,
so that tracing a network with synchronised batch norm takes many minutes.
"""

from collections.abc import Callable

import tensorflow as tf


class SummingContext(tf.distribute.ReplicaContext):
    """A replica context with a `sum` of its own, which can be traced without waiting for the other replicas."""

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


def sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """Return the sum of every replica's `value`, on each of them. It passes no gradient."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return tf.stop_gradient(value)
    if isinstance(context, SummingContext):
        return tf.stop_gradient(context.sum(tf.stop_gradient(value)))
    # The reduction needs a tensor with a device. A function's argument has none, but its tf.identity does.
    total = context.merge_call(lambda strategy, x: strategy.extended.reduce_to("sum", x, x), (tf.identity(value),))
    return tf.stop_gradient(total)


def differentiable_sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """Return `sum_over_replicas(value)`, with a gradient that is the sum of the replicas' gradients."""

    @tf.custom_gradient
    def summing_gradients(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.zeros_like(x), lambda upstream: sum_over_replicas(tf.convert_to_tensor(upstream))

    return sum_over_replicas(value) + summing_gradients(value)
