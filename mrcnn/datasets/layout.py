"""Recognising a dataset's format and splits from how its files lie."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mrcnn.datasets import limits
from mrcnn.datasets.caffe import is_database
from mrcnn.datasets.formats import coco, labelme, mask_images, via, voc, yolo
from mrcnn.datasets.photos import IMAGE_SUFFIXES, child, contents, files_under, fold, split_named, with_suffix
from mrcnn.datasets.records import Annotations
from mrcnn.datasets.text import read_json

# (the split, if its name says; what was read)
Found = list[tuple[str | None, Annotations]]

_ANNOTATION_FOLDERS = ("annotations", "annotation", "json", "jsons", "labels")
# The rest of COCO's own download.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def read_path(path: Path, label_values: str | None) -> Found:
    """Read all the annotations in a file or a folder. Returns nothing where it recognises none."""
    if path.is_dir():
        return _read_folder(path, label_values, limits.DEEPEST_FOLDER)
    if is_database(path.parent) and path.suffix.lower() not in (".json", ".csv", ".xml", ".yaml", ".yml"):
        return _read_folder(path.parent, label_values, 0)
    if path.suffix.lower() in (".yaml", ".yml"):
        description = yolo.read_description(path)
        return list(yolo.read_described(path, description).items()) if description else []
    root = path.parent.parent if fold(path.parent.name) in _ANNOTATION_FOLDERS else path.parent
    return _read_files([path], path, root)


def _read_folder(folder: Path, label_values: str | None, depth: int) -> Found:
    if is_database(folder):
        return [(None, Annotations("caffe", folder, folder, "record"))]
    if described := yolo.description_in(folder):
        return list(yolo.read_described(*described).items())
    entries = contents(folder)
    subfolders = [entry for entry in entries if entry.is_dir()]
    for place in (folder, *(each for each in subfolders if fold(each.name) in _ANNOTATION_FOLDERS)):
        root = folder.parent if fold(folder.name) in _ANNOTATION_FOLDERS else folder
        if found := _read_files(with_suffix(contents(place), ".json", ".csv", ".xml"), place, root):
            return found
    unnamed = [each for each in subfolders if not split_named(each.name)]
    if any(child(each, "masks") and mask_images.lone_image_in(each) for each in unnamed):
        return [(None, mask_images.read_mask_files(folder, subfolders))]
    return _read_pairs(folder, entries, label_values) or _read_subfolders(folder, subfolders, label_values, depth)


def _read_subfolders(folder: Path, subfolders: Sequence[Path], label_values: str | None, depth: int) -> Found:
    by_folder = {each: _read_folder(each, label_values, depth - 1) for each in subfolders} if depth else {}
    found = [(split_named(each.name) or split, read) for each in by_folder for split, read in by_folder[each]]
    if len(formats := {read.format for _, read in found}) > 1 and not all(split for split, _ in found):
        places = ", ".join(each.name for each in by_folder if by_folder[each])
        raise ValueError(f"{folder} holds datasets of {len(formats)} formats, in {places}. Pass one of those folders.")
    for each in by_folder:
        if found and not by_folder[each] and split_named(each.name) and files_under(each, *IMAGE_SUFFIXES):
            found[0][1].report("unlisted", each, f"all of {each.name}/, where no annotations were found")
    return found


def _read_pairs(folder: Path, entries: Sequence[Path], label_values: str | None) -> Found:
    """YOLO's text files or label images: in a folder beside images/ or, for YOLO, beside each photo."""
    if (image_folder := child(folder, "images")) is None:
        images, stems = with_suffix(entries, *IMAGE_SUFFIXES), {x.stem for x in with_suffix(entries, ".txt")}
        return [(None, yolo.read_folder(folder, images))] if any(image.stem in stems for image in images) else []
    for label_folder in filter(None, (child(folder, name) for name in mask_images.MASK_FOLDERS)):
        images_by_split = _by_split(files_under(image_folder, *IMAGE_SUFFIXES), image_folder)
        if masks := _by_split(files_under(label_folder, *IMAGE_SUFFIXES), label_folder):
            return [
                (split, mask_images.read_label_images(folder, images_by_split[split], files, label_values))
                for split, files in masks.items()
            ]
        if files_under(label_folder, ".txt"):
            return [(split, yolo.read_folder(folder, images)) for split, images in images_by_split.items()]
    return []


def _by_split(files: Sequence[Path], folder: Path) -> dict[str | None, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        first, *below = file.relative_to(folder).parts
        groups[split_named(first) if below else None].append(file)
    return groups


def _read_files(files: Sequence[Path], source: Path, root: Path) -> Found:
    """Read JSON, CSV and XML files. `source` names them all, and the photos are somewhere under `root`."""
    if any(fold(file.name).startswith("instances_") for file in files):
        files = [file for file in files if not fold(file.name).startswith(_OTHER_COCO_TASKS)]
    candidates: dict[str | None, list[Annotations]] = defaultdict(list)

    def labelme_documents() -> Iterator[tuple[Path, Any]]:
        """Reads the other formats on the way, so that each file is parsed once and none is kept."""
        for file in sorted(files, key=lambda file: file.suffix.lower() == ".csv"):
            if file.suffix.lower() == ".xml":
                continue
            is_csv = file.suffix.lower() == ".csv"
            document = (via.read_csv(file) if via.is_csv(file) else None) if is_csv else read_json(file)
            if labelme.is_labelme(document):
                yield file, document
            elif reader := coco if coco.is_coco(document) else via if via.is_via(document) else None:
                candidates[split_named(file.stem)].append(reader.read(file, document, root))

    if (shapes := labelme.read(source, labelme_documents(), root)).photos:
        candidates[None].append(shapes)
    xml_files = with_suffix(files, ".xml")
    listed = voc.listed_splits(root) if xml_files and source.is_dir() else {}
    by_split: dict[Any, list[Path]]
    by_split = {split: [file for file in xml_files if fold(file.stem) in stems] for split, stems in listed.items()}
    for split, chosen in (by_split or {None: xml_files}).items():
        documents = ((file, document) for file in chosen if (document := voc.parse(file)) is not None)
        if (objects := voc.read(source, documents, root)).photos:
            candidates[split].append(objects)
            for stem in sorted(listed.get(split or "", set()) - {fold(file.stem) for file in chosen}):
                objects.report("missing", stem, f"{stem}.xml")

    # A file for everything, beside files for the splits that were cut from it.
    spare = candidates.pop(None, []) if {"train", "val"} <= set(candidates) else []
    found = [(split, _the_one(alternatives)) for split, alternatives in candidates.items()]
    for each in spare:
        found[0][1].report("spare_file", each.source, each.source.name)
    return found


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
