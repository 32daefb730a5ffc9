"""Detections as COCO JSON and as CSV, written as they come. Their masks are Patches, or None."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mrcnn.datasets.file_search import COCO_FILE, COUNTS_FILE, CSV_FILE, DESCRIPTION
from mrcnn.inference.sources import Frame, Skipped
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import Columns, growing_table
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.structures.patches import run_lengths
from mrcnn.version import __version__


class Extras(NamedTuple):
    """What is known of an image's N objects, besides the network's outputs."""

    capped: bool = False  # whether a limit that the user set was reached
    track_ids: np.ndarray | None = None  # int [N], and 0 for an object in no track
    measurements: Mapping[str, np.ndarray] = {}  # [N] each


NO_EXTRAS = Extras()


class Writer(Protocol):
    def __call__(self, frame: Frame, pixels: np.ndarray, found: Mapping[str, Any], extras: Extras = ..., /) -> None: ...


CSV_COLUMNS = ("image", "class_id", "class", "score", "x1", "y1", "x2", "y2", "area")
_POINT_COLUMNS = ("x", "y", "visibility")
_POINT_KEYS = ("keypoints", "keypoint_scores", "keypoint_visibility")


def _areas(found: Mapping[str, Any]) -> list[int]:
    if found["masks"] is None:
        return [(y2 - y1) * (x2 - x1) for y1, x1, y2, x2 in found["rois"].tolist()]
    return [int(np.count_nonzero(crop)) for crop in found["masks"].pieces]


def _point_names(layout: KeypointLayout) -> list[str]:
    return list(layout.names or map(str, range(layout.count)))


def _rounded(values: np.ndarray) -> list[float]:
    return values.astype(float).round(3).ravel().tolist()


def _place_columns(frame: Frame | Skipped, rows: int) -> Columns:
    return [("frame", [frame.number] * rows), ("time", [rounded_time(frame.time)] * rows)]


def rounded_time(time: float | None) -> float | None:
    return None if time is None else round(time, 6)


@contextlib.contextmanager
def csv_writer(
    out: OutputFolder, class_names: Sequence[str], layout: KeypointLayout | None = None, numbered: bool = False
) -> Iterator[Writer]:
    """With a `layout`, keypoints that have a visibility get three columns each. `numbered` adds frame and time."""

    def write(frame: Frame, _: np.ndarray, found: Mapping[str, Any], extras: Extras = NO_EXTRAS) -> None:
        class_ids, count = found["class_ids"].tolist(), len(found["scores"])
        y1, x1, y2, x2 = found["rois"].T.tolist()
        names, scores = [class_names[x] for x in class_ids], [round(x, 5) for x in found["scores"].tolist()]
        values = [frame.name] * count, class_ids, names, scores, x1, y1, x2, y2, _areas(found)
        columns: list[tuple[str, Sequence[object]]] = list(zip(CSV_COLUMNS, values, strict=True))
        if layout and "keypoint_visibility" in found:
            points = np.dstack([found["keypoints"][..., :2], found["keypoint_visibility"]])
            for index, name in enumerate(_point_names(layout)):
                columns += [(f"{name}_{x}", _rounded(points[:, index, n])) for n, x in enumerate(_POINT_COLUMNS)]
        columns += [("id", range(1, count + 1)), *(_place_columns(frame, count) if numbered else ())]
        if extras.track_ids is not None:
            columns.append(("track_id", [x or None for x in extras.track_ids.tolist()]))
        for name, measured in extras.measurements.items():
            if name != "area":
                columns.append((name, [float(f"{x:.8g}") if isinstance(x, float) else x for x in measured.tolist()]))
        table.add(columns)

    with growing_table(out, CSV_FILE) as table:
        yield write


@contextlib.contextmanager
def counts_writer(
    out: OutputFolder, class_names: Sequence[str], numbered: bool = False, skipped: Sequence[Skipped] = ()
) -> Iterator[Writer]:
    """A row for each image. The classes come last, so that one called "total" is the one that is renamed.

    `skipped` is read when the block ends. Those images get the last rows, whose counts are empty.
    """

    def names(image: Frame | Skipped) -> Columns:
        return [("image", [image.name]), *(_place_columns(image, 1) if numbered else ())]

    def write(frame: Frame, _: np.ndarray, found: Mapping[str, Any], extras: Extras = NO_EXTRAS) -> None:
        counts = np.bincount(found["class_ids"], minlength=len(class_names))[1:, None].tolist()
        own: Columns = [("total", [len(found["scores"])]), ("capped", [extras.capped])]
        table.add([*names(frame), *own, *zip(class_names[1:], counts, strict=True)])

    with growing_table(out, COUNTS_FILE) as table:
        yield write
        for image in skipped:
            table.add(names(image))


def _categories(class_names: Sequence[str], layout: KeypointLayout | None) -> list[dict[str, Any]]:
    points: dict[str, Any] = {}
    if layout:
        points["keypoints"] = _point_names(layout)
        points["skeleton"] = [[a + 1, b + 1] for a, b in layout.skeleton or ()]
    return [{"id": class_id, "name": name, **points} for class_id, name in enumerate(class_names) if class_id]


def _annotations(found: Mapping[str, Any], size: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    for index, ((y1, x1, y2, x2), area) in enumerate(zip(found["rois"].tolist(), _areas(found), strict=True)):
        record: dict[str, Any] = {
            "category_id": int(found["class_ids"][index]),
            "score": round(float(found["scores"][index]), 5),
        }
        record |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "iscrowd": 0}
        if found["masks"] is not None:
            top, left = found["masks"].boxes[index, :2].tolist()
            record["segmentation"] = run_lengths(size, top, left, found["masks"].pieces[index])
        if "keypoints" in found:
            record |= {key: _rounded(found[key][index]) for key in _POINT_KEYS if key in found}
            record["num_keypoints"] = int(np.count_nonzero(found["keypoints"][index, :, 2]))
        own = sorted(found.keys() - {"rois", "class_ids", "scores", "masks", *_POINT_KEYS})
        yield record | ({"outputs": {key: found[key][index].tolist() for key in own}} if own else {})


@contextlib.contextmanager
def coco_writer(
    out: OutputFolder,
    class_names: Sequence[str],
    layout: KeypointLayout | None,
    info: Mapping[str, object] | None = None,
) -> Iterator[Writer]:
    """`info` is read when the block ends, and the file is written then."""
    images = annotations = 0

    def write(frame: Frame, pixels: np.ndarray, found: Mapping[str, Any], extras: Extras = NO_EXTRAS) -> None:
        nonlocal images, annotations
        size = pixels.shape[:2]
        image = {"id": images + 1, "file_name": frame.name, "height": size[0], "width": size[1]}
        optional = {"source_path": frame.path and str(frame.path), "capped": extras.capped or None}
        facts = optional | {"frame": frame.number, "time": rounded_time(frame.time)}
        lines = []
        for index, record in enumerate(_annotations(found, size)):
            if extras.track_ids is not None and extras.track_ids[index]:
                record["track_id"] = int(extras.track_ids[index])
            number = annotations + index + 1
            lines.append("," * (number > 1) + "\n" + json.dumps({"id": number, "image_id": images + 1} | record))
        # Only now, so that an error above leaves the file sound.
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
            about = {"description": f"{DESCRIPTION} {__version__}", **(info or {})}
            file.write(f'{{"info": {json.dumps(about)},')
            file.write(f'\n"categories": {json.dumps(_categories(class_names, layout))}')
            for name, entries in (("images", image_list), ("annotations", annotation_list)):
                file.write(f',\n"{name}": [')
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write("]")
            file.write("}\n")
