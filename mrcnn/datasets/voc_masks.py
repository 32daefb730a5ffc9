"""Pascal VOC's SegmentationObject/ and SegmentationClass/, as VOC, CVAT and LabelMe write them."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from skimage import measure

from mrcnn.datasets.format import Document
from mrcnn.datasets.label_pictures import BACKGROUND, objects_in, read_labels
from mrcnn.datasets.mask_pixels import read_mask
from mrcnn.datasets.photos import IMAGE_SUFFIXES, child, files_under, fold, names_listed_in
from mrcnn.datasets.records import Instance, as_text
from mrcnn.datasets.text import read_text

_LABELMAP_LINE = re.compile(r"(.+?):\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3}))?\s*(:|$)")
_VOID = 255


def _palette_colour(index: int) -> int:
    """VOC deals an index's bits to red, green and blue in turn, from their highest bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


_INDEX_OF_COLOUR = {_palette_colour(index): index for index in range(256)}


def key_of(file: Path, folder: Path) -> str:
    """What a photo's files have in common: their path below their own folder, without the suffix."""
    return fold("/".join([*file.parts[len(folder.parts) : -1], file.stem]))


class Segmentations:
    """The masks under a dataset's `root`.

    Attributes:
        files: each photo's picture of objects and picture of classes, by `key_of`.
    """

    def __init__(self, root: Path) -> None:
        self._by_colour: dict[int, str] = {}
        self.labelmap = child(root, "labelmap.txt")
        self.from_cvat = bool(self.labelmap and b"color_rgb" in Document(self.labelmap).start)  # its heading
        objects, classes = (self._files_in(child(root, x)) for x in ("SegmentationObject", "SegmentationClass"))
        self.files = {key: (objects.get(key), classes.get(key)) for key in objects | classes}
        self._root = root

    @cached_property
    def names(self) -> dict[int, str]:
        """The declared classes by index, the background included."""
        names = self._read_labelmap(self.labelmap) if self.labelmap else names_listed_in(self._root)
        names = [name for name in names if name != "__ignore__"]
        has_background = self.labelmap or not names or BACKGROUND.fullmatch(names[0])
        return dict(enumerate(names, 0 if has_background else 1))

    @staticmethod
    def _files_in(folder: Path | None) -> dict[str, Path]:
        return {key_of(file, folder): file for file in files_under(folder, *IMAGE_SUFFIXES)} if folder else {}

    def _read_labelmap(self, file: Path) -> list[str]:
        """CVAT's lines of name:red,green,blue:parts:actions."""
        names = []
        for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
            if line and not line.startswith("#"):
                if not (fields := _LABELMAP_LINE.match(line)):
                    raise ValueError(f"{file}: line {number} should be name:red,green,blue::. Export it again.")
                names.append(name := as_text(fields[1]))
                if fields[2]:
                    colour = int(fields[2]) << 16 | int(fields[3]) << 8 | int(fields[4])
                    if self._by_colour.setdefault(colour, name) != name:
                        self._by_colour[colour] = ""
        return names

    def read(self, key: str, with_classes: bool) -> tuple[list[Instance], tuple[int, int]]:
        """The objects, with a class where the pictures give one, and the pictures' height and width."""
        object_file, class_file = self.files[key]
        classes, names = self._read_classes(class_file) if class_file and with_classes else (None, {})
        if object_file:
            labels = read_labels(object_file)
            # The colour of VOC's borders is also that of CVAT's 255th object.
            if not (labels == _palette_colour(_VOID - 1)).any():
                labels = np.where(labels == _palette_colour(_VOID), 0, labels)
        else:
            labels = measure.label(classes, connectivity=2)
        if classes is not None and classes.shape != labels.shape:
            raise ValueError(f"{object_file} and {class_file} differ in size. Export them again.")
        instances = []
        for value, runs in objects_in(labels).items():
            # By the commonest class at the starts of its runs, as the two pictures' borders can differ.
            at_starts = np.zeros(0, int) if classes is None else classes.flat[runs.known[::2]]
            found, counts = np.unique(np.trim_zeros(np.sort(at_starts)), return_counts=True)
            instances.append(Instance(value, names[found[counts.argmax()]] if found.size else None, [runs]))
        return instances, (labels.shape[0], labels.shape[1])

    def _read_classes(self, file: Path) -> tuple[np.ndarray, dict[int, str]]:
        """int [H, W] that is 0 outside the objects, and the class name of each other value."""
        declared, values, (pixels, palette) = self.names, read_labels(file), read_mask(file)
        # Every value starts a run, and there are far fewer runs than pixels.
        starts = np.flatnonzero(np.append(True, values.ravel()[1:] != values.ravel()[:-1]))
        distinct, first = np.unique(values.flat[starts], return_index=True)
        samples = pixels.reshape(-1, pixels.shape[2])[starts[first]]
        colours = (samples if palette is None else palette[samples[:, 0]]).astype(np.int64) @ [1 << 16, 1 << 8, 1]
        is_grey = palette is None and not np.array_equal(distinct, colours)
        names = {}
        for value, colour in zip(distinct.tolist(), colours.tolist(), strict=True):
            index = _INDEX_OF_COLOUR.get(colour) if palette is None and not is_grey else value
            # In a palette, two classes may share a colour. In a grey picture, only CVAT's own greys are colours.
            by_colour = self._by_colour.get(colour)
            is_unclear = index is None or (by_colour == "" and palette is None)
            name = by_colour or (None if is_unclear else declared.get(index or 0))
            if name is None and index != _VOID and colour:
                if declared:
                    shown = f"value {value}" if index == value else f"colour #{colour:06x}"
                    raise ValueError(f"{file} has the {shown}, of no class or of two. Correct the list of classes.")
                name = str(index) if index is not None else f"#{colour:06x}"
            if name and value and not (BACKGROUND.fullmatch(name) and name == declared.get(0)):
                names[value] = name
        others = [value for value in distinct.tolist() if value and value not in names]
        return np.where(np.isin(values, others), 0, values) if others else values, names
