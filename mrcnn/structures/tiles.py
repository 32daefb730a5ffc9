"""Cutting a large image into overlapping tiles, and joining what was found in them. Boxes are in pixels."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mrcnn.structures.boxes import compute_overlaps
from mrcnn.structures.patches import Patches, Placed, in_form, within

# Detections from two tiles are the same object if they have this IoU or more within the tiles' overlap. The second
# value applies if their classes differ.
_SAME_OBJECT, _SAME_OBJECT_OTHER_CLASS = 0.4, 0.7
# A seam is a tile's edge inside the image. An object whose box is this near to one, as a share of the tile's side, may
# continue beyond it.
_MARGIN = 0.02
_ON_THE_SEAM = 2  # pixels


def tile_boxes(size: Sequence[int], side: Any, overlap: Any = None) -> np.ndarray:
    """Return int [T, 4]: the fewest evenly spaced tiles that cover `size` and overlap by `overlap` pixels or more."""
    if not isinstance(side, int | np.integer) or side < 32:
        raise ValueError(f"tile: expected a side of 32 pixels or more, received {side!r}. Try IMAGE_MAX_DIM.")
    overlap = side // 4 if overlap is None else overlap
    if not isinstance(overlap, int | np.integer) or not side // 16 <= overlap <= side * 3 // 4:
        raise ValueError(
            f"overlap: expected {side // 16} to {side * 3 // 4} pixels for tiles of {side}, received {overlap!r}. "
            "Give about the size of an object, or leave it out."
        )
    spares = [max(length - side, 0) for length in size[:2]]
    starts = (np.linspace(0, spare, math.ceil(spare / (side - overlap)) + 1).round() for spare in spares)
    corners = np.array([*itertools.product(*starts)], int)
    return np.hstack([corners, np.minimum(corners + side, size[:2])])


class _TileDetection(NamedTuple):
    """A detection in one tile, in the whole image's pixels."""

    tile: int
    box: np.ndarray
    mask: Placed
    facts: dict[str, Any]

    def seen_in(self, box: np.ndarray) -> np.ndarray:
        return within(box, *self.mask)


def _in_whole_image(tile: int, corner: np.ndarray, found: dict[str, Any]) -> Iterator[_TileDetection]:
    if (masks := found["masks"]) is None:
        masks = Patches.from_boxes(found["rois"].max(0, initial=1)[2:], found["rois"])
    for index, (top, left, piece) in enumerate(masks.placed()):
        facts = {key: values[index] for key, values in found.items() if key not in ("rois", "masks")}
        yield _TileDetection(
            tile, found["rois"][index] + np.tile(corner, 2), (top + corner[0], left + corner[1], piece), facts
        )


def _hull(boxes: Sequence[np.ndarray]) -> np.ndarray:
    return np.hstack([np.min(boxes, 0)[:2], np.max(boxes, 0)[2:]])


def _agreement(first: _TileDetection, second: _TileDetection, tiles: np.ndarray) -> float:
    """Return the IoU of two detections' masks, within the area that both their tiles show."""
    limits = np.array([tiles[first.tile], tiles[second.tile], _hull([first.box, second.box])])
    shared = np.hstack([limits.max(0)[:2], limits.min(0)[2:]])
    one, other = first.seen_in(shared), second.seen_in(shared)
    return float(np.count_nonzero(one & other) / (np.count_nonzero(one | other) or 1))


def _objects(detections: Sequence[_TileDetection], tiles: np.ndarray, other_class: float) -> list[list[_TileDetection]]:
    """Group the detections by object, the closest matches first. Two detections of one tile are never grouped."""
    boxes, links = np.reshape([each.box for each in detections], (-1, 4)), []
    starts = np.searchsorted([each.tile for each in detections], range(len(tiles) + 1))
    for tile, box in enumerate(tiles):
        for other in tile + 1 + np.flatnonzero(compute_overlaps([box], tiles[tile + 1 :])[0]):
            overlaps = compute_overlaps(*(boxes[starts[x] : starts[x + 1]] for x in (tile, other)))
            for i, j in (np.argwhere(overlaps) + np.take(starts, (tile, int(other)))).tolist():
                agreement = _agreement(detections[i], detections[j], tiles)
                same_class = bool(detections[i].facts["class_ids"] == detections[j].facts["class_ids"])
                if agreement >= (_SAME_OBJECT if same_class else other_class):
                    links.append((same_class, agreement, i, j))
    groups = [[index] for index in range(len(detections))]
    for *_, i, j in sorted(links, reverse=True):
        joined = groups[i] + groups[j]
        if len({detections[index].tile for index in joined}) == len(joined):
            for index in joined:
                groups[index] = joined
    return [[detections[x] for x in group] for index, group in enumerate(groups) if group[0] == index]


def _clearance(box: np.ndarray, tiles: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the distance [T] from `box` to each tile's nearest seam, which is negative if the box crosses it."""
    gaps = np.hstack([box[:2] - tiles[:, :2], tiles[:, 2:] - box[2:]])
    return np.where(tiles == (0, 0, *size), max(size), gaps).min(1)


def _resolve(group: Sequence[_TileDetection], tiles: np.ndarray, size: tuple[int, int]) -> _TileDetection | None:
    """Return the best detection of an object or, if no tile shows the whole object, the union of its parts."""
    box, margin = _hull([each.box for each in group]), _MARGIN * np.max(tiles[0, 2:])
    room = _clearance(box, tiles, size)
    if whole := [each for each in group if room[each.tile] > margin]:
        return max(whole, key=lambda each: each.facts["scores"])
    # A fragment on a seam is dropped if a tile with a better view of that place found no such object.
    if room.max() > 2 * margin and all(room[each.tile] <= _ON_THE_SEAM for each in group):
        return None
    facts = max(group, key=lambda each: each.facts["scores"]).facts
    if "keypoints" in facts:
        keys = [key for key in ("keypoints", "keypoint_scores", "keypoint_visibility") if key in facts]
        views = {key: np.array([each.facts[key] for each in group]) for key in keys}
        surest = views.get("keypoint_visibility", views["keypoint_scores"]).argmax(0)
        facts = facts | {key: values[surest, range(len(surest))] for key, values in views.items()}
    # A mask can extend past its box.
    extent = _hull(
        [box, *(np.hstack([x.mask[:2], np.add(x.mask[:2], x.mask[2].shape)]) for x in group if x.mask[2].size)]
    )
    piece = functools.reduce(np.logical_or, (each.seen_in(extent) for each in group))
    return _TileDetection(group[0].tile, box, (extent[0], extent[1], piece), facts)


def merge_tiles(
    size: tuple[int, int],
    tiles: np.ndarray,
    results: Sequence[dict[str, Any]],
    form: str | None,
    other_class: float | None = None,
) -> dict[str, Any]:
    """Merge the results of `detect` for each of `tiles` into one result. Their masks are Patches or None.

    The results' boxes and masks are in their tiles' pixels, but keypoints are already in the whole image's.
    `other_class` overrides the IoU at which detections of different classes are the same object.
    """
    detections = [each for tile, found in enumerate(results) for each in _in_whole_image(tile, tiles[tile, :2], found)]
    groups = _objects(detections, tiles, other_class or _SAME_OBJECT_OTHER_CLASS)
    resolved = (_resolve(group, tiles, size) for group in groups)
    kept = sorted(filter(None, resolved), key=lambda each: -each.facts["scores"])
    merged = dict(results[0], rois=np.array([each.box for each in kept], np.int32).reshape(-1, 4))
    for key in merged.keys() - {"rois", "masks"}:
        values = np.array([each.facts[key] for each in kept], merged[key].dtype)
        merged[key] = values.reshape(-1, *merged[key].shape[1:])
    if merged["masks"] is not None:
        merged["masks"] = in_form(form, size, merged["rois"], (each.mask for each in kept))
    return merged
