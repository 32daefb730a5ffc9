"""YOLO's text files, one for each photo. A line is an object: its class, then a polygon, or a box and points."""

import os
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mrcnn.datasets.images import read_header
from mrcnn.datasets.keypoints import checked_points
from mrcnn.datasets.photos import (
    IMAGE_SUFFIXES,
    child,
    contents,
    files_under,
    fold,
    holds_only_results,
    names_listed_in,
    split_named,
    with_suffix,
)
from mrcnn.datasets.records import Annotations, Instance, Photo, as_text
from mrcnn.datasets.regions import Outline
from mrcnn.datasets.text import read_text
from mrcnn.keypoint_layout import COCO_PERSON, KeypointLayout, make_layout, pairs_by_side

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
            splits[split] = _read_images(images, result, description)
    return splits


def read_folder(source: Path, images: Sequence[Path]) -> Annotations:
    """Images that no YAML file lists. The classes are the nearest that are named; above, only for a split's folder."""
    result = Annotations("yolo", source, source, "line")
    for folder in [source, child(source, "labels") or source] + ([source.parent] if split_named(source.name) else []):
        if described := description_in(folder):
            result.classes = _class_names(*described)
            return _read_images(images, result, described[1])
        if names := names_listed_in(folder):
            result.classes = dict(enumerate(names))
            break
    return _read_images(images, result, {})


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
        if (
            fold(above.name) == "images"
            and (labels := child(above.parent, "labels"))
            and not holds_only_results(labels)
        ):
            return _locate(str(image_folder.relative_to(above)), labels) or image_folder
    return image_folder


def _read_images(images: Sequence[Path], result: Annotations, description: dict[str, Any]) -> Annotations:
    has_points = isinstance(description.get("kpt_shape"), list)
    try:
        result.keypoint_layout = _layout(description) if has_points else None
    except ValueError as error:
        result.report("bad_keypoints", result.source, f"all of them: {error}")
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
                        if result.keypoint_layout and fields[5:]:
                            _add_points(result, photo, fields[5:], description["kpt_shape"])
    for folder, files in sorted(folders.items()):
        # A folder can be shared between splits, so only labels whose image is nowhere are missed.
        stems = {fold(image.stem) for image in with_suffix(contents(folder), *IMAGE_SUFFIXES)}
        for file in files:
            if file not in used and fold(file.stem) not in stems and fold(file.name).split(".")[0] not in _NOT_LABELS:
                result.report("missing", file, f"the image of {file.name}")
    result.report_boxes(boxes)
    return result


def _layout(description: dict[str, Any]) -> KeypointLayout:
    shape, order, names = (description.get(key) for key in ("kpt_shape", "flip_idx", "kpt_names"))
    if not isinstance(shape, list) or shape[1:] not in ([2], [3]) or type(shape[0]) is not int or shape[0] < 1:
        raise ValueError(f"kpt_shape should be [points, 2 or 3], not {reprlib.repr(shape)}")
    count, pairs = shape[0], None
    if order:
        if not isinstance(order, list) or sorted(map(str, order)) != sorted(map(str, range(count))):
            raise ValueError(f"flip_idx should have each number from 0 to {count - 1} once, not {reprlib.repr(order)}")
        pairs = tuple(sorted({(min(i, int(x)), max(i, int(x))) for i, x in enumerate(order) if i != int(x)}))
    # They are listed by class, and mean something only if all classes agree.
    lists: list[Any] = list(names.values()) if isinstance(names, dict) else [names]
    agreed = lists and isinstance(lists[0], list) and all(each == lists[0] for each in lists)
    names = list(dict.fromkeys(map(as_text, lists[0]))) if agreed else []
    if not names and (count, pairs) == (COCO_PERSON.count, COCO_PERSON.flip_pairs):
        return COCO_PERSON
    # Tools write 0, 1, 2, ... as flip_idx when nobody has set it.
    return make_layout(count, names if len(names) == count else None, pairs or pairs_by_side(names) or pairs)


def _add_points(result: Annotations, photo: Photo, fields: list[str], shape: list[int]) -> None:
    """Give them to the photo's latest instance."""
    try:
        if len(fields) != shape[0] * shape[1]:
            raise ValueError(f"has {len(fields)} values after its box, and kpt_shape is {shape}")
        points = np.array(fields, np.float32).reshape(shape)
        if shape[1] == 2:  # an unlabelled point is then at the origin, or negative
            points = np.column_stack([points, 2 * ((points >= 0).all(1) & points.any(1))])
        height, width = photo.size or (0, 0)
        photo.instances[-1].keypoints = checked_points(points * [width, height, 1]).astype(np.float32)
    except ValueError as error:
        result.report("bad_keypoints", photo.path, f"{result.where(photo, photo.instances[-1])} {error}")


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
