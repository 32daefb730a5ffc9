"""From an image's pixels to the answer."""

import base64
import io

import numpy as np
from PIL import Image

from mrcnn.config import SIZE_MULTIPLE
from mrcnn.detections import Detections
from mrcnn.drawing.images import viewable
from mrcnn.inference.model import Model
from mrcnn.io.markup import cell_text
from mrcnn.loader.contract import depth_warning, range_warning
from mrcnn.loader.placement import tile_side
from mrcnn.outlining.outliner import outline
from mrcnn.serving.schemas import Answer, Object
from mrcnn.structures.patches import run_lengths

_PREVIEW_SIDE = 1280
_COMMON_RATIOS = (4 / 3, 3 / 2, 16 / 9)
_POINT_KEYS = ("keypoints", "keypoint_scores", "keypoint_visibility")


def answer_for(model: Model, pixels: np.ndarray, min_score: float | None = None, preview: bool = False) -> Answer:
    """Find the objects in `pixels` [H, W, C]. Without `min_score`, the answer has all that the model keeps."""
    (found,) = model.find([pixels], paste=False)
    # Each mask becomes run lengths at once, so that only one is in pixels at a time.
    source = found.mask_source
    masks = [run_lengths(source.size, *each) for each in source.placed()] if source else [None] * len(found)
    every = [_object(found, row, mask, preview) for row, mask in enumerate(masks)]
    objects = [each for each in every if each.score >= (min_score or 0)]
    # If `min_score` drops any object, the objects beyond the limit score lower still. That does not hold across tiles.
    is_capped = found.capped and (len(objects) == len(every) or tile_side(model.config) is not None)
    answer = Answer(objects=objects, width=pixels.shape[1], height=pixels.shape[0], capped=is_capped)
    if warning := depth_warning(pixels, model.config) or range_warning(pixels, model.config) or found.size_warning:
        answer.warning = warning
    if preview:
        answer.preview = _preview(pixels)
    return answer


def warm_up(model: Model) -> None:
    """Trace the network and run it on noise of its own size. A GPU also gets the common shapes of photos."""
    config = model.config
    side = tile_side(config) or config.IMAGE_MAX_DIM + -config.IMAGE_MAX_DIM % SIZE_MULTIPLE
    noise = np.random.default_rng(0).integers(0, 256, (side, side, config.IMAGE_CHANNEL_COUNT), np.uint8)
    answer_for(model, noise)
    for ratio in _COMMON_RATIOS if model.engine.is_tuned_for_each_size and not tile_side(config) else ():
        model.find([noise[: round(side / ratio)], noise[:, : round(side / ratio)]])
    if config.OUTLINES:  # Noise holds no object, so SAM has not been loaded yet.
        outline(noise, np.array([[0, 0, side // 2, side // 2]]), exact=False, device=config.DEVICE)


def _object(found: Detections, row: int, mask: object, preview: bool) -> Object:
    (y1, x1, y2, x2), outputs = found.boxes[row].tolist(), found.outputs
    class_id, score = int(found.class_ids[row]), round(float(found.scores[row]), 5)
    record = {"class": found.class_names[class_id], "class_id": class_id, "score": score}
    record |= {"box": (x1, y1, x2, y2), "mask": mask}
    if preview:  # Rounding `score` once more would make 0.876496 into 0.8765, and that into 0.877.
        record["score_text"] = cell_text(float(found.scores[row]))
    record |= {key: outputs[key][row].astype(float).round(3).tolist() for key in _POINT_KEYS if key in outputs}
    if own := sorted(outputs.keys() - {"rois", "class_ids", "scores", *_POINT_KEYS}):
        record["outputs"] = {key: outputs[key][row].tolist() for key in own}
    return Object.model_validate(record)


def _preview(pixels: np.ndarray) -> str:
    """Return a JPEG as a data URL. Browsers cannot show a TIFF, and they differ on the EXIF tags of PNG and WebP."""
    picture, encoded = Image.fromarray(viewable(pixels)), io.BytesIO()
    picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    picture.save(encoded, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
