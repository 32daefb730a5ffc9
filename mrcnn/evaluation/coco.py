"""The COCO box and mask metrics of a detector on any Dataset, computed by pycocotools."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mrcnn.geometry.boxes import extract_bboxes
from mrcnn.geometry.checks import as_boxes, as_masks, require_same_count

Record = dict[str, Any]
Metrics = dict[str, float | None]

# In the order of COCOeval.stats.
METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def coco_metrics(
    dataset: Any, detect: Callable[[np.ndarray], Mapping[str, Any]], *, per_class: bool = False
) -> dict[str, Metrics]:
    """Run `detect` on every image of `dataset`, and return {"box": metrics, "mask": metrics}.

    Each holds METRIC_NAMES, from 0 to 1, or None where the dataset has no object to measure it on. The true boxes and
    areas are those of the true masks. By COCO's rules, the best 100 detections of a class in an image count.

    Args:
        dataset: a prepared Dataset. A negative class id marks a crowd of that class, on which detections are ignored.
        detect: takes an image and returns "rois" [N, (y1, x1, y2, x2)] in pixels, "class_ids" [N], "scores" [N] and
            "masks" [height, width, N], as `lambda image: model.detect([image])[0]` does.
        per_class: add "AP/<class name>" for each class.
    """
    if not len(dataset.image_ids):
        raise ValueError("dataset: expected at least one image, received none. Add images, then call prepare().")
    images: list[Record] = []
    objects: list[Record] = []
    detections: list[Record] = []
    for number, image_id in enumerate(dataset.image_ids, 1):
        image = dataset.load_image(image_id)
        size = image.shape[:2]
        images.append({"id": number, "height": size[0], "width": size[1]})
        # Each stack of masks is encoded and dropped before the next is made, so memory holds one at a time.
        objects += _objects(dataset, image_id, number, size)
        detections += _detections(detect(image), dataset.num_classes, image_id, number, size)

    names = {class_id: dataset.class_names[class_id] for class_id in range(1, dataset.num_classes)}
    # The area decides in which size range an unmatched detection counts as false.
    boxes = [{**found, "area": found["bbox"][2] * found["bbox"][3]} for found in detections]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _index(images, names, objects)
        return {
            "box": _score(truth, _index(images, names, boxes), "bbox", names if per_class else {}),
            "mask": _score(truth, _index(images, names, detections), "segm", names if per_class else {}),
        }


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _objects(dataset: Any, image_id: int, number: int, size: tuple[int, ...]) -> list[Record]:
    masks, class_ids = dataset.load_mask(image_id)
    class_ids = np.ravel(class_ids).astype(int)
    with _blaming(f"load_mask({image_id})"):
        masks = _checked(masks, np.abs(class_ids), dataset.num_classes, size)
    boxes = extract_bboxes(masks)
    return [
        {**_record(number, abs(class_id), box, *_encode(masks[:, :, index], box, 0)), "iscrowd": int(class_id < 0)}
        for index, (class_id, box) in enumerate(zip(class_ids, boxes, strict=True))
        # Nothing could match an empty mask.
        if box.any()
    ]


def _detections(
    result: Mapping[str, Any], num_classes: int, image_id: int, number: int, size: tuple[int, ...]
) -> list[Record]:
    with _blaming(f"detect on image {image_id}"):
        if not isinstance(result, Mapping) or not {"rois", "class_ids", "scores", "masks"} <= result.keys():
            received = f"keys {list(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise ValueError(
                f"expected a dict with rois, class_ids, scores and masks, received {received}. "
                "Return model.detect([image])[0]."
            )
        boxes, scores = as_boxes(result["rois"], "rois"), np.ravel(result["scores"])
        class_ids = np.ravel(result["class_ids"])
        require_same_count(rois=len(boxes), scores=len(scores), class_ids=len(class_ids))
        masks = _checked(result["masks"], class_ids, num_classes, size)
    return [
        {
            **_record(number, class_ids[index], boxes[index], *_encode(masks[:, :, index], extent, 0.5)),
            "score": float(scores[index]),
        }
        for index, extent in enumerate(extract_bboxes(masks))
    ]


def _checked(masks: Any, class_ids: np.ndarray, num_classes: int, size: tuple[int, ...]) -> np.ndarray:
    if not class_ids.size and not np.size(masks):
        return np.zeros((*size, 0), bool)
    stack = as_masks(masks, "masks")
    require_same_count(masks=stack.shape[2], class_ids=len(class_ids))
    if stack.shape[:2] != size:
        raise ValueError(
            f"masks: expected the image's height and width {size}, received {stack.shape[:2]}. "
            "Return full-size masks; if the two are transposed, check the photo's EXIF rotation."
        )
    unknown = class_ids[(class_ids < 1) | (class_ids >= num_classes)]
    if unknown.size:
        raise ValueError(
            f"class ids: expected 1 to {num_classes - 1}, received {np.unique(unknown).tolist()}. "
            "Give the dataset the classes that the model was trained on, and use its own ids (map_source_class_id)."
        )
    return stack


def _encode(mask: np.ndarray, extent: np.ndarray, threshold: float) -> tuple[Record, int]:
    """Return the RLE and the area of the values over `threshold` in `mask`, which is blank outside the box `extent`."""
    y1, x1, y2, x2 = extent
    patch = mask[y1:y2, x1:x2] > threshold
    by_column = np.zeros(mask.shape, np.uint8, order="F")
    by_column[y1:y2, x1:x2] = patch
    return rle.encode(by_column), int(np.count_nonzero(patch))


def _record(image: int, class_id: int, box: np.ndarray, segmentation: Record, area: int) -> Record:
    y1, x1, y2, x2 = map(float, box)
    return {
        "image_id": image,
        "category_id": int(class_id),
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "segmentation": segmentation,
        "area": area,
    }


def _index(images: list[Record], names: dict[int, str], records: list[Record]) -> COCO:
    """Build the index directly: COCO.loadRes fails on no detections, and gives masks the areas of their boxes."""
    index = COCO()
    index.dataset = {
        "images": images,
        "categories": [{"id": class_id, "name": name} for class_id, name in names.items()],
        # From 1, because COCOeval takes an id of 0 to mean unmatched.
        "annotations": [{**record, "id": number} for number, record in enumerate(records, 1)],
    }
    index.createIndex()
    return index


def _score(truth: COCO, found: COCO, kind: str, itemised: dict[int, str]) -> Metrics:
    evaluator = COCOeval(truth, found, kind)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    values = dict(zip(METRIC_NAMES, evaluator.stats, strict=True))
    for class_id, name in itemised.items():
        # The axes are IoU, recall, class, size range and detection limit. A class without objects is -1 throughout.
        key = f"AP/{name}" if list(itemised.values()).count(name) == 1 else f"AP/{name} ({class_id})"
        values[key] = evaluator.eval["precision"][:, :, class_id - 1, 0, -1].mean()
    return {name: None if value < 0 else float(value) for name, value in values.items()}
