"""The objects found in one image."""

import contextlib
import copy
import functools
import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from mrcnn.drawing.detections import draw_detections
from mrcnn.io import markup
from mrcnn.io.calibration import Calibration, PixelSize, as_pixel_size, read_calibration
from mrcnn.io.files import atomic_path
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.measuring import label_image, measure
from mrcnn.structures.patches import Patches, Placed

_SHOWN_ROWS, _SHOWN_SIDE = 20, 1024
# The (dtype kind, dimensions) that an index may have. NumPy would also take a lone bool, and add an axis.
_INDEX_KINDS = {("b", 1), ("i", 0), ("i", 1), ("u", 0), ("u", 1)}


class MaskSource(Protocol):
    """The N masks of an image of `size` (height, width), which may be computed only when they are read."""

    @property
    def size(self) -> tuple[int, int]: ...

    def placed(self) -> Iterable[Placed]:
        """Yield (top, left, bool [h, w]) for each mask."""


class Detections:
    """The N objects that a model found in one image, the most confident first.

    Every array has a row for each object. Indexing selects objects as NumPy selects rows, and always gives
    Detections: `found[found.scores > 0.9]`, `found[found.names == "cat"]`, `found[:3]`, `found[[0, 2]]`, `found[0]`.
    Iterating gives Detections of one object each. The outputs of a custom head are attributes too, by their names.

    Args:
        image: the pixels [H, W] or [H, W, C] that were searched. They are not copied.
        found: one of the dicts that `MaskRCNN.detect` returns, with full masks.
        class_names: the name of each class id, the background first.
        keypoint_layout: gives the skeleton that `plot` draws.
        path: the image's file, if it has one.
        page: the image's position from 0 among a stack's Z or T planes, or among a video's frames.
        capped: whether a limit that was set, such as DETECTION_MAX_INSTANCES, may have left objects out.
        stack: what the file's pages were said to be, "channels" or "images".

    Attributes:
        outputs: every array but the masks, under its key in `MaskRCNN.detect`'s dicts.
        size_warning: advice on tiles, if the image was shrunk so far that its objects may have vanished.
    """

    size_warning: str | None = None
    # `mrcnn detect` sets these three for its tables and pictures.
    track_ids: np.ndarray | None = None  # int [N], with 0 for an object that is in no track.
    image_name: str | None = None  # The image's name in the tables.
    frame_time: float | None = None  # The time of a video's frame or a stack's plane, in seconds.

    def __init__(
        self,
        image: np.ndarray,
        found: Mapping[str, Any],
        class_names: Sequence[str],
        keypoint_layout: KeypointLayout | None = None,
        path: str | None = None,
        page: int | None = None,
        capped: bool = False,
        stack: str | None = None,
    ) -> None:
        self.image, self.class_names, self.keypoint_layout, self.path = image, list(class_names), keypoint_layout, path
        self.page, self.capped, self.stack = page, capped, stack
        self.outputs = {name: np.asarray(values) for name, values in found.items() if name != "masks"}
        masks = found.get("masks")
        self.mask_source: MaskSource | None = Patches.from_dense(masks) if isinstance(masks, np.ndarray) else masks

    @property
    def boxes(self) -> np.ndarray:
        """int32 [N, (y1, x1, y2, x2)] in pixels. y2 and x2 lie just outside the box."""
        return self.outputs["rois"]

    @property
    def class_ids(self) -> np.ndarray:
        """int32 [N], from 1."""
        return self.outputs["class_ids"]

    @property
    def names(self) -> np.ndarray:
        """str [N], the name of each object's class."""
        return np.array(self.class_names, str)[self.class_ids]

    @property
    def scores(self) -> np.ndarray:
        """float32 [N], from 0 to 1."""
        return self.outputs["scores"]

    @property
    def patches(self) -> Patches | None:
        """The masks inside their boxes, which take little memory, or None without a mask head."""
        if not (self.mask_source is None or isinstance(self.mask_source, Patches)):
            self.mask_source = Patches.trimmed(self.mask_source.size, self.mask_source.placed())
        return self.mask_source

    @functools.cached_property
    def masks(self) -> np.ndarray | None:
        """bool [N, H, W], or None without a mask head. They take their full size only when they are first read."""
        return None if self.patches is None else self.patches.dense().transpose(2, 0, 1)

    @property
    def keypoints(self) -> np.ndarray | None:
        """float32 [N, K, (x, y, 1 or 0 if the point is absent)] in pixels, or None without a keypoint head."""
        return self.outputs.get("keypoints")

    @property
    def keypoint_scores(self) -> np.ndarray | None:
        """float32 [N, K] from 0 to 1: how sure each position is if the point is there. None without a keypoint head."""
        return self.outputs.get("keypoint_scores")

    @property
    def keypoint_visibility(self) -> np.ndarray | None:
        """float32 [N, K], the probability that each point is there, or None without KEYPOINT_VISIBILITY."""
        return self.outputs.get("keypoint_visibility")

    def __getattr__(self, name: str) -> np.ndarray:
        outputs = vars(self).get("outputs", {})  # An object that is being unpickled has none yet.
        if name not in outputs:
            raise AttributeError(f"These Detections have no {name!r}. The model's outputs are {', '.join(outputs)}.")
        return outputs[name]

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.outputs})

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: int | slice | ArrayLike) -> "Detections":
        rows = self._rows(index)
        chosen = copy.copy(self)
        vars(chosen).pop("masks", None)
        chosen.outputs = {name: values[rows] for name, values in self.outputs.items()}
        chosen.mask_source = self.patches and self.patches.select(rows)
        chosen.track_ids = None if self.track_ids is None else self.track_ids[rows]
        return chosen

    def _rows(self, index: int | slice | ArrayLike) -> np.ndarray:
        rows = np.arange(len(self))
        if isinstance(index, slice):
            return rows[index]
        chosen = np.asarray(index)
        if chosen.shape == (0,) and chosen.dtype != bool:
            return rows[:0]
        if isinstance(index, tuple) or (chosen.dtype.kind, chosen.ndim) not in _INDEX_KINDS:
            raise TypeError(
                f"Expected a position, a slice, a list of positions or a bool for each object, received {index!r}. "
                "Outputs are attributes, as in found.scores."
            )
        return rows[np.atleast_1d(chosen)]

    def to_dict(self) -> dict[str, Any]:
        """The dict that `MaskRCNN.detect` returns, whose masks are [H, W, N], for code written for matterport's."""
        return {**self.outputs, "masks": None if self.masks is None else self.masks.transpose(1, 2, 0)}

    def label_image(self) -> np.ndarray:
        """Return uint16 [H, W], or uint32 if needed, with each object's position from 1, and 0 where there is none.

        Where objects overlap, the earlier one has the pixel. Without a mask head, an object fills its box.
        """
        return label_image(self._regions())

    def measure(self, pixel_size: str | float | tuple[float, float] | PixelSize | None = None) -> dict[str, np.ndarray]:
        """Return the columns of `mrcnn detect --measure`, each [N], in a dict that `pandas.DataFrame` takes.

        Args:
            pixel_size: a number or (width, height) in micrometres, or text such as "2 mm" or "0.2x0.25um". By default
                it is the file's own, if that has one.
        """
        stated = Calibration()
        with contextlib.suppress(OSError):  # The file may be gone by now.
            if self.path and os.path.isfile(self.path):
                status = os.stat(self.path)
                stated = _calibration(os.path.abspath(self.path), self.stack, (status.st_mtime_ns, status.st_size))
        size = stated.pixel_size(self.page) if pixel_size is None else as_pixel_size(pixel_size)
        return measure(self._regions(), stated.own_channels(self.image), size)

    def _regions(self) -> Patches:
        return self.patches or Patches.from_boxes(self.image.shape, self.boxes)

    def plot(self) -> Image.Image:
        """Return the image with the objects drawn on it. A notebook shows it; elsewhere, call its `show`."""
        return Image.fromarray(draw_detections(self))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `plot`'s picture in the format that the name ends in, such as .jpg or .png, and return its path."""
        target = Path(path).expanduser()
        if Image.registered_extensions().get(target.suffix.lower()) not in Image.SAVE:
            raise ValueError(f"Cannot tell a picture format from the name {target}. End it in .jpg or .png.")
        if self.path and os.path.realpath(self.path) == os.path.realpath(target):
            raise ValueError(f"{target} is the image that was searched. Choose another name for the picture.")
        with atomic_path(target) as scratch:
            self.plot().save(scratch)
        return target

    def _summary(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.names.tolist()).most_common())
        plane = "" if self.page is None else f"plane {self.page} of "
        image = self.path or f"an image of {self.image.shape[1]} x {len(self.image)}"
        return f"{counts or 'no objects'} in {plane}{image}"

    def __repr__(self) -> str:
        return f"<Detections: {self._summary()}>"

    def _repr_html_(self) -> str:
        picture, encoded = self.plot(), io.BytesIO()
        picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        picture.save(encoded, "JPEG", quality=90)
        parts = [markup.paragraph(self._summary()), markup.picture(encoded.getvalue(), "jpeg")]
        columns = range(_SHOWN_ROWS), self.names.tolist(), self.scores.tolist(), self.boxes.tolist()
        if len(self):
            parts.append(markup.table([("", "name", "score", "box (y1, x1, y2, x2)"), *zip(*columns, strict=False)]))
        if len(self) > _SHOWN_ROWS:
            parts.append(markup.paragraph(f"and {len(self) - _SHOWN_ROWS} more"))
        return "".join(parts)


@functools.lru_cache(1)
def _calibration(path: str, stack: str | None, _version: tuple[int, int]) -> Calibration:
    """The planes of a stack are measured one after another, so its header is read once for all of them."""
    return read_calibration(path, stack)
