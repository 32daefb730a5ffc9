"""Bright discs that are labelled only by their boxes, whose true masks follow from those."""

import json

import numpy as np
from PIL import Image

from mrcnn.datasets import Dataset
from mrcnn.datasets.regions import ellipse

SIDE = 128
BOXES = np.array([[10, 8, 58, 56], [70, 66, 110, 106]])


def disc(box):
    ys, xs = np.mgrid[:SIDE, :SIDE] + 0.5
    return np.hypot(ys - (box[0] + box[2]) / 2, xs - (box[1] + box[3]) / 2) < (box[2] - box[0]) / 2


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def photo(seed=0, boxes=BOXES):
    pixels = np.random.default_rng(seed).integers(0, 30, (SIDE, SIDE, 3), np.uint8)
    pixels[np.any([disc(box) for box in boxes], 0)] += np.array([220, 160, 40], np.uint8)
    return pixels


class Discs(Dataset):
    def __init__(self, count=1, boxes=BOXES, class_ids=(1, 1), first=0):
        super().__init__()
        self.boxes, self.labels = boxes, class_ids
        self.add_class("discs", 1, "disc")
        for seed in range(first, first + count):
            self.add_image("discs", seed, None)
        self.prepare()

    def load_image(self, image_id):
        return photo(self.image_info[image_id]["id"])

    def load_boxes(self, image_id):
        return self.boxes, np.array(self.labels)


def annotation(box, outlined=False, **more):
    y1, x1, y2, x2 = map(int, box)
    circle = ellipse((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2).ravel().tolist()
    return {"category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [circle] * outlined, **more}


def write_coco(folder, *images):
    """Each of `images` is a list of annotations on a photo of the two discs."""
    folder.mkdir(exist_ok=True)
    for number in range(len(images)):
        Image.fromarray(photo(number)).save(folder / f"{number}.png")
    document = {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in range(len(images))],
        "annotations": [each | {"image_id": number} for number, own in enumerate(images) for each in own],
        "categories": [{"id": 1, "name": "disc"}],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder
