"""Detections as COCO JSON and as CSV, written one image at a time."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mrcnn.datasets.file_search import COCO_FILE, COUNTS_FILE, CSV_FILE, PREDICTIONS_DESCRIPTION
from mrcnn.detections import Detections
from mrcnn.inference.sources import Skipped
from mrcnn.io.calibration import PixelSize
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import Columns, growing_table
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.structures.patches import run_lengths
from mrcnn.version import __version__

Writer = Callable[[Detections], None]
CSV_COLUMNS = ("image", "class_id", "class", "score", "x1", "y1", "x2", "y2", "area")
_POINT_COLUMNS = ("x", "y", "visibility")
_POINT_KEYS = ("keypoints", "keypoint_scores", "keypoint_visibility")


def own_file(found: Detections) -> str | None:
    """Return the file that holds this image alone, or None for a video's frame or a stack's plane."""
    return found.path if found.page is None else None


def _areas(found: Detections) -> list[int]:
    if found.patches is None:
        return [(y2 - y1) * (x2 - x1) for y1, x1, y2, x2 in found.boxes.tolist()]
    return [int(np.count_nonzero(crop)) for crop in found.patches.pieces]


def _point_names(layout: KeypointLayout) -> list[str]:
    return list(layout.names or map(str, range(layout.count)))


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(float).round(3).ravel().tolist()


def _frame_columns(number: int | None, time: float | None, rows: int) -> Columns:
    return [("frame", [number] * rows), ("time", [rounded_time(time)] * rows)]


def rounded_time(time: float | None) -> float | None:
    return None if time is None else round(time, 6)


@contextlib.contextmanager
def csv_writer(
    out: OutputFolder, *, numbered: bool = False, measure: bool = False, pixel_size: PixelSize | None = None
) -> Iterator[Writer]:
    """Write a row for each object. A keypoint that has a visibility gets three columns.

    `numbered` adds the frame and the time, and `measure` adds the columns of `Detections.measure(pixel_size)`.
    """

    def write(found: Detections) -> None:
        count, layout = len(found), found.keypoint_layout
        y1, x1, y2, x2 = found.boxes.T.tolist()
        class_ids, scores = found.class_ids.tolist(), [round(x, 5) for x in found.scores.tolist()]
        names = [found.class_names[x] for x in class_ids]
        values = [found.image_name] * count, class_ids, names, scores, x1, y1, x2, y2, _areas(found)
        columns: list[tuple[str, Sequence[object]]] = list(zip(CSV_COLUMNS, values, strict=True))
        if layout and found.keypoint_visibility is not None:
            points = np.dstack([found.outputs["keypoints"][..., :2], found.keypoint_visibility])
            for index, name in enumerate(_point_names(layout)):
                columns += [(f"{name}_{x}", _rounded(points[:, index, n])) for n, x in enumerate(_POINT_COLUMNS)]
        columns.append(("id", range(1, count + 1)))
        if numbered:
            columns += _frame_columns(found.page, found.frame_time, count)
        if found.track_ids is not None:
            columns.append(("track_id", [x or None for x in found.track_ids.tolist()]))
        for name, measured in found.measure(pixel_size).items() if measure else ():
            if name != "area":
                columns.append((name, [float(f"{x:.8g}") if isinstance(x, float) else x for x in measured.tolist()]))
        table.add(columns)

    with growing_table(out, CSV_FILE) as table:
        yield write


@contextlib.contextmanager
def counts_writer(
    out: OutputFolder, class_names: Sequence[str], numbered: bool = False, skipped: Sequence[Skipped] = ()
) -> Iterator[Writer]:
    """Write a row for each image. The classes come last, so a class called "total" is renamed, and not our column.

    `skipped` is read when the block ends. Those images get the last rows, whose counts are empty.
    """

    def identity(name: str | None, number: int | None, time: float | None) -> Columns:
        return [("image", [name]), *(_frame_columns(number, time, 1) if numbered else ())]

    def write(found: Detections) -> None:
        counts = np.bincount(found.class_ids, minlength=len(class_names))[1:, None].tolist()
        totals: Columns = [("total", [len(found)]), ("capped", [found.capped])]
        by_class = zip(class_names[1:], counts, strict=True)
        table.add([*identity(found.image_name, found.page, found.frame_time), *totals, *by_class])

    with growing_table(out, COUNTS_FILE) as table:
        yield write
        for image in skipped:
            table.add(identity(*image))


def _categories(class_names: Sequence[str], layout: KeypointLayout | None) -> list[dict[str, Any]]:
    points: dict[str, Any] = {}
    if layout:
        points["keypoints"] = _point_names(layout)
        points["skeleton"] = [[a + 1, b + 1] for a, b in layout.skeleton or ()]
    return [{"id": class_id, "name": name, **points} for class_id, name in enumerate(class_names) if class_id]


def _annotations(found: Detections) -> Iterator[dict[str, Any]]:
    outputs, masks = found.outputs, found.patches
    own = sorted(outputs.keys() - {"rois", "class_ids", "scores", *_POINT_KEYS})
    for index, ((y1, x1, y2, x2), area) in enumerate(zip(found.boxes.tolist(), _areas(found), strict=True)):
        record: dict[str, Any] = {
            "category_id": int(found.class_ids[index]),
            "score": round(float(found.scores[index]), 5),
        }
        record |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "iscrowd": 0}
        if masks is not None:
            top, left = masks.boxes[index, :2].tolist()
            record["segmentation"] = run_lengths(found.image.shape[:2], top, left, masks.pieces[index])
        if found.keypoints is not None:
            record |= {key: _rounded(outputs[key][index]) for key in _POINT_KEYS if key in outputs}
            record["num_keypoints"] = int(np.count_nonzero(found.keypoints[index, :, 2]))
        if own:
            record["outputs"] = {key: outputs[key][index].tolist() for key in own}
        if found.track_ids is not None and found.track_ids[index]:
            record["track_id"] = int(found.track_ids[index])
        yield record


@contextlib.contextmanager
def coco_writer(
    out: OutputFolder,
    class_names: Sequence[str],
    layout: KeypointLayout | None,
    info: Mapping[str, object] | None = None,
) -> Iterator[Writer]:
    """Write a COCO dataset. The file appears when the block ends, and `info` is read then."""
    images = annotations = 0

    def write(found: Detections) -> None:
        nonlocal images, annotations
        height, width = found.image.shape[:2]
        image = {"id": images + 1, "file_name": found.image_name, "height": height, "width": width}
        optional = {"source_path": own_file(found), "capped": found.capped or None}
        facts = optional | {"frame": found.page, "time": rounded_time(found.frame_time)}
        lines = []
        for index, record in enumerate(_annotations(found)):
            number = annotations + index + 1
            lines.append("," * (number > 1) + "\n" + json.dumps({"id": number, "image_id": images + 1} | record))
        # Nothing is written before this point, so that an error above leaves the JSON valid.
        image_list.write("," * (images > 0) + "\n")
        image_list.write(json.dumps(image | {key: value for key, value in facts.items() if value is not None}))
        annotation_list.writelines(lines)
        images, annotations = images + 1, annotations + len(lines)

    with (
        tempfile.TemporaryFile("w+", dir=out.path) as image_list,
        tempfile.TemporaryFile("w+", dir=out.path) as annotation_list,
    ):
        yield write
        with out.writing(COCO_FILE) as scratch, open(scratch, "w") as file:
            about = {"description": f"{PREDICTIONS_DESCRIPTION} {__version__}", **(info or {})}
            file.write(f'{{"info": {json.dumps(about)},')
            file.write(f'\n"categories": {json.dumps(_categories(class_names, layout))}')
            for name, entries in (("images", image_list), ("annotations", annotation_list)):
                file.write(f',\n"{name}": [')
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write("]")
            file.write("}\n")
