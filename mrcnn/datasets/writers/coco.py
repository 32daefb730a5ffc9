"""COCO's JSON with polygons, laid out as COCO's own download and CVAT's import are."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from mrcnn.datasets.formats.coco import HOLE_NAMES
from mrcnn.datasets.writers.cvat import EXPORT_ADVICE
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import Writer, json_list, json_text, write_text
from mrcnn.geometry.mask_forms import run_lengths

_NO_SPLIT = "default"  # CVAT's word


class CocoWriter(Writer):
    any_pixels = holds_crowds = holds_keypoints = True
    reserved_names = HOLE_NAMES

    def start(self) -> None:
        self._images, self._annotations = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        self._image_id = self._annotation_id = self._crowds = 0

    def photo_folder(self, split: str) -> Path:
        return super().photo_folder(split or _NO_SPLIT)

    def add(self, image: LabelledImage) -> None:
        self._image_id += 1
        entry = {"id": self._image_id, "file_name": image.name, "height": image.size[0], "width": image.size[1]}
        self._images[image.split].append(json_text(entry))
        for each in image.objects:
            self._annotation_id += 1
            ids = {"id": self._annotation_id, "image_id": self._image_id, "category_id": each.class_id}
            self._annotations[image.split].append(json_text(ids | self._annotation(each)))

    def _annotation(self, each: LabelledObject) -> dict[str, object]:
        x1, y1, x2, y2 = each.box
        entry: dict[str, object] = {"bbox": numbers(np.array([x1, y1, x2 - x1, y2 - y1])), "area": each.area}
        entry["iscrowd"] = int(each.crowd)
        if each.crowd:
            self._crowds += 1
            entry["segmentation"] = run_lengths(each.image_size, *each.mask)
        else:
            entry["segmentation"] = [] if each.only_box else list(map(numbers, self.outlines(each)))
        if self.layout:
            points = np.zeros((self.layout.count, 3)) if each.keypoints is None else each.keypoints
            entry |= {"keypoints": numbers(points), "num_keypoints": int(np.count_nonzero(points[:, 2]))}
        return entry if each.score is None else entry | {"score": each.score}

    def finish(self) -> str:
        points: dict[str, object] = {}
        if self.layout:
            points["keypoints"] = list(self.layout.names or map(str, range(self.layout.count)))
            points["skeleton"] = [[a + 1, b + 1] for a, b in self.layout.skeleton or ()]
        categories = [{"id": n, "name": name, "supercategory": "", **points} for n, name in enumerate(self.classes, 1)]
        for split, images in self._images.items():
            text = f'{{"info":{{}},"licenses":[],\n"categories":{json_list(map(json_text, categories))},\n'
            text += f'"images":{json_list(images)},\n"annotations":{json_list(self._annotations[split])}}}\n'
            write_text(self.folder / "annotations" / f"instances_{split or _NO_SPLIT}.json", text)
        if self._crowds or self.layout:
            return "The COCO files are in annotations/. Do not correct them in CVAT, which loses crowds and keypoints."
        return (
            'The COCO files are in annotations/. For CVAT, zip annotations/ and images/, and import "COCO 1.0". '
            + EXPORT_ADVICE
        )
