"""Images with instance masks: the Dataset base class, readers of annotation files, and generated pictures."""

from mrcnn.datasets.caffe import CaffeDataset
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.images import read_image
from mrcnn.datasets.loading import choose_split, held_out, load, load_splits
from mrcnn.datasets.shapes import ShapeCorners, Shapes

__all__ = [
    "CaffeDataset",
    "Dataset",
    "ShapeCorners",
    "Shapes",
    "choose_split",
    "held_out",
    "load",
    "load_splits",
    "read_image",
]
