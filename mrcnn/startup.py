"""Importing TensorFlow without its start-up messages, and finding out why it cannot use a GPU."""

import contextlib
import gc
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from mrcnn.compatibility import Card, card_fault, check_installation, how_to_get_cuda, installed_versions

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


def start_tensorflow() -> None:
    """Import TensorFlow quietly, unless it is imported already. Devices can still be set up afterwards.

    TensorFlow's notices and warnings are hidden and its errors show, unless the user has set TF_CPP_MIN_LOG_LEVEL.
    """
    if "tensorflow" in sys.modules:
        return
    check_installation()
    with contextlib.nullcontext() if _LOG_LEVEL in os.environ else _without_noise():
        os.environ.setdefault(_LOG_LEVEL, "2")
        import_tensorflow()
        import tensorflow as tf

        # The first look for GPUs prints some of the noise.
        tf.config.list_physical_devices("GPU")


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


def why_no_gpu() -> str | None:
    """Say why TensorFlow has none of this machine's NVIDIA GPUs, and what to do.

    Returns None if TensorFlow has a GPU, if the machine has none, or if CUDA_VISIBLE_DEVICES hides them on purpose.
    """
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not _nvidia_smi("-L").startswith("GPU "):
        if not _has_nvidia_card_on_bus():
            return None
        return (
            "nvidia-smi lists no GPU, so NVIDIA's driver is missing or does not reach this process. Install the driver "
            "and reboot. A container needs `--gpus all`, and a cluster's job has to ask for a GPU."
        )
    versions, build = installed_versions(), tf.sysconfig.get_build_info()
    versions.setdefault("tensorflow", tf.__version__)
    # TensorFlow hides a card that is too old for it. Drivers from before 2022 cannot answer this query.
    listed = _nvidia_smi("--query-gpu=name,compute_cap", "--format=csv,noheader")
    cards = [Card(name, (int(a), int(b))) for name, a, b in re.findall(r"(?m)^(.+), (\d+)\.(\d+)$", listed)]
    faults = [card_fault(card, versions["tensorflow"], build.get("cuda_compute_capabilities")) for card in cards]
    if build.get("is_cuda_build") and faults and all(faults):
        return faults[0]
    return how_to_get_cuda(versions, bool(build.get("is_cuda_build")))


def _nvidia_smi(*arguments: str) -> str:
    """Return what nvidia-smi prints, or nothing if it cannot be run."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["nvidia-smi", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_WAIT).stdout
    return ""


def _has_nvidia_card_on_bus() -> bool:
    """Look for an NVIDIA GPU on Linux's PCI bus, which needs no driver."""
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
