"""matterport's import path for Dataset, geometry and metrics. Importing it does not load TensorFlow."""

import importlib
import xml.etree.ElementTree  # noqa: F401 (scripts import only xml.etree, as the old dependencies loaded the rest)
from typing import Any

from mrcnn.datasets.dataset import Dataset
from mrcnn.structures.anchors import generate_anchors, generate_pyramid_anchors
from mrcnn.structures.boxes import (
    apply_box_deltas,
    box_refinement,
    compute_iou,
    compute_overlaps,
    denorm_boxes,
    extract_bboxes,
    non_max_suppression,
    norm_boxes,
    trim_zeros,
)
from mrcnn.structures.masks import compute_overlaps_masks, expand_mask, minimize_mask, resize_mask, unmold_mask
from mrcnn.structures.matching import compute_ap, compute_ap_range, compute_matches, compute_recall
from mrcnn.structures.resizing import resize, resize_image
from mrcnn.weights.downloads import COCO_MODEL_URL, download_trained_weights

__all__ = [
    "COCO_MODEL_URL",
    "Dataset",
    "apply_box_deltas",
    "box_refinement",
    "compute_ap",
    "compute_ap_range",
    "compute_iou",
    "compute_matches",
    "compute_overlaps",
    "compute_overlaps_masks",
    "compute_recall",
    "denorm_boxes",
    "download_trained_weights",
    "expand_mask",
    "extract_bboxes",
    "generate_anchors",
    "generate_pyramid_anchors",
    "minimize_mask",
    "non_max_suppression",
    "norm_boxes",
    "resize",
    "resize_image",
    "resize_mask",
    "trim_zeros",
    "unmold_mask",
]

_NEED_TENSORFLOW = {
    "box_refinement_graph": "mrcnn.network.ops.boxes",
    "batch_slice": "mrcnn.matterport.graph_functions",
}
__all__ += [*_NEED_TENSORFLOW]


def __getattr__(name: str) -> Any:
    if name in _NEED_TENSORFLOW:
        return getattr(importlib.import_module(_NEED_TENSORFLOW[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
