"""A folder for each photo, with images/<the photo> and masks/<one file for each object>."""

from pathlib import Path

from mrcnn.datasets.file_search import (
    IMAGE_SUFFIXES,
    child,
    contents,
    holds_only_results,
    split_named,
    subfolders,
    with_suffix,
)
from mrcnn.datasets.formats.base import Format, Priority
from mrcnn.datasets.mask_pixels import drawn_on_white
from mrcnn.datasets.records import Instance, Listing, Photo, SplitAnnotations
from mrcnn.datasets.regions import MaskFile


class MaskFiles(Format):
    name, title, noun, priority = "masks", "a mask file for each object", "mask", Priority.COMMON
    listing = Listing.FILE_EACH

    def read_layout(self) -> SplitAnnotations:
        if not any(map(_holds_one_photos_masks, folders := subfolders(self.source))):
            return []
        result, mask_files = self.annotations(), list[tuple[Photo, list[Path]]]()
        for folder in (folder for folder in folders if not holds_only_results(folder)):
            image, masks = _lone_image_in(folder), child(folder, "masks")
            if image is None:
                result.report("missing", folder, f"the one image in {folder.name}/images")
            elif masks is None or not masks.is_dir():
                result.report("unlisted", image, image.name)
            else:
                result.photos.append(photo := Photo(f"{folder.name}/images/{image.name}", [], path=image))
                mask_files.append((photo, with_suffix(contents(masks), *IMAGE_SUFFIXES)))
        if on_white := drawn_on_white([file for _, files in mask_files for file in files]):
            result.report("assumed", self.source, "the masks are dark on white, since white runs round their borders")
        for photo, files in mask_files:
            photo.instances = [Instance(file.name, None, [MaskFile(file, on_white)]) for file in files]
        return [(None, result)]


def _lone_image_in(folder: Path) -> Path | None:
    images = child(folder, "images")
    files = with_suffix(contents(images), *IMAGE_SUFFIXES) if images and images.is_dir() else []
    return files[0] if len(files) == 1 else None


def _holds_one_photos_masks(folder: Path) -> bool:
    """Return whether a folder holds one photo with a mask for each object, and is not a split of a single photo."""
    if (masks := child(folder, "masks")) is None or not masks.is_dir() or _lone_image_in(folder) is None:
        return False
    return not split_named(folder.name) or len(with_suffix(contents(masks), *IMAGE_SUFFIXES)) > 1
