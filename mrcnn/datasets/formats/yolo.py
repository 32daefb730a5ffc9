"""YOLO's text files, one for each photo, with a line for each object: its class, then a polygon or a box."""

import os
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mrcnn.datasets.images import read_header
from mrcnn.datasets.photos import (
    IMAGE_SUFFIXES,
    child,
    contents,
    files_under,
    fold,
    names_listed_in,
    split_named,
    with_suffix,
)
from mrcnn.datasets.records import Annotations, Instance, Photo, as_text
from mrcnn.datasets.regions import Outline
from mrcnn.datasets.text import read_text

# Coordinates are shares of the image's sides, and may pass its border by this much.
_SLACK = 1.0
_NOT_LABELS = ("classes", "labels", "class_names", "readme")


def read_description(file: Path) -> dict[str, Any] | None:
    """Return a dataset's YAML file, or None if it describes something else."""
    text = read_text(file)
    if not re.search(r"\b(names|nc)\W*:", text):
        return None
    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    return document if isinstance(document, dict) and {"names", "nc"} & set(document) else None


def description_in(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    found = [(file, x) for file in with_suffix(contents(folder), ".yaml", ".yml") if (x := read_description(file))]
    if any(other != found[0][1] for _, other in found):
        raise ValueError(f"{' and '.join(str(file) for file, _ in found)} describe different datasets. Pass one.")
    return found[0] if found else None


def read_described(file: Path, description: dict[str, Any]) -> dict[str, Annotations]:
    """The splits that a YAML file lists."""
    splits: dict[str, Annotations] = {}
    listed = {split_named(str(key)): value for key, value in description.items() if str(key).isalpha() and value}
    for split in ("train", "val", "test"):
        written = listed.get(split, [])
        if split != "train" and written and written == listed.get("train") and splits:
            splits["train"].report("assumed", file, f"{split} repeats train, so it is no split of its own")
            continue
        if not all(isinstance(each, str) for each in (written if isinstance(written, list) else [written])):
            raise ValueError(f'{file}: "{split}" should be a path or a list of paths, not {reprlib.repr(written)}.')
        result = Annotations("yolo", file, file.parent, "line", classes=_class_names(file, description))
        images: list[Path] = []
        for each in written if isinstance(written, list) else [written]:
            images += _images_at(each, file.parent, str(description.get("path") or ""), result)
        if images or result.problems:
            splits[split] = _read_images(images, result, description.get("kpt_shape"))
    return splits


def read_folder(source: Path, images: Sequence[Path]) -> Annotations:
    """Images that no YAML file lists. The classes are the nearest that are named; above, only for a split's folder."""
    result = Annotations("yolo", source, source, "line")
    for folder in [source, child(source, "labels") or source] + ([source.parent] if split_named(source.name) else []):
        if described := description_in(folder):
            result.classes = _class_names(*described)
            return _read_images(images, result, described[1].get("kpt_shape"))
        if names := names_listed_in(folder):
            result.classes = dict(enumerate(names))
            break
    return _read_images(images, result, None)


def _class_names(file: Path, description: dict[str, Any]) -> dict[Any, str]:
    names = description.get("names") or []
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and isinstance(name, str | int | float) for key, name in names.items()
    ):
        raise ValueError(f'{file}: "names" should be a list, or names by number, not {reprlib.repr(names)}.')
    return dict(sorted((int(key), as_text(name)) for key, name in names.items()))


def _locate(written: str, *folders: Path) -> Path | None:
    """The longest ending of a path that exists in one of `folders`: the rest is from another computer."""
    if os.path.isabs(written.strip()) and os.path.exists(written.strip()):
        return Path(written.strip())
    parts = [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    # Not so short that it loses the split: train/images must not become images.
    splits = [position for position, part in enumerate(parts) if split_named(part)]
    for start in range(splits[-1] + 1 if splits else len(parts) or 1):
        for folder in folders:
            found: Path | None = folder
            for part in parts[start:]:
                found = found and (found / part if (found / part).exists() else child(found, part))
            if found and ".." not in parts[start:]:
                return found
    return next((path for folder in folders if (path := folder / written.strip()).exists()), None)


def _images_at(written: str, folder: Path, root: str, result: Annotations) -> list[Path]:
    stated = [folder / root] if root and os.path.isdir(folder / root) else []
    bases = [*stated, folder, *filter(None, [_locate(root, folder)])]
    if (found := _locate(written, *bases)) is None:
        result.report("missing", written)
        return []
    if found.is_dir():
        return files_under(found, *IMAGE_SUFFIXES)
    if found.suffix.lower() in IMAGE_SUFFIXES:
        return [found]
    listed = {line: _locate(line, found.parent, *bases) for line in read_text(found).splitlines() if line.strip()}
    for line in (line for line, path in listed.items() if path is None):
        result.report("missing", line)
    return list(filter(None, listed.values()))


def _label_folder(image_folder: Path) -> Path:
    for above in (image_folder, *image_folder.parents):
        if fold(above.name) == "images" and (labels := child(above.parent, "labels")):
            return _locate(str(image_folder.relative_to(above)), labels) or image_folder
    return image_folder


def _read_images(images: Sequence[Path], result: Annotations, keypoint_shape: Any) -> Annotations:
    has_points = isinstance(keypoint_shape, list)
    folders = {folder: with_suffix(contents(_label_folder(folder)), ".txt") for folder in {x.parent for x in images}}
    labels = {(folder, fold(file.stem)): file for folder, files in folders.items() for file in files}
    boxes, used = 0, set()
    for image in images:
        try:
            height, width, _ = read_header(image)
        except OSError as error:
            result.report("unreadable", image, str(error))
            continue
        photo = Photo(image.name, [], (height, width), image, size_verified=True)
        result.photos.append(photo)
        # An image without a label file is one of the background, by YOLO's rule.
        if file := labels.get((image.parent, fold(image.stem))):
            used.add(file)
            with result.surviving(file):
                for number, line in enumerate(read_text(file).splitlines(), 1):
                    if fields := line.split():
                        is_box = has_points or len(fields) == 5
                        photo.instances.append(_instance(number, fields, is_box, photo, result.classes))
                        boxes += is_box
    for folder, files in sorted(folders.items()):
        # A folder can be shared between splits, so only labels whose image is nowhere are missed.
        stems = {fold(image.stem) for image in with_suffix(contents(folder), *IMAGE_SUFFIXES)}
        for file in files:
            if file not in used and fold(file.stem) not in stems and fold(file.name).split(".")[0] not in _NOT_LABELS:
                result.report("missing", file, f"the image of {file.name}")
    result.report_boxes(boxes)
    return result


def _instance(number: int, fields: list[str], is_box: bool, photo: Photo, classes: dict[Any, str]) -> Instance:
    try:
        class_id, *values = map(float, fields[:5] if is_box else fields)
    except ValueError:
        raise ValueError(f"line {number} should be numbers, but is {reprlib.repr(' '.join(fields))}") from None
    if not class_id.is_integer() or class_id < 0 or (classes and class_id not in classes):
        raise ValueError(f"line {number} has the class {fields[0]}, which is not among the {len(classes)} names")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"line {number} should have a class and then a box or x y pairs, but has {len(fields)} values")
    if not -_SLACK <= min(values) <= max(values) < 1 + _SLACK:
        raise ValueError(
            f"line {number} should have shares of the image's sides, from 0 to 1, but has {max(values, key=abs):g} "
            "(keypoints need a kpt_shape in the YAML file)"
        )
    if is_box:
        x, y, across, down = values[0], values[1], values[2] / 2, values[3] / 2
        values = [x - across, y - down, x + across, y - down, x + across, y + down, x - across, y + down]
    height, width = photo.size or (0, 0)
    values[::2], values[1::2] = [x * width for x in values[::2]], [y * height for y in values[1::2]]
    try:
        return Instance(number, classes.get(class_id, str(int(class_id))), [Outline(values)])
    except ValueError as error:
        raise ValueError(f"line {number} {error}") from None
