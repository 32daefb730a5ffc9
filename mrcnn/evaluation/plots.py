"""Figures of training curves and of an evaluation. They use no window and none of pyplot's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mrcnn.config import KEYPOINT_LOSS, LOSS_NAMES, VISIBILITY_LOSS
from mrcnn.drawing.artists import literal
from mrcnn.evaluation.counts import UNKNOWN
from mrcnn.evaluation.result import Evaluation

_MOST_CURVES, _MOST_CLASSES = 10, 40
# Counts are whole numbers, so dots often coincide. Hollow ones of different shapes do not hide each other.
_MARKERS = "os^vD<>ph*"


def training_curves(epochs: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot the losses and the validation AP. `epochs` has each epoch's logs, with its number under "epoch"."""
    figure = Figure((14, 4), layout="constrained")
    panels = {
        "Loss": ["loss", "val_loss"],
        "Its parts, in training": [*LOSS_NAMES, KEYPOINT_LOSS, VISIBILITY_LOSS],
        "Validation AP": [f"val_{kind}_{x}" for kind in ("box", "mask", "keypoint") for x in ("AP", "AP50")],
    }
    for ax, (title, keys) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for key in keys:
            if points := [(row["epoch"], row[key]) for row in epochs if key in row]:
                ax.plot(*np.array(points, float).T, ".-", label=key)
        ax.set(title=title, xlabel="Epoch", ylim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.legend()
    return figure


def _commonest(evaluation: Evaluation, limit: int) -> list[int]:
    counts = evaluation.confusion.sum(1)
    return sorted(sorted(evaluation.occurring(), key=lambda class_id: -counts[class_id])[:limit])


def _add_legend(figure: Figure, artists: Sequence[Artist], labels: Sequence[str], title: str) -> None:
    # The labels are filled in afterwards, since a legend hides labels that start with an underscore.
    legend = figure.legend(artists, ["x"] * len(artists), loc="outside right upper", title=title)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **literal(label))


def found_against_true(evaluation: Evaluation) -> Figure:
    """Plot each image's found count of the commonest classes against its true count. Equal images make a larger dot."""
    figure = Figure((7, 5), layout="constrained")
    ax, shown = figure.subplots(), _commonest(evaluation, _MOST_CURVES)
    rows = evaluation.image_counts
    rows, dots = rows[(rows[:, 2] != UNKNOWN) & np.isin(rows[:, 1], shown)], []
    for class_id, marker in zip(shown, _MARKERS, strict=False):
        points, images = np.unique(rows[rows[:, 1] == class_id, 2:], axis=0, return_counts=True)
        dots.append(ax.scatter(points[:, 0], points[:, 1], 50 * np.sqrt(images), marker=marker, clip_on=False))
        dots[-1].set(facecolor="none", edgecolor=f"C{len(dots) - 1}")
    _add_legend(figure, dots, [evaluation.class_names[class_id] for class_id in shown], "Class")
    most = 1.05 * rows[:, 2:].max(initial=1)
    ax.plot((0, most), (0, most), color="grey", linewidth=1, zorder=0)
    ax.set(title=f"Objects in an image, from {evaluation.threshold_text}", xlabel="True", ylabel="Found")
    ax.set(xlim=(0, most), ylim=(0, most), aspect="equal")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return figure


def precision_recall_curves(evaluation: Evaluation) -> Figure:
    figure = Figure((7, 5), layout="constrained")
    ax, recalls = figure.subplots(), np.linspace(0, 1, 101)
    curves = {i: curve for i, curve in enumerate(evaluation.curves, 1) if curve[0] >= 0}
    shown = [class_id for class_id in _commonest(evaluation, _MOST_CURVES) if class_id in curves]
    lines = [ax.plot(recalls, curves[class_id])[0] for class_id in shown]
    labels = [f"{evaluation.class_names[class_id]} ({curves[class_id].mean():.2f})" for class_id in shown]
    if len(curves) > 1:
        mean = np.mean(list(curves.values()), 0)
        lines, labels = [*lines, *ax.plot(recalls, mean, "k", linewidth=2.5)], [*labels, f"all ({mean.mean():.2f})"]
    _add_legend(figure, lines, labels, "AP50")
    shapes = "Masks" if "mask" in evaluation.kinds else "Boxes"
    ax.set(title=f"{shapes} at IoU 0.5", xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    return figure


def confusion_matrix(evaluation: Evaluation) -> Figure:
    ids = [*_commonest(evaluation, _MOST_CLASSES), 0]
    counts = evaluation.confusion[np.ix_(ids, ids)]
    side = 4 + 0.3 * len(ids)
    figure = Figure((side, side), layout="constrained")
    ax: Axes = figure.subplots()
    shares = counts / np.maximum(evaluation.confusion[ids].sum(1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        ink = "white" if shares[row, column] > 0.5 else "black"
        ax.text(column, row, str(counts[row, column]), color=ink, ha="center", va="center")
    names = [*(evaluation.class_names[class_id] for class_id in ids[:-1]), "(nothing)"]
    ax.set_xticks(range(len(ids)), names, rotation=90, **literal("".join(names)))
    ax.set_yticks(range(len(ids)), names, **literal("".join(names)))
    part = f", the {_MOST_CLASSES} commonest classes" if len(evaluation.occurring()) > _MOST_CLASSES else ""
    ax.set(title=f"From {evaluation.threshold_text}{part}", xlabel="Detected", ylabel="True")
    return figure
