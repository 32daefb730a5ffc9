"""Copy-paste augmentation (Ghiasi et al., 2021): objects of one training image are pasted into another."""

from typing import NamedTuple

import cv2
import numpy as np

from mrcnn.structures.patches import Patches, Placed, box_of, within

# An image takes objects from up to this many others, unless it has _ENOUGH_OBJECTS already.
DONORS = 2
_ENOUGH_OBJECTS = 12
_OBJECTS_FROM_A_DONOR = 4
_PLACES_TRIED = 5
# A pasted object may hide this share of another one.
_MOST_HIDDEN = 0.2


class Scene(NamedTuple):
    """A resized and augmented image [H, W, C] with its N visible objects.

    `has_mask`, bool [N], is False for an object whose mask is only its box.
    """

    image: np.ndarray
    masks: Patches
    class_ids: np.ndarray
    has_mask: np.ndarray

    @property
    def has_room(self) -> bool:
        return len(self.class_ids) < _ENOUGH_OBJECTS


def with_pasted(scene: Scene, donor: Scene) -> Scene:
    """Return `scene` with some objects of `donor` after its own, each at a random place where it hides little."""
    image, masks, taken = scene.image.copy(), list(scene.masks.placed()), []
    offered = np.flatnonzero((donor.class_ids > 0) & donor.has_mask)
    for index in np.random.permutation(offered)[:_OBJECTS_FROM_A_DONOR]:
        piece, (y1, x1, y2, x2) = donor.masks.pieces[index], donor.masks.boxes[index]
        if (pasted := _free_place(piece, masks, scene.masks.size)) is None:
            continue
        region = image[pasted[0] :, pasted[1] :][: y2 - y1, : x2 - x1]
        # A soft edge keeps the network from finding pasted objects by their seams.
        opacity = cv2.GaussianBlur(piece.astype(np.float32), (3, 3), 0.6)[..., None]
        region[:] = opacity * donor.image[y1:y2, x1:x2] + (1 - opacity) * region
        masks = [*(_behind(mask, pasted) for mask in masks), pasted]
        taken.append(index)
    boxes = np.array([box_of(mask) for mask in masks], np.int32).reshape(-1, 4)
    return Scene(
        image,
        Patches(scene.masks.size, boxes, [piece for _, _, piece in masks]),
        np.append(scene.class_ids, donor.class_ids[taken]),
        np.append(scene.has_mask, donor.has_mask[taken]),
    )


def _hidden(mask: Placed, front: Placed) -> np.ndarray:
    """Return the pixels of `mask`, at its own size, that `front` covers."""
    return mask[2] & within(box_of(mask), *front)


def _free_place(piece: np.ndarray, masks: list[Placed], size: tuple[int, int]) -> Placed | None:
    room = np.subtract(size, piece.shape) + 1
    for top, left in np.random.randint(room, size=(_PLACES_TRIED, 2)).tolist() if room.min() > 0 else ():
        if all(_hidden(mask, (top, left, piece)).sum() <= _MOST_HIDDEN * mask[2].sum() for mask in masks):
            return top, left, piece
    return None


def _behind(mask: Placed, front: Placed) -> Placed:
    """Return what `front` leaves of `mask`. An untouched mask keeps its box, which a label may have made loose."""
    if not (hidden := _hidden(mask, front)).any():
        return mask
    ((top, left, piece),) = Patches.trimmed(hidden.shape, [(mask[0], mask[1], mask[2] & ~hidden)]).placed()
    return top, left, piece
