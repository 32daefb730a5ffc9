"""Finding the photos that annotations name, and leaving out, with a report, what cannot be used."""

import os
from collections.abc import Sequence
from pathlib import Path

from mrcnn.datasets.images import read_header
from mrcnn.datasets.photos import IMAGE_SUFFIXES, PhotoFolder, holds_images, names_in
from mrcnn.datasets.predictions import is_table
from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import MaskFile, Outline, covers_pixels

_BORDER_SLACK = 2  # pixels; clicks on the border land just past it


def vet(annotations: Annotations, split: str | None, root: Path) -> None:
    """Give every photo its path and size. An image is opened only if its size is not stated.

    Annotations that are kept apart from all images look for them further up, as far as `root`.
    """
    while root in annotations.image_folder.parents and not holds_images(annotations.image_folder):
        annotations.image_folder = annotations.image_folder.parent
    searched = any(photo.path is None for photo in annotations.photos)
    predicted = is_table(annotations.source.parent, annotations.source.name)
    folder = PhotoFolder(annotations.image_folder, frames=predicted) if searched else None
    by_path: dict[Path, Photo] = {}
    for photo in annotations.photos:
        path = photo.path = photo.path or _where_it_was(photo) or (folder.find(photo.name, split) if folder else None)
        if not path:
            annotations.report("missing", photo.name)
        # VIA lists a photo again when it is added with another file size. A copy without objects is harmless.
        elif path not in by_path or not by_path[path].instances:
            by_path[path] = photo
        elif photo.instances:
            raise ValueError(f"{annotations.source} has two entries with objects for {path}. Remove the outdated one.")
    annotations.photos = [photo for path, photo in by_path.items() if _vet_photo(annotations, photo, path)]


def _where_it_was(photo: Photo) -> Path | None:
    path = photo.source_path
    return Path(path) if isinstance(path, str) and os.path.isabs(path) and os.path.isfile(path) else None


def _vet_photo(annotations: Annotations, photo: Photo, path: Path) -> bool:
    orientation = 1
    if photo.size is None:
        try:
            height, width, orientation = (*photo.embedded().shape[:2], 1) if photo.embedded else read_header(path)
        except OSError as error:
            annotations.report("unreadable", path, str(error))
            return False
        photo.size, photo.size_verified = (height, width), True
    height, width = photo.size
    if orientation >= 5:
        bounds = [part.bounds for x in photo.instances for part in x.parts if isinstance(part, Outline)]
        right, bottom = (max((each[side] for each in bounds), default=0) - _BORDER_SLACK for side in (2, 3))
        if (right > width or bottom > height) and right <= height and bottom <= width:
            annotations.report("sideways", path, photo.name)
    if photo.instances and photo.byte_size is not None and photo.byte_size != os.path.getsize(path):
        annotations.report("changed", path, photo.name)

    kept = []
    for instance in photo.instances:
        if fault := _fault(instance, height, width):
            annotations.report(fault, path, annotations.where(photo, instance))
        if fault in (None, "past_border"):
            kept.append(instance)
    photo.instances = kept
    return True


def _fault(instance: Instance, height: int, width: int) -> str | None:
    parts = instance.parts
    if not parts:
        return "no_area"
    first = parts[0]
    # Mask files are too slow to open here. The checker finds the empty ones.
    if isinstance(first, MaskFile) or (
        len(parts) == 1 and isinstance(first, Outline) and first.is_plainly_solid(height, width)
    ):
        return None
    bounds = [part.bounds for part in parts if isinstance(part, Outline) and part.points]
    past = any(min(x1, y1, width - x2, height - y2) < -_BORDER_SLACK for x1, y1, x2, y2 in bounds)
    solid = any(isinstance(part, Outline) and part.is_plainly_solid(height, width) for part in parts)
    if solid or any(covers_pixels(part, height, width) for part in parts):
        return "past_border" if past else None
    return "outside" if past else "zero_area"


def report_unlisted(files: Sequence[Annotations]) -> None:
    """Report the images that lie among the listed ones, and that no split lists."""
    # As text throughout: pathlib would take seconds over 100,000 names.
    photos = [(each, photo, str(photo.path)) for each in files for photo in each.photos if photo.path]
    listed = {path for _, _, path in photos} | {problem.file for each in files for problem in each.problems}
    # An embedded photo often lies beside its annotations too.
    embedded = {os.path.splitext(path)[0] for _, photo, path in photos if photo.embedded}
    folders = {os.path.dirname(path): each for each, _, path in photos if each.format != "yolo"}
    for folder, annotations in folders.items():
        for name in names_in(folder):
            stem, suffix = os.path.splitext(image := os.path.join(folder, name))
            if image not in listed and suffix.lower() in IMAGE_SUFFIXES and stem not in embedded:
                annotations.report("unlisted", image, name)
