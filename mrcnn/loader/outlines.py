"""A model's outlines of the objects that have only a box, on their way through resizing and augmentation.

The dataset goes on giving rectangles, so that the labelled boxes stay the truth for the box losses. The outlines follow
the rectangles as further masks, and take their place inside the boxes once everything has been moved.
"""

import numpy as np

from mrcnn.datasets.dataset import Dataset, DatasetError, describe_image
from mrcnn.datasets.model_outlines import outlines_of
from mrcnn.datasets.regions import Regions, at_full_size
from mrcnn.datasets.true_masks import has_true_mask
from mrcnn.structures.patches import Patches, within

# This label of an example is False for the objects that the mask loss leaves out.
HAS_MASK = "has_mask"
# An outline spans some share of its box. If augmentation multiplies that share by less than this, the box has been cut
# or turned, and no longer fits its object.
_STILL_SPANNED = 0.8
# Resizing alone can shorten an outline by this many pixels, one at each end.
_ROUNDING = 2


def usable_masks(dataset: Dataset, image_id: int, count: int) -> np.ndarray:
    """Return bool [count]: which of an image's objects have a true mask or a trusted outline."""
    has_mask = has_true_mask(dataset, image_id, count)
    has_mask[outlines_of(dataset, image_id).objects] = True
    return has_mask


def append_outlines(
    dataset: Dataset, image_id: int, masks: Regions | Patches, points: np.ndarray | None
) -> tuple[Regions | Patches, np.ndarray | None]:
    """Return an image's N masks followed by its M outlines, and its keypoints [N, K, 3] with M unlabelled rows more."""
    outlines = outlines_of(dataset, image_id)
    if not outlines.masks:
        return masks, points
    points = None if points is None else np.pad(points, [(0, len(outlines.masks)), (0, 0), (0, 0)])
    if isinstance(masks, Regions) and masks.orientation == 1:
        return Regions(masks.size, [*masks.instances, *([runs] for runs in outlines.masks)]), points
    own = at_full_size(masks)
    if outlines.objects[-1] >= len(own.boxes) or not np.array_equal(own.boxes[outlines.objects], outlines.boxes):
        raise DatasetError(
            f"The boxes of {describe_image(dataset, image_id)} are not those that were outlined before training. Make "
            "load_image and load_boxes give the same at every call, or pass USE_MASKS=False to learn only boxes."
        )
    drawn = outlines.drawn(own.size)
    return Patches(own.size, np.vstack([own.boxes, drawn.boxes]), own.pieces + drawn.pieces), points


def merge_outlines(dataset: Dataset, image_id: int, masks: Patches) -> Patches:
    """Undo `append_outlines`: return N masks, with each outline in its object's box, which need not be tight.

    A box that a crop has cut, or that was turned, can be mostly empty. The outline's own box then replaces it.
    """
    outlines = outlines_of(dataset, image_id)
    count = len(masks.pieces) - len(outlines.masks)
    boxes, pieces = masks.boxes[:count].copy(), masks.pieces[:count]
    moved = zip(outlines.objects, outlines.spans, masks.boxes[count:], masks.pieces[count:], strict=True)
    for index, span, own_box, piece in moved:
        if (np.add(piece.shape, _ROUNDING) >= _STILL_SPANNED * span * np.array(pieces[index].shape)).all():
            pieces[index] = within(boxes[index], own_box[0], own_box[1], piece)
        else:
            boxes[index], pieces[index] = own_box, piece
    return Patches(masks.size, boxes, pieces)
