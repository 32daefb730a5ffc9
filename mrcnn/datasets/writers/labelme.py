"""LabelMe's JSON, one file beside each photo."""

import json
from pathlib import Path

import numpy as np

from mrcnn.datasets.formats.labelme import NOT_OBJECTS
from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject, numbers
from mrcnn.datasets.writers.writer import GROUPED, Writer, write_text

_VERSION = "5.0.1"  # of the files' layout


class LabelMeWriter(Writer):
    reserved_names = NOT_OBJECTS

    def start(self) -> None:
        self._splits: dict[str, None] = {}

    def photo_folder(self, split: str) -> Path:
        return self.folder / split

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split] = None
        document: dict[str, object] = {
            "version": _VERSION,
            "flags": {},
            "shapes": [shape for each in image.objects for shape in self._shapes(each)],
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        write_text(self.photo_folder(image.split) / f"{image.stem}.json", json.dumps(document, indent=2) + "\n")

    def _shapes(self, each: LabelledObject) -> list[dict[str, object]]:
        outlines = [np.reshape(each.box, (2, 2))] if each.only_box else self.outlines(each)
        self.notes[GROUPED] += len(outlines) > 1
        return [
            {
                "label": self.class_of(each),
                "points": list(map(numbers, outline)),
                "group_id": each.number if len(outlines) > 1 else None,
                "description": "" if each.score is None else f"score {each.score:.2f}",
                "shape_type": "rectangle" if each.only_box else "polygon",
                "flags": {},
            }
            for outline in outlines
        ]

    def finish(self) -> str:
        for split in self._splits:
            write_text(self.photo_folder(split) / "labels.txt", "".join(f"{name}\n" for name in self.classes))
        where = "that folder" if "" in self._splits else "a split's folder"
        return f"In {where}, run `labelme . --labels labels.txt`. It saves your corrections in place."
