"""config.yaml: the arguments of `mrcnn.train`, from which a run can be repeated. Reading one runs no code."""

import difflib
import io
import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from mrcnn.arguments import FilePath
from mrcnn.config import SETTING_NAMES, SETTINGS, Config
from mrcnn.datasets.loading import PATHS, as_paths
from mrcnn.datasets.records import OPTION_NAMES
from mrcnn.io.text import read_text
from mrcnn.setting import describe_type, is_of_type
from mrcnn.training import recipe
from mrcnn.training.run_record import RunRecord
from mrcnn.weights.sources import is_local

CONFIG_FILE = "config.yaml"
_HEADING = """\
# Repeat this run with `mrcnn train --config config.yaml`; flags override this file.
# Keys in capitals are settings. The recipe chooses those that are not here, from the data and the weights.
"""
_Count = Annotated[int, msgspec.Meta(ge=1)]
_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("out", "model", "weights", "layers", "class_attribute", "masks"), str),
    "data": str | Annotated[list[str], msgspec.Meta(min_length=1)],
    **dict.fromkeys(("size", "epochs", "patience"), _Count),
    "folds": Annotated[int, msgspec.Meta(ge=2)],
    "replicas": _Count | Literal["all"],
    "flips": Literal["none", "horizontal", "vertical", "both"],
    "seed": Annotated[int, msgspec.Meta(ge=0)],
    "device": Literal["auto", "cpu"],
    "label_values": Literal["objects", "classes"],
    "run_order": Literal["rows", "columns"],
    "stack": Literal["channels", "images"],
    "unlabelled": Literal["skip", "background"],
    # A file can hold only the empty list, which turns the recipe's augmentation off.
    "augmentation": Annotated[list, msgspec.Meta(max_length=0)],
    # This lists the arguments of the run that a file cannot hold.
    "from_python": list[str],
}
# An argument overrides these entries of a file, which would otherwise win over it.
_SAME_AS = {
    "seed": ["SEED"],
    "replicas": ["GPU_COUNT"],
    "device": ["DEVICE"],
    "size": ["IMAGE_MIN_DIM", "IMAGE_MAX_DIM", "IMAGE_SCALE"],
    "model": ["weights", "BACKBONE"],
    "weights": ["model"],
    "flips": ["augmentation"],
    "augmentation": ["flips"],
}


class _Composer(Composer):
    def compose_node(self, parent: object, index: object) -> Node:
        # A few aliases can stand for billions of values.
        if self.parser.check_event(AliasEvent):
            raise MarkedYAMLError(None, None, "aliases are not read", self.parser.peek_event().start_mark)
        return super().compose_node(parent, index)


class _Constructor(SafeConstructor):
    """Reads a date as text, since YAML 1.2 has no dates and a folder may be named like one."""


class _Representer(SafeRepresenter):
    """Writes a list on one line, and quotes text that starts like a number."""

    def represent_list(self, data: object) -> SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if data[:1].isdigit() else None)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(str, _Representer.represent_str)


def _yaml() -> YAML:
    """Return a reader of YAML 1.2. In YAML 1.1, `no` is false, `010` is 8 and `1e-4` is text."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Constructor, yaml.Representer = _Composer, _Constructor, _Representer
    return yaml


def _as_yaml(values: Mapping[str, object]) -> str:
    """Write by the stricter rules of YAML 1.1, so that PyYAML reads the same values as a reader of 1.2 does."""
    yaml, text = _yaml(), io.StringIO()
    yaml.version, yaml.width, yaml.default_flow_style = (1, 1), 120, False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(values, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")


def completed(given: Mapping[str, Any], file: FilePath) -> dict[str, Any]:
    """Return the arguments and settings in `file`, overridden by those that were `given`."""
    if not isinstance(file, str | os.PathLike):
        raise TypeError(
            f"Expected the path of a YAML file for config, received {type(file).__name__}. "
            "Pass settings as keywords in capitals, or train a MaskRCNN with your Config."
        )
    stored = read_config(Path(file).expanduser())
    missing = [name for name in stored.pop("from_python", ()) if name not in {*given, *stored}]
    if needed := [name for name in missing if name != "callbacks"]:
        raise ValueError(
            f"The run of {file} was given {', '.join(needed)} from Python, which a file cannot hold. "
            "Pass the same again, or take that out of the file's from_python."
        )
    if missing:
        warnings.warn(f"The run of {file} had callbacks, and this one has none. It may train otherwise.", stacklevel=3)
    overridden = {setting for name in given for setting in _SAME_AS.get(name, ())}
    return {name: value for name, value in stored.items() if name not in overridden} | dict(given)


def read_config(file: Path) -> dict[str, Any]:
    """Read the arguments and settings in `file`. Its relative paths count from its own folder."""
    try:
        text = read_text(file)
    except OSError as error:
        raise type(error)(f"Cannot open the config {file}: {error.strerror}. Pass a run's {CONFIG_FILE}.") from None
    try:
        document = _yaml().load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{file}, line {line}: {error.problem}. Expected YAML lines such as `epochs: 8`.") from None
    except (YAMLError, ValueError, KeyError, TypeError, AssertionError, RecursionError) as error:
        raise ValueError(f"{file} is not YAML that can be read: {error}. Pass a run's {CONFIG_FILE}.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{file} holds no arguments. Expected YAML lines such as `epochs: 8`.")
    found: dict[str, Any] = {str(key): _checked(file, str(key), value) for key, value in document.items()}
    for name in ("data", "out", "weights"):
        if isinstance(path := found.get(name), list):
            found[name] = [str(file.parent / os.path.expanduser(each)) for each in path]
        elif path is not None:
            beside = file.parent / os.path.expanduser(path)
            # The weights may be a name such as "coco", which is no path.
            found[name] = str(beside) if name != "weights" or is_local(os.path.expanduser(path), file.parent) else path
    return {name: value for name, value in found.items() if name.isupper() or value is not None}


def _checked(file: Path, key: str, value: object) -> object:
    if key not in _ARGUMENTS and key not in SETTING_NAMES:
        known = {name.lower(): name for name in (*SETTING_NAMES, *_ARGUMENTS)}
        nearest = known[difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]]
        raise ValueError(f"{file}: {key} is neither an argument nor a setting. Did you mean {nearest}?")
    if value == "None" and key != "NAME":  # Users write this for null, as in Python and after --set.
        value = None
    if setting := SETTINGS.get(key):
        # This is as lenient as `validate`, so that every run's own file is read. But true does not pass as a number.
        kinds = [setting.kind] if setting.also in (None, object) else [setting.kind, setting.also]
        if not any(is_of_type(value, kind, strict=isinstance(value, bool)) for kind in kinds):
            raise ValueError(f"{file}: {key} is {value!r}. Expected {describe_type(setting.kind)}.")
    if key in SETTING_NAMES:
        return np.array(value) if isinstance(getattr(Config, key), np.ndarray) else value
    try:
        return msgspec.convert(value, _ARGUMENTS[key] | None)
    except msgspec.ValidationError as error:
        raise ValueError(f"{file}: {key} is {value!r}. {error}.") from None


def write_config(file: Path, record: RunRecord, unrecorded: Mapping[str, Any]) -> None:
    """Write the arguments in `record`, and the `unrecorded` arguments of `train`, to `file`."""
    data, replicas, augmentation = (unrecorded[name] for name in ("data", "replicas", "augmentation"))
    recorded = (
        "model" if record.model else "weights",
        "size",
        "epochs",
        "patience",
        "folds",
        "layers",
        "seed",
        "flips",
        *OPTION_NAMES,
    )
    paths = list(map(str, as_paths(data))) if isinstance(data, PATHS) else []
    entries: dict[str, Any] = {"data": paths[0] if len(paths) == 1 else paths or None}
    entries |= {name: getattr(record, name) for name in recorded}
    if record.least_images_in_an_epoch and record.epochs == recipe.EPOCHS:
        del entries["epochs"]  # A run that is given epochs makes only one pass in each.
    entries |= {"replicas": replicas, "device": unrecorded["device"]}
    if isinstance(augmentation, list | tuple) and not augmentation:
        entries["augmentation"] = []
    entries = {name: value for name, value in entries.items() if value is not None}
    passed = (name for name, value in unrecorded.items() if value is not None)
    if from_python := sorted({*record.python_objects, *passed} - set(entries)):
        entries["from_python"] = from_python
    if record.batch_size:  # On other devices, the recipe would choose another batch.
        entries["IMAGES_PER_GPU"] = math.ceil(record.batch_size / replicas)
    # The detour through JSON turns NumPy's numbers into Python's.
    plain = json.loads(json.dumps(entries | record.settings, default=lambda number: number.item()))
    file.write_text(_HEADING + _as_yaml(plain), encoding="utf-8")
