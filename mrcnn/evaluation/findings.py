"""Findings: what a detector found on a dataset, once for AP and once as its users run it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.detections import Detections
from mrcnn.drawing import sheets
from mrcnn.evaluation.collecting import Collected, collect_each
from mrcnn.evaluation.ground_truth import Record, group_numbers
from mrcnn.evaluation.matching import count_labels, match_images
from mrcnn.evaluation.records import Detect, Records
from mrcnn.keypoint_layout import KeypointLayout, layout_of
from mrcnn.loader.placement import tile_side
from mrcnn.structures.tiles import tile_boxes

_IMAGES_ON_THE_SHEET = 12


class Detector(Protocol):
    """A Model, which this package does not import."""

    @property
    def config(self) -> Config: ...
    def __call__(self, images: np.ndarray, /) -> object: ...


class Findings(NamedTuple):
    """All that an Evaluation and its report are made from.

    Attributes:
        for_ap: the labels, and the detections that AP ranks.
        as_used: the labels, and the detections that users get. Every score but AP and its costs comes from these.
        floor: the lowest threshold for which `as_used` holds all that users would get.
        pictures: the first images, with their detections drawn.
        notes: sentences on whatever limited the detector.
        load_image: a function from an image's "dataset_id" to its pixels.
    """

    for_ap: Collected
    as_used: Records
    floor: float
    pictures: list[Image.Image]
    notes: list[str]
    load_image: Callable[[int], np.ndarray]


def find(
    detect: Detect,
    dataset: Dataset,
    min_score: float,
    *,
    as_used: Detector | None = None,
    class_names: Sequence[str] | None = None,
    config: Config | None = None,
    keypoint_layout: KeypointLayout | None = None,
) -> Findings:
    """Run `detect`, and then `as_used`, on every image. The arguments are those of `score`."""
    pictures, capped = list[Image.Image](), list[bool]()

    def note(found: Detections) -> None:
        capped.append(found.capped)
        if len(pictures) < _IMAGES_ON_THE_SHEET:
            drawn = found[found.scores >= min_score]
            drawn.class_names = drawn.class_names or list(class_names or dataset.class_names)
            pictures.append(sheets.tile(np.asarray(drawn.plot())))

    layout = layout_of(config, dataset) if config else keypoint_layout
    collected = collect_each(dataset, [detect, as_used] if as_used else [detect], class_names, layout, note)
    for_ap, used = collected[0], collected[-1]
    floor = (config.DETECTION_MIN_CONFIDENCE if config else 0) or 0
    if as_used:
        # A fixed limit cuts the detections off alike at every threshold. Any other is raised only from `min_score`.
        full = 0 if any(capped) else _score_that_fills(as_used.config.DETECTION_MAX_INSTANCES, for_ap.records)
        floor = max(as_used.config.DETECTION_MIN_CONFIDENCE or 0, min(full, min_score))
    for image, group in zip(used.records.images, group_numbers(dataset), strict=True):
        image["group"] = group
    notes = _notes_on_slots(used, config, min_score) if config and any(capped) else []
    return Findings(for_ap, used.records, floor, pictures, notes, dataset.load_image)


def pooled(parts: Sequence[Findings]) -> Findings:
    """Return the findings of all `parts` together, which are on different images with the same classes."""
    starts = np.cumsum([0, *(len(part.as_used.images) for part in parts)]).tolist()

    def joined(sides: Sequence[Records]) -> Records:
        whole = Records([], [], [])
        for start, (images, objects, detections) in zip(starts, sides, strict=False):
            whole.images.extend(x | {key: x[key] + start for key in ("id", "dataset_id", "group")} for x in images)
            whole.objects.extend(x | {"image_id": x["image_id"] + start} for x in objects)
            whole.detections.extend(x | {"image_id": x["image_id"] + start} for x in detections)
        return whole

    def load_image(image_id: int) -> np.ndarray:
        index = int(np.searchsorted(starts, image_id, "right")) - 1
        return parts[index].load_image(image_id - starts[index])

    # A part may have only boxes for labels, while the others have masks.
    with_masks = any(part.for_ap.with_masks for part in parts)
    for_ap = parts[0].for_ap._replace(records=joined([x.for_ap.records for x in parts]), with_masks=with_masks)
    pictures = [each for part in parts for each in part.pictures[: -(-_IMAGES_ON_THE_SHEET // len(parts))]]
    as_used, notes = joined([part.as_used for part in parts]), [note for part in parts for note in part.notes]
    return Findings(for_ap, as_used, min(x.floor for x in parts), pictures[:_IMAGES_ON_THE_SHEET], notes, load_image)


def _score_that_fills(slots: int, records: Records) -> float:
    """Return the least hundredth above the score from which some image has `slots` detections, or 0 if none has."""
    scores = defaultdict[int, list[float]](list)
    for each in records.detections:
        scores[each["image_id"]].append(each["score"])
    lowest = [sorted(own)[-slots] for own in scores.values() if len(own) >= slots]
    return (math.floor(max(lowest) * 100) + 1) / 100 if lowest else 0


def _notes_on_slots(used: Collected, config: Config, min_score: float) -> list[str]:
    """Say so if DETECTION_MAX_INSTANCES is too few for the objects, or the sure detections, of an image or a tile."""
    limit, side, short = config.DETECTION_MAX_INSTANCES, tile_side(config), 0
    for matched in match_images(used.records, "mask" if used.with_masks else "box"):
        size = matched.image["height"], matched.image["width"]
        windows = tile_boxes(size, side) if side else np.array([[0, 0, *size]])
        labels = _most_in_a_window([each for each in matched.labels if not each["iscrowd"]], windows)
        sure = _most_in_a_window([each for each in matched.found if each["score"] >= min_score], windows)
        unmatched = count_labels([matched]).total() - sum(right for _, _, right in matched.outcomes())
        short += labels > limit or (sure >= limit and unmatched > 0)
    note = (
        f"DETECTION_MAX_INSTANCES = {limit} is too few for {'tiles of ' if side else ''}{short} image(s). That can "
        "lower recall and every AP. Raise it, or leave it unset."
    )
    return [note] if short else []


def _most_in_a_window(records: Sequence[Record], windows: np.ndarray) -> int:
    """The largest number of box centres that lie in one of `windows` [N, (y1, x1, y2, x2)], in pixels."""
    boxes = np.reshape([each["bbox"] for each in records], (-1, 4))
    centres = (boxes[:, :2] + boxes[:, 2:] / 2)[:, ::-1]
    return max(int(((centres >= window[:2]) & (centres < window[2:])).all(1).sum()) for window in windows)
