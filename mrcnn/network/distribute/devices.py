"""Which of this machine's devices a model runs on."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# Devices are fixed once TensorFlow starts, and a later model may want more replicas than the first.
SPARE_CPU_DEVICES = 8


class DeviceError(RuntimeError):
    """The devices that the settings ask for are not there."""


def claim_cpus(count: int) -> None:
    """Split the CPU into logical devices, if TensorFlow has not started.

    If TensorFlow has started, it puts the replicas on the CPU devices that exist. They use the same cores either way.
    """
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
        with contextlib.suppress(RuntimeError):
            logical = [tf.config.LogicalDeviceConfiguration() for _ in range(max(count, SPARE_CPU_DEVICES))]
            tf.config.set_logical_device_configuration(cpu, logical)


def _reuse_cpu_memory() -> None:
    """Have TensorFlow keep freed memory, if it has not started. Otherwise page faults take a third of `detect`."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # That allocator's own limit is 64 GB.
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**24))


def count_gpus() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def has_nccl(gpus: int) -> bool:
    """Return whether NCCL can be used. It exists only on Linux, and needs a physical GPU for each replica."""
    return sys.platform == "linux" and 0 < gpus <= count_gpus() and os.environ.get("MRCNN_NCCL") != "off"


def claim_gpus(count: int) -> int:
    """Keep TensorFlow to the first `count` GPUs, with memory that grows on demand. Returns how many are usable.

    This changes nothing that the user has set up already, and nothing at all once TensorFlow has started.
    """
    gpus = tf.config.get_visible_devices("GPU")
    splits = [tf.config.get_logical_device_configuration(gpu) for gpu in gpus]
    if any(splits):
        return sum(len(split or [None]) for split in splits)
    # Slurm tasks that share a node see all its GPUs unless they are bound to some, so each task takes its share.
    first = int(os.environ.get("SLURM_LOCALID") or 0) * count
    own = gpus[first : first + count] if len(gpus) >= first + count else gpus[:count]
    if len(own) == count:
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices(own, "GPU")
    _grow_on_demand(own)
    return len(gpus)


def _grow_on_demand(gpus: Sequence[Any]) -> None:
    for gpu in gpus:
        with contextlib.suppress(RuntimeError, ValueError):  # TensorFlow has started, or the user has split the GPU
            tf.config.experimental.set_memory_growth(gpu, True)


def device_kind(count: int, device: str) -> str:
    """Return "GPU" or "CPU" for the settings GPU_COUNT = `count` and DEVICE = `device`.

    This does not start TensorFlow's devices, so the process can still join a cluster.
    """
    if device not in ("auto", "cpu"):
        raise ValueError(f"Expected the device 'auto' or 'cpu', received {device!r}.")
    if device == "cpu" or count == 0:
        # The GPUs stay visible for a later model, but starting TensorFlow must not take all their memory.
        _grow_on_demand(tf.config.get_visible_devices("GPU"))
        _reuse_cpu_memory()
        return "CPU"
    usable = claim_gpus(count)
    if usable >= count:
        return "GPU"
    if count == 1:
        _reuse_cpu_memory()
        return "CPU"
    # MirroredStrategy itself would put the missing GPUs' replicas on the CPU without a word.
    found = tf.config.list_physical_devices()
    message = (
        f"GPU_COUNT is {count}, but TensorFlow can use {usable} GPU(s). Devices found: "
        f"{', '.join(each.name.split(':', 1)[1] for each in found)}. "
    )
    if sum(each.device_type == "GPU" for each in found) >= count:
        raise DeviceError(message + "A process keeps the GPUs of its first model: build the one with the most first.")
    raise DeviceError(
        message + "Lower GPU_COUNT, check the driver, CUDA_VISIBLE_DEVICES and the [gpu] extra, "
        "or run the replicas on the CPU with "
        "DEVICE = 'cpu' (or MRCNN_DEVICE=cpu)."
    )
