"""The matplotlib pieces that the figures share."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon, Rectangle
from matplotlib.patheffects import withStroke

from mrcnn.compatibility import needing
from mrcnn.drawing.colors import RGB, RGBA
from mrcnn.drawing.fonts import fallback_families
from mrcnn.drawing.inputs import foreground

Ink = RGB | RGBA | str


def literal(text: object) -> dict[str, Any]:
    """Return text properties that show `text` as written: no mathtext, no TeX, and fonts that have its characters."""
    families = [*matplotlib.rcParams["font.family"], *fallback_families(str(text))]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def show_picture(ax: Axes, picture: np.ndarray, title: str, margin: int, left_margin: int | None = None) -> None:
    """Show uint8 [H, W, 3] without axes. Margins, in pixels, keep boxes that leave the picture in view."""
    height, width = picture.shape[:2]
    ax.imshow(picture)
    ax.set(xlim=(-(left_margin or margin), width + margin), ylim=(height + margin, -margin))
    ax.set_axis_off()
    ax.set_title(title, **literal(title))


def add_box(ax: Axes, box: np.ndarray, color: Ink, linestyle: Any = "solid", alpha: float | None = None) -> None:
    """Add the outline of a pixel box (y1, x1, y2, x2)."""
    top, left, bottom, right = box
    outline = Rectangle((left, top), right - left, bottom - top, facecolor="none", edgecolor=color)
    outline.set(linewidth=2, linestyle=linestyle, alpha=alpha)
    ax.add_patch(outline)


def add_link(ax: Axes, box: np.ndarray, refined: np.ndarray, color: Ink) -> None:
    """Add a line from the top left corner of `box` to the top left corner of `refined`."""
    ax.add_line(Line2D([box[1], refined[1]], [box[0], refined[0]], color=color))


def add_outline(ax: Axes, mask: np.ndarray, color: Ink) -> None:
    """Add a polygon round each part and each hole of a mask [H, W]."""
    # Evaluation's plots import this module, and the installation for exports has no scikit-image.
    with needing("scikit-image", "Plotting masks"):
        from skimage.measure import find_contours

    inside = foreground(mask)
    rows, columns = np.flatnonzero(inside.any(axis=1)), np.flatnonzero(inside.any(axis=0))
    if rows.size == 0:
        return
    # Tracing only the mask's extent is faster, and the empty border closes outlines that reach its edge.
    patch = np.pad(inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    for contour in find_contours(patch, 0.5):
        ax.add_patch(Polygon(contour[:, ::-1] + (columns[0] - 1, rows[0] - 1), facecolor="none", edgecolor=color))


def add_caption(ax: Axes, box: np.ndarray, text: str) -> None:
    """Add white text just inside a box's top-left corner, with a dark outline that keeps it legible on white."""
    outline = withStroke(linewidth=1.5, foreground="black", alpha=0.6)
    ax.text(box[1], box[0] + 8, text, color="w", size=11, path_effects=[outline], **literal(text))
