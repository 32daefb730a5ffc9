"""Figures of how well predictions match the ground truth."""

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import ArrayLike

from mrcnn.drawing.artists import literal
from mrcnn.drawing.inputs import ClassNames, class_name, require_entries


def plot_precision_recall(AP: float, precisions: ArrayLike, recalls: ArrayLike) -> None:
    """Plot precisions [K] against recalls [K], as `compute_ap` returns them, in a new figure. Does not show it."""
    if np.shape(precisions) != np.shape(recalls):
        raise ValueError(
            f"precisions: expected the shape of recalls, {np.shape(recalls)}, received {np.shape(precisions)}. "
            "Pass both from the same compute_ap call."
        )
    ax = plt.subplots()[1]
    ax.plot(recalls, precisions)
    ax.set(xlim=(0, 1.1), ylim=(0, 1.1), xlabel="Recall", ylabel="Precision")
    ax.set_title(f"Precision-Recall Curve. AP@50 = {AP:.3f}")


def plot_overlaps(
    gt_class_ids: ArrayLike,
    pred_class_ids: ArrayLike,
    pred_scores: ArrayLike,
    overlaps: ArrayLike,
    class_names: ClassNames,
    threshold: float = 0.5,
) -> None:
    """Plot the IoU of every prediction with every true object, in a new figure. Does not show it.

    gt_class_ids: [G]. Here and in `pred_class_ids`, zeros are padding and are left out.
    pred_class_ids, pred_scores: [P], in the order of the rows of `overlaps`.
    overlaps: [P, G] IoUs, with or without the padding.
    threshold: a cell whose IoU is above this reads "match", or "wrong" if the classes differ.
    """
    all_true, all_predicted, scores = np.ravel(gt_class_ids), np.ravel(pred_class_ids), np.ravel(pred_scores)
    columns, rows = np.flatnonzero(all_true), np.flatnonzero(all_predicted)
    true, predicted = all_true[columns], all_predicted[rows]
    if len(scores) == len(all_predicted):
        scores = scores[rows]
    require_entries("pred_scores", scores, len(rows))
    grid = np.asarray(overlaps, dtype=float)
    if grid.ndim == 2:
        grid = grid[rows] if grid.shape[0] == len(all_predicted) else grid
        grid = grid[:, columns] if grid.shape[1] == len(all_true) else grid
    if grid.shape != (len(rows), len(columns)) and (grid.size or len(rows) * len(columns)):
        raise ValueError(
            f"overlaps: expected shape {(len(rows), len(columns))}, that is [predictions, true objects], received "
            f"{np.shape(overlaps)}. Pass the overlaps that compute_ap returned for these instances."
        )
    row_names = [f"{class_name(class_names, i)} ({score:.2f})" for i, score in zip(predicted, scores, strict=False)]
    column_names = [class_name(class_names, i) for i in true]

    figure, ax = plt.subplots(figsize=(12, 10))
    if grid.size:
        darkest = float(np.nan_to_num(grid).max()) or 1.0
        plt.imshow(grid, cmap="Blues", vmin=0, vmax=darkest, interpolation="nearest")
        for (row, column), iou in np.ndenumerate(grid):
            verdict = "match" if predicted[row] == true[column] else "wrong"
            text = f"{iou:.3f}\n{verdict if iou > threshold else ''}"
            on_light = "black" if iou > 0 else "grey"
            color = "white" if iou > darkest / 2 else on_light
            ax.text(column, row, text, color=color, size=9, ha="center", va="center")
    else:
        ax.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(max(len(rows), 1) - 0.5, -0.5))
        note = "No ground truth" if len(rows) else "No predictions"
        ax.text(0.5, 0.5, note, transform=ax.transAxes, ha="center", va="center")
    ax.set_xticks(range(len(columns)), column_names, rotation=90, **literal("".join(column_names)))
    ax.set_yticks(range(len(rows)), row_names, **literal("".join(row_names)))
    ax.set(xlabel="Ground Truth", ylabel="Predictions")
    figure.tight_layout()
