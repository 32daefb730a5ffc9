"""Tracing a mask into outlines of few vertices, in the coordinates that `datasets.regions` describes."""

from collections.abc import Sequence

import cv2
import numpy as np

from mrcnn.datasets import regions
from mrcnn.datasets.regions import CocoOutline, Outline, Regions, at_full_size
from mrcnn.structures.neighbours import nearest
from mrcnn.structures.patches import Placed

# The outline of one piece, and then those of its holes. Each is float [V, (x, y)] in pixels.
Piece = list[np.ndarray]

LEAST_IOU = 0.97
# Specks and pinholes are left out, the smallest first, up to this share of the mask's area.
_NEGLIGIBLE = 0.01
# The first tolerance, as a share of the mask's longer side. The IoU alone would let large outlines stray visibly.
_FIRST_TOLERANCE = 0.01
_LEAST_TOLERANCE, _TOLERANCE_STEP = 0.2, 0.75
# The contour level is just under a half, so that pixels which touch at a corner are one piece.
_LEVEL = 0.499
# More outlines are joined in reading order, since finding the nearest vertices takes quadratic time.
_MOST_JOINED_NEAREST = 20


def trace(mask: Placed) -> list[Piece]:
    """Return the pieces of a mask that is not empty, largest first, simplified as far as LEAST_IOU allows."""
    top, left, pixels = mask
    exact = _without_specks(_contours(pixels), _NEGLIGIBLE * np.count_nonzero(pixels))
    tolerance = max(_FIRST_TOLERANCE * max(pixels.shape), 1.0)
    while True:
        pieces = [[_simplified(ring, tolerance) for ring in piece] for piece in exact]
        outlines = [cut_open(piece) for piece in pieces]
        # Readers differ on pixels whose centres lie on an edge, which in a thin object are many.
        masks = (drawn(outlines, pixels.shape, kind) for kind in (Outline, CocoOutline))
        if not tolerance or all(iou((0, 0, pixels), each) >= LEAST_IOU for each in masks):
            return [[np.add(ring, (left, top)) for ring in piece] for piece in pieces]
        tolerance = tolerance * _TOLERANCE_STEP if tolerance > _LEAST_TOLERANCE else 0


def _contours(pixels: np.ndarray) -> list[Piece]:
    """Return exact contours, which pass midway between the centres of the pixels inside and outside the mask."""
    import contourpy  # late, as only writing needs it

    generator = contourpy.contour_generator(z=np.pad(pixels, 1), fill_type="OuterOffset")
    points, offsets = generator.filled(_LEVEL, 2)[:2]
    # Each ring repeats its first vertex, and the padding's centre is at -0.5.
    return [
        [np.round(ring[:-1], 1) - 0.5 for ring in np.split(np.asarray(own), np.asarray(starts)[1:-1])]
        for own, starts in zip(points, offsets, strict=True)
    ]


def _area(ring: np.ndarray) -> float:
    """Return the number of pixels in a contour, which cuts an eighth of a pixel off each of four corners."""
    return cv2.contourArea(ring.astype(np.float32)) + 0.5


def _without_specks(pieces: list[Piece], allowance: float) -> list[Piece]:
    rings = sorted((ring for piece in pieces for ring in piece), key=_area)
    count = np.searchsorted(np.cumsum([_area(ring) for ring in rings]), allowance, "right")
    specks = set(map(id, rings[:count]))
    kept = [[ring for ring in piece if id(ring) not in specks] for piece in pieces if id(piece[0]) not in specks]
    return sorted(kept, key=lambda piece: -_area(piece[0]))


def _simplified(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """Simplify a ring by the Douglas-Peucker method. With a tolerance of 0, only collinear vertices are removed."""
    fewer = cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0].astype(float)
    if len(fewer) >= 3 and cv2.contourArea(fewer.astype(np.float32)):
        return fewer
    return _simplified(ring, tolerance / 2) if tolerance > _LEAST_TOLERANCE else ring


def cut_open(piece: Piece) -> np.ndarray:
    """Return one outline for a piece. It reaches each hole along a cut of no width, and circles it the other way."""
    return joined([_turning(ring, clockwise=not place) for place, ring in enumerate(piece)]) if piece[1:] else piece[0]


def _turning(ring: np.ndarray, clockwise: bool) -> np.ndarray:
    return ring if (cv2.contourArea(ring.astype(np.float32), oriented=True) > 0) == clockwise else ring[::-1]


def joined(outlines: Sequence[np.ndarray]) -> np.ndarray:
    """Join outlines into one, which goes to each further outline from the nearest vertex and returns the same way."""
    if len(outlines) > _MOST_JOINED_NEAREST:
        loops = sorted((np.concatenate([x, x[:1]]) for x in outlines), key=lambda loop: (loop[0, 1] // 16, loop[0, 0]))
        return np.concatenate([*loops, [loop[0] for loop in loops[-2:0:-1]]])
    whole = outlines[0]
    for outline in outlines[1:]:
        distances, closest = nearest(outline, whole, 1)
        start = int(np.argmin(distances))
        loop = np.roll(outline, -closest[start, 0], axis=0)
        whole = np.concatenate([whole[: start + 1], loop, loop[:1], whole[start:]])
    return whole


def drawn(outlines: Sequence[np.ndarray], size: Sequence[int], kind: type[Outline] = Outline) -> Placed:
    """Return the union of the outlines as a mask, in an image of `size` (height, width)."""
    parts = [kind.through(outline) for outline in outlines]
    return next(iter(at_full_size(Regions((size[0], size[1]), [parts])).placed()))


def iou(first: Placed, second: Placed) -> float:
    """Return the IoU of two masks, at least one of which is not empty."""
    top, left = max(first[0], second[0]), max(first[1], second[1])
    ours, theirs = (pixels[top - y :, left - x :] for y, x, pixels in (first, second))
    height, width = np.minimum(ours.shape, theirs.shape)
    shared = np.count_nonzero(ours[:height, :width] & theirs[:height, :width])
    return float(shared / (np.count_nonzero(first[2]) + np.count_nonzero(second[2]) - shared))


def is_ellipse(outline: np.ndarray) -> bool:
    """Return whether `regions.ellipse` made this outline, so that nobody drew its many vertices."""
    if len(outline) < len(regions.ellipse(0, 0, 0, 0)):
        return False
    radii = outline - outline.mean(0)
    neighbours = np.roll(radii, 1, 0) + np.roll(radii, -1, 0)
    return np.allclose(neighbours, 2 * np.cos(2 * np.pi / len(outline)) * radii, atol=1e-6)
