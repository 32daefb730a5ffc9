"""report.html and errors.csv. The report is one file that holds its styles, its script, its data and its pictures."""

import base64
import csv
import hashlib
import io
import itertools
import json
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mrcnn.datasets.regions import CocoRuns, Regions
from mrcnn.drawing.images import viewable
from mrcnn.evaluation.analysis import Analysis, Mistake, corners
from mrcnn.evaluation.errors import KINDS, MISSED, Verdict
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.matching import MatchedImage
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.threshold import f1_curve
from mrcnn.io.files import atomic_path
from mrcnn.io.markup import csv_text

MOST_ROWS, MOST_PICTURES, MOST_PICTURE_BYTES = 200_000, 200, 24_000_000
MOST_SHAPES = 3000  # A picture shows up to this many labels, and as many detections.
SIDE = 1024  # A picture's long side has this many pixels at most.
_MOST_ENLARGEMENT = 4  # A small image's outlines are traced on a grid that is up to this much finer.
_JPEG_QUALITY = 75
_THRESHOLDS = np.linspace(0, 1, 201)
_SCRIPTS = ("elements.js", "scores.js", "overlay.js", "errors.js")
COLUMNS = tuple("class" if name == "class_name" else name for name in Mistake._fields)


def write_errors(path: Path, errors: Iterable[Mistake]) -> None:
    with (
        atomic_path(path) as scratch,
        open(scratch, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(COLUMNS)
        table.writerows([csv_text(x) if isinstance(x, str) else x for x in row] for row in errors)


def write_report(
    path: Path, title: str, result: Evaluation, analysis: Analysis, load_image: Callable[[int], np.ndarray]
) -> None:
    """Write report.html. The Dataset's `load_image` is called for one image at a time, and MOST_PICTURES at most."""
    weak = [each for each in analysis.verdicts if each.kind in KINDS and not each.is_error(result.min_score)]
    listed = [*analysis.errors, *sorted(weak, key=lambda each: -each.subject["score"])]
    places = {
        id(x): at
        for matched in analysis.images
        for side in (matched.labels, matched.found)
        for at, x in enumerate(side)
    }
    data = {
        "title": _text(title),
        "scores": _scores(result, analysis),
        "classes": list(map(_text, result.class_names)),
        "kinds": KINDS,
        "minScore": result.min_score,
        "images": {
            x.image["id"]: [_text(x.image["name"]), x.image["width"], x.image["height"]] for x in analysis.images
        },
        "errors": [_row(each, places) for each in listed[:MOST_ROWS]],
        "unlisted": max(len(listed) - MOST_ROWS, 0),
        "pictures": dict(_pictures(analysis, load_image)),
    }
    files = resources.files(__package__)
    page, style, *scripts = (files.joinpath(x).read_text("utf-8") for x in ("page.html", "page.css", *_SCRIPTS))
    script = "\n".join(['"use strict";', *scripts])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Only "<" can end the element that holds the data.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    with atomic_path(path) as scratch:
        whole = string.Template(page).substitute(style=style, script=script, digest=digest, data=embedded)
        scratch.write_bytes(whole.encode())


def _text(name: object) -> str:
    """Escape a file name that is not valid UTF-8, as errors.csv does."""
    return str(name).encode(errors="backslashreplace").decode()


def _scores(result: Evaluation, analysis: Analysis) -> dict[str, object]:
    tables = [
        [title.rstrip(":"), [[_text(x) if isinstance(x, str) else x for x in row] for row in rows]]
        for title, rows in result.tables().items()
    ]
    return {
        "images": result.images,
        "labels": analysis.labels,
        "shape": "mask" if analysis.with_masks else "box",
        "metrics": {kind: getattr(result, kind) for kind in result.kinds},
        "precision": result.precision,
        "recall": result.recall,
        "best": result.best_f1 and result.best_f1._asdict(),
        "costs": result.error_costs,
        "counts": result.error_counts,
        "remarks": list(map(_text, result.remarks())),
        "tables": tables,
        "curves": {key: curve.round(3).tolist() for key, curve in enumerate(result.curves, 1) if curve[0] >= 0},
        "floor": analysis.floor,
        "byThreshold": f1_curve(analysis.outcomes, analysis.labels, _THRESHOLDS).T.round(3).tolist(),
    }


def _row(verdict: Verdict, places: dict[int, int]) -> Sequence[object]:
    """Return an error's fields in the order of errors.js. Scores are truncated, so that none crosses a threshold."""
    label, score = verdict.label, verdict.score
    return (
        verdict.matched.image["id"],
        KINDS.index(verdict.kind),
        verdict.subject["category_id"],
        score and _cut(score),
        corners(verdict.subject),
        label["category_id"] if label else 0,
        verdict.iou and round(verdict.iou, 2),
        verdict.place,
        None if verdict.kind == MISSED else places[id(verdict.detection)],
        *((verdict.label_error, round(verdict.suspicion or 0, 3)) if verdict.label_error else ()),
    )


def _cut(score: float) -> float:
    return int(score * 10_000 + 1e-9) / 10_000


def _pictures(analysis: Analysis, load_image: Callable[[int], np.ndarray]) -> Iterator[tuple[int, object]]:
    images, size = {matched.image["id"]: matched for matched in analysis.images}, 0
    for number in by_interest(analysis)[:MOST_PICTURES]:
        if "fault" in images[number].image:
            continue
        try:
            pixels = load_image(images[number].image["dataset_id"])
        except OSError:  # The file has gone since it was scored. The page then draws the errors' boxes alone.
            continue
        picture = _picture(images[number], pixels, analysis.with_masks)
        if (size := size + len(json.dumps(picture))) > MOST_PICTURE_BYTES:
            return
        yield number, picture


def _picture(matched: MatchedImage, pixels: np.ndarray, with_masks: bool) -> dict[str, object]:
    labels, found = (
        zip(side[:MOST_SHAPES], outlines(matched, side[:MOST_SHAPES], with_masks), strict=True)
        for side in (matched.labels, matched.found)
    )
    return {
        "address": jpeg_address(pixels),
        "labels": [(path, each["iscrowd"]) for each, path in labels],
        "found": [(path, _cut(each["score"])) for each, path in found],
    }


def by_interest(analysis: Analysis) -> list[int]:
    """Order the ids of the images with errors, since only the first ones get a picture.

    Three rankings take turns: by the likeliest label error, by the most errors, and by the most of one class and kind.
    """
    doubtful = [each.matched.image["id"] for each in analysis.errors if each.label_error]
    overall, groups = Counter[int](), defaultdict[tuple[int, str], Counter[int]](Counter)
    for each in analysis.errors:
        overall[each.matched.image["id"]] += 1
        groups[each.subject["category_id"], each.kind][each.matched.image["id"]] += 1
    typical = _in_turn(*(_worst_first(group) for group in sorted(groups.values(), key=lambda group: -group.total())))
    ranked = _in_turn(list(dict.fromkeys(doubtful)), _worst_first(overall), typical)
    # Last come the images whose only errors are unsure detections.
    return _in_turn([*ranked, *(each.matched.image["id"] for each in analysis.verdicts if each.kind in KINDS)])


def _worst_first(counts: Counter[int]) -> list[int]:
    return [image for image, _ in counts.most_common()]


def _in_turn(*rankings: Sequence[int]) -> list[int]:
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*rankings))
    return list(dict.fromkeys(image for image in mixed if image is not None))


def jpeg_address(pixels: np.ndarray) -> str:
    """Return a JPEG data URL for an image of any depth and any number of channels."""
    picture, encoded = Image.fromarray(viewable(pixels)), io.BytesIO()
    picture.thumbnail((SIDE, SIDE))
    picture.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def outlines(matched: MatchedImage, records: Sequence[Record], with_masks: bool) -> Iterator[str]:
    """Yield an SVG path for each record, in the image's pixels. A mask that is too small to see gets its box."""
    size = matched.image["height"], matched.image["width"]
    scale = min(SIDE / max(size), _MOST_ENLARGEMENT)
    rows, columns = (((np.arange(max(int(length * scale), 1)) + 0.5) / scale).astype(int) for length in size)
    for record in records:
        path = ""
        if with_masks:
            mask = Regions(size, [[CocoRuns(record["segmentation"]["counts"].encode())]]).take(rows, columns)
            path = _traced(*next(iter(mask.placed())), scale)
        x1, y1, x2, y2 = corners(record)
        yield path or f"M{x1} {y1}H{x2}V{y2}H{x1}Z"


def _traced(top: int, left: int, piece: np.ndarray, scale: float) -> str:
    if min(piece.shape) < 3:
        return ""
    rings = cv2.findContours(np.ascontiguousarray(piece, np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    points = ((cv2.approxPolyDP(ring, 0.8, True) + np.array([left, top]) + 0.5) / scale for ring in rings)
    return "".join(f"M{' '.join(f'{x:g}' for x in each.round(1).ravel())}Z" for each in points if len(each) > 2)
