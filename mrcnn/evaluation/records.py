"""Running a detector over a dataset, and keeping the labels and the detections as the records of COCO's files.

Masks go from their boxes straight to run lengths. A stack [H, W, N] exists only if the user's own code returns one.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.annotated import AnnotatedDataset
from mrcnn.datasets.dataset import Dataset, read_keypoints
from mrcnn.datasets.regions import Regions, at_full_size
from mrcnn.datasets.true_masks import gives_boxes, has_true_mask
from mrcnn.detections import Detections
from mrcnn.evaluation.ground_truth import Record, keypoint_fields, list_images, with_file_annotations
from mrcnn.io.threads import map_in_order
from mrcnn.structures.boxes import as_boxes, as_masks, require_same_count
from mrcnn.structures.keypoints import keep_inside
from mrcnn.structures.patches import NOTHING, Patches, Placed, run_lengths

# A detector returns Detections, or a dict as matterport's `detect` gives.
Detect = Callable[[np.ndarray], object]
Observe = Callable[[Detections], None]
Size = tuple[int, int]
_DRAWN_AT_ONCE = 32  # masks


class Records(NamedTuple):
    """The lists of COCO's files. Images are numbered from 1, and have a "name" and a "dataset_id" too.

    An image that could not be scored has the cause as its "fault", and no detections.
    An object that is "difficult" is also marked as a crowd, since it is ignored in the same way.
    One that is marked "only_box" has no true mask, and is always compared by its box.
    """

    images: list[Record]
    objects: list[Record]
    detections: list[Record]


def gather(
    dataset: Dataset,
    detectors: Sequence[Detect],
    class_map: np.ndarray,
    keypoints: int = 0,
    *,
    strict: bool = True,
    observe: Observe | None = None,
) -> list[Records]:
    """Return the Records of each of the `detectors`. Every image and its labels are read once for all of them.

    `class_map` has the dataset's class id for each of the detectors'. With a number of `keypoints`, the records get
    those too. An image that cannot be read, that a detector refuses or that does not fit into memory raises an error
    that names it. Without `strict` it gets a "fault" instead, so that its objects count as missed, unless nothing says
    what objects it has.

    Detectors with a `concurrency`, as a Model has, are called on that many threads. The dataset is called on the
    caller's thread, in the images' order, and so is `observe`, which gets the last detector's results.
    """
    if not len(dataset.image_ids):
        raise ValueError("dataset: expected at least one image, received none. Add images, then call prepare().")
    gathered, first_error = [Records([], [], []) for _ in detectors], None
    pairs = zip(dataset.image_ids, list_images(dataset), strict=True)
    images = (_read(dataset, image_id, listed, keypoints) for image_id, listed in pairs)
    search = functools.partial(_searched, detectors, len(class_map))
    threads = min(getattr(each, "concurrency", 1) for each in detectors)
    for listed, size, objects, _, error, detections, found in map_in_order(search, images, threads):
        if observe and detections is not None:
            observe(detections)
        if error:
            first_error = first_error or _named(error, f"{listed['name']} cannot be scored")
            if strict:
                raise first_error from error
            listed["fault"] = _cause(error)
        for records, own in zip(gathered, found or [()] * len(gathered), strict=True):
            records.images.append({**listed, "height": size[0], "width": size[1]})
            records.objects.extend(each | {"image_id": listed["id"]} for each in objects)
            for each in own:
                class_id = int(class_map[each["category_id"]])
                records.detections.append(each | {"image_id": listed["id"], "category_id": class_id})
    if first_error and all("fault" in each for each in gathered[0].images):
        raise first_error
    return gathered


def distinct(names: Sequence[str]) -> list[str]:
    """Return the class names, with the class id added to any name that repeats."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({class_id})" for class_id, name in enumerate(names)]


class _Image(NamedTuple):
    """One image on its way to being scored. `error` is whatever kept it from being read or searched.

    `found` has each detector's records, and `detections` is the last detector's result.
    """

    listed: Record
    size: Size
    objects: list[Record]
    pixels: np.ndarray | None
    error: Exception | None
    detections: Detections | None = None
    found: Sequence[Sequence[Record]] = ()


def _read(dataset: Dataset, image_id: int, listed: Record, keypoints: int) -> _Image:
    name = listed["name"]
    image, fault = None, None
    try:
        image = dataset.load_image(image_id)
    except (OSError, ValueError, MemoryError) as error:
        fault = error
    try:
        with _blaming(f"{name}: load_mask({image_id})"):
            size, objects = _objects(dataset, image_id, None if image is None else image.shape[:2], keypoints)
    except (OSError, MemoryError) as error:
        if not _masks_are_listed(dataset):
            raise _named(error, f"The labels of {name} cannot be read, so the scores would be wrong") from error
        return _Image(listed, *_objects_as_listed(dataset.image_info[image_id], keypoints), None, fault or error)
    return _Image(listed, size, objects, image, fault)


def _searched(detectors: Sequence[Detect], num_classes: int, image: _Image) -> _Image:
    if image.pixels is None:
        return image
    try:
        results = [detect(image.pixels) for detect in detectors]
    except Exception as error:
        # TensorFlow's error for a full device is known by its name, because this package does not import TensorFlow.
        if not isinstance(error, ValueError | MemoryError) and type(error).__name__ != "ResourceExhaustedError":
            raise
        return image._replace(error=error)
    with _blaming(f"{image.listed['name']}: detect on image {image.listed['dataset_id']}"):
        detections = [as_detections(result, image.pixels) for result in results]
        found = [_detection_records(each, num_classes, image.size) for each in detections]
    return image._replace(detections=detections[-1], found=found)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OSError | ValueError) else "There is not enough memory for it."


def _named(error: Exception, subject: str) -> Exception:
    kind = next((each for each in (FileNotFoundError, OSError, ValueError) if isinstance(error, each)), MemoryError)
    return kind(f"{subject}: {_cause(error)}")


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _masks_are_listed(dataset: Dataset) -> bool:
    """Whether the masks are those of annotation files, and not those of a `load_mask` that the user wrote."""
    return getattr(dataset.load_mask, "__func__", None) is AnnotatedDataset.load_mask


def _true_masks(dataset: Dataset, image_id: int, size: Size | None) -> tuple[Regions | Patches, np.ndarray]:
    """`size` is the image's, or None if the image cannot be read."""
    if isinstance(dataset, AnnotatedDataset) and _masks_are_listed(dataset):
        return dataset.load_regions(image_id)
    if gives_boxes(dataset):
        boxes, class_ids = dataset.load_boxes(image_id)
        height, width = size or np.ceil(as_boxes(boxes, "boxes")[:, 2:].max(0, initial=1)).astype(int).tolist()
        return Patches.from_boxes((height, width), boxes), class_ids
    masks, class_ids = dataset.load_mask(image_id)
    return _as_patches(masks, size or (1, 1), 0), class_ids


def _objects(dataset: Dataset, image_id: int, size: Size | None, keypoints: int) -> tuple[Size, list[Record]]:
    masks, class_ids = _true_masks(dataset, image_id, size)
    class_ids, size = np.ravel(class_ids).astype(int), size or masks.size
    count = _check(masks, np.abs(class_ids), dataset.num_classes, size)
    groups = (np.arange(start, min(start + _DRAWN_AT_ONCE, count)) for start in range(0, count, _DRAWN_AT_ONCE))
    placed = (each for group in groups for each in at_full_size(masks.select(group)).placed())
    labels = zip(class_ids, placed, has_true_mask(dataset, image_id, count), strict=True)
    records = [_object(class_id, size, each, has_mask) for class_id, each, has_mask in labels]
    if keypoints:
        labelled = keep_inside(read_keypoints(dataset, image_id, len(records), keypoints), size, margin=1)
        records = [each | keypoint_fields(points, keypoints) for each, points in zip(records, labelled, strict=True)]
    return size, with_file_annotations(records, dataset, image_id, size, keypoints)


def _objects_as_listed(info: Record, keypoints: int) -> tuple[Size, list[Record]]:
    """Return the objects that the annotation file lists, for an image whose masks cannot be drawn on its photo."""
    size, records = (max(info["height"], 1), max(info["width"], 1)), []
    for class_id, instance in zip(info["class_ids"], info["photo"].instances, strict=True):
        placed = NOTHING
        with contextlib.suppress(OSError, MemoryError):
            (placed,) = at_full_size(Regions(size, [instance.parts])).placed()
        record = _object(class_id, size, placed, not instance.only_box)
        record |= {"iscrowd": 1, "difficult": True} if instance.difficult else {}
        records.append(record | (keypoint_fields(instance.keypoints, keypoints) if keypoints else {}))
    return size, records


def _object(class_id: int, size: Size, placed: Placed, has_mask: bool) -> Record:
    top, left, piece = placed
    box = np.add((0, 0, *piece.shape), (top, left) * 2)
    record = _record(abs(class_id), box, size, placed) | {"iscrowd": int(class_id < 0)}
    return record if has_mask or class_id < 0 else record | {"only_box": True}


def as_detections(result: object, image: np.ndarray, class_names: Sequence[str] = ()) -> Detections:
    """Return a detector's result for `image` as Detections. A dict of matterport's form is checked and converted."""
    if isinstance(result, Detections):
        return result
    if not isinstance(result, Mapping) or not {"rois", "class_ids", "scores", "masks"} <= result.keys():
        received = f"keys {list(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
        raise ValueError(
            f"expected a dict with rois, class_ids, scores and masks, received {received}. "
            "Return model.detect([image])[0]."
        )
    boxes = as_boxes(result["rois"], "rois")
    scores, class_ids = np.ravel(result["scores"]), np.ravel(result["class_ids"])
    require_same_count(rois=len(boxes), scores=len(scores), class_ids=len(class_ids))
    masks = None if result["masks"] is None else _as_patches(result["masks"], (image.shape[0], image.shape[1]), 0.5)
    outputs = {"rois": boxes, "class_ids": class_ids, "scores": scores, "masks": masks}
    return Detections(image, outputs | {name: result[name] for name in result.keys() & {"keypoints"}}, class_names)


def _detection_records(found: Detections, num_classes: int, size: Size) -> list[Record]:
    masks = found.patches or Patches.from_boxes(size, found.boxes)
    _check(masks, found.class_ids, num_classes, size)
    return [
        {
            **_record(found.class_ids[index], found.boxes[index], size, placed),
            "score": float(found.scores[index]),
            **({} if found.keypoints is None else {"keypoints": found.keypoints[index].ravel().tolist()}),
        }
        for index, placed in enumerate(masks.placed())
    ]


def _as_patches(masks: Patches | np.ndarray, size: Size, threshold: float) -> Patches:
    """Convert a stack [H, W, N], whose values over `threshold` are the masks. An empty stack may have any shape."""
    if isinstance(masks, Patches):
        return masks
    if not np.size(masks):
        return Patches.trimmed(size, [])
    stack = as_masks(masks, "masks")
    nonzero = Patches.from_dense(stack)
    boxes = enumerate(nonzero.boxes.tolist())
    return Patches.trimmed(
        nonzero.size, ((y1, x1, stack[y1:y2, x1:x2, n] > threshold) for n, (y1, x1, y2, x2) in boxes)
    )


def _check(masks: Regions | Patches, class_ids: np.ndarray, num_classes: int, size: Size) -> int:
    """Check the masks' size and the class ids, and return the number of masks."""
    count = len(masks.pieces if isinstance(masks, Patches) else masks.instances)
    require_same_count(masks=count, class_ids=len(class_ids))
    if count and tuple(masks.size) != size:
        raise ValueError(
            f"masks: expected the image's height and width {size}, received {masks.size}. "
            "Return full-size masks; if the two are transposed, check the photo's EXIF rotation."
        )
    unknown = class_ids[(class_ids < 1) | (class_ids >= num_classes)]
    if unknown.size:
        raise ValueError(
            f"class ids: expected 1 to {num_classes - 1}, received {np.unique(unknown).tolist()}. "
            "Give the dataset the classes that the model was trained on, and use its own ids (map_source_class_id)."
        )
    return count


def _record(class_id: int, box: np.ndarray, size: Size, placed: Placed) -> Record:
    y1, x1, y2, x2 = map(float, box)
    return {
        "category_id": int(class_id),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "segmentation": run_lengths(size, *placed),
        "area": int(np.count_nonzero(placed[2])),
    }
