"""What annotation files say beyond the masks, such as boxes, areas and difficult objects, as COCO's records."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrcnn.datasets.annotated import FileAnnotations
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.splits.groups import find_groups
from mrcnn.structures.patches import NOTHING, run_lengths

# A record is an entry of a COCO file, as pycocotools takes it.
Record = dict[str, Any]


def list_images(dataset: Dataset) -> list[Record]:
    """Return a record for each image, with its "dataset_id", its "name", an "id" from 1, and a "group" of its own.

    The ids rise as a COCO file's own do, because pycocotools ranks equal scores by them.
    """
    ids, known = [int(image_id) for image_id in dataset.image_ids], getattr(dataset, "image_info", None)
    infos = [known[image_id] if known else {"id": image_id} for image_id in ids]
    names = [str(info["id"]) if "photo" in info else _path(info) for info in infos]
    counts = Counter(names)
    numbers = [getattr(info.get("photo"), "number", None) or 0 for info in infos]
    ranks = {place: rank for rank, place in enumerate(sorted(range(len(ids)), key=numbers.__getitem__), 1)}
    return [
        {
            "id": ranks[place],
            "dataset_id": image_id,
            "name": name if counts[name] == 1 else _longer(name, info),
            "group": image_id,
        }
        for place, (image_id, name, info) in enumerate(zip(ids, names, infos, strict=True))
    ]


def group_numbers(dataset: Dataset) -> list[int]:
    """Return a number for each image, which is the same for a clip's frames, a stack's planes and copies."""
    groups = find_groups(dataset, whole_shots=True) if getattr(dataset, "image_info", None) else ()
    firsts = {image_id: min(group.image_ids) for group in groups for image_id in group.image_ids}
    return [firsts.get(image_id, image_id) for image_id in map(int, dataset.image_ids)]


def _path(info: Mapping[str, object]) -> str:
    path = info.get("path")
    return os.fsdecode(path) if path and isinstance(path, str | bytes | os.PathLike) else str(info.get("id"))


def _longer(name: str, info: Mapping[str, object]) -> str:
    """Add the path or the id to a name that several images share."""
    return f"{name} ({_path(info) if 'photo' in info else info.get('id')})"


def with_file_annotations(
    records: list[Record], dataset: Dataset, image_id: int, size: tuple[int, ...], keypoints: int
) -> list[Record]:
    """Give `records` the file's own boxes, areas and difficult flags, and drop those that nothing could match."""
    annotations: FileAnnotations | None = (
        dataset.load_file_annotations(image_id) if hasattr(dataset, "load_file_annotations") else None
    )
    if annotations is None or len(annotations.instances) != len(records):
        return [record for record in records if record["area"]]
    records = list(records)
    # pycocotools counts an annotation whose outline covers no pixel, and a detection can still match its box.
    class_ids = {entry["name"]: place for place, entry in enumerate(dataset.class_info) if place}
    left_out = [each for each in annotations.left_out if each.label in class_ids]
    for each in left_out:
        record: Record = {"category_id": class_ids[each.label], "iscrowd": int(each.crowd), "area": 0}
        record["segmentation"] = run_lengths(size, *NOTHING)
        record |= {"only_box": True} if each.only_box else {}
        records.append(record | (keypoint_fields(each.keypoints, keypoints) if keypoints else {}))
    kept = []
    for record, each in zip(records, [*annotations.instances, *left_out], strict=True):
        if record["area"] or each.box:
            # A tool that computes no box or area writes zeros.
            if each.box and (min(each.box[2:]) > 0 or not record["area"]):
                record["bbox"] = list(each.box)
            record["area"] = each.area or record["area"]
            kept.append(record | {"iscrowd": 1, "difficult": True} if each.difficult else record)
    return kept


def keypoint_fields(points: np.ndarray | None, count: int) -> Record:
    """Return a record's fields for `points` [count, (x, y, visibility)]. Points of another count are unlabelled."""
    points = points if points is not None and len(points) == count else np.zeros((count, 3))
    return {"keypoints": points.ravel().tolist(), "num_keypoints": np.count_nonzero(points[:, 2])}
