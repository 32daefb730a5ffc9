"""Figures of anchors and proposals, before and after refinement."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mrcnn.drawing.artists import Ink, add_box, add_caption, add_link, add_outline, literal, show_picture
from mrcnn.drawing.colors import random_colors
from mrcnn.drawing.images import to_rgb8
from mrcnn.drawing.inputs import Captions, ClassNames, as_boxes, as_masks, class_name, is_drawable, require_entries
from mrcnn.drawing.paint import apply_mask
from mrcnn.structures.masks import unmold_mask

_FIGSIZE = (12, 12)
# Each value of `visibilities` has a line style and an opacity.
_STYLES = {0: ("dotted", 0.5), 1: ("dotted", 1.0), 2: ("solid", 1.0)}


def draw_rois(
    image: ArrayLike,
    rois: ArrayLike,
    refined_rois: ArrayLike,
    mask: ArrayLike,
    class_ids: ArrayLike,
    class_names: ClassNames,
    limit: int = 10,
) -> None:
    """Plot up to `limit` random ROIs in a new figure, and print how many of all are positive. Does not show it.

    rois: [N, (y1, x1, y2, x2)] in pixels; dashed, and grey for the background.
    refined_rois: [N, 4] likewise; solid, for positive ROIs only.
    mask: [N, h, w] in 0..1, each stretched over its ROI.
    class_ids: [N]; 0 is the background.
    """
    picture = to_rgb8(image)
    rois, refined = as_boxes(rois, "rois"), as_boxes(refined_rois, "refined_rois")
    small_masks, ids = np.asarray(mask), np.ravel(class_ids)
    total = len(rois)
    require_entries("class_ids", ids, total)
    # Only positive ROIs need these, and they usually come first.
    needed = len(np.trim_zeros(ids[:total], "b"))
    require_entries("refined_rois", refined, needed)
    require_entries("mask", small_masks, needed)
    if needed and small_masks.ndim != 3:
        raise ValueError(
            f"mask: expected shape [ROIs, height, width], received {small_masks.shape}. "
            "Choose each ROI's own class: mask[np.arange(len(mask)), :, :, class_ids]."
        )

    sampled = total > limit
    chosen = np.random.choice(total, limit, replace=False) if sampled else np.arange(total)
    ax = plt.subplots(figsize=_FIGSIZE)[1]
    for index, color in zip(chosen, random_colors(len(chosen)), strict=True):
        roi = rois[index]
        add_box(ax, roi, color if ids[index] else "gray", "dashed")
        if not ids[index]:
            continue
        add_box(ax, refined[index], color)
        add_link(ax, roi, refined[index], color)
        add_caption(ax, refined[index], class_name(class_names, ids[index]))
        if is_drawable(roi):
            apply_mask(picture, unmold_mask(small_masks[index], roi.astype(np.int32), picture.shape), color)
    title = f"Showing {limit} random ROIs out of {total}" if sampled else f"{total} ROIs"
    show_picture(ax, picture, title, margin=20, left_margin=50)

    positives = np.count_nonzero(ids > 0)
    print(f"Positive ROIs:  {positives}")
    print(f"Negative ROIs:  {np.count_nonzero(ids == 0)}")
    print(f"Positive Ratio: {positives / max(len(ids), 1):.2f}")


def draw_boxes(
    image: ArrayLike,
    boxes: ArrayLike | None = None,
    refined_boxes: ArrayLike | None = None,
    masks: ArrayLike | None = None,
    captions: Captions | None = None,
    visibilities: Sequence[int] | np.ndarray | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> None:
    """Plot boxes, their refinements, or both, on `ax` or in a new figure. Does not show it.

    boxes: [N, (y1, x1, y2, x2)] in pixels. An entry whose box is all zeros is skipped.
    refined_boxes: [N, 4] likewise; solid, and joined to `boxes` at the top-left corner.
    masks: [H, W, N].
    captions: [N], each on the refined box if that is drawn.
    visibilities: [N] of 0 (faint grey, no refined box), 1 (dotted, the default) or 2 (solid).
    """
    picture = to_rgb8(image)
    before = None if boxes is None else as_boxes(boxes)
    after = None if refined_boxes is None else np.trunc(as_boxes(refined_boxes, "refined_boxes"))
    leading = after if before is None else before
    if leading is None:
        raise ValueError("draw_boxes: expected boxes or refined_boxes, received neither. Pass one or both as [N, 4].")
    count = len(leading)
    for name, values in (("refined_boxes", after), ("captions", captions), ("visibilities", visibilities)):
        require_entries(name, values, count)
    levels = [1] * count if visibilities is None else np.ravel(visibilities)[:count].tolist()
    if unknown := set(levels) - set(_STYLES):
        raise ValueError(
            f"visibilities: expected 0, 1 or 2 for each box, received {sorted(unknown)}. "
            "Use 0 for faint, 1 for dotted and 2 for solid."
        )
    stack = None
    if masks is not None and count:
        stack = as_masks(np.atleast_3d(masks)[:, :, :count], picture.shape, count)

    if ax is None:
        ax = plt.subplots(figsize=_FIGSIZE)[1]
    for index, (box, level, hue) in enumerate(zip(leading, levels, random_colors(count), strict=True)):
        if not is_drawable(box):
            continue
        color: Ink = hue if level else "gray"
        if before is not None:
            add_box(ax, box, color, *_STYLES[level])
        if after is not None and level:
            add_box(ax, after[index], color)
            if before is not None:
                add_link(ax, box, after[index], color)
            box = after[index]
        if captions is not None and captions[index] is not None:
            text = str(captions[index])
            plate = {"facecolor": color, "edgecolor": "none", "alpha": 0.5, "pad": 2}
            ax.text(box[1], box[0], text, color="w", size=11, va="top", bbox=plate, **literal(text))
        if stack is not None:
            apply_mask(picture, stack[:, :, index], color)
            add_outline(ax, stack[:, :, index], color)
    show_picture(ax, picture, title, margin=picture.shape[0] // 10)
