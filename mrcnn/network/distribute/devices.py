"""Which of this machine's devices a model runs on."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Sequence

import tensorflow as tf

from mrcnn.compatibility import Card, card_fault, card_warning, installed_versions, version_check_is_on
from mrcnn.startup import why_no_gpu

# Devices are fixed once TensorFlow starts, and a later model may want more replicas than the first.
SPARE_CPU_DEVICES = 8


class DeviceError(RuntimeError):
    """The devices that the settings ask for are not there, or TensorFlow cannot run on them."""


def claim_cpus(count: int) -> None:
    """Split the CPU into logical devices, if TensorFlow has not started.

    If TensorFlow has started, it puts the replicas on the CPU devices that exist. They use the same cores either way.
    """
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
        with contextlib.suppress(RuntimeError):
            logical = [tf.config.LogicalDeviceConfiguration() for _ in range(max(count, SPARE_CPU_DEVICES))]
            tf.config.set_logical_device_configuration(cpu, logical)
            # TensorFlow ignores `set_memory_growth` once any device is split, and would take all of each GPU's memory.
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def _reuse_cpu_memory() -> None:
    """Have TensorFlow keep freed memory, if it has not started. Otherwise page faults take a third of `detect`."""
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # That allocator's own limit is 64 GB.
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**24))


def count_gpus() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def _hosts_of_logical_gpus() -> list[tf.config.PhysicalDevice]:
    """Return the physical GPU behind "GPU:0", "GPU:1" and so on. A GPU that the user has split appears repeatedly."""
    gpus = tf.config.get_visible_devices("GPU")
    return [gpu for gpu in gpus for _ in tf.config.get_logical_device_configuration(gpu) or [None]]


def has_nccl(gpus: int) -> bool:
    """Return whether NCCL can be used. It exists only on Linux, and needs a physical GPU for each replica."""
    return sys.platform == "linux" and 0 < gpus <= count_gpus() and os.environ.get("MRCNN_NCCL") != "off"


def claim_gpus(count: int) -> int:
    """Keep TensorFlow to the first `count` GPUs, with memory that grows on demand. Returns how many are usable.

    This changes nothing that the user has set up already, and nothing at all once TensorFlow has started.
    """
    gpus, usable = tf.config.get_visible_devices("GPU"), len(_hosts_of_logical_gpus())
    if not any(map(tf.config.get_logical_device_configuration, gpus)):
        # Slurm tasks that share a node see all its GPUs unless they are bound to some, so each task takes its share.
        first = int(os.environ.get("SLURM_LOCALID") or 0) * count
        own = gpus[first : first + count] if len(gpus) >= first + count else gpus[:count]
        if len(own) == count:
            with contextlib.suppress(RuntimeError):
                tf.config.set_visible_devices(own, "GPU")
        _grow_on_demand(own)
    if usable >= count or not usable:
        check_gpus(count)
    return usable


def card_of(gpu: tf.config.PhysicalDevice) -> Card | None:
    """Return the name and the compute capability of `gpu`, or None if it is not NVIDIA's."""
    details = tf.config.experimental.get_device_details(gpu)
    capability = details.get("compute_capability")
    return Card(details.get("device_name", gpu.name), capability) if capability else None


def check_gpus(count: int) -> None:
    """Raise DeviceError if TensorFlow is known to fail on one of the first `count` GPUs. This starts no device.

    A card whose kernels have yet to be compiled gets one warning, and so does one that TensorFlow cannot see.
    """
    _warn_of_unseen_gpu()
    for card in filter(None, map(card_of, _hosts_of_logical_gpus()[:count])):
        _check_card(card)


@functools.cache
def _warn_of_unseen_gpu() -> None:
    if reason := why_no_gpu():
        warnings.warn(
            f"This machine has an NVIDIA GPU that TensorFlow cannot use, so only the CPU is available. {reason}\n"
            "MRCNN_DEVICE=cpu hides this warning.",
            stacklevel=1,
        )


@functools.cache
def _check_card(card: Card) -> None:
    version = installed_versions().get("tensorflow", tf.__version__)
    binaries = tf.sysconfig.get_build_info().get("cuda_compute_capabilities")
    if version_check_is_on() and (fault := card_fault(card, version, binaries)):
        raise DeviceError(
            f"{fault}\nTo work on the CPU, give --device cpu or set MRCNN_DEVICE=cpu. "
            "MRCNN_VERSION_CHECK=off tries the GPU anyway."
        )
    if warning := card_warning(card, version, binaries):
        warnings.warn(warning, stacklevel=1)


def _grow_on_demand(gpus: Sequence[tf.config.PhysicalDevice]) -> None:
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
