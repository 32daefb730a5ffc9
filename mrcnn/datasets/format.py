"""What an annotation format has to provide. A subclass of Format registers itself by being defined."""

import contextlib
import enum
from functools import cached_property
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from mrcnn.datasets.options import Options
from mrcnn.datasets.records import Annotations, Found, Listing
from mrcnn.datasets.text import read_json, read_xml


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
