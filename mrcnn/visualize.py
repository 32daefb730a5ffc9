"""matterport's import path for drawing. The code is in `mrcnn.drawing`."""

# Scripts reach matplotlib through this module too, as in `visualize.plt.savefig(...)`.
import matplotlib.pyplot as plt
from matplotlib import lines, patches
from matplotlib.patches import Polygon
from skimage.measure import find_contours

from mrcnn.drawing.colors import random_colors
from mrcnn.drawing.grids import display_images, display_top_masks
from mrcnn.drawing.instances import display_differences, display_instances
from mrcnn.drawing.metrics import plot_overlaps, plot_precision_recall
from mrcnn.drawing.overlay import draw_instances
from mrcnn.drawing.paint import apply_mask, draw_box
from mrcnn.drawing.proposals import draw_boxes, draw_rois
from mrcnn.drawing.tables import display_table, display_weight_stats

__all__ = [
    "Polygon",
    "apply_mask",
    "display_differences",
    "display_images",
    "display_instances",
    "display_table",
    "display_top_masks",
    "display_weight_stats",
    "draw_box",
    "draw_boxes",
    "draw_instances",
    "draw_rois",
    "find_contours",
    "lines",
    "patches",
    "plot_overlaps",
    "plot_precision_recall",
    "plt",
    "random_colors",
]
