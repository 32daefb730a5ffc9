"""Images with instance masks: the Dataset base class, readers and writers of annotation files, and generated shapes."""

from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.formats.caffe import CaffeDataset
from mrcnn.datasets.loading import choose_split, held_out, load, load_splits
from mrcnn.datasets.shapes import ShapeCorners, Shapes
from mrcnn.datasets.splits.fingerprints import fingerprints, seen_images
from mrcnn.datasets.writers.export import Written, least_sure, write
from mrcnn.io.images import read_image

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
