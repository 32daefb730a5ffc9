"""The lines of YOLO's text files: a class, and then a polygon, or a box and its keypoints.

In a model's predictions, Ultralytics can end every line with a score, with the number of a track, or with both.
"""

import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mrcnn.datasets.box_faults import are_corners
from mrcnn.datasets.dataset import checked_points
from mrcnn.datasets.records import Annotations, Instance, Photo
from mrcnn.datasets.regions import Box, Extent, Outline
from mrcnn.io.text import read_text

# Coordinates are shares of the image's sides, and may pass its border by this much.
_SLACK = 1.0
_SEEN = 0.5  # the least confidence at which a predicted keypoint counts as labelled
_KEYPOINT_HINT = "keypoints need a kpt_shape in the YAML file"


class LineReader:
    """Reads the label files of one split into its photos."""

    def __init__(self, result: Annotations, point_shape: list[int] | None, files: Iterable[Path]) -> None:
        self._result, self._point_shape = result, point_shape
        self._has_tracks = point_shape is None and _end_in_tracks(files)
        self._boxes: list[tuple[Sequence[float], Extent, tuple[float, float]]] = []
        self._scores = 0

    def read(self, file: Path, photo: Photo) -> None:
        """Add a file's objects to `photo`. A malformed line raises a ValueError that gives its number."""
        lines = {n: fields for n, line in enumerate(read_text(file).splitlines(), 1) if (fields := line.split())}
        if self._has_tracks:
            lines = {number: fields[:-1] for number, fields in lines.items()}
        # A single line of an odd length has lost a value. Only if all lines have one more is that value a score.
        has_scores = all(map(self._ends_in_score, lines.values()))
        for number, fields in lines.items():
            score = float(fields.pop()) if has_scores else None
            try:
                photo.instances.append(instance := self._instance(number, fields, photo))
            except ValueError as error:
                raise ValueError(f"line {number} {error}") from None
            instance.score, self._scores = score, self._scores + has_scores
            if self._result.keypoint_layout and fields[5:]:
                self._add_points(photo, instance, fields[5:])

    def finish(self) -> None:
        result = self._result
        result.report_boxes()
        if self._scores:
            detail = (
                f"{self._scores} line(s) end in a score, so they are a model's predictions. All were read as labels"
            )
            result.report("assumed", result.source, detail)
        if are_corners(self._boxes):
            result.report(
                "malformed",
                result.source,
                f"{result.source}: each box fits its image as two corners, and many reach far past the border as "
                "YOLO's centre, width and height. Write those in place of the corners.",
            )

    def _ends_in_score(self, fields: list[str]) -> bool:
        if shape := self._point_shape:
            has_one_more = len(fields) == 5 + np.prod(shape) + 1
        else:
            # Keypoints whose visibilities are all 0 or 1 could pass for a polygon and a score.
            are_points = len(fields) > 5 and len(fields) % 3 == 2 and all(_number(x) in (0, 1, 2) for x in fields[7::3])
            has_one_more = len(fields) > 5 and len(fields) % 2 == 0 and not are_points
        return has_one_more and 0 <= _number(fields[-1]) <= 1

    def _instance(self, number: int, fields: list[str], photo: Photo) -> Instance:
        is_box, classes = self._point_shape is not None or len(fields) == 5, self._result.classes
        try:
            class_id, *values = map(float, fields[:5] if is_box else fields)
        except ValueError:
            raise ValueError(f"should be numbers, but is {reprlib.repr(' '.join(fields))}") from None
        if not class_id.is_integer() or class_id < 0 or (classes and class_id not in classes):
            raise ValueError(f"has the class {fields[0]}, which is not among the {len(classes)} names")
        if len(values) < 4 or len(values) % 2:
            raise ValueError(
                f"should have a class and then a box or x y pairs, but has {len(fields)} values "
                f"(a score has to end every line of its file, and {_KEYPOINT_HINT})"
            )
        if not -_SLACK <= min(values) <= max(values) < 1 + _SLACK:
            raise ValueError(
                f"should have shares of the image's sides, from 0 to 1, but has {max(values, key=abs):g} "
                f"({_KEYPOINT_HINT})"
            )
        if is_box:
            x, y, across, down = values
            x1, y1, x2, y2 = x - across / 2, y - down / 2, x + across / 2, y + down / 2
            self._boxes.append((values, (x1, y1, x2, y2), (1, 1)))
            values = [x1, y1, x2, y1, x2, y2, x1, y2]
        height, width = photo.size or (0, 0)
        values[::2], values[1::2] = [x * width for x in values[::2]], [y * height for y in values[1::2]]
        part = Box(values) if is_box else Outline(values)
        return Instance(number, classes.get(int(class_id), str(int(class_id))), [part])

    def _add_points(self, photo: Photo, instance: Instance, fields: list[str]) -> None:
        shape = self._point_shape or []
        try:
            if len(fields) != shape[0] * shape[1]:
                raise ValueError(f"has {len(fields)} values after its box, and kpt_shape is {shape}")
            points = np.array(fields, np.float32).reshape(shape)
            if shape[1] == 2:  # An unlabelled point is then at the origin, or negative.
                points = np.column_stack([points, 2 * ((points >= 0).all(1) & points.any(1))])
            elif ((points[:, 2] > 0) & (points[:, 2] < 1)).any() and points[:, 2].max() <= 1:
                points[:, 2] = 2 * (points[:, 2] >= _SEEN)  # A model writes its confidence in place of the visibility.
            height, width = photo.size or (0, 0)
            instance.keypoints = checked_points(points * [width, height, 1]).astype(np.float32)
        except ValueError as error:
            self._result.report("bad_keypoints", photo.path, f"{self._result.where(photo, instance)} {error}")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _end_in_tracks(files: Iterable[Path]) -> bool:
    """Return whether every line ends in a whole number from 1 that is no coordinate.

    The first file usually settles it.
    """
    endings = list[int]()
    for file in files:
        try:
            lines = list(filter(None, map(str.split, read_text(file).splitlines())))
        except OSError:  # It is reported when the file is read for its photo.
            return False
        for fields in lines:
            are_shares = all(abs(_number(x)) < 1 + _SLACK for x in fields[1:-1])
            if len(fields) < 6 or not (are_shares and fields[-1].isdecimal() and len(fields[-1]) < 10):
                return False
            endings.append(int(fields[-1]))
            # Lines of a box and one keypoint, whose visibility is 2, look like tracked polygons.
            if not endings[-1] or (len(fields) == 8 and endings[-1] == 2 and set(endings) == {2}):
                return False
    # A few polygons can end on the bottom edge, where y is 1.
    return max(endings, default=0) > 1 or len(endings) >= 10
