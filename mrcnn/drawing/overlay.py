"""Drawing instances and their keypoints straight into an image's pixels, for files and video."""

import colorsys
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from mrcnn.drawing.colors import luma
from mrcnn.drawing.fonts import render_text
from mrcnn.drawing.images import to_rgb8
from mrcnn.drawing.inputs import Captions, ClassNames, Colors, as_boxes, as_masks, collect_instances, foreground
from mrcnn.structures.patches import Patches

Skeleton = Sequence[Sequence[int]] | None
# OpenCV takes sub-pixel positions as integers with this many fractional bits.
_FRACTION_BITS = 4
# Lines and text grow with the picture, so they look the same once it is fitted to a screen.
_LINE_SHARE = 1 / 450
_TEXT_SHARE = 1 / 50
_SMALLEST_TEXT = 9
_LARGEST_USUAL_SCALE = 1000


def as_keypoints(keypoints: ArrayLike, instances: int, skeleton: Skeleton) -> np.ndarray:
    """Return keypoints as float [N, K, (x, y, visibility)]. Points given as (x, y) are all visible."""
    points = np.asarray(keypoints, float)
    if points.ndim != 3 or len(points) != instances or points.shape[2] not in (2, 3):
        raise ValueError(
            f"keypoints: expected shape [{instances}, K, (x, y, visibility)], a row for each box, received "
            f'{points.shape}. Pass the result\'s "keypoints".'
        )
    if beyond := [
        bone for bone in (() if skeleton is None else skeleton) if not 0 <= min(bone) <= max(bone) < points.shape[1]
    ]:
        raise ValueError(f"skeleton: {beyond[0]} is not among {points.shape[1]} keypoints. Number them from 0.")
    points = points if points.shape[2] == 3 else np.dstack([points, np.ones(points.shape[:2])])
    return np.where((np.abs(points) < 1e6).all(2, keepdims=True), points, 0)


def _bones(points: np.ndarray, skeleton: Skeleton) -> list[np.ndarray]:
    return [points[[a, b], :2] for a, b in (() if skeleton is None else skeleton) if points[[a, b], 2].all()]


def _dots(points: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[float, ...]]]:
    """Yield each labelled point with its colour. Consecutive points, such as left and right, get distant hues."""
    return ((x[:2], colorsys.hsv_to_rgb(index * 0.382 % 1, 0.9, 1)) for index, x in enumerate(points) if x[2] > 0)


def draw_skeleton(canvas: np.ndarray, points: np.ndarray, skeleton: Skeleton, color: np.ndarray, line: int) -> None:
    """Draw one instance's points [K, 3] on uint8 [H, W, 3]."""

    def fixed(point: np.ndarray) -> list[int]:
        return np.rint(point * 2**_FRACTION_BITS).astype(int).tolist()

    style: dict[str, Any] = {"lineType": cv2.LINE_AA, "shift": _FRACTION_BITS}
    for start, end in _bones(points, skeleton):
        cv2.line(canvas, fixed(start), fixed(end), color.tolist(), line + 1, **style)
    for point, hue in _dots(points):
        cv2.circle(canvas, fixed(point), (line + 1) << _FRACTION_BITS, [255 * x for x in hue], -1, **style)


def add_skeleton(ax: Any, points: np.ndarray, skeleton: Skeleton, color: Any) -> None:
    """Plot one instance's points [K, 3], and the lines between them, on matplotlib axes."""
    for bone in _bones(points, skeleton):
        ax.plot(*bone.T, color=color, linewidth=2)
    for point, hue in _dots(points):
        ax.plot(*point, "o", color=hue, markeredgecolor="black", markersize=6)


def draw_instances(
    image: ArrayLike,
    boxes: ArrayLike,
    masks: ArrayLike | Patches | None,
    class_ids: ArrayLike,
    class_names: ClassNames,
    scores: ArrayLike | None = None,
    *,
    show_mask: bool = True,
    show_bbox: bool = True,
    colors: Colors | None = None,
    captions: Captions | None = None,
    keypoints: ArrayLike | None = None,
    skeleton: Skeleton = None,
) -> np.ndarray:
    """Return a uint8 RGB [H, W, 3] copy of `image` with instances drawn on it. Opens no figure.

    image: [H, W] or [H, W, C]; grey, RGB or RGBA; 8-bit, 16-bit or float.
    boxes: [N, (y1, x1, y2, x2)] in pixels. An instance whose box is all zeros is skipped.
    masks: [H, W, N], Patches, or None for boxes alone.
    class_ids: [N] indices into `class_names`.
    scores: [N], shown after the names.
    show_mask: fill the masks. Their outlines are drawn either way, as in `display_instances`.
    colors: one per instance. By default each class has its own, the same from frame to frame.
    captions: one per instance, in place of name and score; "" draws none.
    keypoints: [N, K, (x, y, visibility)] in pixels. Those of visibility 0 are left out.
    skeleton: pairs of keypoints to join, such as `model.keypoint_layout.skeleton`.
    """
    canvas = to_rgb8(image)
    boxes = as_boxes(boxes)
    instances = collect_instances(boxes, class_ids, class_names, scores, colors, captions)
    if not instances:
        return canvas
    height, width = canvas.shape[:2]
    line, text_size = line_and_text_size(canvas.shape, np.array([instance.box for instance in instances]))

    # The first instance is the most confident, so it goes on top.
    layers = [
        (instance, np.rint(np.multiply(instance.color[:3], 255)).astype(np.uint8)) for instance in instances[::-1]
    ]
    if isinstance(masks, Patches):
        for instance, color in layers:
            if (piece := masks.pieces[instance.index]).any():
                y1, x1, y2, x2 = masks.boxes[instance.index]
                _draw_mask(canvas[y1:y2, x1:x2], piece, color, line, show_mask)
    elif masks is not None:
        masks = as_masks(masks, canvas.shape, len(boxes))
        # One pass in memory order finds every mask's columns; reading [:, :, i] whole would cost a pass each.
        columns = foreground(np.fmax.reduce(masks, axis=0))
        for instance, color in layers:
            used = np.flatnonzero(columns[:, instance.index])
            if used.size:
                strip = np.s_[:, used[0] : used[-1] + 1]
                _draw_mask(canvas[strip], foreground(masks[:, :, instance.index][strip]), color, line, show_mask)

    if keypoints is not None:
        points = as_keypoints(keypoints, len(boxes), skeleton)
        canvas = np.ascontiguousarray(canvas)
        for instance, color in layers:
            draw_skeleton(canvas, points[instance.index], skeleton, color, line)

    labels = []
    for instance, color in layers:
        top, left, bottom, right = instance.box.clip(0, [height, width, height, width]).round().astype(int)
        y1, x1, y2, x2 = instance.box
        if y1 >= height or x1 >= width or y2 <= 0 or x2 <= 0:
            continue
        if show_bbox:
            region = canvas[top:bottom, left:right]
            region[:line] = region[-line:] = region[:, :line] = region[:, -line:] = color
        if instance.caption.strip():
            labels.append((render_text(instance.caption, text_size), top, left, color))
    # Labels are drawn last, so that no line crosses the text.
    for ink, top, left, color in labels:
        _draw_label(canvas, ink, top, left, color)
    return canvas


def line_and_text_size(shape: tuple[int, ...], boxes: np.ndarray) -> tuple[int, int]:
    """Return the line width and the text size, in pixels, for an image of `shape` with pixel `boxes` [N, 4], N > 0."""
    # In a huge image of small objects, lines in proportion to the image would cover the objects.
    largest = max(_LARGEST_USUAL_SCALE, 15 * float(np.median((boxes[:, 2:] - boxes[:, :2]).max(1))))
    scale = min((shape[0] * shape[1]) ** 0.5, largest)
    return max(1, round(scale * _LINE_SHARE)), max(_SMALLEST_TEXT, round(scale * _TEXT_SHARE))


def _draw_mask(pixels: np.ndarray, mask: np.ndarray, color: np.ndarray, line: int, fill: bool) -> None:
    """Outline a non-empty bool mask [h, w] on `pixels` [h, w, 3], from the inside, and optionally tint it."""
    mask = np.ascontiguousarray(mask)
    rows = np.flatnonzero(mask.any(axis=1))
    pixels = pixels[rows[0] : rows[-1] + 1]
    inside = mask[rows[0] : rows[-1] + 1].astype(np.uint8)
    solid = np.tile(color, (1, inside.shape[1], 1)).repeat(inside.shape[0], axis=0)
    drawn = pixels.copy()
    if fill:
        cv2.copyTo(cv2.addWeighted(drawn, 0.5, solid, 0.5, 0), inside, drawn)
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (2 * line + 1, 2 * line + 1))
    core = cv2.erode(inside, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    cv2.copyTo(solid, inside - core, drawn)
    pixels[:] = drawn


def _draw_label(canvas: np.ndarray, ink: np.ndarray, top: int, left: int, color: np.ndarray) -> None:
    """Put text on a coloured plate above the corner (top, left), or as near as the picture's edges allow."""
    ink = ink[: canvas.shape[0], : canvas.shape[1]]
    height, width = ink.shape
    y = top - height if top >= height else min(top, canvas.shape[0] - height)
    x = min(left, canvas.shape[1] - width)
    shades = np.linspace(color, [0, 0, 0] if luma(color) > 128 else [255, 255, 255], 256).round().astype(np.uint8)
    canvas[y : y + height, x : x + width] = shades.take(ink, axis=0)
