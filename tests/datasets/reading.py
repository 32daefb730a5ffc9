"""What the tests of single quirks share: a photo, and a dataset's objects and problems."""

import numpy as np

from mrcnn import datasets
from tests.datasets.exports import HEIGHT, WIDTH

PHOTO = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def read(path, **options):
    """The dataset of all images, without warnings."""
    return datasets.choose_split(datasets.load_splits(path, warn=False, **options), None)


def assert_objects(dataset, expected, image_id=0):
    """`expected` has a (class name, mask) for each object, in order. A name of None matches any."""
    masks, class_ids = dataset.load_mask(image_id)
    assert len(class_ids) == len(expected)
    for index, (name, mask) in enumerate(expected):
        assert name in (None, dataset.class_names[abs(class_ids[index])])
        np.testing.assert_array_equal(masks[..., index], mask)


def details(dataset, kind):
    return [problem.detail for problem in dataset.problems if problem.kind == kind]
