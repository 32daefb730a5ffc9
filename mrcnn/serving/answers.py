"""From an image's pixels to the answer."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from mrcnn.config import SIZE_MULTIPLE
from mrcnn.drawing.images import viewable
from mrcnn.inference.limit import recording_capped
from mrcnn.inference.model import Model
from mrcnn.inference.oversize import recording_oversize
from mrcnn.loader.contract import depth_warning, range_warning
from mrcnn.loader.placement import tile_side
from mrcnn.serving.schemas import Answer, Object

_PREVIEW_SIDE = 1280
_POINT_KEYS = ("keypoints", "keypoint_scores", "keypoint_visibility")


def answer_for(model: Model, pixels: np.ndarray, min_score: float | None = None, preview: bool = False) -> Answer:
    """`pixels` are [H, W, C]. Without `min_score`, all that the model keeps."""
    # As run lengths, only one object's mask is in pixels at a time.
    with recording_capped(warn=False) as capped, recording_oversize() as oversize:
        found = model.mask_rcnn.detect([pixels], masks="rle")[0]
    names = model.class_names
    every = [_object(found, row, names) for row in range(len(found["scores"]))]
    objects = [each for each in every if each.score >= (min_score or 0)]
    # Those that were cut score lower still than one that is not wanted. Among tiles, that need not hold.
    is_capped = any(capped) and (len(objects) == len(every) or tile_side(model.config) is not None)
    answer = Answer(objects=objects, width=pixels.shape[1], height=pixels.shape[0], capped=is_capped)
    if warning := depth_warning(pixels, model.config) or range_warning(pixels, model.config) or " ".join(oversize):
        answer.warning = warning
    if preview:
        answer.preview = _preview(pixels)
    return answer


def warm_up(model: Model) -> None:
    """Trace the network and run it once, on noise of the size that it is made for."""
    config = model.config
    side = tile_side(config) or config.IMAGE_MAX_DIM + -config.IMAGE_MAX_DIM % SIZE_MULTIPLE
    answer_for(model, np.random.default_rng(0).integers(0, 256, (side, side, config.IMAGE_CHANNEL_COUNT), np.uint8))


def _object(found: Mapping[str, Any], row: int, class_names: list[str]) -> Object:
    y1, x1, y2, x2 = found["rois"][row].tolist()
    class_id, score = int(found["class_ids"][row]), round(float(found["scores"][row]), 5)
    record = {"class": class_names[class_id], "class_id": class_id, "score": score, "box": (x1, y1, x2, y2)}
    record["mask"] = None if found["masks"] is None else found["masks"][row]
    record |= {key: found[key][row].astype(float).round(3).tolist() for key in _POINT_KEYS if key in found}
    if own := sorted(found.keys() - {"rois", "class_ids", "scores", "masks", *_POINT_KEYS}):
        record["outputs"] = {key: found[key][row].tolist() for key in own}
    return Object.model_validate(record)


def _preview(pixels: np.ndarray) -> str:
    """Browsers cannot show a TIFF, and differ on the EXIF tags of PNG and WebP."""
    picture, encoded = Image.fromarray(viewable(pixels)), io.BytesIO()
    picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    picture.save(encoded, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
