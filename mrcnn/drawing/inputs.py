"""Checking the boxes, masks and labels that the drawing functions are given."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.drawing.colors import RGBA, Color, as_rgba, class_color

ClassNames = Sequence[str] | Mapping[int, str]
Colors = Sequence[Color] | np.ndarray
Captions = Sequence[str | None]


@dataclass(frozen=True)
class DrawnInstance:
    """One object, ready to draw."""

    index: int  # its place in the caller's arrays
    box: np.ndarray  # (y1, x1, y2, x2) in pixels
    color: RGBA
    caption: str


def as_boxes(boxes: ArrayLike, name: str = "boxes") -> np.ndarray:
    """Return float [N, (y1, x1, y2, x2)]. A fifth column, such as a class id, is dropped."""
    array = np.asarray(boxes, dtype=float)
    if array.size == 0:
        return np.zeros((0, 4))
    if array.ndim != 2 or array.shape[1] not in (4, 5):
        raise ValueError(
            f"{name}: expected shape [N, (y1, x1, y2, x2)], received {array.shape}. "
            "Pass the boxes of one image, and put a single box in a list."
        )
    return array[:, :4]


def is_drawable(box: np.ndarray) -> bool:
    """Return False for padding, which is all zeros, and for a box with the NaN of a diverged model."""
    return bool(box.any() and np.isfinite(box).all())


def as_masks(masks: ArrayLike, image_shape: Sequence[int], count: int, name: str = "masks") -> np.ndarray:
    """Return [H, W, count] masks in the type they came in, without copying them."""
    expected = (*image_shape[:2], count)
    array = np.asarray(masks)
    # Callers pass empty arrays of many shapes for "no masks".
    if count == 0 and array.size == 0:
        return np.zeros(expected, dtype=bool)
    if array.shape != expected:
        raise ValueError(
            f"{name}: expected shape {expected}, that is [image height, image width, instances], received "
            f"{array.shape}. Put instances on the last axis, and enlarge mini-masks with utils.expand_mask."
        )
    return array


def foreground(mask: np.ndarray) -> np.ndarray:
    """Return where a mask is set: true, a non-zero integer, or a float of at least 0.5."""
    return mask >= 0.5 if mask.dtype.kind == "f" else mask.astype(bool, copy=False)


def require_entries(name: str, values: Sized | None, count: int, exact: bool = False) -> None:
    """Raise unless `values` is None or has an entry for each of `count` instances. `exact` forbids spare ones."""
    if values is not None and (len(values) < count or (exact and len(values) > count)):
        raise ValueError(
            f"{name}: expected one entry per instance ({count}), received {len(values)}. "
            "When selecting instances, apply the same selection to every argument."
        )


def class_name(class_names: ClassNames, class_id: int) -> str:
    """Return the name of a class. A negative id marks a crowd of that class."""
    class_id = int(class_id)
    try:
        name = str(class_names[abs(class_id)])
    except LookupError:
        raise ValueError(
            f"class_names: expected a name for class id {abs(class_id)}, received {len(class_names)} names without "
            "one. List every class in id order, starting with the background: ['BG', ...]."
        ) from None
    return f"{name} (crowd)" if class_id < 0 else name


def is_given(values: Sized | None) -> bool:
    """Return whether an optional list was supplied. An empty list asks for the default."""
    return values is not None and len(values) > 0


def collect_instances(
    boxes: np.ndarray,
    class_ids: ArrayLike,
    class_names: ClassNames,
    scores: ArrayLike | None,
    colors: Colors | None,
    captions: Captions | None,
) -> list[DrawnInstance]:
    """Give each drawable box of [N, 4] its colour (by default its class's) and caption (by default name and score)."""
    count = len(boxes)
    if count == 0:
        return []
    ids = np.ravel(class_ids)
    confidences = np.zeros(count) if scores is None else np.ravel(scores)
    require_entries("class_ids", ids, count, exact=True)
    require_entries("scores", confidences, count)
    palette: Any = colors if is_given(colors) else [class_color(class_id) for class_id in ids]
    texts = captions if is_given(captions) else None
    require_entries("colors", palette, count)
    require_entries("captions", texts, count)

    def caption(index: int) -> str:
        if texts is not None:
            return "" if texts[index] is None else str(texts[index])
        name = class_name(class_names, ids[index])
        # A score of zero marks ground truth drawn among detections.
        return f"{name} {confidences[index]:.3f}" if confidences[index] else name

    return [DrawnInstance(i, box, as_rgba(palette[i]), caption(i)) for i, box in enumerate(boxes) if is_drawable(box)]
