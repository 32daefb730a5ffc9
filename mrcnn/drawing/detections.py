"""Drawing Detections with all that they hold."""

from typing import Any, Protocol

import numpy as np

from mrcnn.drawing import sheets
from mrcnn.drawing.colors import class_color
from mrcnn.drawing.fonts import render_text
from mrcnn.drawing.images import viewable
from mrcnn.drawing.inputs import class_name
from mrcnn.drawing.overlay import draw_instances, line_and_text_size
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.structures.patches import Patches

# If a model has no learned visibility, points with a lower score are not drawn, since they are often hidden ones.
_LEAST_KEYPOINT_SCORE = 0.3
_UNTRACKED = (0.6, 0.6, 0.6)
_FEWEST_IN_A_CROWD = 10


class Drawable(Protocol):
    """The parts of `mrcnn.Detections` that are drawn."""

    image: np.ndarray
    outputs: dict[str, np.ndarray]
    class_names: list[str]
    keypoint_layout: KeypointLayout | None
    track_ids: np.ndarray | None

    @property
    def patches(self) -> Patches | None: ...


def draw_detections(found: Drawable) -> np.ndarray:
    """Return uint8 [H, W, 3], the image with the detections drawn on it.

    In a crowd each object has a colour of its own and no caption. A tracked object has its track's colour and number,
    and an object that is in no track is grey.
    """
    outputs, layout = found.outputs, found.keypoint_layout
    boxes, class_ids, scores = (outputs[key] for key in ("rois", "class_ids", "scores"))
    names = [class_name(found.class_names, class_id) for class_id in class_ids]
    style: dict[str, Any] = {}
    if found.track_ids is not None:
        ids = found.track_ids.tolist()
        style["colors"] = [class_color(x) if x else _UNTRACKED for x in ids]
        style["captions"] = [f"#{x} {name}" if x else "" for x, name in zip(ids, names, strict=True)]
    if _is_crowded(np.shape(found.image), boxes, style.get("captions") or [f"{name} 0.000" for name in names]):
        style.setdefault("colors", [class_color(number) for number in range(1, len(boxes) + 1)])
        style |= {"captions": [""] * len(boxes), "show_bbox": found.patches is None}
    if "keypoints" in outputs:
        points = outputs["keypoints"]  # Points under KEYPOINT_MIN_VISIBILITY are marked as absent already.
        if "keypoint_visibility" not in outputs and "keypoint_scores" in outputs:
            points = points * (outputs["keypoint_scores"][..., None] >= _LEAST_KEYPOINT_SCORE)
        style |= {"keypoints": points, "skeleton": layout and layout.skeleton}
    return draw_instances(viewable(found.image), boxes, found.patches, class_ids, found.class_names, scores, **style)


def _is_crowded(shape: tuple[int, ...], boxes: np.ndarray, captions: list[str]) -> bool:
    """Whether there are very many objects, or many whose captions would cover over half the area of their boxes."""
    if len(boxes) < _FEWEST_IN_A_CROWD:
        return False
    if sheets.uncluttered(len(boxes)):
        return True
    text_size = line_and_text_size(shape, boxes)[1]
    covered = sum(render_text(caption, text_size).size for caption in captions if caption)
    return bool(covered > np.prod(boxes[:, 2:] - boxes[:, :2], 1, float).sum() / 2)
