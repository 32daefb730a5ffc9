"""The tested combinations of Python, TensorFlow, Keras and NumPy, and a check of the installed versions against them.

The check reads only the packages' metadata, since a broken TensorFlow can crash when it is imported.
"""

import functools
import importlib.util
import multiprocessing
import os
import platform
import re
import warnings
from importlib import metadata
from typing import NamedTuple

Version = tuple[int, int]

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


class BrokenStackError(ImportError):
    """The installed versions are known not to work together."""


class UntestedStackWarning(UserWarning):
    """The installed versions are not a tested combination."""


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


@functools.cache
def check_installation() -> None:
    """Run `check_versions` once, before TensorFlow is imported. Loader processes leave that to their parent."""
    if multiprocessing.current_process().name != "MainProcess" or os.environ.get("MRCNN_VERSION_CHECK") == "off":
        return
    versions = installed_versions()
    if "tensorflow" not in versions and importlib.util.find_spec("tensorflow") is None:
        line = _pip_line(f"tensorflow=={TESTED_COMBINATIONS[-1].tensorflow}")
        raise BrokenStackError(f"TensorFlow is not installed. To fix that, run:\n  {line}")
    check_versions(versions)
