"""The outlines of ImageJ's regions of interest, with the pixels that ImageJ gives them."""

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from mrcnn.datasets import regions
from mrcnn.datasets.regions import MaskPart, Outline, Rings
from mrcnn.io import limits

_OPEN = (ROI_TYPE.LINE, ROI_TYPE.FREELINE, ROI_TYPE.POLYLINE, ROI_TYPE.ANGLE, ROI_TYPE.POINT, ROI_TYPE.NOROI)
# ImageJ includes a pixel whose centre is on a right or bottom edge, and we include one on a left or top edge. Shifting
# each outline by this (x, y) gives ImageJ's pixels.
_NUDGE = (1e-5, 1e-9)
_POINTS_OF_STEP = {0: 1, 1: 1, 2: 2, 3: 3, 4: 0}  # Java's move, line, quadratic curve, cubic curve and close
_MOST_CURVE_POINTS = 4096


def parts_of(roi: ImagejRoi) -> list[MaskPart]:
    if roi.roitype in _OPEN or roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        return []
    if roi.multi_coordinates is not None:
        rings = [Outline.through(ring + _NUDGE) for ring in _rings(roi.multi_coordinates)]
        return [Rings(rings)] if len(rings) > 1 else [*rings]
    x, y, width, height = (
        (roi.xd, roi.yd, roi.widthd, roi.heightd)
        if roi.subpixelrect
        else (roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top)
    )
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        vertices = Outline.through(regions.rectangle(x, y, width, height)).vertices()
        if roi.roitype == ROI_TYPE.OVAL:
            vertices = regions.ellipse(x + width / 2, y + height / 2, width / 2, height / 2)
        elif (diameter := roi.rounded_rect_arc_size) > 0:
            # A rounded rectangle is an oval whose quarters are moved apart.
            radii = np.minimum(diameter, np.abs([width, height])) / 2
            oval = regions.ellipse(0, 0, radii[0], radii[1])
            straight = np.abs([width, height]) / 2 - radii
            vertices = vertices.mean(0) + oval + np.where(oval < 0, -straight, straight)
    elif roi.integer_coordinates is not None:
        # Ellipses and rotated rectangles are stored with their vertices too.
        vertices = Outline.through(np.asarray(roi.coordinates(), np.float64)).vertices()
        if roi.options & ROI_OPTIONS.SPLINE_FIT and len(vertices) > 2:
            vertices = _spline(vertices)
    else:
        raise ValueError(f"is of the type {int(roi.roitype)}, which ImageJ does not have")
    return [Outline.through(vertices + _NUDGE)]


def _rings(path: np.ndarray) -> list[np.ndarray]:
    """Return the outlines of a composite ROI. roifile cannot read the curves that ovals leave in such a path."""
    if len(path) > 3 * limits.MOST_VERTICES:
        raise ValueError(f"has more than the limit of {limits.MOST_VERTICES:,} vertices")
    values, rings, place = path.tolist(), list[list[float]](), 0
    while place < len(values):
        step = values[place]
        count = _POINTS_OF_STEP.get(step)
        if count is None or place + 2 * count >= len(values) or (step and not rings):
            raise ValueError(f"has a damaged outline, at its number {place + 1}")
        points, place = values[place + 1 : place + 1 + 2 * count], place + 1 + 2 * count
        if step == 0:
            rings.append([])
        rings[-1] += _bezier(np.reshape(rings[-1][-2:] + points, (-1, 2))).ravel().tolist() if count > 1 else points
    return [np.reshape(ring, (-1, 2)) for ring in rings]


def _bezier(controls: np.ndarray) -> np.ndarray:
    """Return points along the Bézier curve of `controls` [N, (x, y)], without its starting point."""
    count = int(min(64, 4 + 4 * np.sqrt(np.ptp(np.nan_to_num(controls)))))
    shares, points = np.linspace(0, 1, count + 1)[1:, None, None], controls[None]
    while points.shape[1] > 1:
        points = points[:, :-1] * (1 - shares) + points[:, 1:] * shares
    return points[:, 0]


def _spline(knots: np.ndarray) -> np.ndarray:
    """Return the closed cubic spline that ImageJ draws through `knots`.

    From one knot to the next, the spline's parameter grows by sqrt(distance).
    """
    chords = np.roll(knots, -1, 0) - knots
    lengths = np.hypot(*chords.T)
    after = np.sqrt(lengths).clip(0.001)[:, None]
    before, slopes, bends = np.roll(after, 1, 0), chords / after, np.zeros_like(knots)
    turns = 6 * (slopes - np.roll(slopes, 1, 0))
    # This iteration solves for the second derivatives. Each round at least halves their error.
    for _ in range(30):
        bends = (turns - before * np.roll(bends, 1, 0) - after * np.roll(bends, -1, 0)) / (2 * (before + after))
    ends = after.cumsum()
    count = max(int(np.clip(lengths.sum() / 2, 100, _MOST_CURVE_POINTS)), len(knots))
    places = np.linspace(0, ends[-1], count - 1, endpoint=False)
    piece = np.searchsorted(ends, places)
    rest = (ends[piece] - places)[:, None] / after[piece]
    done = 1 - rest
    curve = (rest**3 - rest) * bends[piece] + (done**3 - done) * np.roll(bends, -1, 0)[piece]
    return knots[piece] + done * chords[piece] + curve * after[piece] ** 2 / 6
