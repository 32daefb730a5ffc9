"""Datasets and detectors of rectangles, whose overlaps can be worked out by hand."""

import numpy as np

from mrcnn.datasets import Dataset
from mrcnn.evaluation.scoring import score
from mrcnn.structures.patches import Patches

SIZE = (120, 200)


def slot(number, width=20):
    """(y1, x1, y2, x2) of one of 32 squares that do not touch. A smaller `width` gives an IoU of width / 20."""
    y, x = 25 * (number // 8), 25 * (number % 8)
    return y, x, y + 20, x + width


def result_of(found, size=SIZE, with_masks=True):
    """From (box, class id, score)."""
    boxes = np.reshape([each[0] for each in found], (-1, 4))
    class_ids, scores = np.array([each[1] for each in found], int), np.array([each[2] for each in found])
    masks = Patches.from_boxes(size, boxes) if with_masks else None
    return {"rois": boxes, "class_ids": class_ids, "scores": scores, "masks": masks}


class Rectangles(Dataset):
    """`images` has, for each, its labels as (box, class id) and its detections as (box, class id, score)."""

    def __init__(self, images, classes=("cat", "dog"), names=None, pixels=None, with_masks=True):
        super().__init__()
        self.images, self.with_masks = images, with_masks
        self.pixels = np.full((*SIZE, 3), 90, np.uint8) if pixels is None else pixels
        for class_id, name in enumerate(classes, 1):
            self.add_class("rectangles", class_id, name)
        for number in range(len(images)):
            self.add_image("rectangles", number, names[number] if names else f"{number}.png")
        self.prepare()

    def load_image(self, image_id):
        self.current = image_id
        return self.pixels

    def load_mask(self, image_id):
        labels = self.images[image_id][0]
        boxes = np.reshape([box for box, _ in labels], (-1, 4))
        return Patches.from_boxes(SIZE, boxes).dense(), np.array([class_id for _, class_id in labels], int)

    def detect(self, _):
        return result_of(self.images[self.current][1], with_masks=self.with_masks)

    def evaluated(self, **options):
        return score(self.detect, self, **options)


def random_images(seed, count=12, classes=3, crowds=False):
    """Overlapping labels, and detections with every kind of error. With `crowds`, every fifth label is one."""
    rng = np.random.default_rng(seed)

    def box():
        corner = rng.integers(10, [70, 150])
        return np.r_[corner, corner + rng.integers(20, 40, 2)]

    def near(label):
        class_id = label[1] if rng.random() < 0.75 else rng.integers(1, classes + 1)
        return label[0] + rng.integers(-9, 10, 4), class_id, rng.random()

    images = []
    for _ in range(count):
        labels = [(box(), rng.integers(1, classes + 1)) for _ in range(rng.integers(0, 7))]
        found = [near(label) for label in labels for _ in range(rng.integers(0, 3))]
        labels = [(place, -key if crowds and at % 5 == 2 else key) for at, (place, key) in enumerate(labels)]
        images.append((labels, found + [near((box(), 1)) for _ in range(rng.integers(0, 3))]))
    return images
