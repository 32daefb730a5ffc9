"""Ultralytics' YOLO layout: a text file for each photo, and data.yaml."""

import numpy as np
import yaml

from mrcnn.datasets.writers.objects import LabelledImage, LabelledObject
from mrcnn.datasets.writers.writer import Writer, write_text


class YoloWriter(Writer):
    """Data of boxes alone is written for the detect or the pose task, and any other for the segment task."""

    def start(self) -> None:
        self.holds_keypoints = self.boxes_alone
        self._splits: dict[str, str] = {}

    def add(self, image: LabelledImage) -> None:
        self._splits[image.split or "train"] = f"images/{image.split}".rstrip("/")
        rows = ([each.class_id - 1, *self._values(each).round(6).tolist()] for each in image.objects)
        text = "".join(" ".join(np.format_float_positional(x, trim="-") for x in row) + "\n" for row in rows)
        write_text(self.folder / "labels" / image.split / f"{image.stem}.txt", text)

    def _values(self, each: LabelledObject) -> np.ndarray:
        sides = np.array(each.image_size[::-1])
        if not self.boxes_alone:
            return (self.outline(each, within_image=True) / sides).ravel()
        self.notes["turned box(es) became upright ones"] += not each.only_box
        first, last = np.reshape(each.box, (2, 2)) / sides
        values = [(first + last) / 2, last - first]
        if self.layout:
            points = np.zeros((self.layout.count, 3)) if each.keypoints is None else each.keypoints / [*sides, 1]
            outside = ((points[:, :2] < 0) | (points[:, :2] > 1)).any(1, keepdims=True)
            self.notes["keypoint(s) lie outside their image, and became unlabelled"] += int(outside.sum())
            values += list(np.where(outside, 0, points))
        return np.concatenate(values)

    def finish(self) -> str:
        # Without a "path", the folders are found from where this file is, so that it can be moved.
        description: dict[str, object] = {"train": None, "val": None, **self._splits}
        description["names"] = dict(enumerate(self.classes))
        task = "detect" if self.boxes_alone else "segment"
        if self.layout and self.holds_keypoints:
            task, description["kpt_shape"] = "pose", [self.layout.count, 3]
            if self.layout.flip_pairs is not None:
                description["flip_idx"] = self.layout.mirror_order()
            if self.layout.names:
                description["kpt_names"] = {key: list(self.layout.names) for key in range(len(self.classes))}
        write_text(self.folder / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))
        advice = f"Give the full path of data.yaml to Ultralytics, for its {task} task."
        if "train" in self._splits and "val" not in self._splits:
            advice += (
                " It needs validation images, and none could be held out, as there are too few that people labelled. "
                "Correct or add some, in a video all the frames of a scene, and write this folder again with "
                "`mrcnn dataset --format yolo`."
            )
        return advice
