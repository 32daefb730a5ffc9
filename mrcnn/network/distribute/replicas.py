"""Running one function on every replica, on one machine or several, and summing values over the replicas."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from mrcnn.network.distribute.devices import claim_cpus, device_kind, has_nccl
from mrcnn.network.distribute.watchdog import Result, Watchdog

# These start far above the keys that tf.distribute hands out, which count up from 1.
_group_keys = itertools.count(2**20)
_instance_keys = itertools.count(2**30)


class CollectiveGroup:
    """A group of `size` devices, on any number of machines, that sum values by TensorFlow's collective op.

    Every machine must make its groups in the same order. `implementation` is "nccl" or "ring".
    """

    def __init__(self, size: int, implementation: str) -> None:
        self.size, self.implementation = size, implementation
        self._key = next(_group_keys)
        self._instances: dict[Hashable, int] = {}

    def sum(self, value: tf.Tensor, label: Hashable) -> tf.Tensor:
        """Return the sum of the devices' values. All calls with one `label` must have the same shape and type."""
        # TensorFlow keeps a record of each instance key for good, so a new key at each step would leak.
        if label not in self._instances:
            self._instances[label] = next(_instance_keys)
        # The op gets no timeout, which would leave two sleeping threads behind for each sum. The Watchdog keeps the
        # time instead.
        return tf.raw_ops.CollectiveReduceV2(
            input=value,
            group_size=self.size,
            group_key=self._key,
            instance_key=self._instances[label],
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint=self.implementation,
        )


class Replicas:
    """A distribution strategy, and this machine's `devices` in it.

    `group` sums over all replicas. It is None if there is one replica, or if replicas share a device.
    """

    machine, machines = 0, 1

    def __init__(self, strategy: Any, devices: Sequence[str], group: CollectiveGroup | None = None) -> None:
        self.strategy, self.devices, self.group = strategy, tuple(devices), group

    @property
    def count(self) -> int:
        return len(self.devices) * self.machines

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

    def captures_of(
        self, traced: tf.types.experimental.ConcreteFunction, variables: Iterable[tf.Variable]
    ) -> list[list[tf.Tensor]] | None:
        """Return, for each local replica, the captures with which `traced` works on that replica's `variables`.

        `traced` must read the first replica's copies. The result is None if it uses other variables too.
        """
        mirrored = (variable.values for variable in variables if hasattr(variable, "values"))
        handles = {id(copies[0].handle): [copy.handle for copy in copies] for copies in mirrored}
        captured = traced.captured_inputs
        if any(x.dtype == tf.resource and id(x) not in handles for x in captured):
            return None
        return [[handles[id(x)][n] if id(x) in handles else x for x in captured] for n in range(len(self.devices))]

    def sum_over_machines(self, values: npt.ArrayLike) -> np.ndarray:
        """Add up a vector of numbers from every machine. All machines must call this together."""
        return np.asarray(values, np.float64)

    def wait_for_all_machines(self) -> None:
        """Return when every machine has called this or one has died, however long that takes."""

    def from_chief(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the first machine's `values` on every machine. All machines must call this together."""
        return self.sum_over_machines(values if self.is_chief else np.zeros(len(values)))

    def watching(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """In a cluster, end the job if `seconds` pass within this block without a call of `note`."""
        return contextlib.nullcontext()

    def note(self, activity: str, extra_seconds: float = 0) -> None:
        """Record the activity that this machine starts now, which the error names if the job stalls."""

    def result(self, future: "Future[Result]") -> Result:
        """Wait for work that needs the other machines."""
        return future.result()


class ClusterReplicas(Replicas):
    """The replicas of `machines` machines, of which this is number `machine`."""

    def __init__(
        self, strategy: tf.distribute.Strategy, machine: int, machines: int, nccl: bool, seconds: float
    ) -> None:
        devices = strategy.extended.worker_devices
        super().__init__(strategy, devices, CollectiveGroup(len(devices) * machines, "nccl" if nccl else "ring"))
        self.machine, self.machines = machine, machines
        # These sums run on the CPUs, so that they cannot get between those of a step that is still running on the GPUs.
        self._hosts = CollectiveGroup(machines, "ring")
        self._host = tf.DeviceSpec.from_string(devices[0]).replace(device_type="CPU", device_index=0).to_string()
        self._summing = ThreadPoolExecutor(1, "mrcnn-cluster")
        self._watchdog = Watchdog(seconds)

    def sum_over_machines(self, values: npt.ArrayLike) -> np.ndarray:
        with self._watchdog.watching():
            return self.result(self._summing.submit(self._sum_over_hosts, np.asarray(values, np.float64)))

    def wait_for_all_machines(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            self._summing.submit(self._sum_over_hosts, np.zeros(1)).result()

    def _sum_over_hosts(self, values: np.ndarray) -> np.ndarray:
        with tf.device(self._host):
            return self._hosts.sum(tf.constant(values), values.shape).numpy()

    def watching(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        self._watchdog.seconds = seconds
        return self._watchdog.watching()

    def note(self, activity: str, extra_seconds: float = 0) -> None:
        self._watchdog.note(activity, extra_seconds)

    def result(self, future: "Future[Result]") -> Result:
        return self._watchdog.result(future)


def place_on(device: str, arrays: Any) -> Any:
    """Copy a nest of arrays to `device`."""
    with tf.device(device):
        return tf.nest.map_structure(tf.convert_to_tensor, arrays)


@functools.cache
def _mirrored(kind: str, count: int) -> Replicas:
    nccl = kind == "GPU" and has_nccl(count)
    # The default collectives abort if one process has two strategies of different sizes.
    reduction = tf.distribute.NcclAllReduce() if nccl else tf.distribute.ReductionToOneDevice()
    devices = [f"/device:{kind}:{index}" for index in range(count)]
    strategy = tf.distribute.MirroredStrategy(devices, reduction)
    distinct = len(tf.config.list_logical_devices(kind)) >= count
    return Replicas(strategy, devices, CollectiveGroup(count, "nccl" if nccl else "ring") if distinct else None)


def local_replicas(count: int, device: str) -> Replicas:
    """Return `count` replicas on this machine, as GPU_COUNT and DEVICE describe them."""
    kind = device_kind(count, device)
    if device == "cpu":
        claim_cpus(count)
    if count > 1:
        return _mirrored(kind, count)
    # A new tensor shows the default device, or that of an enclosing `with tf.device(...)`.
    return Replicas(None, ["/device:CPU:0" if kind == "CPU" else tf.identity(0.0).device])
