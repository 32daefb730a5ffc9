"""Images with instance masks: the Dataset base class, readers and writers of annotation files, and generated shapes."""

from mrcnn.datasets.caffe import CaffeDataset
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.fingerprints import fingerprints, seen_images
from mrcnn.datasets.images import read_image
from mrcnn.datasets.loading import choose_split, held_out, load, load_splits
from mrcnn.datasets.shapes import ShapeCorners, Shapes
from mrcnn.datasets.writers.export import least_sure, write
from mrcnn.datasets.writers.written import Written

__all__ = [
    "CaffeDataset",
    "Dataset",
    "ShapeCorners",
    "Shapes",
    "Written",
    "choose_split",
    "fingerprints",
    "held_out",
    "least_sure",
    "load",
    "load_splits",
    "read_image",
    "seen_images",
    "write",
]
