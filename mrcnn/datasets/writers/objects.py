"""What every format's writer is given: an image's objects, from any kind of Dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset, draws_on_demand, has_keypoints
from mrcnn.datasets.dataset import Dataset, describe_image, read_keypoints
from mrcnn.datasets.model_outlines import outlines_of
from mrcnn.datasets.regions import MaskPart, Outline, at_full_size
from mrcnn.datasets.true_masks import has_true_mask
from mrcnn.datasets.writers import tracing
from mrcnn.datasets.writers.tracing import Piece
from mrcnn.structures.patches import Patches, Placed

# The source's own polygons are kept if their IoU with its mask is at least this. Otherwise the mask is traced.
_LEAST_OWN_IOU = 0.9


@dataclass
class LabelledObject:
    number: int  # its place among its image's annotations in the source, from 1
    class_id: int  # from 1
    mask: Placed  # cut to its box, and never empty
    image_size: tuple[int, int]
    parts: Sequence[MaskPart] = ()  # the source's own parts, if they are in the upright image's coordinates
    crowd: bool = False
    only_box: bool = False
    difficult: bool = False
    score: float | None = None
    keypoints: np.ndarray | None = None  # [K, (x, y, visibility)]

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask[2]))

    @property
    def box(self) -> list[float]:
        """The object's box, (x1, y1, x2, y2) in pixels."""
        if self.only_box and self.parts and isinstance(self.parts[0], Outline):
            return numbers(np.clip(self.parts[0].bounds, 0, self.image_size[::-1] * 2))
        top, left, pixels = self.mask
        return [left, top, left + pixels.shape[1], top + pixels.shape[0]]

    @cached_property
    def pieces(self) -> list[Piece]:
        """The source's own polygons, or else the mask's outlines."""
        own = [part.vertices() for part in self.parts if isinstance(part, Outline)]
        if own and len(own) == len(self.parts) and not any(map(tracing.is_ellipse, own)):
            own = [outline for outline in own if len(outline) >= 3]
            if self._iou_of(own) >= _LEAST_OWN_IOU:
                return [[outline] for outline in own]
        return tracing.trace(self.mask)

    @property
    def has_holes(self) -> bool:
        return any(len(piece) > 1 for piece in self.pieces)

    def outlines(self) -> list[np.ndarray]:
        """Return one outline for each piece. It reaches each hole along a cut of no width."""
        return [tracing.cut_open(piece) for piece in self.pieces]

    def outline(self, within_image: bool = False) -> np.ndarray:
        """Return one outline for the whole object, with lines of no width between its pieces."""
        whole = tracing.joined(self.outlines())
        clipped = whole.clip(0, self.image_size[::-1]) if within_image else whole
        is_changed = len(self.pieces) > 1 or not np.array_equal(whole, clipped)
        # Overlapping polygons cancel out when they are joined, and clipping a vertex to the border turns its edges. The
        # mask is traced instead if that changes the object too much.
        if is_changed and self.parts and self._iou_of([clipped]) < tracing.LEAST_IOU:
            return tracing.joined([tracing.cut_open(piece) for piece in tracing.trace(self.mask)])
        return clipped

    def _iou_of(self, outlines: Sequence[np.ndarray]) -> float:
        return tracing.iou(self.mask, tracing.drawn(outlines, self.image_size))


@dataclass
class LabelledImage:
    name: str  # the name of its file in the export
    split: str  # "" in data without splits
    size: tuple[int, int]  # (height, width)
    objects: list[LabelledObject]
    is_predicted: bool = False  # whether a model made the labels, and not a person

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


def numbers(values: np.ndarray) -> list[float]:
    """Return the values as a flat list, rounded to a hundredth of a pixel. Whole numbers become ints."""
    return [int(x) if x.is_integer() else x for x in np.round(values.astype(float), 2).ravel().tolist()]


def objects_of(dataset: Dataset, image_id: int, size: tuple[int, int]) -> tuple[list[LabelledObject], int]:
    """Return the objects of an image of `size` (height, width), and how many were left out for their empty masks."""
    info, instances, is_upright = dataset.image_info[image_id], None, False
    if isinstance(dataset, AnnotatedDataset) and draws_on_demand(dataset):
        regions, class_ids = dataset.load_regions(image_id)
        masks, instances, is_upright = at_full_size(regions), info["photo"].instances, regions.orientation == 1
    else:
        masks, class_ids = _own_masks(dataset, image_id, size)
    count, layout = len(class_ids), dataset.keypoint_layout
    has_mask, points = has_true_mask(dataset, image_id, count), None
    if has_keypoints(dataset):
        points = read_keypoints(dataset, image_id, count, layout.count if layout else None)
    outlines = outlines_of(dataset, image_id)
    outlined = dict(zip(outlines.objects.tolist(), outlines.drawn(size).placed(), strict=True))
    places, objects = (instances and info.get("places")) or range(1, count + 1), []
    for index, (class_id, mask) in enumerate(zip(class_ids.tolist(), masks.placed(), strict=True)):
        if not mask[2].size:
            continue
        parts: Sequence[MaskPart] = instances[index].parts if instances else ()
        each = LabelledObject(places[index], abs(class_id), mask, size, parts if is_upright else (), class_id < 0)
        # A turned box is no box to most tools.
        each.only_box = not has_mask[index] and len(parts) < 2 and bool(mask[2].all())
        if index in outlined:
            each.mask, each.parts, each.only_box = outlined[index], (), False
        if instances:
            each.score, each.difficult = instances[index].score, instances[index].difficult
        each.keypoints = points[index] if points is not None and points[index].any() else None
        objects.append(each)
    return objects, count - len(objects)


def _own_masks(dataset: Dataset, image_id: int, size: tuple[int, int]) -> tuple[Patches, np.ndarray]:
    given_masks, given_ids = dataset.load_mask(image_id)
    masks, class_ids = np.asarray(given_masks), np.asarray(given_ids)
    if not class_ids.size and not masks.size:
        return Patches.trimmed(size, []), np.zeros(0, int)
    if class_ids.ndim != 1 or masks.shape != (*size, len(class_ids)):
        raise ValueError(
            f"For {describe_image(dataset, image_id)}, load_mask gives masks {masks.shape} and class ids "
            f"{class_ids.shape}. They must be [{size[0]}, {size[1]}, N] and [N]."
        )
    if unknown := [x for x in class_ids.tolist() if abs(x) not in range(1, dataset.num_classes)]:
        raise ValueError(
            f"For {describe_image(dataset, image_id)}, load_mask gives the class id {unknown[0]}. "
            f"It must be from 1 to {dataset.num_classes - 1}, or negative for a crowd."
        )
    return Patches.from_dense(masks != 0), class_ids.astype(int)
