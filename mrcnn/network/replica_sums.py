"""Sums over the replicas of the current strategy.

ReplicaContext.all_reduce does the same, but searches the other replicas' whole graphs for variables at every call,
so that tracing a network with synchronised batch norm takes many minutes.
"""

from typing import Any

import tensorflow as tf


def sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """The sum of every replica's `value`, on each of them. It passes no gradient."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return tf.stop_gradient(value)
    # The copy has a device, which a reduction needs and a function's own argument lacks.
    total = context.merge_call(lambda strategy, x: strategy.extended.reduce_to("sum", x, x), (tf.identity(value),))
    return tf.stop_gradient(total)


def differentiable_sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """`sum_over_replicas`, whose gradient is the sum of the replicas' gradients."""

    @tf.custom_gradient
    def summing_gradients(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.zeros_like(x), lambda upstream: sum_over_replicas(tf.convert_to_tensor(upstream))

    return sum_over_replicas(value) + summing_gradients(value)
