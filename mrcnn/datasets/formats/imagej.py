"""ImageJ's and Fiji's regions of interest: sets as zip files or unzipped, and single .roi files."""

import contextlib
import os
import re
import reprlib
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, files_under, fold, holds_images, split_named
from mrcnn.datasets.formats.base import AnnotationFile, Format, Priority
from mrcnn.datasets.formats.pairing import LAST_WORD, NamedLabels, NearbyImages, Plane, TalliedAnnotations
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import Annotations, Instance, Listing, SplitAnnotations, argument, as_text, errors_naming
from mrcnn.io import archives, limits
from mrcnn.io.stacks import Stack, describe_stack

_ARGUMENT = argument("class_attribute")
_COUNTER = re.compile(r"[-_. ]*\d+$")
# The ROI Manager names a ROI by its slice, if the image is a stack, and then by its y and x.
_STOCK_NAME = re.compile(r"(?:(\d{4,6})-)?\d{4,6}-\d{4,6}(-\d{1,3})?")


class _RoiProperties(NamedTuple):
    """A ROI's label until `name_classes` replaces it. Positions count from 1, and are 0 where they are not set."""

    name: str
    group: int
    position: int  # the page, counting each channel as a page
    z: int
    t: int


class ImageJ(Format):
    name, title, noun, priority = "imagej", "ImageJ ROI sets", "ROI", Priority.BY_NAME
    suffixes, folders = (".roi", ".zip"), ("roi", "rois", "roiset", "roisets")
    options_used = ("class_attribute",)
    listing = Listing.FILE_EACH

    def recognises(self, document: AnnotationFile) -> bool:
        # In a folder, the sets at all depths are paired together, by `read_layout`.
        return document.file == self.source and (document.suffix == ".roi" or _is_set(document.file))

    def read(self, document: AnnotationFile) -> None:
        self.found += self._read_all([document.file])

    def read_layout(self) -> SplitAnnotations:
        files = []
        for file in files_under(self.source, *self.suffixes):
            try:
                files += [file] if file.suffix.lower() == ".roi" or _is_set(file) else []
            except ValueError:  # a damaged zip, which matters only if it may be a set
                files += [file] if "roi" in fold(file.name) or _has_namesake(file) else []
        if files and LAST_WORD.search(self.source.name) and not holds_images(self.source):
            self.root = self.source.parent
        return self._read_all(files) if files else []

    def _read_all(self, files: Sequence[Path]) -> SplitAnnotations:
        tallies = dict[str, str]()
        results = defaultdict[str | None, TalliedAnnotations](
            lambda: TalliedAnnotations(
                self.name, self.source, self.root, self.noun, listing=self.listing, tallies=tallies
            )
        )
        faults = self.annotations()
        images = NearbyImages(self.root, faults)
        by_place = defaultdict[Path, list[Instance]](list)
        for file in files:
            with faults.collecting_errors(file):
                for place, instance in list(_instances_in(file)):
                    by_place[place].append(instance)
        sets = []
        for place, instances in by_place.items():
            with faults.collecting_errors(place):
                sets += self._sets_in(place, instances, images, faults)
        for labels in images.pair(sets):
            photos = images.photos(labels, self._planes(labels, faults))
            tallies[photos[0].name] = f"{len(labels.instances)} ROI(s) in {labels.path.name}"
            results[self._split_of(labels)].photos += photos
        found: SplitAnnotations = [*results.items()] or [(None, self.annotations())]
        found[0][1].problems += faults.problems
        return found

    def _split_of(self, labels: NamedLabels) -> str | None:
        folders = (labels.image or labels.path).parts[len(self.root.parts) : -1]
        return next(filter(None, map(split_named, folders)), None) if self.source.is_dir() else None

    def _sets_in(
        self, place: Path, instances: list[Instance], images: NearbyImages, faults: Annotations
    ) -> list[NamedLabels]:
        """Return the ROI sets in a zip or a folder. That is one set, unless the .roi files are named after images."""
        is_zip, name = not place.is_dir(), place.stem if place.suffix.lower() == ".zip" else place.name
        beside_images = images.lie_in(place)
        # A folder that was passed by itself has nothing above it to search.
        whole = NamedLabels(place / name if place == self.root else place, name, instances)
        if not beside_images and images.called(name, whole.path):
            return [whole]
        own: dict[Path | str, NamedLabels] = {}
        for instance in instances:
            stem, image = instance.number, None
            file = place / f"{stem}.roi"
            if not _STOCK_NAME.fullmatch(stem):
                image = images.called(stem, file) or images.called(_COUNTER.sub("", stem), file)
            own.setdefault(image or stem, NamedLabels(file, stem, [], image)).instances.append(instance)
        if (all if is_zip else any)(labels.image for labels in own.values()):
            if is_zip and len(own) > 1:
                faults.report("assumed", place, f"each ROI in {place.name} belongs to the image of its own name")
            return list(own.values())
        if beside_images or self.source.suffix.lower() == ".roi":
            whole.path = place / f"{instances[0].number}.roi"
            whole.name = instances[0].number if len(instances) == 1 else "ROIs"
        return [whole]

    def _planes(self, labels: NamedLabels, faults: Annotations) -> list[Plane | None]:
        properties: list[_RoiProperties] = [instance.label for instance in labels.instances]
        layout = None
        if labels.image and any(each.position or each.z or each.t for each in properties):
            with contextlib.suppress(OSError):  # Sanitizing reports the unreadable image.
                layout = describe_stack(labels.image, self.options.stack or "images")
        planes = [_plane(each, layout) for each in properties]
        if layout and layout.images > 1:
            return planes
        if labels.image and len(stated := set(planes) - {None}) == 1 and stated != {(0, 0)}:
            detail = f"{labels.image.name} is the one plane of a stack on which {labels.path.name} was drawn"
            faults.report("assumed", labels.path, detail)
            return [None] * len(planes)
        return [plane or (0, 0) for plane in planes] if any(planes) else planes

    def name_classes(self, files: list[Annotations]) -> None:
        instances = [instance for file in files for photo in file.photos for instance in photo.instances]
        columns = {
            "group": [f"group {instance.label.group}" for instance in instances],
            "name": [_COUNTER.sub("", instance.label.name) or instance.label.name for instance in instances],
        }
        if (chosen := self.options.class_attribute) is None:
            names = set(columns["name"])
            # Most names only tell the ROIs apart. Class names are words that recur.
            are_words = 1 < len(names) <= len(instances) / 2 and not re.search(r"\d", "".join(names))
            if chosen := "group" if len(set(columns["group"])) > 1 else "name" if are_words else "":
                detail = f"a ROI's {chosen} is its class ({some(sorted(set(columns[chosen])), 3)}); see {_ARGUMENT}"
                files[0].report("assumed", files[0].source, detail)
        if chosen and chosen not in columns:
            raise ValueError(
                f'The ROIs in {self.source} have no {chosen!r}. Give {_ARGUMENT} "group", "name", or "" for one class.'
            )
        for place, instance in enumerate(instances):
            instance.label = columns[chosen][place] if chosen else None


def _has_namesake(file: Path) -> bool:
    return any(os.path.isfile(f"{file.parent / file.stem}{suffix}") for suffix in ("", *IMAGE_SUFFIXES))


def _visible(members: Sequence[archives.Member], *suffixes: str) -> list[archives.Member]:
    """Return the members that have these suffixes, without the ._ files that macOS adds."""
    return [x for x in members if x.name.lower().endswith(suffixes) and not x.name.rpartition("/")[2].startswith(".")]


def _is_set(file: Path) -> bool:
    """Return whether a zip is a ROI set, and not a whole dataset."""
    with archives.members_of(file) as members:
        return bool(_visible(members, ".roi")) and not _visible(members, ".zip", *IMAGE_SUFFIXES)


def _instances_in(file: Path) -> Iterator[tuple[Path, Instance]]:
    """Yield each ROI in a file, with the folder or the zip that holds it.

    A folder in a zip is given as x.zip/folder.
    """
    too_large = f"{file} holds more than the limit of {limits.MOST_ROI_SET_BYTES:,} bytes. Cut the image into tiles."
    if file.suffix.lower() == ".roi":
        if file.stat().st_size > limits.MOST_ROI_SET_BYTES:
            raise ValueError(too_large)
        yield file.parent, _instance(file.stem, file.read_bytes())
        return
    with archives.members_of(file) as members:
        rois = _visible(members, ".roi")
        if sum(member.size for member in rois) > limits.MOST_ROI_SET_BYTES:
            raise ValueError(too_large)
        several = len({member.name.rpartition("/")[0] for member in rois}) > 1
        for member in rois:
            folder, _, name = member.name.rpartition("/")
            if opened := member.open():
                with opened, errors_naming(file):
                    yield file / folder if several else file, _instance(name[:-4], opened.read(member.size))


def _instance(stem: str, data: bytes) -> Instance:
    # These are imported late, as few datasets need them.
    from roifile import ImagejRoi

    from mrcnn.datasets.formats.imagej_shapes import parts_of

    try:
        roi = ImagejRoi.frombytes(data)
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise ValueError(f"the ROI {reprlib.repr(stem)} is not as ImageJ writes it ({str(error)[:100]})") from None
    try:
        with np.errstate(all="ignore"):  # Outline refuses what is not finite
            parts = parts_of(roi)
    except ValueError as error:
        raise ValueError(f"the ROI {reprlib.repr(stem)} {error}") from None
    # Old versions kept the slice only in the name.
    stock = _STOCK_NAME.fullmatch(stem)
    position = max(roi.position, 0) or int((stock and stock[1]) or 0)
    properties = _RoiProperties(
        as_text(roi.name or stem), roi.group, position, max(roi.z_position, 0), max(roi.t_position, 0)
    )
    return Instance(stem, properties, parts)


def _plane(properties: _RoiProperties, layout: Stack | None) -> Plane | None:
    """Return the ROI's (slice, time point), counted from 0, or None if ImageJ shows it on several planes."""
    sides = {axis: side for axis, side in layout.planes if side > 1} if layout else {}
    if properties.z or properties.t:
        unset = (not properties.z and "Z" in sides) or (not properties.t and "T" in sides)
        return None if unset and len(sides) > 1 else (max(properties.z - 1, 0), max(properties.t - 1, 0))
    if not properties.position:
        return None
    # ImageJ counts through the channels first, then the slices. An RGB picture is one page.
    number = (properties.position - 1) // (layout.channels if layout and not layout.colour else 1)
    return (number % sides["Z"], number // sides["Z"]) if {"Z", "T"} <= sides.keys() else (number, 0)
