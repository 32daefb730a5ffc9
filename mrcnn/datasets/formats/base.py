"""What an annotation format has to provide. A subclass of Format registers itself by being defined."""

import contextlib
import enum
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from mrcnn.datasets.file_search import split_named
from mrcnn.datasets.records import Annotations, Listing, Options, SplitAnnotations
from mrcnn.io.text import read_json, read_xml


class Priority(enum.IntEnum):
    """A folder is searched for the formats of one priority after another, until some annotations are found."""

    COMMON = 0  # formats that many tools export
    TOOL = 1  # one tool's own format, which often lies beside a common export of the same work
    BY_NAME = 2  # files at any depth, which are tied to their photos only by name
    GUESS = 3  # pictures that look like masks
    UNREAD = 4  # recognised only to tell the user what to export instead


class AnnotationFile:
    """An annotation file, parsed at most once however many formats look at it. Parsing raises ValueError."""

    def __init__(self, file: Path) -> None:
        self.file, self.suffix = file, file.suffix.lower()

    @cached_property
    def start(self) -> bytes:
        """The first 64 KiB of the file. Zero bytes are removed, so that ASCII words can be found in UTF-16 too."""
        with contextlib.suppress(OSError), open(self.file, "rb") as opened:
            return opened.read(2**16).replace(b"\0", b"")
        return b""

    @cached_property
    def json(self) -> object:
        """The parsed JSON, or None if this is another kind of file."""
        return read_json(self.file) if self.suffix in (".json", ".geojson") else None

    @cached_property
    def xml(self) -> ElementTree.Element:
        """The root element of the XML, or an element without a tag if this is another kind of file."""
        return read_xml(self.file) if self.suffix == ".xml" else ElementTree.Element("")


FORMATS: list[type["Format"]] = []


class Format:
    """The reader of one format, for one folder or file.

    A format of annotation files implements `recognises` and `read`. A format that is known by the layout of its
    folders implements `read_layout`.

    Attributes:
        name: the images' "source" in `image_info`.
        title: the format's name in messages.
        noun: the format's word for an object.
        suffixes: the suffixes of its annotation files, in lower case.
        folders: the names of the folders that hold its annotation files, besides annotations/ and the like.
        options_used: the fields of Options that affect this format.
        listing: how its files say which photos they cover.
        source: the folder that is read, or the file that the user named.
        root: the folder under which the photos are.
        found: what `read` has added.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    noun: ClassVar[str] = "object"
    priority: ClassVar[Priority] = Priority.TOOL
    suffixes: ClassVar[tuple[str, ...]] = ()
    folders: ClassVar[tuple[str, ...]] = ()
    options_used: ClassVar[tuple[str, ...]] = ()
    listing: ClassVar[Listing] = Listing.CHOSEN

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS.append(cls)
            FORMATS.sort(key=lambda each: (each.priority, each.name))

    def __init__(self, source: Path, root: Path, options: Options) -> None:
        self.source, self.root, self.options = source, root, options
        self.found: SplitAnnotations = []

    def annotations(self, source: Path | None = None) -> Annotations:
        """Return empty Annotations for the file `source`, or by default for all that this reader reads."""
        return Annotations(self.name, source or self.source, self.root, self.noun, listing=self.listing)

    def read_declared(self) -> SplitAnnotations:
        """Read `source` if it, or a file in it, declares the whole dataset. This is tried first."""
        return []

    def recognises(self, document: AnnotationFile) -> bool:
        """Return whether a file is in this format. Only files with one of `suffixes` are offered."""
        return False

    def read(self, document: AnnotationFile) -> None:
        """Add a recognised file to `found`."""
        raise NotImplementedError

    def finish(self) -> SplitAnnotations:
        """Return all that was read. This is called after the last file."""
        return self.found

    def read_layout(self) -> SplitAnnotations:
        """Read the folder `source` by its layout. This is tried where no annotation file was recognised."""
        return []

    def name_classes(self, files: list[Annotations]) -> None:
        """Replace each instance's label by its class's name, or None, for a format that needs all `files` to decide."""


class FilePerPhoto(Format):
    """A format with one file for each photo, whose files make one result.

    A fault in one file leaves the others readable.
    """

    listing = Listing.FILE_EACH

    @cached_property
    def result(self) -> Annotations:
        self.found.append((None, result := self.annotations()))
        return result

    def read(self, document: AnnotationFile) -> None:
        with self.result.collecting_errors(document.file):
            self.read_photo(document)

    def read_photo(self, document: AnnotationFile) -> None:
        """Add the file's photo to `result.photos`. The caller adds the file's name and a fix to any ValueError."""
        raise NotImplementedError


def subsets_joining_train(splits: Mapping[str, str | None]) -> Collection[str]:
    """Return the subsets whose names are of no split, if there is a training split for them to join.

    Otherwise their photos would never be used.
    """
    return {name for name, split in splits.items() if split is None} if "train" in splits.values() else ()


def results_for_folders(reader: Format, files: Mapping[str, list[Path]]) -> Iterator[tuple[Annotations, list[Path]]]:
    """Yield the Annotations to fill for each folder in `files`, together with that folder's files.

    Folders whose paths name the same split share one Annotations, which is added to `reader.found`.
    """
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
