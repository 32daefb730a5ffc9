"""Finding the photos that annotations name, and leaving out, with a report, whatever cannot be used."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from mrcnn.datasets import box_faults
from mrcnn.datasets.annotated import header_of
from mrcnn.datasets.box_faults import BORDER_SLACK
from mrcnn.datasets.file_search import (
    IMAGE_SUFFIXES,
    PhotoFolder,
    cached_while_loading,
    files_under,
    holds_images,
    is_predictions,
    names_in,
    split_named,
    subfolders,
)
from mrcnn.datasets.formats.pairing import core_of, stem_of
from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import Bitmap, CocoRuns, Holed, MaskFile, MaskPart, Outline, Rings, Runs, covers_pixels
from mrcnn.io.images import read_header
from mrcnn.io.stacks import describe_stack

_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2")
# Photos of these kinds cannot be decoded. They are reported as such, and not as missing.
UNDECODABLE_KINDS = {
    **dict.fromkeys((".heic", ".heif", ".hif"), "a HEIC photo"),
    **dict.fromkeys(_RAW_SUFFIXES, "a camera's raw file"),
    **{".jxl": "a JPEG XL picture", ".dcm": "a DICOM image"},
}

# A wrong stated size could make drawing slow, so a size with a longer side than this is checked against the file.
_UNUSUAL_SIDE = 20_000
_photo_folder, _describe_stack, _read_header = (
    cached_while_loading(PhotoFolder),
    cached_while_loading(describe_stack),
    cached_while_loading(read_header),
)


def is_undecodable(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in UNDECODABLE_KINDS


def refusal(file: Path) -> str:
    """Return the message for a photo that cannot be decoded."""
    kind = UNDECODABLE_KINDS[file.suffix.lower()]
    return f"{file} is {kind}, which is not read. Save a JPEG or PNG copy of the same name beside it."


def explain_missing(annotations: Annotations) -> None:
    """If a photo that is reported as missing exists as an undecodable file, report that file instead."""
    missing = [place for place, problem in enumerate(annotations.problems) if problem.kind == "missing"]
    files = files_under(annotations.image_folder, *UNDECODABLE_KINDS) if missing else []
    by_name = {name: file for file in files for name in _names_of(file)}
    for place in missing if files else ():
        problem = annotations.problems[place]
        names = _names_of(Path(problem.file.replace("\\", "/")))
        if file := next((by_name[name] for name in names if name in by_name), None):
            annotations.problems[place] = problem._replace(kind="unreadable", file=str(file), detail=refusal(file))


def _names_of(file: Path) -> list[str]:
    """Return the names that a photo and its labels share, such as "b" for b.HEIC, b.txt, b_mask.png and b.HEIC.png."""
    stem = stem_of(file)
    stem = os.path.splitext(stem)[0] if is_undecodable(stem) else stem
    return [stem, core_of(stem) or stem]


def sanitize(annotations: Annotations, split: str | None, root: Path, stack: str | None, beside: Path | None) -> None:
    """Give every photo its path and size, and drop and report the photos and objects that cannot be used.

    An image is opened only if it is a TIFF, or its size is not stated. If the annotations' folder has no images, the
    search moves up as far as `root`, and then to `beside`, the folder that holds the archive. `stack` is `load`'s
    option.
    """
    while root in annotations.image_folder.parents and not holds_images(annotations.image_folder):
        annotations.image_folder = annotations.image_folder.parent
    for photo in annotations.photos:
        photo.path = photo.path or _where_it_was(photo)
        if photo.path and is_undecodable(photo.path):  # A copy in another format may lie beside it.
            photo.path = None
    _find_photos(annotations, split)
    if beside and not any(photo.path for photo in annotations.photos):
        annotations.image_folder = beside
        _find_photos(annotations, split)
    listed: dict[tuple[Path, Hashable], Photo] = {}
    for photo in annotations.photos:
        if not (path := photo.path):
            annotations.report("missing", photo.name)
        # VIA lists a photo again when it is added with another file size. A copy without objects is harmless.
        elif (key := (path, photo.plane or photo.page)) not in listed or not listed[key].instances:
            listed[key] = photo
        elif photo.instances:
            raise ValueError(f"{annotations.source} has two entries with objects for {path}. Remove the outdated one.")
    measured = [(photo, _measure(annotations, photo, path, stack)) for (path, _), photo in listed.items()]
    annotations.photos = [photo for photo, orientation in measured if orientation]
    _settle_rotation(annotations, [(photo, turn) for photo, turn in measured if turn > 1 and photo.instances])
    for photo in annotations.photos:
        _sanitize_objects(annotations, photo)
    explain_missing(annotations)
    box_faults.distrust_other_boxes(annotations)
    box_faults.report_swapped_axes(annotations)


def _find_photos(annotations: Annotations, split: str | None) -> None:
    if unplaced := [photo for photo in annotations.photos if photo.path is None]:
        predicted = is_predictions(annotations.source)
        folder = _photo_folder(annotations.image_folder, predicted, frozenset(annotations.mask_files))
        for photo in unplaced:
            name = os.path.splitext(photo.name)[0] if is_undecodable(photo.name) else photo.name
            photo.path = folder.find(name, split)


def _where_it_was(photo: Photo) -> Path | None:
    path = photo.source_path
    return Path(path) if isinstance(path, str) and os.path.isabs(path) and os.path.isfile(path) else None


def _is_one_image(annotations: Annotations, photo: Photo, path: Path, stack: str | None) -> bool:
    """Set which page of a stack the photo is. Return False, with a report, if the labels name no single image."""
    photo.stack = stack or photo.stack or ("images" if photo.plane and any(photo.plane) else None)
    layout = _describe_stack(path, photo.stack) if path.suffix.lower() in (".tif", ".tiff") else None
    if layout and layout.guessed:
        annotations.report("unknown_axes", path, photo.name)
        photo.stack = "channels"
    if photo.plane and (any(photo.plane) or (layout and layout.images > 1)):
        photo.page = layout.page_at(*photo.plane) if layout else None
        if photo.page is None:
            annotations.report("missing", path, f"slice {photo.plane[0]} at time {photo.plane[1]} of {photo.name}")
            return False
    if layout and layout.images > 1 and photo.page is None:
        annotations.report("whole_stack", path, f"{photo.name} ({layout.images} planes)")
        return False
    return True


def _measure(annotations: Annotations, photo: Photo, path: Path, stack: str | None) -> int:
    """Give the photo its size. Returns its EXIF orientation, 1 if the size was stated, or 0 if it cannot be used."""
    orientation = 1
    try:
        if not _is_one_image(annotations, photo, path, stack):
            return 0
        if photo.size is None:
            # All the planes of a stack have one header.
            height, width, orientation = (
                header_of(photo, path) if photo.page is None else _read_header(path, photo.stack)
            )
            photo.size, photo.size_verified = (height, width), True
        elif max(photo.size) > _UNUSUAL_SIDE and sorted(header_of(photo, path)[:2]) != sorted(photo.size):
            annotations.report("size_mismatch", path, f"{photo.name} is not {photo.size[1]} x {photo.size[0]} pixels")
            return 0
    except OSError as error:
        annotations.report("unreadable", path, str(error))
        return 0
    if photo.instances and photo.byte_size is not None and photo.byte_size != os.path.getsize(path):
        annotations.report("changed", path, photo.name)
    return orientation


def _settle_rotation(annotations: Annotations, turned: Sequence[tuple[Photo, int]]) -> None:
    """Find out whether the tool ignored EXIF orientation, as browsers did before 2020, and if so turn the masks too.

    `turned` pairs each photo that has an EXIF rotation and no stated size with its orientation.
    """
    sideways = [photo for photo, orientation in turned if orientation >= 5]
    # For each photo, this is how far its outlines pass the border of the upright image and of the stored image.
    passing = [[box_faults.overshoot(photo, transposed) for transposed in (False, True)] for photo in sideways]
    is_ignored = any(upright > box_faults.FAR_PAST for upright, _ in passing) and not any(x for _, x in passing)
    for photo, (upright, stored) in zip(sideways, passing, strict=True):
        if photo.size and (is_ignored or (upright > box_faults.FAR_PAST and not stored)):
            photo.size, photo.size_verified = (photo.size[1], photo.size[0]), False
            annotations.report("assumed", photo.path, f"{photo.name} was labelled without its EXIF rotation")
        elif upright and not stored:
            annotations.report("sideways", photo.path, photo.name)
    for photo in (photo for photo, orientation in turned if is_ignored and orientation < 5):
        annotations.report("sideways", photo.path, photo.name)


def _sanitize_objects(annotations: Annotations, photo: Photo) -> None:
    path, (height, width) = photo.path, photo.size or (0, 0)
    # YOLO's coordinates run from 0 to 1 by definition, and its reader has scaled them.
    if annotations.format != "yolo" and box_faults.is_normalised(photo):
        annotations.report("normalised", path, photo.title)
        photo.instances = []
    kept, left_out = [], []
    for instance in photo.instances:
        if fault := _fault(instance, height, width):
            annotations.report(fault, path, annotations.where(photo, instance))
        if fault in (None, "past_border"):
            box_faults.check_box(annotations, photo, instance)
            kept.append(instance)
        elif instance.box:
            left_out.append(instance)
    photo.instances, photo.left_out = kept, tuple(left_out)


def _fault(instance: Instance, height: int, width: int) -> str | None:
    parts = instance.parts
    if not parts:
        return "no_area"
    first = parts[0]
    # Mask files are too slow to open here. `mrcnn check` finds the empty ones.
    if isinstance(first, MaskFile) or (
        len(parts) == 1 and isinstance(first, Outline) and first.is_plainly_solid(height, width)
    ):
        return None
    if any(isinstance(part, Runs) and part.known.size and part.known[-1] > height * width for part in parts):
        return "size_mismatch"
    bounds = [part.bounds for part in parts if isinstance(part, Outline) and part.points]
    past = any(min(x1, y1, width - x2, height - y2) < -BORDER_SLACK for x1, y1, x2, y2 in bounds)
    solid = any(isinstance(part, Outline) and part.is_plainly_solid(height, width) for part in parts)
    if solid or any(covers_pixels(part, height, width) for part in parts):
        return "past_border" if past else None
    return "outside" if past else "zero_area"


def report_unlisted(files: Sequence[Annotations]) -> None:
    """Report the images that lie among the listed ones, and that no split lists."""
    # Paths stay strings, since pathlib would take seconds over 100,000 names.
    photos = [(each, photo, str(photo.path)) for each in files for photo in each.photos if photo.path]
    listed = {path for _, _, path in photos} | {problem.file for each in files for problem in each.problems}
    listed = listed.union(*(each.mask_files for each in files))
    # An embedded photo often lies beside its annotations too.
    embedded = {os.path.splitext(path)[0] for _, photo, path in photos if photo.embedded}
    # Where splits share a folder, its unlisted images are reported for the first split, which is for training.
    folders = {os.path.dirname(path): each for each, _, path in reversed(photos) if each.format != "yolo"}
    for folder, annotations in sorted(folders.items()):
        for name in names_in(folder):
            stem, suffix = os.path.splitext(image := os.path.join(folder, name))
            if image not in listed and suffix.lower() in IMAGE_SUFFIXES and stem not in embedded:
                annotations.report("unlisted", image, name)


def report_unused_splits(root: Path, files: Sequence[Annotations]) -> None:
    """Report each folder in `root` that is named as a split, if none of its images was read or is reported."""
    unused = {x.name for x in subfolders(root) if split_named(x.name) and holds_images(x)} if root.is_dir() else set()
    for each in files if unused else ():
        paths = (*(str(x.path) for x in each.photos), *(x.file for x in each.problems), *each.mask_files)
        unused -= {path.removeprefix(f"{root}{os.sep}").partition(os.sep)[0] for path in paths}
    for name in sorted(unused):
        files[0].report("unlisted", root / name, f"all of {name}/")


def report_duplicates(annotations: Annotations) -> None:
    """Report each object that has the same class and exactly the same shape as an earlier object of its photo."""
    for photo in (photo for photo in annotations.photos if len(photo.instances) > 1):
        alike = defaultdict[Hashable, list[Instance]](list)
        for instance in photo.instances:
            alike[instance.label, instance.crowd, tuple(map(_summary, instance.parts))].append(instance)
        for instances in (instances for instances in alike.values() if len(instances) > 1):
            seen: dict[Hashable, Instance] = {}
            for instance in instances:
                if (first := seen.setdefault(tuple(map(_content, instance.parts)), instance)) is not instance:
                    detail = f"{annotations.where(photo, instance)} repeats {annotations.noun} {first.number}"
                    annotations.report("duplicate", photo.path, detail)


def _summary(part: MaskPart) -> Hashable:
    """Return a key that is quick to compute, and is equal for equal parts."""
    if isinstance(part, MaskFile):
        return os.path.getsize(part.path) if os.path.isfile(part.path) else part.path
    return part.bounds if isinstance(part, Outline) else hash(_content(part))


def _content(part: MaskPart) -> Hashable:
    match part:
        case Outline():
            return part.points.tobytes()
        case Rings():
            return tuple(map(_content, part.outlines))
        case Holed():
            return tuple(map(_content, (part.whole, *part.holes)))
        case Runs():
            return part.known.tobytes()
        case Bitmap():
            return part.top, part.left, part.width, part.own_run_bounds.tobytes()
        case CocoRuns():
            return bytes(part.counts)
        case MaskFile():
            return part.path.read_bytes()
    return id(part)
