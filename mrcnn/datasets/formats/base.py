"""What an annotation format has to provide. A subclass of Format registers itself by being defined.

The tools' own groups: named subsets of photos, which become splits, and shapes that make one object.

Holes, as tools without a shape for them draw them: a shape of the background class on top of an object.
"""

import contextlib
import enum
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

import numpy as np

from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.records import Annotations, Found, Instance, Listing, Options, Photo
from mrcnn.datasets.regions import Box, Holed, Part, extent_of
from mrcnn.io.text import read_json, read_xml


class Rank(enum.IntEnum):
    """A folder is searched for the formats of one rank after another, until some are found."""

    COMMON = 0  # what many tools export
    TOOL = 1  # one tool's own, which often lies beside a common export of the same work
    BY_NAME = 2  # files anywhere below, which only their names tie to the photos
    GUESS = 3  # pictures that look like masks
    UNREAD = 4  # recognised only to tell the user what to export instead


class Document:
    """An annotation file, parsed at most once however many formats look at it. Parsing raises ValueError."""

    def __init__(self, file: Path) -> None:
        self.file, self.suffix = file, file.suffix.lower()

    @cached_property
    def start(self) -> bytes:
        """The first 64 KiB without zero bytes, so that ASCII words can be found in UTF-16 too."""
        with contextlib.suppress(OSError), open(self.file, "rb") as opened:
            return opened.read(2**16).replace(b"\0", b"")
        return b""

    @cached_property
    def json(self) -> object:
        """None for another kind of file."""
        return read_json(self.file) if self.suffix in (".json", ".geojson") else None

    @cached_property
    def xml(self) -> ElementTree.Element:
        """For another kind of file, an element without a tag."""
        return read_xml(self.file) if self.suffix == ".xml" else ElementTree.Element("")


FORMATS: list[type["Format"]] = []


class Format:
    """Reads one place. A format of annotation files writes `recognises` and `read`; one of folders, `read_layout`.

    Attributes:
        name, title: for `image_info`'s source, and for messages.
        noun: the format's word for an object.
        suffixes: those of its annotation files, in lower case.
        folders: names under which its annotation files lie beside the photos, other than annotations/ and the like.
        options_used: the fields of Options that mean something to it.
        listing: how its files say which photos they cover.
        source: the folder that is read, or the file that the user named.
        root: the folder under which the photos are.
        found: what `read` has added.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    noun: ClassVar[str] = "object"
    rank: ClassVar[Rank] = Rank.TOOL
    suffixes: ClassVar[tuple[str, ...]] = ()
    folders: ClassVar[tuple[str, ...]] = ()
    options_used: ClassVar[tuple[str, ...]] = ()
    listing: ClassVar[Listing] = Listing.CHOSEN

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS.append(cls)
            FORMATS.sort(key=lambda each: (each.rank, each.name))

    def __init__(self, source: Path, root: Path, options: Options) -> None:
        self.source, self.root, self.options = source, root, options
        self.found: Found = []

    def annotations(self, source: Path | None = None) -> Annotations:
        """An empty result, for one file or else for the whole place."""
        return Annotations(self.name, source or self.source, self.root, self.noun, listing=self.listing)

    def read_declared(self) -> Found:
        """Read `source` if it, or a file in it, declares the whole dataset. This is tried first."""
        return []

    def recognises(self, document: Document) -> bool:
        """Asked of each file with one of `suffixes`."""
        return False

    def read(self, document: Document) -> None:
        """Add a recognised file to `found`."""
        raise NotImplementedError

    def finish(self) -> Found:
        """Called after the place's last file."""
        return self.found

    def read_layout(self) -> Found:
        """Read the folder `source` by how its files lie. This is tried where no annotation file was recognised."""
        return []

    def name_classes(self, files: list[Annotations]) -> None:
        """Give each instance its class's name, or None, where that takes all of a dataset's `files` to decide."""


class FilePerPhoto(Format):
    """A format whose files make one result together. A fault in one file leaves the others readable."""

    listing = Listing.FILE_EACH

    @cached_property
    def result(self) -> Annotations:
        self.found.append((None, result := self.annotations()))
        return result

    def read(self, document: Document) -> None:
        with self.result.surviving(document.file):
            self.read_photo(document)

    def read_photo(self, document: Document) -> None:
        """Add to `result.photos`. A ValueError needs no file name or fix, which are added."""
        raise NotImplementedError


def subsets_joining_train(splits: Mapping[str, str | None]) -> Collection[str]:
    """Beside a training split, photos of no split would never be used."""
    return {name for name, split in splits.items() if split is None} if "train" in splits.values() else ()


def results_for_folders(reader: Format, files: Mapping[str, list[Path]]) -> Iterator[tuple[Annotations, list[Path]]]:
    """Add a result to `reader.found` for each split that the folders' paths name. Yields it with each one's files."""
    splits = {name: next(filter(None, map(split_named, name.split("/"))), None) for name in files}
    joining = subsets_joining_train(splits)
    for name, own in files.items():
        if (split := "train" if name in joining else splits[name]) not in dict(reader.found):
            reader.found.append((split, reader.annotations()))
        result = dict(reader.found)[split]
        result.files.update(own)
        if name in joining:
            result.report("assumed", name, f"{name}/ is part of train, as its name is of no split")
        yield result, own


def add_grouped(photo: Photo, shapes: Iterable[tuple[str | None, Instance]], result: Annotations) -> None:
    """Add (group, shape) pairs. Those of one group and class are one object, and a box among outlines is its frame."""
    groups = defaultdict[Hashable, list[Instance]](list)
    for group, shape in shapes:
        groups[(group, shape.label) if group and shape.parts else shape.number].append(shape)
    for members in groups.values():
        photo.instances.append(first := members[0])
        if len(members) > 1:
            parts = [part for member in members for part in member.parts]
            first.parts = [part for part in parts if not isinstance(part, Box)] or parts
            detail = f"{result.where(photo, first)} is one object with {len(members) - 1} more of its group"
            result.report("assumed", photo.name, detail)


def cut_holes(
    photo: Photo,
    shapes: Sequence[Instance],
    background: Collection[str],
    result: Annotations,
    layers: Sequence[float] | None,
) -> list[Instance]:
    """Cut the shapes whose label is in `background` out of the other `shapes`, and return those others.

    A background shape cuts the shapes on lower layers. On its own layer it cuts those that are listed before it, unless
    it surrounds them. A background shape that cuts nothing is reported.

    Args:
        layers: the layer of each shape. None stands for a file that keeps no order, in which a background shape cuts
            only the shapes that surround it.
    """
    holes = [(place, part) for place, shape in enumerate(shapes) if shape.label in background for part in shape.parts]
    places, heights = np.array([place for place, _ in holes], int), np.array(layers or [0] * len(shapes))
    extents = np.array([extent_of(part, photo.size) for _, part in holes]).reshape(-1, 4)
    used = set[int]()

    def cut(place: int, part: Part) -> Part:
        own = np.array(extent_of(part, photo.size))
        if layers is None:
            applies = (extents[:, :2] > own[:2]).all(1) & (extents[:, 2:] < own[2:]).all(1)
        else:
            surrounds = (extents[:, :2] <= own[:2]).all(1) & (extents[:, 2:] >= own[2:]).all(1)
            is_later = (heights[places] == heights[place]) & (places > place) & ~surrounds
            overlaps = (extents[:, :2] < own[2:]).all(1) & (extents[:, 2:] > own[:2]).all(1)
            applies = overlaps & (is_later | (heights[places] > heights[place]))
        used.update(places[applies].tolist())
        return Holed(part, [holes[index][1] for index in np.flatnonzero(applies)]) if applies.any() else part

    for place, shape in enumerate(shapes):
        if holes and shape.label not in background:
            shape.parts = [cut(place, part) for part in shape.parts]
    for place, shape in enumerate(shapes):
        if shape.label in background and place not in used:
            result.report("ignored", photo.name, f"{result.where(photo, shape)} ({shape.label})")
    return [shape for shape in shapes if shape.label not in background]
