"""report.html and errors.csv. The report is one file that holds its styles, its script, its data and its pictures.

The page gets every verdict with its score, so it finds the figures of any threshold by counting, and matches nothing.
"""

import base64
import csv
import dataclasses
import hashlib
import json
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path

import numpy as np

from mrcnn.evaluation.analysis import MOST_COMMONEST, Analysis, Mistake, corners
from mrcnn.evaluation.counts import UNKNOWN, detection_areas
from mrcnn.evaluation.errors import IGNORED, KINDS, RIGHT
from mrcnn.evaluation.html_report.pictures import CONTEXT, LEAST_CLOSE_UP, Picture, pictures_of
from mrcnn.evaluation.result import Evaluation
from mrcnn.evaluation.threshold import f1_curve
from mrcnn.io.files import atomic_path
from mrcnn.io.markup import csv_text

MOST_ROWS = 200_000  # Further errors are counted, but are listed only if their image has a picture.
_THRESHOLDS = np.linspace(0, 1, 201)
_VERDICTS = (*KINDS, RIGHT, IGNORED)
_SCRIPTS = [f"{x}.js" for x in ("elements", "verdicts", "charts", "scores", "counts", "overlay", "errors", "controls")]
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
    """Write report.html. The Dataset's `load_image` is called for one image at a time, and only for the pictures."""
    pictures = pictures_of(analysis, load_image)
    data = {
        "title": _text(title),
        "scores": _scores(result, analysis),
        "classes": list(map(_text, result.class_names)),
        "kinds": _VERDICTS,
        "minScore": result.min_score,
        "mostCommonest": MOST_COMMONEST,
        "closeUp": {"context": CONTEXT, "least": LEAST_CLOSE_UP},
        "images": {
            x.image["id"]: [_text(x.image["name"]), x.image["width"], x.image["height"]] for x in analysis.images
        },
        "counts": _counts(result, analysis),
        "verdicts": list(_rows(analysis, pictures)),
        "pictures": dict(_backdrops(analysis, pictures)),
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
    """Return the figures that do not follow the page's threshold."""
    return {
        "images": result.images,
        "labels": analysis.labels,
        "shape": "mask" if analysis.with_masks else "box",
        "metrics": {kind: getattr(result, kind) for kind in result.kinds},
        "byClass": result.class_scores,
        "intervals": result.intervals and {"AP": result.intervals["AP"], "AP50": result.intervals["AP50"]},
        "best": result.best_f1 and result.best_f1._asdict(),
        "costs": result.error_costs,
        # The page counts the doubtful labels itself.
        "remarks": list(map(_text, dataclasses.replace(result, errors=[]).remarks())),
        "curves": {key: curve.round(3).tolist() for key, curve in enumerate(result.curves, 1) if curve[0] >= 0},
        "floor": analysis.floor,
        "byThreshold": f1_curve(analysis.outcomes, analysis.labels, _THRESHOLDS).T.round(3).tolist(),
    }


def _counts(result: Evaluation, analysis: Analysis) -> dict[str, object]:
    """Return the labels' side of the counts, and the intervals. Lists go by class id, with all classes first."""
    true_counts = defaultdict[int, list[tuple[int, int]]](list)
    for index, class_id, true, _ in result.image_counts.tolist():
        if true:
            true_counts[analysis.images[index].image["id"]].append((class_id, true))
    ends = result.intervals
    return {
        "byImage": true_counts,
        "unknown": UNKNOWN,
        "byClass": [result.total_count, *result.counts.values()],
        "intervals": ends and [ends["total_count"], *ends["counts"].values()],
    }


def _rows(analysis: Analysis, pictures: Mapping[int, Picture]) -> Iterator[list[object]]:
    """Yield each verdict's fields in the order of verdicts.js. One that is only counted ends before its box."""
    listed = set(map(id, analysis.by_urgency[:MOST_ROWS]))
    areas = {id(x): both for each in analysis.images for x, *both in detection_areas(each, analysis.with_masks)}
    for each in analysis.verdicts:
        image, subject, label = each.matched.image["id"], each.subject, each.label
        true_class = label["category_id"] if label else 0
        row = [image, _VERDICTS.index(each.kind), subject["category_id"], true_class, each.score]
        row += areas.get(id(subject), (None, None))
        extras: dict[str, object] = {"doubt": each.label_error, "suspicion": each.suspicion} if each.label_error else {}
        if picture := pictures.get(image):
            extras |= {"outline": picture.outlines.get(id(subject)), "label": each.place}
        if extras or id(each) in listed:
            row += [corners(subject), each.iou and round(each.iou, 2)]
        yield [*row, extras] if extras else row


def _backdrops(analysis: Analysis, pictures: Mapping[int, Picture]) -> Iterator[tuple[int, object]]:
    """Yield, by image, the parts of its picture that have no verdict: the photo's tiles and the crowds."""
    for matched in analysis.images:
        if picture := pictures.get(matched.image["id"]):
            crowds = [
                {"box": corners(x), "outline": picture.outlines.get(id(x))} for x in matched.labels if x["iscrowd"]
            ]
            yield matched.image["id"], {"tiles": picture.tiles, "crowds": crowds}
