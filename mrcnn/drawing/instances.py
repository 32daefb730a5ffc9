"""Figures of the instances in one image."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from mrcnn.drawing.artists import add_box, add_caption, add_outline, show_picture
from mrcnn.drawing.colors import random_colors
from mrcnn.drawing.images import to_rgb8
from mrcnn.drawing.inputs import (
    Captions,
    ClassNames,
    Colors,
    as_boxes,
    as_masks,
    collect_instances,
    foreground,
    is_drawable,
    is_given,
    require_entries,
)
from mrcnn.drawing.overlay import Skeleton, add_skeleton, as_keypoints
from mrcnn.drawing.paint import apply_mask
from mrcnn.structures.matching import compute_matches

_TRUTH_COLOR = (0, 1, 0, 0.8)
_PREDICTION_COLOR = (1, 0, 0, 1)


def display_instances(
    image: ArrayLike,
    boxes: ArrayLike,
    masks: ArrayLike | None,
    class_ids: ArrayLike,
    class_names: ClassNames,
    scores: ArrayLike | None = None,
    title: str = "",
    figsize: tuple[float, float] = (16, 16),
    ax: Axes | None = None,
    show_mask: bool = True,
    show_bbox: bool = True,
    colors: Colors | None = None,
    captions: Captions | None = None,
    *,
    keypoints: ArrayLike | None = None,
    skeleton: Skeleton = None,
) -> None:
    """Plot an image with each instance's box, mask and caption. For pixels instead, see `draw_instances`.

    image: [H, W] or [H, W, C]; grey, RGB or RGBA; 8-bit, 16-bit or float. Not changed.
    boxes: [N, (y1, x1, y2, x2)] in pixels. An instance whose box is all zeros is skipped.
    masks: [H, W, N], or None for boxes alone.
    class_ids: [N] indices into `class_names`.
    scores: [N], shown after the names.
    ax: where to draw. Without it, a figure of `figsize` inches is opened and `plt.show()` is called.
    show_mask: fill the masks. Their outlines are drawn either way.
    colors: one per instance; random by default.
    captions: one per instance, in place of name and score.
    keypoints: [N, K, (x, y, visibility)] in pixels. Those of visibility 0 are left out.
    skeleton: pairs of keypoints to join, such as `model.keypoint_layout.skeleton`.
    """
    picture = to_rgb8(image)
    boxes = as_boxes(boxes)
    if len(boxes) == 0:
        print("No instances to display.")
        masks = keypoints = None
    points = None if keypoints is None else as_keypoints(keypoints, len(boxes), skeleton)
    stack = None if masks is None else as_masks(masks, picture.shape, len(boxes))
    palette = colors if is_given(colors) else random_colors(len(boxes))
    instances = collect_instances(boxes, class_ids, class_names, scores, palette, captions)

    target = plt.subplots(figsize=figsize)[1] if ax is None else ax
    for instance in instances:
        if show_bbox:
            add_box(target, instance.box, instance.color, "dashed", alpha=0.7)
        add_caption(target, instance.box, instance.caption)
        if points is not None:
            add_skeleton(target, points[instance.index], skeleton, instance.color)
        if stack is not None:
            mask = np.ascontiguousarray(stack[:, :, instance.index])
            add_outline(target, mask, instance.color)
            if show_mask:
                apply_mask(picture, mask, instance.color)
    show_picture(target, picture, title, margin=10)
    if ax is None:
        plt.show()


def display_differences(
    image: ArrayLike,
    gt_box: ArrayLike,
    gt_class_id: ArrayLike,
    gt_mask: ArrayLike,
    pred_box: ArrayLike,
    pred_class_id: ArrayLike,
    pred_score: ArrayLike,
    pred_mask: ArrayLike,
    class_names: ClassNames,
    title: str = "",
    ax: Axes | None = None,
    show_mask: bool = True,
    show_box: bool = True,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.5,
) -> None:
    """Plot ground truth in green and predictions in red, each prediction captioned "score / mask IoU".

    The IoU is with the object that the prediction matched or, failing that, the one it overlaps most.
    Boxes are [N, (y1, x1, y2, x2)] in pixels, masks [H, W, N], class ids and scores [N], in any order.
    The thresholds go to `compute_matches`; `ax` works as in `display_instances`.
    """
    picture = to_rgb8(image)
    _, true_boxes, true_ids, true_masks = _without_padding("gt", picture.shape, gt_box, gt_class_id, gt_mask)
    kept, boxes, ids, masks = _without_padding("pred", picture.shape, pred_box, pred_class_id, pred_mask)
    require_entries("pred_score", np.ravel(pred_score), len(as_boxes(pred_box)))
    scores = np.ravel(pred_score)[kept]

    ious = np.zeros(len(boxes))
    if len(boxes) and len(true_boxes):
        _, matches, overlaps = compute_matches(
            true_boxes, true_ids, true_masks, boxes, ids, scores, masks, iou_threshold, score_threshold
        )
        # compute_matches answers in order of falling score, not in the order given.
        for index, match, row in zip(np.argsort(scores, kind="stable")[::-1], matches, overlaps, strict=True):
            ious[index] = row[int(match)] if match >= 0 else row.max()

    display_instances(
        picture,
        np.concatenate([true_boxes, boxes]),
        np.concatenate([true_masks, masks], axis=2),
        np.concatenate([true_ids, ids]),
        class_names,
        title=title or "Ground truth (green) and detections (red)\nCaptions: score / IoU",
        ax=ax,
        show_mask=show_mask,
        show_bbox=show_box,
        colors=[_TRUTH_COLOR] * len(true_boxes) + [_PREDICTION_COLOR] * len(boxes),
        captions=[""] * len(true_boxes) + [f"{s:.2f} / {iou:.2f}" for s, iou in zip(scores, ious, strict=True)],
    )


def _without_padding(
    prefix: str, image_shape: tuple[int, ...], boxes: ArrayLike, class_ids: ArrayLike, masks: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices [M], boxes [M, 4], class ids [M] and bool masks [H, W, M] of the real instances."""
    boxes, class_ids = as_boxes(boxes, f"{prefix}_box"), np.ravel(class_ids)
    require_entries(f"{prefix}_class_id", class_ids, len(boxes), exact=True)
    masks = as_masks(masks, image_shape, len(boxes), f"{prefix}_mask")
    kept = np.flatnonzero([is_drawable(box) for box in boxes])
    return kept, boxes[kept], class_ids[kept], foreground(masks[:, :, kept])
