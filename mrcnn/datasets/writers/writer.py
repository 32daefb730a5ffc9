"""What a written format has to provide."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import ImageColor

from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject
from mrcnn.keypoint_layout import KeypointLayout

_CUT = "object(s) have holes, which a polygon cannot hold. The outline reaches each along a cut of no width"
_JOINED = "object(s) are in several pieces, which the format cannot hold. A line of no width joins them"
BOXES_AS_MASKS = "box(es) became rectangular masks, as the format cannot mark a box. Redraw them before you train"
GROUPED = "object(s) are in several pieces, each of which is a polygon of the object's group"


class Writer:
    """The writer of one format. It is given one image after another, and keeps none of their pixels.

    Each image's photo is already in `photo_folder` when `add` is called.

    Attributes:
        any_pixels: whether its tools open TIFF files of any depth and number of channels.
        reserved_names: class names under which a shape would be no object when it is read back.
        holds_crowds, holds_keypoints: whether the format can hold these. If not, they are left out before `add`.
        folder: where to write.
        destination: where that folder will be when it is whole.
        classes: the class names, without the background.
        notes: how often the format could not hold something. Each key is a sentence that follows its count.
        vertex_counts: the number of vertices of each object that was written as polygons.
    """

    any_pixels: ClassVar[bool] = False
    reserved_names: ClassVar[Collection[str]] = ()
    holds_crowds: ClassVar[bool] = False
    holds_keypoints: bool = False

    def __init__(
        self, folder: Path, destination: Path, classes: Sequence[str], layout: KeypointLayout | None, boxes_alone: bool
    ) -> None:
        self.folder, self.destination, self.classes = folder, destination, list(classes)
        self.layout, self.boxes_alone = layout, boxes_alone
        self.notes, self.vertex_counts = Counter[str](), list[int]()
        for place in (place for place, name in enumerate(classes) if name in self.reserved_names):
            while self.classes[place] in classes:
                self.classes[place] += " class"
            self.notes['class name(s) mean "no object" in this format, and have " class" after them'] += 1
        self.start()

    def start(self) -> None:
        """Set up what the format collects."""

    def photo_folder(self, split: str) -> Path:
        return self.folder / "images" / split

    def add(self, image: LabelledImage) -> None:
        raise NotImplementedError

    def finish(self) -> str:
        """Write what remains, and return how to open the result in the tool."""
        raise NotImplementedError

    def class_of(self, each: LabelledObject) -> str:
        return self.classes[each.class_id - 1]

    def outlines(self, each: LabelledObject) -> list[np.ndarray]:
        """Return an object's outlines, for a format in which an object can have several polygons."""
        outlines = each.outlines()
        self.notes[_CUT] += each.has_holes
        self.vertex_counts.append(sum(map(len, outlines)))
        return outlines

    def outline(self, each: LabelledObject, within_image: bool = False) -> np.ndarray:
        """Return an object's one outline, for a format in which an object is a single polygon."""
        outline = each.outline(within_image)
        self.notes[_CUT] += each.has_holes
        self.notes[_JOINED] += len(each.pieces) > 1
        self.vertex_counts.append(len(outline))
        return outline


def json_text(value: object) -> str:
    """Return compact JSON in ASCII, which tools read alike whatever their computer's code page."""
    return json.dumps(value, separators=(",", ":"))


def json_list(entries: Iterable[str]) -> str:
    """Return a JSON list from its entries' texts. Writers keep those, which take far less memory than parsed values."""
    return "[\n" + ",\n".join(entries) + "\n]"


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def class_colour(place: int) -> str:
    """Return a class's colour as "#rrggbb". Classes that are neighbours in the list get hues that are far apart."""
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(f"hsv({place * 137 % 360},85%,95%)"))
