"""The recipe's settings for keypoints."""

import contextlib
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mrcnn.config import Config
from mrcnn.datasets.annotated import AnnotatedDataset, has_keypoints
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.loader.contract import read_points
from mrcnn.weights.stored import StoredWeights


def for_keypoints(dataset: Any, wanted: bool) -> dict[str, Any]:
    """Turn the keypoint head on if the data has labelled points, and then the mask head off if it has only boxes."""
    count = _labelled_keypoints(dataset) if wanted and has_keypoints(dataset) else 0
    if not count:
        return {"NUM_KEYPOINTS": 0, "USE_MASKS": True}
    layout = getattr(dataset, "keypoint_layout", None)
    settings = layout.as_settings() if layout else {"NUM_KEYPOINTS": count}
    return settings | {"USE_MASKS": true_mask_share(dataset) > 0}


def _labelled_keypoints(dataset: Any) -> int:
    """Count the keypoints of the first object that has a labelled point, or return 0 if no object has one."""
    for image_id, info in enumerate(dataset.image_info):
        if type(dataset).load_keypoints is AnnotatedDataset.load_keypoints:  # This opens no photo.
            points = [each.keypoints for each in info["photo"].instances if each.keypoints is not None]
        else:
            try:
                points = dataset.load_keypoints(image_id)
            except OSError:  # The check of the data names this image.
                continue
        for each in () if points is None else points:
            # Points of a wrong shape count, so that the check of the data says what is wrong with them.
            if np.shape(each)[1:] != (3,) or np.asarray(each)[:, 2].any():
                return max(np.shape(each)[:1], default=1)
    return 0


def for_keypoint_classes(dataset: Dataset, config: Config) -> dict[str, Any]:
    """Set KEYPOINT_CLASSES if some classes never have a labelled point, as their points could not be learned."""
    every, found = set(range(1, dataset.num_classes)), set[int]()
    if not config.NUM_KEYPOINTS or len(every) < 2:
        return {}
    for image_id in tqdm(dataset.image_ids, "Finding the classes with keypoints", leave=False, disable=None):
        with contextlib.suppress(OSError):  # Training reports this image, and skips it.
            found |= every & _classes_with_points(dataset, image_id, config.NUM_KEYPOINTS)
        if found == every:
            break
    if found in (every, set()):
        return {}
    names = some([dataset.class_names[class_id] for class_id in sorted(every - found)])
    print(f"These classes have no labelled keypoint, so their detections get none: {names}. See KEYPOINT_CLASSES.")
    return {"KEYPOINT_CLASSES": sorted(found)}


def _classes_with_points(dataset: Dataset, image_id: int, count: int) -> set[int]:
    if type(dataset) is AnnotatedDataset:  # This opens no photo and draws no mask.
        info = dataset.image_info[image_id]
        pairs = zip(info["class_ids"], info["photo"].instances, strict=True)
        return {class_id for class_id, x in pairs if x.keypoints is not None and x.keypoints[:, 2].any()}
    class_ids = np.ravel(dataset.load_mask(image_id)[1])
    return set(class_ids[read_points(dataset, image_id, len(class_ids), count)[..., 2].any(1)].tolist())


def keypoint_layers_to_restart(weights: StoredWeights, config: Config) -> list[str]:
    """Name the layers that start afresh, because their outputs stand for other keypoints in `weights`."""
    stored = weights.config or {}
    names = [list(x or ()) for x in (stored.get("KEYPOINT_NAMES"), config.KEYPOINT_NAMES)]
    other_points = stored.get("NUM_KEYPOINTS") not in (None, 0, config.NUM_KEYPOINTS) or (
        all(names) and names[0] != names[1]
    )
    layers = ["mrcnn_keypoint", *({"mrcnn_keypoint_visibility"} & weights.groups.keys())]
    return layers if other_points else []
