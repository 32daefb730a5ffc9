"""Load every image and its masks as training would, and record what goes wrong."""

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import loky
import numpy as np
from tqdm.auto import tqdm

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.datasets.annotated import draws_on_demand, has_keypoints
from mrcnn.datasets.dataset import KeypointError, describe_image
from mrcnn.datasets.loading import PATHS
from mrcnn.datasets.problems import Problem
from mrcnn.datasets.regions import SizeMismatchError, at_full_size
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.loader import contract
from mrcnn.loader.placement import resizer_for
from mrcnn.structures.keypoints import within
from mrcnn.structures.masks import resizing_sources
from mrcnn.structures.resizing import resizing_scale
from mrcnn.training.checking.report import Counts, Report, fit_anchors


@dataclass
class _Findings:
    """What the check found in one image."""

    file: str
    faults: list[tuple[str, str]] = field(default_factory=list)  # (kind, detail)
    class_ids: Sequence[int] = ()
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # at the training size, without crowds
    fingerprint: bytes | None = None
    usable: bool = False
    keypoints: int = 0


def as_splits(data: Any) -> Mapping[str, Any]:
    if isinstance(data, PATHS):
        return datasets.load_splits(data, warn=False, strict=False)
    return data if isinstance(data, Mapping) else {"all": data}


def declared_keypoints(splits: Mapping[str, Any]) -> int:
    layouts = (getattr(dataset, "keypoint_layout", None) for dataset in splits.values())
    return next((layout.count for layout in layouts if isinstance(layout, KeypointLayout)), 0)


def check(data: Any, config: Config | None = None, *, limit: int | None = None) -> Report:
    """Count the images and objects of `data`, and find every problem.

    Args:
        data: a path that `datasets.load` opens, any prepared Dataset, or a dict of those by the name of their split.
        config: gives the training size, the anchors and NUM_CLASSES. By default, Config's with the data's classes.
        limit: look at only this many images of each split, evenly spread.
    """
    splits = as_splits(data)
    for split, dataset in splits.items():
        contract.check_prepared(dataset, split)
    if config is None:
        config = Config()
        config.NUM_CLASSES = max(dataset.num_classes for dataset in splits.values())
        config.NUM_KEYPOINTS = declared_keypoints(splits)
    problems = list(dict.fromkeys(x for each in splits.values() if draws_on_demand(each) for x in each.problems))
    total, counts, unusable = Counts(), {split: Counts() for split in splits}, defaultdict[str, list[int]](list)
    boxes, by_fingerprint = [], defaultdict[bytes, dict[str, str]](dict)
    for split, dataset in splits.items():
        if dataset.num_classes > config.NUM_CLASSES:
            cause = f"it has {dataset.num_classes} classes with the background, but NUM_CLASSES is {config.NUM_CLASSES}"
            problems.append(Problem("contract", split, split, cause))
        for tally in (total, counts[split]):
            tally.classes.update(dict.fromkeys(dataset.class_names[1:], 0))
        for image_id, found in _examine_all(dataset, config, split, limit):
            for tally in (total, counts[split]):
                _count(tally, found.class_ids, dataset.class_names)
                tally.keypoints += found.keypoints
            problems += [Problem(kind, split, found.file, detail) for kind, detail in found.faults]
            boxes.append(found.boxes)
            unusable[split] += [] if found.usable else [image_id]
            if found.fingerprint:
                by_fingerprint[found.fingerprint].setdefault(split, found.file)
    for files in (files for files in by_fingerprint.values() if len(files) > 1):
        problems.append(
            Problem("in_two_splits", " and ".join(files), [*files.values()][-1], " = ".join(files.values()))
        )
    if not config.NUM_KEYPOINTS:
        problems = [x._replace(kind="bad_unused_keypoints") if x.kind == "bad_keypoints" else x for x in problems]
    if total.instances == total.crowds:
        # A dataset without any objects gets one line, and not one for each image. A Caffe database never has objects.
        problems = [problem for problem in problems if problem.kind != "no_objects"]
        if total.crowds:
            problems.append(Problem("only_crowds", " and ".join(splits), "", f"{total.crowds} crowd(s)"))
        elif not all(type(dataset) is datasets.CaffeDataset for dataset in splits.values()):
            problems.append(Problem("nothing_to_learn", " and ".join(splits), "", f"{total.images} images"))
    elif learned := counts.get("train", total if len(splits) == 1 else None):
        names = [name for name, count in learned.crowds_by_class.items() if count == learned.classes[name]]
        problems += [Problem("crowd_class", "train" if "train" in splits else next(iter(splits)), "", x) for x in names]
    return Report(total, counts, problems, fit_anchors(np.concatenate(boxes), config), dict(unusable))


def _count(tally: Counts, class_ids: Sequence[int], names: Sequence[str]) -> None:
    tally.images += 1
    tally.most_in_one_image = max(tally.most_in_one_image, len(class_ids))
    for class_id in class_ids:
        name = names[abs(class_id)] if abs(class_id) < len(names) else str(abs(class_id))
        tally.classes[name] += 1
        if class_id < 0:
            tally.crowds_by_class[name] += 1


def _examine_all(dataset: Any, config: Config, split: str, limit: int | None) -> list[tuple[int, _Findings]]:
    image_ids = [int(image_id) for image_id in dataset.image_ids]
    image_ids = image_ids[:: -(-len(image_ids) // limit) if limit else 1]
    examine = functools.partial(_examine, dataset, config)
    pool = ThreadPoolExecutor(min(loky.cpu_count(), 8))
    try:
        # A user's own Dataset may not be safe to use from several threads.
        results = (pool.map if draws_on_demand(dataset) else map)(examine, image_ids)
        progress = tqdm(results, f"Checking {split}", len(image_ids), leave=False, disable=None, unit=" images")
        return list(zip(image_ids, progress, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _examine(dataset: Any, config: Config, image_id: int) -> _Findings:
    info, name = dataset.image_info[image_id], describe_image(dataset, image_id)
    found = _Findings(os.fspath(info["path"]) if isinstance(info.get("path"), str | os.PathLike) else name)
    found.class_ids = info["class_ids"] if draws_on_demand(dataset) else ()
    try:
        contract.active_classes(dataset, config, image_id)
        image = contract.read_image(dataset, config, image_id)
        contract.check_finite(image, name)
        found.fingerprint = hashlib.sha1(np.ascontiguousarray(image).data).digest()
        masks, class_ids = contract.read_instances(dataset, config, image_id, image.shape)
        found.class_ids = class_ids[class_ids != 0].tolist()
        with contract.reading_masks(dataset, image_id):
            _examine_objects(found, masks, class_ids, config)
        # Without a keypoint head, training does not read the keypoints.
        found.usable = not config.NUM_KEYPOINTS
        if has_keypoints(dataset):
            _examine_keypoints(
                found, contract.read_points(dataset, image_id, len(class_ids), config.NUM_KEYPOINTS), masks
            )
        found.usable = True
    except (contract.UnreadableImageError, contract.DatasetError) as error:
        mismatch = isinstance(error, contract.MaskSizeError) or isinstance(error.__cause__, SizeMismatchError)
        kind = "size_mismatch" if mismatch else "unreadable" if isinstance(error, OSError) else "contract"
        kind = "bad_keypoints" if isinstance(error.__cause__, KeypointError) else kind
        cause = error.__cause__ if draws_on_demand(dataset) and error.__cause__ else error
        found.faults.append((kind, str(cause)))
    except Exception as error:  # A bug in a user's load_mask should not hide the other images' problems.
        found.faults.append(("contract", f"Loading {name} raised {type(error).__name__}: {error}"))
    return found


def _examine_objects(found: _Findings, masks: Any, class_ids: np.ndarray, config: Config) -> None:
    scale = resizing_scale(masks.size, *resizer_for(config).limits(masks.size), config.IMAGE_RESIZE_MODE)
    boxes = masks.take(*resizing_sources(masks.size, scale, [(0, 0)] * 2, None)).boxes
    vanished = np.flatnonzero(~boxes.any(1) & (class_ids != 0))
    for index, box in zip(vanished, at_full_size(masks.select(vanished)).boxes, strict=True):
        found.faults.append(("too_small" if box.any() else "zero_area", f"object {index + 1} of {found.file}"))
    found.boxes = boxes[boxes.any(1) & (class_ids > 0)]
    if not (class_ids > 0).any():
        found.faults.append(("no_objects", found.file))
    if len(class_ids) > config.MAX_GT_INSTANCES:
        found.faults.append(("too_many", f"{found.file} has {len(class_ids)}"))


def _examine_keypoints(found: _Findings, points: np.ndarray, masks: Any) -> None:
    labelled = points[..., 2] > 0
    found.keypoints = int(labelled.sum())
    if not found.keypoints:
        return
    boxes = at_full_size(masks).boxes[:, None, [1, 0, 3, 2]]
    # A hidden limb may well lie outside the box of what is visible.
    astray = (
        np.abs(2 * points[..., :2] - boxes[..., :2] - boxes[..., 2:]) > 2 * (boxes[..., 2:] - boxes[..., :2]) + 4
    ).any(2)
    faults = {
        "keypoints_outside": (labelled & ~within(points, masks.size, margin=1)).any(1),
        "keypoints_astray": 2 * (labelled & astray).sum(1) > labelled.sum(1),
    }
    found.faults += [(kind, f"object {i + 1} of {found.file}") for kind, x in faults.items() for i in np.flatnonzero(x)]
