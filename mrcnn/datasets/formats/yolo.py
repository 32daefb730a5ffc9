"""Reading and writing Ultralytics' YOLO layout, which has a text file for each photo, and data.yaml.

Each line of a text file is an object: its class, and then a polygon, or a box and keypoints.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from mrcnn.datasets.file_search import (
    IMAGE_SUFFIXES,
    MASK_FOLDERS,
    by_split,
    child,
    contents,
    files_under,
    fold,
    holds_images,
    holds_only_results,
    names_listed_in,
    split_named,
    subfolders,
    with_suffix,
)
from mrcnn.datasets.formats.base import Format, Priority
from mrcnn.datasets.formats.yolo_description import DataYaml, description_in, read_description
from mrcnn.datasets.formats.yolo_lines import LineReader
from mrcnn.datasets.records import Annotations, Listing, Photo, SplitAnnotations
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject
from mrcnn.datasets.writers.writer import BOXES_AS_MASKS, Writer, write_text
from mrcnn.io.images import read_header
from mrcnn.io.text import read_text

_LONGEST_PATH = 1024
_NOT_LABELS = ("classes", "labels", "class_names", "readme", "train", "val", "valid", "test")


class Yolo(Format):
    name, title, noun, priority = "yolo", "YOLO", "line", Priority.COMMON

    def read_declared(self) -> SplitAnnotations:
        if self.source.is_dir():
            return _read_described(*described) if (described := description_in(self.source)) else []
        if self.source.suffix.lower() in (".yaml", ".yml") and (description := read_description(self.source)):
            return _read_described(self.source, description)
        return []

    def read_layout(self) -> SplitAnnotations:
        """Read text files that lie in a folder beside images/, or beside each photo."""
        folder = self.source
        if (image_folder := child(folder, "images")) is None or not holds_images(image_folder):
            entries = contents(folder)
            stems = {file.stem for file in with_suffix(entries, ".txt")}
            if any(image.stem in stems for image in with_suffix(entries, *IMAGE_SUFFIXES)):
                return [(None, _read_folder(folder, files_under(folder, *IMAGE_SUFFIXES)))]
        if image_folder is None or holds_only_results(image_folder):
            return []
        if not any((labels := child(folder, name)) and files_under(labels, ".txt") for name in MASK_FOLDERS):
            return []
        splits = by_split(files_under(image_folder, *IMAGE_SUFFIXES), image_folder)
        return [(split, _read_folder(folder, images)) for split, images in splits.items()]


def _read_described(file: Path, description: DataYaml) -> SplitAnnotations:
    """Read the splits that a YAML file lists, and any split's folder beside them that it omits."""
    splits: dict[str | None, Annotations] = {}
    for split in ("train", "val", "test"):
        written = description.splits.get(split, [])
        if split != "train" and written and written == description.splits.get("train") and splits:
            splits["train"].report("assumed", file, f"{split} repeats train, so it is no split of its own")
            continue
        result = Annotations("yolo", file, file.parent, "line", classes=description.classes)
        images = [image for each in written for image in _images_at(each, file.parent, description.root, result)]
        if images or result.problems:
            splits[split] = _read_images(images, result, description)
    if splits:
        _add_unlisted_splits(file, description, splits)
        for doubt in description.doubts:
            next(iter(splits.values())).report("assumed", file, doubt)
    return list(splits.items())


def _add_unlisted_splits(file: Path, description: DataYaml, splits: dict[str | None, Annotations]) -> None:
    first = next(iter(splits.values()))
    listed = {str(photo.path) for each in splits.values() for photo in each.photos}
    listed |= {problem.file for each in splits.values() for problem in each.problems}
    for parent in filter(None, (file.parent, child(file.parent, "images"))):
        for folder in subfolders(parent) if parent.is_dir() else ():
            split = split_named(folder.name)
            found = files_under(child(folder, "images") or folder, *IMAGE_SUFFIXES) if split else []
            if not found or not listed.isdisjoint(map(str, found)):
                continue
            place = folder.relative_to(file.parent)
            result = Annotations("yolo", file, file.parent, "line", classes=description.classes)
            if split not in {*splits, *description.splits} and files_under(_label_folder(found[0].parent), ".txt"):
                _read_images(found, result, description)
            # A folder with malformed labels may have been omitted on purpose.
            if not result.photos or any(problem.kind == "malformed" for problem in result.problems):
                first.report("unlisted", folder, f"all of {place}/, which {file.name} does not list")
                continue
            splits[split] = result
            result.report("assumed", folder, f"{place}/ is the {split} split, although {file.name} does not list it")


def _read_folder(source: Path, images: Sequence[Path]) -> Annotations:
    """Read images that no YAML file lists, with the nearest list of classes.

    The parent folder is searched for that list only if `source` is a split's folder.
    """
    result = Annotations("yolo", source, source, "line")
    for folder in [source, child(source, "labels") or source] + ([source.parent] if split_named(source.name) else []):
        if described := description_in(folder):
            result.classes = described[1].classes
            return _read_images(images, result, described[1])
        if names := names_listed_in(folder):
            result.classes = dict(enumerate(names))
            break
    return _read_images(images, result, DataYaml())


def _locate(written: str, *folders: Path) -> Path | None:
    """Return the longest ending of a path that exists in one of `folders`. The rest comes from another computer."""
    if len(written) > _LONGEST_PATH:
        return None
    if os.path.isabs(written.strip()) and os.path.exists(written.strip()):
        return Path(written.strip())
    parts = [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    # The ending must keep the split's name: train/images must not become images.
    splits = [position for position, part in enumerate(parts) if split_named(part)]
    for start in range(splits[-1] + 1 if splits else len(parts) or 1):
        for folder in folders:
            found: Path | None = folder
            for part in parts[start:]:
                found = found and (found / part if os.path.exists(found / part) else child(found, part))
            if found and ".." not in parts[start:]:
                return found
    return next((path for folder in folders if os.path.exists(path := folder / written.strip())), None)


def _images_at(written: str, folder: Path, root: str, result: Annotations) -> list[Path]:
    stated = [folder / root] if root and os.path.isdir(folder / root) else []
    bases = [*stated, folder, *filter(None, [_locate(root, folder)])]
    if (found := _locate(written, *bases)) is None:
        result.report("missing", written[:_LONGEST_PATH])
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
            found = _locate(str(image_folder.relative_to(above)), labels)
            return found if found and found.is_dir() else image_folder
    return image_folder


def _read_images(images: Sequence[Path], result: Annotations, description: DataYaml) -> Annotations:
    result.listing = Listing.FILE_EACH
    try:
        result.keypoint_layout = description.keypoint_layout()
    except ValueError as error:
        result.report("bad_keypoints", result.source, f"all of them: {error}")
    folders = {folder: with_suffix(contents(_label_folder(folder)), ".txt") for folder in {x.parent for x in images}}
    labels = {(folder, fold(file.stem)): file for folder, files in folders.items() for file in files}
    lines, used = LineReader(result, description.point_shape, filter(_is_label, labels.values())), set()
    for image in images:
        try:
            height, width, _ = read_header(image)
        except OSError as error:
            result.report("unreadable", image, str(error))
            continue
        file = labels.get((image.parent, fold(image.stem)))
        photo = Photo(image.name, [], (height, width), image, size_verified=True, has_label_file=bool(file))
        result.photos.append(photo)
        if file:
            used.add(file)
            with result.collecting_errors(file):
                lines.read(file, photo)
    for folder, files in sorted(folders.items()):
        # Splits can share a folder, so a label file is reported only if its image is nowhere in the folder.
        stems = {fold(image.stem) for image in with_suffix(contents(folder), *IMAGE_SUFFIXES)}
        for file in files:
            if file not in used and fold(file.stem) not in stems and _is_label(file):
                result.report("missing", file, f"the image of {file.name}")
    lines.finish()
    return result


def _is_label(file: Path) -> bool:
    return fold(file.name).split(".")[0] not in _NOT_LABELS


class YoloWriter(Writer):
    """Writes data that has only boxes for the detect or the pose task, and any other data for the segment task."""

    def start(self) -> None:
        self.holds_keypoints = self.boxes_alone
        self._splits: dict[str, str] = {}

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split or "train"] = f"images/{image.split}".rstrip("/")
        rows = ([each.class_id - 1, *self._values(each).round(6).tolist()] for each in image.objects)
        text = "".join(" ".join(np.format_float_positional(x, trim="-") for x in row) + "\n" for row in rows)
        write_text(self.folder / "labels" / image.split / f"{image.stem}.txt", text)

    def _values(self, each: LabelledObject) -> np.ndarray:
        sides = np.array(each.image_size[::-1])
        if not self.boxes_alone:
            self.notes[BOXES_AS_MASKS] += each.only_box
            return (self.outline(each, within_image=True) / sides).ravel()
        self.notes["turned box(es) became upright ones"] += not each.only_box
        first, last = np.reshape(each.box, (2, 2)) / sides
        values = [(first + last) / 2, last - first]
        if self.layout:
            points = np.zeros((self.layout.count, 3)) if each.keypoints is None else each.keypoints / [*sides, 1]
            outside = ((points[:, :2] < 0) | (points[:, :2] > 1)).any(1, keepdims=True)
            self.notes["keypoint(s) lie outside their image, and became unlabelled"] += int(outside.sum())
            values += list(np.where(outside, 0, points))
        return np.concatenate(values)

    def finish(self) -> str:
        # Without a "path", the folders are found from where this file is, so that it can be moved.
        description: dict[str, object] = {"train": None, "val": None, **self._splits}
        description["names"] = dict(enumerate(self.classes))
        task = "detect" if self.boxes_alone else "segment"
        if self.layout and self.holds_keypoints:
            task, description["kpt_shape"] = "pose", [self.layout.count, 3]
            if self.layout.flip_pairs is not None:
                description["flip_idx"] = self.layout.mirror_order()
            if self.layout.names:
                description["kpt_names"] = {key: list(self.layout.names) for key in range(len(self.classes))}
        write_text(self.folder / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
        advice = f"Give the full path of data.yaml to Ultralytics, for its {task} task."
        if "train" in self._splits and "val" not in self._splits:
            advice += (
                " It needs validation images, and none could be held out, as there are too few that people labelled. "
                "Correct or add some, in a video all the frames of a scene, and write this folder again with "
                "`mrcnn dataset --format yolo`."
            )
        return advice
