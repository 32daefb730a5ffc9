"""Recognising a dataset's format and splits from how its files lie."""

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mrcnn.datasets import limits
from mrcnn.datasets.caffe import is_database
from mrcnn.datasets.formats import coco, labelme, mask_images, via, voc, yolo
from mrcnn.datasets.photos import (
    IMAGE_SUFFIXES,
    child,
    contents,
    files_under,
    fold,
    holds_images,
    holds_only_results,
    split_named,
    with_suffix,
)
from mrcnn.datasets.predictions import COCO_FILE, holds_predictions, is_saved_frames, is_table
from mrcnn.datasets.records import Annotations
from mrcnn.datasets.text import read_json

# (the split, if its name says; what was read)
Found = list[tuple[str | None, Annotations]]

_ANNOTATION_FOLDERS = ("annotations", "annotation", "json", "jsons", "labels")
_ANNOTATION_WORDS = re.compile(rb'"(shapes|regions|images|annotations)"\s*:|<annotation[ >]')
# The rest of COCO's own download.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def read_path(path: Path) -> Found:
    """Read all the annotations in a file or a folder. Returns nothing where it recognises none."""
    suffix, opened = path.suffix.lower(), set[Path]()
    if path.is_dir():
        found = _read_folder(path, opened, limits.DEEPEST_FOLDER)
        if not found and holds_predictions(path):
            found = _read_files([path / COCO_FILE], path, _above_annotations(path), opened)
        for file in files_under(path, ".json", ".xml", frames=True) if found else ():
            if file not in opened and _ANNOTATION_WORDS.search(_start_of(file)):
                found[0][1].report("spare_file", file, str(file.relative_to(path)))
        return found
    if suffix in (".yaml", ".yml"):
        description = yolo.read_description(path)
        listed = list(yolo.read_described(path, description).items()) if description else []
        return [*listed] or (read_path(path.parent) if description else [])
    if suffix in (".json", ".csv", ".xml"):
        return _read_files([path], path, _above_annotations(path.parent), opened)
    if is_database(path.parent):
        return _read_folder(path.parent, opened, 0)
    raise ValueError(f"{path} is not a JSON, CSV, XML or YAML file. Pass the dataset's folder, unpacked if need be.")


def _start_of(file: Path) -> bytes:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        return opened.read(2**16).replace(b"\0", b"")
    return b""


def _above_annotations(folder: Path) -> Path:
    return folder.parent if fold(folder.name) in _ANNOTATION_FOLDERS else folder


def _read_folder(folder: Path, opened: set[Path], depth: int) -> Found:
    """`opened` collects the annotation files that were looked at."""
    if is_database(folder):
        return [(None, Annotations("caffe", folder, folder, "record"))]
    if (described := yolo.description_in(folder)) and (listed := yolo.read_described(*described)):
        return list(listed.items())
    entries = _without_results(folder)
    subfolders = [entry for entry in entries if entry.suffix.lower() not in IMAGE_SUFFIXES and entry.is_dir()]
    for place in (folder, *(each for each in subfolders if fold(each.name) in _ANNOTATION_FOLDERS)):
        files = with_suffix(entries if place == folder else _without_results(place), ".json", ".csv", ".xml")
        if found := _read_files(files, place, _above_annotations(folder), opened):
            return found
    if any(_holds_one_photos_masks(each) for each in subfolders):
        return [(None, mask_images.read_mask_files(folder, [x for x in subfolders if not holds_only_results(x)]))]
    return _read_pairs(folder, entries) or _read_subfolders(folder, subfolders, opened, depth)


def _holds_one_photos_masks(folder: Path) -> bool:
    """As against a split that happens to have one photo, with its label image."""
    if (masks := child(folder, "masks")) is None or mask_images.lone_image_in(folder) is None:
        return False
    return not split_named(folder.name) or len(with_suffix(contents(masks), *IMAGE_SUFFIXES)) > 1


def _without_results(folder: Path) -> list[Path]:
    return [x for x in contents(folder) if not (is_table(folder, x.name) or is_saved_frames(folder, x.name))]


def _read_subfolders(folder: Path, subfolders: Sequence[Path], opened: set[Path], depth: int) -> Found:
    by_folder = {each: _read_folder(each, opened, depth - 1) for each in subfolders} if depth else {}
    found = [(split_named(each.name) or split, read) for each in by_folder for split, read in by_folder[each]]
    all_named = all(split for split, _ in found)
    if len(formats := {read.format for _, read in found}) > 1 and not all_named:
        places = ", ".join(each.name for each in by_folder if by_folder[each])
        raise ValueError(f"{folder} holds datasets of {len(formats)} formats, in {places}. Pass one of those folders.")
    for each in (each for each in by_folder if found and split_named(each.name)):
        if by_folder[each] and not all_named:
            found[0][1].report("assumed", each, f"{each.name}/ is the {split_named(each.name)} split, by its name")
        elif not by_folder[each] and holds_images(each):
            found[0][1].report("unlisted", each, f"all of {each.name}/, where no annotations were found")
    return found


def _read_pairs(folder: Path, entries: Sequence[Path]) -> Found:
    """YOLO's text files or label images: in a folder beside images/ or, for YOLO, beside each photo."""
    if (image_folder := child(folder, "images")) is None or not holds_images(image_folder):
        stems = {file.stem for file in with_suffix(entries, ".txt")}
        if any(image.stem in stems for image in with_suffix(entries, *IMAGE_SUFFIXES)):
            return [(None, yolo.read_folder(folder, files_under(folder, *IMAGE_SUFFIXES)))]
    if image_folder is None or holds_only_results(image_folder):
        return []
    for label_folder in filter(None, (child(folder, name) for name in mask_images.MASK_FOLDERS)):
        images_by_split = _by_split(files_under(image_folder, *IMAGE_SUFFIXES), image_folder)
        if masks := _by_split(files_under(label_folder, *IMAGE_SUFFIXES), label_folder):
            return [(x, mask_images.read_label_images(folder, images_by_split[x], own)) for x, own in masks.items()]
        if files_under(label_folder, ".txt"):
            return [(split, yolo.read_folder(folder, images)) for split, images in images_by_split.items()]
    return []


def _by_split(files: Sequence[Path], folder: Path) -> dict[str | None, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        first, *below = file.relative_to(folder).parts
        groups[split_named(first) if below else None].append(file)
    return groups


def _read_files(files: Sequence[Path], source: Path, root: Path, opened: set[Path]) -> Found:
    """Read JSON, CSV and XML files. `source` names them all, and the photos are somewhere under `root`."""
    opened.update(files)
    files = [file for file in files if file.is_file() and file.stat().st_size]
    if any(fold(file.name).startswith("instances_") for file in files):
        files = [file for file in files if not fold(file.name).startswith(_OTHER_COCO_TASKS)]
    candidates: dict[str | None, list[Annotations]] = defaultdict(list)
    unparsed = Annotations("", source, root, "file")
    xml_files = with_suffix(files, ".xml")
    for split, annotations in (
        *_read_json_and_csv([file for file in files if file.suffix.lower() != ".xml"], unparsed),
        *_read_voc(xml_files, unparsed),
    ):
        candidates[split].append(annotations)

    # A file for everything, beside files for the splits that were cut from it.
    spare = candidates.pop(None, []) if "train" in candidates and len(set(candidates) - {None}) > 1 else []
    found = [(split, _the_one(alternatives)) for split, alternatives in candidates.items()]
    for each in spare:
        found[0][1].report("spare_file", each.source, each.source.name)
    if unparsed.problems and not found:
        raise ValueError(unparsed.problems[0].detail)
    if found:
        found[0][1].problems += unparsed.problems
    return found


def _read_json_and_csv(files: Sequence[Path], unparsed: Annotations) -> Found:
    """COCO, VIA and LabelMe. `unparsed` gives the source and the root, and collects the files that do not parse."""
    found: Found = []

    def labelme_documents() -> Iterator[tuple[Path, Any]]:
        """Reads the other formats on the way, so that each file is parsed once and none is kept."""
        for file in sorted(files, key=lambda file: file.suffix.lower() == ".csv"):
            is_csv = file.suffix.lower() == ".csv"
            document = None
            with unparsed.surviving(file):
                document = (via.read_csv(file) if via.is_csv(file) else None) if is_csv else read_json(file)
            if labelme.is_labelme(document):
                yield file, document
            elif reader := coco if coco.is_coco(document) else via if via.is_via(document) else None:
                found.append((split_named(file.stem), reader.read(file, document, unparsed.image_folder)))

    shapes = labelme.read(unparsed.source, labelme_documents(), unparsed.image_folder)
    return [*found, (None, shapes)] if shapes.photos or shapes.problems else found


def _read_voc(files: Sequence[Path], unparsed: Annotations) -> Iterator[tuple[str | None, Annotations]]:
    """Pascal VOC's files, by the splits that its lists give. `unparsed` is as for `_read_json_and_csv`."""
    source, root = unparsed.source, unparsed.image_folder

    def documents(chosen: Sequence[Path]) -> Iterator[tuple[Path, Any]]:
        for file in chosen:
            document = None
            with unparsed.surviving(file):
                document = voc.parse(file)
            if document is not None:
                yield file, document

    listed = voc.listed_splits(root) if files and source.is_dir() else {}
    by_split: dict[Any, Sequence[Path]]
    by_split = {split: [file for file in files if fold(file.stem) in stems] for split, stems in listed.items()}
    for split, chosen in (by_split or {None: files}).items():
        if (objects := voc.read(source, documents(chosen), root)).photos or objects.problems:
            for stem in sorted(listed.get(split or "", set()) - {fold(file.stem) for file in chosen}):
                objects.report("missing", stem, f"{stem}.xml")
            yield split, objects


def _the_one(alternatives: Sequence[Annotations]) -> Annotations:
    """Tools save the same work several times, as a project and as exports. VIA's own file loses the least."""
    chosen = min(alternatives, key=lambda each: each.format != "via")
    for other in alternatives:
        if other is not chosen and not _agree(chosen, other):
            names = ", ".join(each.source.name for each in alternatives)
            raise ValueError(
                f"Expected one annotation file for a split in {chosen.source.parent}, found several that differ: "
                f"{names}. Pass the one that you mean, or keep only one there."
            )
    return chosen


def _agree(first: Annotations, second: Annotations) -> bool:
    """Whether each photo has as many objects in both and, within one format, with the same classes and extents."""

    def facts(annotations: Annotations) -> Counter[Any]:
        exact = first.format == second.format
        instances = itertools.chain.from_iterable(
            ((photo.name, instance) for instance in photo.instances if instance.parts) for photo in annotations.photos
        )
        return Counter(
            (name, exact and repr((instance.label, [getattr(part, "bounds", None) for part in instance.parts])))
            for name, instance in instances
        )

    return facts(first) == facts(second)
