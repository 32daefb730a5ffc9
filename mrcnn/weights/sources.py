"""From whatever a user passes to `load_weights` to arrays."""

import os
import re

from safetensors import SafetensorError
from safetensors.numpy import load_file

from mrcnn.weights.h5 import read_h5
from mrcnn.weights.hub import fetch_resnet
from mrcnn.weights.sniffing import sniff
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.torch_resnet import convert_torch_resnet

# Only timm's names count: any "folder/file" looks like a hub name, and a typo must not reach the network.
_HUB_NAME = re.compile(r"timm/\w[\w.-]*")
_FILE_SUFFIXES = (".h5", ".hdf5", ".keras", ".safetensors", ".pt", ".pth", ".bin", ".pkl", ".ckpt", ".npz")


def open_weights(source: str | os.PathLike[str]) -> StoredWeights:
    """Read a local .h5, a local timm ResNet in safetensors, or a hub model such as "timm/resnet18.a1_in1k".

    A file is told by its content, not its name, and a path that exists wins over a hub name.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'Expected the path of a weights file, or a name like "timm/resnet18.a1_in1k", got {source!r}.')
    name = os.fspath(source)
    if len(name) == 1 and not os.path.isfile(name):
        raise FileNotFoundError(
            f"Expected the path of a weights file, got the single character {name!r}. That is what find_last()[1] "
            "gives: find_last() returns the path itself, so drop the [1]."
        )
    if not os.path.exists(name):
        hub_name = name.replace(os.sep, "/")
        if _HUB_NAME.fullmatch(hub_name) and not hub_name.lower().endswith(_FILE_SUFFIXES):
            return _read_safetensors(fetch_resnet(hub_name), hub_name)
        if re.fullmatch(r"resnet\d+(\.\w+_\w+)?", name):
            raise FileNotFoundError(
                f'There is no weights file {name}. A hub model needs its whole name: "timm/resnet18.a1_in1k".'
            )
    return _read_safetensors(name, name) if sniff(name) == "safetensors" else read_h5(name)


def _read_safetensors(path: str | os.PathLike[str], source: str) -> StoredWeights:
    try:
        state = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{os.fspath(path)} is damaged or cut off ({error}). Delete it and fetch it again.") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"{source} holds a number type that NumPy lacks ({error}). Save it as float32 or float16."
        ) from error
    return convert_torch_resnet(state, source)
