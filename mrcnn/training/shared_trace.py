"""Compiling a function for all replicas from one trace.

`strategy.run` traces a function once for each replica, which for eight ResNets takes minutes. Here the first
replica's trace is called on every device, with that device's copies of the variables.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NoReturn

import tensorflow as tf

from mrcnn.network.distribute.replicas import CollectiveGroup, Replicas
from mrcnn.network.ops.tensors import KEPT_APART
from mrcnn.network.replica_sums import SummingContext, differentiable_sum_over_replicas

Inputs = dict[str, tf.Tensor]
ReplicaFunction = Callable[[Inputs], tf.Tensor]


class _NotShareableError(Exception):
    """The function does something that only `strategy.run` can do for it."""


class _FirstReplica(SummingContext):
    def __init__(self, strategy: tf.distribute.Strategy, group: CollectiveGroup, label: Hashable) -> None:
        super().__init__(strategy, 0)
        self._group, self._label = group, label
        self._sums: list[tf.Tensor] = []

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        # NCCL hangs unless every device starts its sums in the same order.
        with tf.control_dependencies(self._sums[-1:]):
            self._sums.append(self._group.sum(value, (self._label, len(self._sums))))
        self._sums[-1].set_shape(value.shape)
        return self._sums[-1]

    def all_reduce(
        self, reduce_op: tf.distribute.ReduceOp | str, value: tf.Tensor, options: object = None
    ) -> tf.Tensor:
        """Keras's own synchronised layers call this."""
        mean = str(getattr(reduce_op, "name", reduce_op)).upper() == "MEAN"

        def reduced(part: tf.Tensor) -> tf.Tensor:
            part = tf.convert_to_tensor(part)
            if not part.dtype.is_floating:
                raise _NotShareableError
            total = differentiable_sum_over_replicas(part)
            return total / self._group.size if mean else total

        return tf.nest.map_structure(reduced, value)

    def merge_call(self, *_: object, **__: object) -> NoReturn:
        raise _NotShareableError

    @property
    def replica_id_in_sync_group(self) -> NoReturn:
        raise _NotShareableError


def compile_for_replicas(
    replicas: Replicas,
    function: ReplicaFunction,
    spec: dict[str, tf.TensorSpec],
    variables: Iterable[tf.Variable],
    label: Hashable,
) -> tf.types.experimental.ConcreteFunction:
    """Return one compiled call, which takes a list with each local replica's inputs and returns each one's result.

    Args:
        spec: the signature of one replica's inputs.
        variables: the variables that `function` uses. If it uses others, it is traced for each replica.
        label: names the function's sums. Functions with one label, on any machine, must make the same sums.
    """
    specs = [spec] * len(replicas.devices)
    if group := replicas.group:
        try:
            return _compiled(_sharing(replicas, function, spec, variables, group, label), specs)
        except _NotShareableError:
            pass
    return _compiled(lambda inputs: replicas.run(function, inputs), specs)


def _compiled(
    function: Callable[..., object], spec: object, apart: bool = False
) -> tf.types.experimental.ConcreteFunction:
    # Inlined calls make one graph, which Grappler optimises on one core. Calls kept apart are optimised side by side.
    options = KEPT_APART if apart else {}
    return tf.function(lambda inputs: function(inputs), autograph=False, **options).get_concrete_function(spec)


def _sharing(
    replicas: Replicas,
    function: ReplicaFunction,
    spec: dict[str, tf.TensorSpec],
    variables: Iterable[tf.Variable],
    group: CollectiveGroup,
    label: Hashable,
) -> Callable[[Sequence[Inputs]], list[tf.Tensor]]:
    def on_first_replica(inputs: Inputs) -> tf.Tensor:
        with _FirstReplica(replicas.strategy, group, label):
            return function(inputs)

    traced = _compiled(on_first_replica, spec, apart=len(replicas.devices) > 1)
    if (captures := replicas.captures_of(traced, variables)) is None:
        raise _NotShareableError

    def on_every_replica(inputs: Sequence[Inputs]) -> list[tf.Tensor]:
        results = []
        for index, device in enumerate(replicas.devices):
            traced.set_external_captures(captures[index])
            with tf.device(device):
                results.append(traced(inputs[index]))
        return results

    return on_every_replica
