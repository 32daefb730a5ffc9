"""YOLO's data.yaml. Every value in it is read as text, since 1.10, 010 and off can be the names of classes."""

import re
import reprlib
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from mrcnn.datasets.file_search import contents, split_named, with_suffix
from mrcnn.datasets.records import as_text, errors_naming
from mrcnn.io import limits
from mrcnn.io.text import read_text
from mrcnn.keypoint_layout import COCO_PERSON, KeypointLayout, make_layout, pairs_by_side

Value = str | list["Value"] | dict[str, "Value"]
_NOTHING = ("", "~", "null", "Null", "NULL", "false", "False")


@dataclass
class DataYaml:
    """The contents of data.yaml.

    `splits` has each split's paths as they are written, and `doubts` has notes for the user.
    """

    classes: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[str]] = field(default_factory=dict)
    root: str = ""
    point_shape: list[int] | None = None  # kpt_shape, with -1 for an entry that is no number
    flip_order: Value = ""
    point_names: Value = ""
    doubts: list[str] = field(default_factory=list)

    def keypoint_layout(self) -> KeypointLayout | None:
        shape, order, pairs = self.point_shape, self.flip_order, None
        if shape is None:
            return None
        if shape[1:] not in ([2], [3]) or (count := shape[0]) < 1:
            raise ValueError(f"kpt_shape should be [points, 2 or 3], not {reprlib.repr(shape)}")
        if order:
            if not isinstance(order, list) or sorted(map(str, order)) != sorted(map(str, range(count))):
                raise ValueError(f"flip_idx should have each number from 0 to {count - 1} once, not {_short(order)}")
            places = enumerate(int(str(each)) for each in order)
            pairs = tuple(sorted({(min(i, x), max(i, x)) for i, x in places if i != x}))
        # Keypoint names are listed for each class, and are used only if all classes agree.
        lists = list(self.point_names.values()) if isinstance(self.point_names, dict) else [self.point_names]
        agreed = lists and isinstance(lists[0], list) and all(each == lists[0] for each in lists)
        names = list(dict.fromkeys(map(as_text, lists[0]))) if agreed else []
        if not names and (count, pairs) == (COCO_PERSON.count, COCO_PERSON.flip_pairs):
            return COCO_PERSON
        # Tools write 0, 1, 2, ... as flip_idx when nobody has set it.
        return make_layout(count, names if len(names) == count else None, pairs or pairs_by_side(names) or pairs)


def description_in(folder: Path) -> tuple[Path, DataYaml] | None:
    files = [file for file in with_suffix(contents(folder), ".yaml", ".yml") if file.is_file()]
    found = [(file, description) for file in files if (description := read_description(file))]
    if any(other != found[0][1] for _, other in found):
        raise ValueError(f"{' and '.join(str(file) for file, _ in found)} describe different datasets. Pass one.")
    return found[0] if found else None


def read_description(file: Path) -> DataYaml | None:
    """Read a dataset's YAML file. Return None if the file describes something else."""
    text = read_text(file)
    if not re.search(r"\b(names|nc)\W*:", text):
        return None
    try:
        reader, node = _TextReader(len(text)), yaml.compose(text, yaml.SafeLoader)
        with errors_naming(file):
            document = reader.read(node, "") if node else None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())[:400]}. Correct it.") from None
    if not isinstance(document, dict) or not {"names", "nc"} & set(document):
        return None
    with errors_naming(file):
        return _described({key: value for key, value in document.items() if value not in _NOTHING}, reader.doubts)


class _TextReader:
    """Turns YAML's nodes into text, lists and dicts."""

    def __init__(self, characters: int) -> None:
        self.doubts: list[str] = []
        # A few aliases can stand for billions of values.
        self._characters_left = 3 * characters + limits.MOST_ALIASED_CHARACTERS

    def read(self, node: yaml.Node, within: str) -> Value:
        self._characters_left -= 1 + len(node.value) * isinstance(node, yaml.ScalarNode)
        if self._characters_left < 0:
            raise ValueError(
                f"its aliases stand for more than the limit of {limits.MOST_ALIASED_CHARACTERS:,} characters"
            )
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(each, within) for each in node.value]
        mapping: dict[str, Value] = {}
        for key_node, value_node in node.value:
            key, line = str(self.read(key_node, within))[:100], key_node.start_mark.line + 1
            key = str(int(key)) if within == "names" and key.isdecimal() else key
            value = self.read(value_node, within or key)
            if mapping.get(key, value) != value:
                if (within or key) == "names":
                    raise ValueError(f"line {line} repeats the key {key}, which would rename a class")
                self.doubts.append(f"the key {key} appears twice, and line {line} counts")
            mapping[key] = value
        merged = mapping.pop("<<", [])
        for each in merged if isinstance(merged, list) else [merged]:
            mapping = each | mapping if isinstance(each, dict) else mapping
        return mapping


def _described(document: dict[str, Value], doubts: list[str]) -> DataYaml:
    result = DataYaml(_class_names(document.get("names", [])), doubts=doubts)
    if not isinstance(root := document.get("path", ""), str):
        raise ValueError(f'"path" should be a folder, not {_short(root)}')
    for key, value in document.items():
        if key.isalpha() and (split := split_named(key)) and value:
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(each, str) for each in paths):
                raise ValueError(f'"{split}" should be a path or a list of paths, not {_short(value)}')
            result.splits[split] = list(dict.fromkeys(map(str, paths)))
    count = document.get("nc", "")
    if result.classes and isinstance(count, str) and count.isdecimal() and count != str(len(result.classes)):
        doubts.append(f"there are {len(result.classes)} names, although nc is {count[:20]}")
    if isinstance(shape := document.get("kpt_shape"), list):
        result.point_shape = [int(x[:18]) if isinstance(x, str) and x.isdecimal() else -1 for x in shape]
        if shape and (points := result.point_shape[0]) > limits.MOST_KEYPOINTS:
            raise ValueError(f"kpt_shape has {points:,} keypoints, and the limit is {limits.MOST_KEYPOINTS:,}")
    result.root, result.flip_order = root, document.get("flip_idx", "")
    result.point_names = document.get("kpt_names", "")
    return result


def _class_names(names: Value) -> dict[int, str]:
    numbered = {str(number): name for number, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(numbered, dict) or not all(
        key.isdecimal() and isinstance(name, str) and as_text(name) for key, name in numbered.items()
    ):
        raise ValueError(f'"names" should be a list, or names by number, not {_short(names)}')
    return dict(sorted((int(key), as_text(name)) for key, name in numbered.items()))


def _short(value: Value) -> str:
    return reprlib.repr(value)[:200]
