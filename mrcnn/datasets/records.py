"""The options that every format's reader is given, the records that it returns, and helpers that parse values.

A helper's ValueError often lacks its subject, as in "should have a number as its x". The reader adds the subject, such
as "region 2", and `errors_naming` adds the file and the fix.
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
from mrcnn.datasets.regions import Box, MaskPart
from mrcnn.io import limits
from mrcnn.io.stacks import STACK_VALUES
from mrcnn.keypoint_layout import KeypointLayout

LABEL_VALUES = ("objects", "classes")
RUN_ORDERS = ("rows", "columns")
UNLABELLED_VALUES = ("skip", "background")

_Type = TypeVar("_Type")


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
    """Return an option's name for a message, both as a keyword and as a flag."""
    return f"{name}= (--{name.replace('_', '-')} on the command line)"


class Listing(enum.Enum):
    """How annotations say which photos they cover, and so what it means that a photo has no objects in them."""

    CHOSEN = enum.auto()  # They list the labelled photos, and one without objects is a true negative.
    FILE_EACH = enum.auto()  # Each photo has a label file, and one without a file may or may not hold objects.
    PROJECT = enum.auto()  # A tool lists every photo that was added, whether or not anyone has opened it.


@dataclass(slots=True)
class Instance:
    """One annotated object."""

    number: Any  # what its file calls it, for messages
    # This is a class name, or None if the data names none. Some readers keep raw values here until `name_classes`.
    label: Any
    parts: Sequence[MaskPart]  # empty for a point or a line
    crowd: bool = False
    keypoints: np.ndarray | None = None  # [K, (x, y, visibility)]
    score: float | None = None  # if the object is a model's prediction
    # Only scoring uses the remaining fields.
    box: tuple[float, float, float, float] | None = None  # (x, y, width, height), where the file states it
    area: float | None = None  # in pixels, where the file states it
    difficult: bool = False  # VOC's flag for an object that counts neither as missed nor as falsely detected

    @property
    def only_box(self) -> bool:
        """Whether the object was labelled with a box, turned or not, and has no outline."""
        return bool(self.parts) and all(isinstance(part, Box) for part in self.parts)


@dataclass(slots=True)
class Photo:
    """One image, or one plane of a stack, with its annotated objects."""

    name: str  # as the annotations write it
    instances: list[Instance]
    size: tuple[int, int] | None = None  # (height, width), if the annotations state it
    path: Path | None = None  # If the reader leaves this None, the file is found by `name`.
    byte_size: int | None = None  # the size of the image's file, if the annotations state it
    embedded: Callable[[], np.ndarray] | None = None  # It returns the pixels of an image inside an annotation file.
    size_verified: bool = False
    source_path: Any = None  # the path at which `mrcnn detect` read the image
    page: int | None = None  # the page of a TIFF stack, counted from 0
    plane: tuple[int, int] | None = None  # (slice, time point) from 0, if the annotations give these in place of a page
    stack: str | None = None  # "channels" or "images", for a TIFF that does not say what its pages are
    number: int | None = None  # its id in a COCO file
    left_out: Sequence[Instance] = ()  # the objects that have a stated box, and an outline that covers no pixel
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
    mask_files: set[str] = field(default_factory=set)  # the paths of label images, which must not be taken for photos
    files: set[Path] = field(default_factory=set)  # annotation files that the format found and read by itself
    is_original: bool = False  # whether this is preferred to the same work in another format
    listing: Listing = Listing.CHOSEN

    def where(self, photo: Photo, instance: Instance) -> str:
        return f"{self.noun} {instance.number} of {photo.title}"

    def report(self, kind: str, file: object, detail: str | None = None) -> None:
        self.problems.append(Problem(kind, str(self.source), str(file), shortened(detail or str(file))))

    @contextlib.contextmanager
    def collecting_errors(self, file: Path) -> Iterator[None]:
        """Record a fault in one part of the annotations and go on, so that all can be listed at once."""
        try:
            with errors_naming(file):
                yield
        except ValueError as error:
            self.report("malformed", file, str(error))

    def report_boxes(self) -> None:
        """Report how many objects have only a box."""
        if count := sum(instance.only_box for photo in self.photos for instance in photo.instances):
            self.report("boxes_only", self.source, f"{count} {self.noun}(s)")


# Each entry is a split's name, or None if the data names no split, and the annotations of that split.
SplitAnnotations = list[tuple[str | None, Annotations]]


@contextlib.contextmanager
def errors_naming(file: Path) -> Iterator[None]:
    """Turn a reader's "region 2 should have ..." into a message with the file and the fix."""
    try:
        yield
    except ValueError as error:
        if str(file) in str(error):
            raise
        if (cause := shortened(str(error))).endswith("."):  # The message is complete, and has its own fix.
            raise ValueError(f"{file}: {cause}") from None
        raise ValueError(f"{file}: {cause}. Correct or delete it, in the annotation tool or in the file.") from None


def converted(value: object, kind: type[_Type], name: str) -> _Type:
    """Convert parsed JSON to a msgspec Struct or another type. The error says where in `name` the value differs."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name} is not as its tool writes it: {str(error)[:200]}") from None


def as_text(value: Any) -> str:
    """Return a class name or an id as tidy text. Stray spaces and newlines would otherwise split a class in two."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def coordinates(named: Mapping[str, str | float | None]) -> list[float]:
    """Return the values as numbers. Raises ValueError if one is no number, or lies too far from the origin."""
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
    """Return (height, width), or None for the blanks and zeros that tools write when they do not know the size."""
    try:
        size = float(height or 0), float(width or 0)
    except (TypeError, ValueError, OverflowError):
        size = (-1.0, -1.0)
    if not all(side >= 0 and side.is_integer() for side in size):
        raise ValueError(f"{name} should have whole numbers as its size, not {reprlib.repr((width, height))}")
    if size[0] * size[1] > limits.most_pixels() or max(size) > limits.FURTHEST_VERTEX:
        raise ValueError(f"{name} is {width} x {height}, and the limit is {limits.most_pixels():,} pixels")
    return (int(size[0]), int(size[1])) if all(size) else None
