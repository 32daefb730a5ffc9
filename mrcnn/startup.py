"""Importing TensorFlow without its start-up messages, and warning of a GPU that it cannot use."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from mrcnn.compatibility import check_installation

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_SECONDS_TO_WAIT = 10
# TensorFlow logs these as errors, so only a level that hides every error would hide them.
_NOISE = (
    r"(?m)^(WARNING: All log messages before absl::InitializeLog.*"
    r"|.*Unable to register cu\w+ factory.*"
    # CPUs with AVX-512 print this before the log level is read.
    r"|.*oneDNN custom operations are on.*"
    # There is no driver, or no device.
    r"|.*failed call to cuInit.*(\(303\)|\(34\)|NO_DEVICE|STUB_LIBRARY).*"
    r"(\n=== Source Location Trace.*(\n\S+:\d+\r?$)*\n\r?$)?"
    r")\n"
)
_FILTER = "import re, sys; sys.stderr.buffer.write(re.sub(sys.argv[1].encode(), b'', sys.stdin.buffer.read()))"


def import_tensorflow() -> None:
    """Check the installation and import TensorFlow.

    The garbage collector is off meanwhile, since it would take a seventh of the import's time.
    """
    check_installation()
    was_on = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    finally:
        # The next two collections would each go through all of TensorFlow's objects. Freezing and unfreezing makes
        # them old at once. That would also undo a freeze of the user's own.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def start_tensorflow(device: object = None) -> None:
    """Import TensorFlow quietly, unless it is imported already. Devices can still be set up afterwards.

    TensorFlow's notices and warnings are hidden and its errors show, unless the user has set TF_CPP_MIN_LOG_LEVEL.
    `device` is the DEVICE setting, if one was given. Unless that is "cpu", a GPU that cannot be used gets a warning.
    """
    if "tensorflow" in sys.modules:
        return
    check_installation()
    with contextlib.nullcontext() if _LOG_LEVEL in os.environ else _without_noise():
        os.environ.setdefault(_LOG_LEVEL, "2")
        import_tensorflow()
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
    unwanted = (device or os.environ.get("MRCNN_DEVICE")) == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    if not gpus and not unwanted and _has_nvidia_gpu():
        warnings.warn(
            "This machine has an NVIDIA GPU that TensorFlow cannot use, so the work runs on the CPU. Check the driver "
            f"with nvidia-smi, and install the [gpu] extra. {_LOG_LEVEL}=0 shows TensorFlow's own reason, and "
            "MRCNN_DEVICE=cpu hides this warning.",
            stacklevel=3,
        )


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """Filter what C++ writes to stderr. A second process filters, so that a crash's last message still appears."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # there is no stderr, or no Python to start
            terminal = os.dup(2)
            stack.callback(os.close, terminal)
            command = [sys.executable, "-I", "-S", "-c", _FILTER, _NOISE]
            filter_process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(_finish, filter_process)
            stack.callback(os.dup2, terminal, 2)
            os.dup2(filter_process.stdin.fileno(), 2)  # type: ignore[union-attr]
        yield


def _finish(filter_process: "subprocess.Popen[bytes]") -> None:
    # A process that started meanwhile may hold the pipe open.
    with contextlib.suppress(subprocess.TimeoutExpired):
        filter_process.communicate(timeout=_SECONDS_TO_WAIT)


def _has_nvidia_gpu() -> bool:
    """Look for an NVIDIA GPU on the PCI bus, which needs no driver, and by nvidia-smi, for Windows and WSL."""
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_SECONDS_TO_WAIT)
        return listed.stdout.startswith(b"GPU ")
    return False
