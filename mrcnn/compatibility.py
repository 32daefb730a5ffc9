"""The tested combinations of Python, TensorFlow, Keras and NumPy, and the GPUs that each TensorFlow can run on.

The check of versions reads only the packages' metadata, since a broken TensorFlow can crash when it is imported.
"""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import platform
import re
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

Version = tuple[int, int]

# The installation for exports lacks other packages too, so installing TensorFlow alone would not complete it.
FULL_INSTALL = "python -m pip install ."
_PROTOBUF_IMPLEMENTATION = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"
_DISTRIBUTIONS = {
    "tensorflow": [f"tensorflow{suffix}" for suffix in ("", "-cpu", "-gpu", "-macos", "-rocm")] + ["tf-nightly"],
    "keras": ["keras", "keras-nightly"],
    "numpy": ["numpy"],
    "protobuf": ["protobuf"],
}


class Combination(NamedTuple):
    """Versions that are tested together."""

    python: str
    tensorflow: str
    keras: str
    numpy: str
    cuda: str
    cudnn: str

    @property
    def name(self) -> str:
        return "tf" + self.tensorflow.rpartition(".")[0]

    @property
    def pins(self) -> list[str]:
        return [f"tensorflow=={self.tensorflow}", f"keras=={self.keras}", f"numpy=={self.numpy}"]


# Tests check the lock files, the workflow and docs/compatibility.md against this list, which begins with the oldest.
TESTED_COMBINATIONS = (
    Combination("3.10", "2.10.1", "2.10.0", "1.26.4", cuda="11.2", cudnn="8.1"),
    Combination("3.11", "2.15.1", "2.15.0", "1.26.4", cuda="12.2", cudnn="8.9"),
    Combination("3.12", "2.16.2", "3.16.0", "1.26.4", cuda="12.3", cudnn="8.9"),
    Combination("3.12", "2.19.1", "3.16.0", "2.1.3", cuda="12.5", cudnn="9.3"),
    Combination("3.13", "2.22.0", "3.16.0", "2.5.5", cuda="12.5", cudnn="9.10"),
)

# The whole test suite runs on these versions, outside a container.
DEVELOPMENT = TESTED_COMBINATIONS[-1]._replace(python="3.11", numpy="2.4.6")

# TensorFlow 2.22's build information does not list its GPU binaries. These were read from the wheel's library.
_USUAL_BINARIES = ("sm_60", "sm_70", "sm_80", "sm_89", "compute_90")
# These are the newest tested versions with binaries for Maxwell and for Kepler cards, by the oldest card of each.
_FOR_OLD_CARDS = {(5, 0): "2.16.2", (3, 5): "2.10.1"}
# TensorFlow 2.22.1's run-time compiler aborts for these compute capabilities. It succeeds for 12.0.
_TOO_NEW_FOR_2_22 = ((10, 0), (10, 3), (11, 0), (12, 1))
_CONTAINER = "NVIDIA's container nvcr.io/nvidia/tensorflow:25.02-tf2-py3"


class Card(NamedTuple):
    """An NVIDIA GPU, with its compute capability."""

    name: str
    capability: Version

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class BrokenStackError(ImportError):
    """The installed versions are known not to work together."""


class UntestedStackWarning(UserWarning):
    """The installed versions are not a tested combination."""


def version_check_is_on() -> bool:
    return os.environ.get("MRCNN_VERSION_CHECK") != "off"


def _minor(version: str) -> Version:
    major, minor = [*re.findall(r"\d+", version), "0", "0"][:2]
    return int(major), int(minor)


def installed_versions() -> dict[str, str]:
    """Return the known versions of Python, TensorFlow, Keras, NumPy and protobuf, and TensorFlow's "installer"."""
    versions = {"python": platform.python_version()}
    for package, names in _DISTRIBUTIONS.items():
        if found := next((found for name in names for found in metadata.distributions(name=name)), None):
            versions[package] = found.version
            if package == "tensorflow":
                versions["installer"] = (found.read_text("INSTALLER") or "").strip()
    return versions


def _distance(a: str, b: str) -> int:
    (major, minor), (other_major, other_minor) = _minor(a), _minor(b)
    return abs(100 * (major - other_major) + minor - other_minor)


def _nearest_combination(versions: dict[str, str]) -> Combination:
    """Go by TensorFlow's version alone, because a driver or an operating system often dictates it."""
    installed = versions.get("tensorflow", TESTED_COMBINATIONS[-1].tensorflow)
    return min(TESTED_COMBINATIONS, key=lambda each: _distance(each.tensorflow, installed))


def _pip_line(*requirements: str) -> str:
    return "python -m pip install " + " ".join(f'"{requirement}"' for requirement in requirements)


def _faults(versions: dict[str, str]) -> list[tuple[str, list[str]]]:
    """Return each known fault with the requirements that fix it. No fix replaces a supported TensorFlow."""
    tensorflow = _minor(versions["tensorflow"])
    if tensorflow < _minor(TESTED_COMBINATIONS[0].tensorflow):
        combination = min(TESTED_COMBINATIONS, key=lambda each: _distance(each.python, versions["python"]))
        return [(f"is older than {TESTED_COMBINATIONS[0].tensorflow}, the oldest supported", combination.pins)]
    faults = []
    if tensorflow < (2, 18) and _minor(versions.get("numpy", "1")) >= (2, 0):
        # The newest versions of these packages need NumPy 2, and pip downgrades only the packages that it is given.
        fix = ["numpy<2", "opencv-python-headless<4.12", "scikit-image", "matplotlib"]
        faults.append((f"is built for NumPy 1, and NumPy is {versions['numpy']}", fix))
    # conda builds TensorFlow for its own protobuf, and protobuf's pure Python form takes any generated code.
    any_protobuf = versions.get("installer") == "conda" or os.environ.get(_PROTOBUF_IMPLEMENTATION) == "python"
    if tensorflow < (2, 12) and not any_protobuf and _minor(versions.get("protobuf", "3")) >= (4, 0):
        faults.append((f"needs protobuf 3, and protobuf is {versions['protobuf']}", ["protobuf<3.20"]))
    keras = versions.get("keras", "missing")
    if tensorflow >= (2, 16) and _minor(keras) < (3, 0):
        faults.append((f"needs Keras 3, and Keras is {keras}", ["keras>=3"]))
    if tensorflow < (2, 16) and _minor(keras) != tensorflow:
        faults.append((f"needs Keras 2.{tensorflow[1]}, and Keras is {keras}", [f"keras==2.{tensorflow[1]}.*"]))
    return faults


def _is_tested(versions: dict[str, str], combination: Combination) -> bool:
    minors = (
        _minor(versions.get(name, "")) == _minor(getattr(combination, name))
        for name in ("python", "tensorflow", "keras")
    )
    return all(minors) and _minor(versions.get("numpy", ""))[0] == _minor(combination.numpy)[0]


def check_versions(versions: dict[str, str]) -> None:
    """Raise BrokenStackError for versions known not to work, and warn of untested ones."""
    if "tensorflow" in versions and (faults := _faults(versions)):
        causes = "; it ".join(cause for cause, _ in faults)
        line = _pip_line(*(requirement for _, requirements in faults for requirement in requirements))
        raise BrokenStackError(f"TensorFlow {versions['tensorflow']} {causes}. To fix that, run:\n  {line}")
    if not any(_is_tested(versions, combination) for combination in (*TESTED_COMBINATIONS, DEVELOPMENT)):
        combination = _nearest_combination(versions)
        names = ("Python", "TensorFlow", "Keras", "NumPy")
        found = ", ".join(f"{name} {versions.get(name.lower(), 'of unknown version')}" for name in names)
        warnings.warn(
            f"mask-rcnn has not been tested with {found}, and may well work. The nearest tested combination is "
            f"{combination.name}: Python {combination.python} with {' '.join(combination.pins)}.",
            UntestedStackWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def needing(package: str, purpose: str) -> Iterator[None]:
    """Name the fix if the block cannot import `package`, which the installation for exports leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"{purpose} needs {package} ({error}). To fix that, run:\n  {_pip_line(package)}") from error


def has_tensorflow() -> bool:
    """Whether TensorFlow is installed. This does not import it."""
    return importlib.util.find_spec("tensorflow") is not None


def require_tensorflow() -> None:
    if not has_tensorflow():
        raise BrokenStackError(
            "TensorFlow is not installed, and only an exported .onnx file runs without it. To train, to export, to "
            f"open a .h5 file or to use SAM, run this in a clone of mask-rcnn:\n  {FULL_INSTALL}"
        )


@functools.cache
def check_installation() -> None:
    """Run `check_versions` once, before TensorFlow is imported. Loader processes leave that to their parent."""
    if multiprocessing.current_process().name != "MainProcess" or not version_check_is_on():
        return
    require_tensorflow()
    check_versions(installed_versions())


def gpu_install_line(tensorflow: str, installer: str | None = None) -> str:
    """Return the command that installs what the [gpu] extra does, from any folder, beside this TensorFlow version."""
    line = _pip_line(f"tensorflow[and-cuda]=={tensorflow}", "nvidia-cudnn-cu12<9.11")
    # An environment that uv has made has no pip.
    return line.replace("python -m", "uv") if installer == "uv" else line


def how_to_get_cuda(versions: dict[str, str], is_cuda_build: bool) -> str:
    """Say why this installation has no CUDA for a GPU whose driver works, and how to add it."""
    version, installer, newest = versions.get("tensorflow", "0"), versions.get("installer"), TESTED_COMBINATIONS[-1]
    if platform.system() == "Windows" and _minor(version) > (2, 10):
        return (
            f"TensorFlow {version} has no GPU support on native Windows. Install mask-rcnn with its [gpu] extra in "
            "WSL2, or use TensorFlow 2.10.1 with CUDA 11.2 and cuDNN 8.1."
        )
    if installer == "conda":
        return (
            f"TensorFlow comes from conda, so its CUDA has to as well. Run:\n  conda install tensorflow-gpu={version}"
        )
    if not is_cuda_build and platform.machine() == "aarch64":
        return f"This TensorFlow for ARM is built without CUDA. Use a build that has it, such as {_CONTAINER}."
    # The and-cuda extra can be installed from 2.15.1 on.
    has_extra = [int(number) for number in re.findall(r"\d+", version)[:3]] >= [2, 15, 1]
    line = gpu_install_line(version if has_extra else newest.tensorflow, installer)
    if not is_cuda_build:
        return f"This TensorFlow is built without CUDA. Uninstall it (tensorflow-cpu, as a rule), and run:\n  {line}"
    if not has_extra:
        return (
            f"TensorFlow {version} did not find CUDA and cuDNN. Install the versions that "
            f"https://www.tensorflow.org/install/source#gpu lists for it, or on Linux upgrade with:\n  {line}"
        )
    # PyTorch brings cuDNN too, but not the compiler.
    if all(any(metadata.distributions(name=f"nvidia-{name}-cu12")) for name in ("cudnn", "cuda-nvcc")):
        return (
            "CUDA's packages are installed, but TensorFlow could not load them; TF_CPP_MIN_LOG_LEVEL=0 shows why. "
            f"Check that nvidia-smi shows CUDA 12 or later, and repair the packages' versions with:\n  {line}"
        )
    return f"The [gpu] extra, which brings CUDA and cuDNN, is not installed. To install it, run:\n  {line}"


def _capabilities(binaries: Sequence[str] | None) -> list[Version]:
    """Turn names such as "sm_89" and "compute_90" into compute capabilities."""
    return [divmod(int(number), 10) for number in re.findall(r"\d+", " ".join(binaries or _USUAL_BINARIES))]


def _has_binaries(card: Card, tensorflow: str, binaries: Sequence[str] | None) -> bool:
    """A binary serves the later cards of its major number. NVIDIA's builds, marked "+nv", are left to NVIDIA."""
    built = _capabilities(binaries)
    return "+nv" in tensorflow or any(x[0] == card.capability[0] and x <= card.capability for x in built)


def card_fault(card: Card, tensorflow: str, binaries: Sequence[str] | None) -> str | None:
    """Say why this version of TensorFlow cannot run on `card` and what can, or return None if no fault is known.

    `binaries` is the "cuda_compute_capabilities" of TensorFlow's build information, if it has that entry.
    """
    if _has_binaries(card, tensorflow, binaries):
        return None
    if card.capability < (oldest := min(_capabilities(binaries))):
        cause = f"The {card} is too old for TensorFlow {tensorflow}, which needs {oldest[0]}.{oldest[1]} or more."
        older = next((version for least, version in _FOR_OLD_CARDS.items() if card.capability >= least), None)
        return f"{cause} " + (f"TensorFlow {older} has binaries for it." if older else "No supported version has less.")
    if _minor(tensorflow) == (2, 22) and card.capability in _TOO_NEW_FOR_2_22:
        return (
            f"TensorFlow {tensorflow} aborts on the {card}, because its run-time compiler cannot write code for that "
            f"card. No version on PyPI is known to work. Try {_CONTAINER}, which is reported to run on Blackwell cards."
        )
    if (2, 16) <= _minor(tensorflow) < (2, 22) and card.capability == (12, 0):
        return (
            f"TensorFlow {tensorflow} is reported to crash on the {card}, with CUDA_ERROR_INVALID_PTX or an LLVM "
            f"error, when it compiles its kernels. {_CONTAINER} is reported to work, and TensorFlow 2.22.1 can "
            f"compile for that card. To install it, run:\n  {gpu_install_line('2.22.1')}"
        )
    return None


def card_warning(card: Card, tensorflow: str, binaries: Sequence[str] | None) -> str | None:
    """Return a warning if the driver will have to compile TensorFlow's kernels for `card`."""
    if _has_binaries(card, tensorflow, binaries):
        return None
    return (
        f"TensorFlow {tensorflow} has no binaries for the {card}, so the driver has to compile its kernels. The first "
        f"run may seem to hang for half an hour. If it crashes instead, try {_CONTAINER}."
    )
