"""Running one function on every replica, whether there is one, several on this machine, or several machines."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.distribute.devices import claim_cpus, device_kind
from mrcnn.network.replica_sums import sum_over_replicas


class Replicas:
    """A strategy, this machine's `devices` in it, and this machine's place among `machines`."""

    def __init__(self, strategy: Any, devices: Sequence[str], machine: int = 0, machines: int = 1) -> None:
        self.strategy, self.devices = strategy, tuple(devices)
        self.machine, self.machines = machine, machines
        self.count = len(self.devices) * machines
        self._sum = tf.function(self._sum_over_machines, [tf.TensorSpec([None], tf.float64)], autograph=False)

    @property
    def is_chief(self) -> bool:
        return self.machine == 0

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Variables made in here have a copy on each replica."""
        with self.strategy.scope() if self.count > 1 else tf.device(self.devices[0]):
            yield

    def run(self, function: Callable[..., Any], *per_replica: Sequence[Any]) -> list[Any]:
        """Call `function` on each of this machine's replicas, and list the results.

        Each of `per_replica` holds one argument for each replica.
        """
        if self.count == 1:
            with tf.device(self.devices[0]):
                return [function(*(values[0] for values in per_replica))]
        local = len(self.devices)
        index = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group % local
        )
        results: list[Any] = [None] * local

        def on_replica(position: int) -> None:
            results[position] = function(*(values[position] for values in per_replica))

        self.strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (index,))
        return results

    def place(self, per_replica: Sequence[Any]) -> list[Any]:
        """Copy each replica's nest of arrays straight to its device."""
        placed = []
        for device, arrays in zip(self.devices, per_replica, strict=True):
            with tf.device(device):
                placed.append(tf.nest.map_structure(tf.convert_to_tensor, arrays))
        return placed

    def sum_over_machines(self, values: Any) -> np.ndarray:
        """Add up a vector of numbers from every machine. All must call this together."""
        values = np.asarray(values, np.float64)
        return values if self.machines == 1 else self._sum(values).numpy()

    def from_chief(self, values: Any) -> np.ndarray:
        """The first machine's vector of numbers. All must call this together."""
        return self.sum_over_machines(values if self.is_chief else np.zeros(len(values)))

    def _sum_over_machines(self, values: tf.Tensor) -> tf.Tensor:
        return self.run(sum_over_replicas, [values] + [tf.zeros_like(values)] * (len(self.devices) - 1))[0]


@functools.cache
def _mirrored(kind: str, count: int) -> Replicas:
    # Not the default collectives: two strategies of different sizes in one process make them abort.
    if kind == "CPU":
        reduction = tf.distribute.ReductionToOneDevice()
    elif sys.platform == "linux" and len(tf.config.get_visible_devices("GPU")) >= count:
        reduction = tf.distribute.NcclAllReduce()
    else:  # NCCL exists on Linux only, and needs a physical GPU for each replica
        reduction = tf.distribute.ReductionToOneDevice()
    devices = [f"/device:{kind}:{index}" for index in range(count)]
    return Replicas(tf.distribute.MirroredStrategy(devices, reduction), devices)


def local_replicas(count: int, device: str) -> Replicas:
    """`count` replicas on this machine, as GPU_COUNT and DEVICE describe them."""
    kind = device_kind(count, device)
    if device == "cpu":
        claim_cpus(count)
    if count > 1:
        return _mirrored(kind, count)
    # A new tensor shows the default device, or that of an enclosing `with tf.device(...)`.
    return Replicas(None, ["/device:CPU:0" if kind == "CPU" else tf.identity(0.0).device])
