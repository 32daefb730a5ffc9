"""What every format's reader returns.

What the user can settle where a dataset's files leave it open.
"""

import contextlib
import dataclasses
import enum
import reprlib
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from mrcnn.datasets.problems import Problem, shortened
from mrcnn.datasets.regions import Box, Part
from mrcnn.io import limits
from mrcnn.io.stacks import STACK_VALUES
from mrcnn.keypoint_layout import KeypointLayout

LABEL_VALUES = ("objects", "classes")
RUN_ORDERS = ("rows", "columns")
UNLABELLED_VALUES = ("skip", "background")


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `datasets.load`, which describes them."""

    class_attribute: str | None = None
    label_values: str | None = None
    masks: str | None = None
    run_order: str | None = None
    stack: str | None = None
    unlabelled: str | None = None

    def __post_init__(self) -> None:
        choices = {"label_values": LABEL_VALUES, "run_order": RUN_ORDERS, "stack": STACK_VALUES}
        for name, allowed in (choices | {"unlabelled": UNLABELLED_VALUES}).items():
            if (value := getattr(self, name)) not in (None, *allowed):
                raise ValueError(f"{name}: expected one of {allowed}, received {value!r}.")


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def argument(name: str) -> str:
    """An option as messages name it."""
    return f"{name}= (--{name.replace('_', '-')} on the command line)"


Shape = TypeVar("Shape")


class Listing(enum.Enum):
    """How annotations say which photos they cover, and so what it means that a photo has no objects in them."""

    CHOSEN = enum.auto()  # They list the labelled photos, and one without objects is a true negative.
    FILE_EACH = enum.auto()  # Each photo has a label file, and one without a file may or may not hold objects.
    PROJECT = enum.auto()  # A tool lists every photo that was added, whether or not anyone has opened it.


@dataclass(slots=True)
class Instance:
    number: Any  # what its file calls it, for messages
    label: Any  # a class name; None where the data names no classes; VIA's attributes until one is chosen
    parts: Sequence[Part]  # none for a point or a line
    crowd: bool = False
    keypoints: np.ndarray | None = None  # [K, (x, y, visibility)]
    score: float | None = None  # where it is a model's prediction
    # For scoring alone.
    box: tuple[float, float, float, float] | None = None  # (x, y, width, height), where the file states it
    area: float | None = None  # likewise
    difficult: bool = False  # VOC's flag: it is neither missed nor falsely detected


@dataclass(slots=True)
class Photo:
    name: str  # as the annotations write it
    instances: list[Instance]
    size: tuple[int, int] | None = None  # (height, width), if the annotations state it
    path: Path | None = None  # if the reader knows it; otherwise it is found by name
    byte_size: int | None = None
    embedded: Callable[[], np.ndarray] | None = None  # gives the pixels, where they have no file of their own
    size_verified: bool = False
    source_path: Any = None  # where `mrcnn detect` read it
    page: int | None = None  # which of a TIFF stack's planes, from 0
    plane: tuple[int, int] | None = None  # (slice, time point) from 0, where the annotations give those and no page
    stack: str | None = None  # what a TIFF's pages are, where the file does not say
    number: int | None = None  # its id in a COCO file
    left_out: Sequence[Instance] = ()  # those with a stated box whose outline covers no pixel
    has_label_file: bool = True

    @property
    def title(self) -> str:
        return self.name if self.page is None else f"{self.name}, page {self.page}"


@dataclass
class Annotations:
    """One annotation file, or one folder of them."""

    format: str
    source: Path
    image_folder: Path
    noun: str  # the format's word for an instance
    photos: list[Photo] = field(default_factory=list)
    classes: dict[Any, str] = field(default_factory=dict)  # the declared names by id, in their order
    problems: list[Problem] = field(default_factory=list)
    keypoint_layout: KeypointLayout | None = None
    boxes_alone: bool = False  # no object has an outline
    mask_files: set[str] = field(default_factory=set)  # paths of pictures that are labels, and so are no photos
    files: set[Path] = field(default_factory=set)  # annotation files that the format found and read by itself
    is_original: bool = False  # it is read in preference to the same work in another format
    listing: Listing = Listing.CHOSEN

    def where(self, photo: Photo, instance: Instance) -> str:
        return f"{self.noun} {instance.number} of {photo.title}"

    def report(self, kind: str, file: object, detail: str | None = None) -> None:
        self.problems.append(Problem(kind, str(self.source), str(file), shortened(detail or str(file))))

    @contextlib.contextmanager
    def surviving(self, file: Path) -> Iterator[None]:
        """Record a fault in one part of the annotations and go on, so that all can be listed at once."""
        try:
            with blaming(file):
                yield
        except ValueError as error:
            self.report("malformed", file, str(error))

    def report_boxes(self, count: int | None = None) -> None:
        """`count` objects have only a box. By default, those whose part is a Box."""
        parts = [instance.parts[0] for photo in self.photos for instance in photo.instances if instance.parts]
        count = sum(isinstance(part, Box) for part in parts) if count is None else count
        self.boxes_alone = count >= len(parts)
        if count:
            self.report("boxes_only", self.source, f"{count} {self.noun}(s)")


# (the split, if its name says; what was read)
Found = list[tuple[str | None, Annotations]]


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Turn a reader's "region 2 should have ..." into a message with the file and the fix."""
    try:
        yield
    except ValueError as error:
        if str(file) in str(error):
            raise
        if (cause := shortened(str(error))).endswith("."):  # it has its own fix
            raise ValueError(f"{file}: {cause}") from None
        raise ValueError(f"{file}: {cause}. Correct or delete it, in the annotation tool or in the file.") from None


def converted(value: object, kind: type[Shape], name: str) -> Shape:
    """Parsed JSON as a msgspec Struct or another type. The error says where in `name` it differs."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is not as its tool writes it: {str(error)[:200]}") from None


def as_text(value: Any) -> str:
    """A name or an id. Text boxes keep stray spaces and newlines, which would split a class in two."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def coordinates(named: Mapping[str, str | float | None]) -> list[float]:
    """The values as numbers within the limit. Raises ValueError with the end of a sentence."""
    numbers = []
    for name, value in named.items():
        try:
            numbers.append(float("" if value is None else value))
        except ValueError:
            raise ValueError(f"should have a number as its {name}, not {reprlib.repr(value)}") from None
        if not abs(numbers[-1]) <= limits.FURTHEST_VERTEX:
            raise ValueError(f"has {numbers[-1]} as its {name}, and the limit is {limits.FURTHEST_VERTEX:,}")
    return numbers


def stated_size(height: Any, width: Any, name: str) -> tuple[int, int] | None:
    """(height, width), or None for the blanks and zeros that tools write when they do not know."""
    try:
        size = float(height or 0), float(width or 0)
    except (TypeError, ValueError, OverflowError):
        size = (-1.0, -1.0)
    if not all(side >= 0 and side.is_integer() for side in size):
        raise ValueError(f"{name} should have whole numbers as its size, not {reprlib.repr((width, height))}")
    if size[0] * size[1] > limits.most_pixels() or max(size) > limits.FURTHEST_VERTEX:
        raise ValueError(f"{name} is {width} x {height}, and the limit is {limits.most_pixels():,} pixels")
    return (int(size[0]), int(size[1])) if all(size) else None
