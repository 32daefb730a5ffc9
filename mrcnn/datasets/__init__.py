"""Images with instance masks: the Dataset base class, readers of annotation files, and generated pictures."""

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.images import read_image
from mrcnn.datasets.shapes import Shapes
from mrcnn.datasets.via import load_via_splits

__all__ = ["Dataset", "Shapes", "load_via_splits", "read_image"]
