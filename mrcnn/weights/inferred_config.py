"""Inferring settings from the shapes of a file's weights, to check its config or to supply a missing one."""

import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from mrcnn.config import Config, changed_parts
from mrcnn.weights.foreign.resnet_designs import RESNET_DESIGNS
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import HEAD_LAYERS, MATTERPORT_RESNETS, StoredWeights, by_layer

ANCHORS_PER_CELL = "anchors in a cell"
MASK_DOUBLINGS = "doublings in the mask head"

# This matches the heads' keys in Detectron, detectron2, maskrcnn-benchmark, MMDetection, torchvision and DETR.
_FOREIGN_HEAD = re.compile(
    r"(^|[._/])(rpn|retnet|cls_score|cls_logits|bbox_(pred|head|embed|predictor)|roi_heads?|proposal_generator"
    r"|classification_head|sem_seg_head)([._]|$)"
)
_DEPTH, _BOX_WIDTH = "TOP_DOWN_PYRAMID_SIZE", "FPN_CLASSIF_FC_LAYERS_SIZE"
_KEYPOINT_WIDTH = "KEYPOINT_HEAD_WIDTH"
# This maps part -> layer -> the setting that gives each of the kernel's last axes its size.
_KERNEL_AXES: dict[str, dict[str, tuple[str, ...]]] = {
    "NECK": {
        **{f"fpn_c{level}p{level}": (_DEPTH,) for level in (2, 3, 4, 5)},
        **{f"fpn_p{level}": (_DEPTH, _DEPTH) for level in (2, 3, 4, 5)},
    },
    "RPN_HEAD": {
        "rpn_conv_shared": (_DEPTH, "RPN_HEAD_WIDTH"),
        "rpn_class_raw": ("RPN_HEAD_WIDTH", ANCHORS_PER_CELL),
        "rpn_bbox_pred": ("RPN_HEAD_WIDTH", ANCHORS_PER_CELL),
    },
    "BOX_STAGE": {
        "mrcnn_class_conv1": ("POOL_SIZE", "POOL_SIZE", _DEPTH, _BOX_WIDTH),
        "mrcnn_class_conv2": (_BOX_WIDTH, _BOX_WIDTH),
        "mrcnn_class_logits": (_BOX_WIDTH, "NUM_CLASSES"),
        "mrcnn_bbox_fc": (_BOX_WIDTH, "NUM_CLASSES"),
    },
    "MASK_HEAD": {
        "mrcnn_mask_conv1": (_DEPTH, "MASK_HEAD_WIDTH"),
        **dict.fromkeys((f"mrcnn_mask_{x}" for x in ("conv2", "conv3", "conv4", "deconv")), ("MASK_HEAD_WIDTH",) * 2),
        "mrcnn_mask": ("MASK_HEAD_WIDTH", "NUM_CLASSES"),
    },
    "KEYPOINT_HEAD": {
        "mrcnn_keypoint_conv1": (_DEPTH, _KEYPOINT_WIDTH),
        "mrcnn_keypoint": ("NUM_KEYPOINTS", _KEYPOINT_WIDTH),
    },
}
# These layers have this many outputs for each anchor or class.
_OUTPUTS_EACH = {"rpn_class_raw": 2, "rpn_bbox_pred": 4, "mrcnn_bbox_fc": 4}
_FIRST_LAYERS = {
    **dict.fromkeys(MATTERPORT_RESNETS, "conv1"),
    **dict.fromkeys(RESNET_DESIGNS, "res1_stem"),
    "tiny": "res1_conv1",
}
# These settings change the detections, and leave no trace in the shapes.
_ASSUMED = (
    *("RPN_ANCHOR_SCALES", "RPN_ANCHOR_RATIOS", "RPN_ANCHOR_STRIDE", "IMAGE_RESIZE_MODE", "IMAGE_MIN_DIM"),
    *("IMAGE_MAX_DIM", "MEAN_PIXEL", "RPN_BBOX_STD_DEV", "BBOX_STD_DEV", "MASK_POOL_SIZE"),
)
_BACKGROUND = re.compile(r"[\W_]*(bg|back_?ground|)[\W_]*", re.IGNORECASE)


def _kernel_shapes(stored: StoredWeights) -> dict[str, tuple[int, ...]]:
    layers = (item for group in stored.groups.values() for item in by_layer(group).items())
    return {layer: arrays["kernel"].shape for layer, arrays in layers if "kernel" in arrays}


def sizes_in(stored: StoredWeights, backbone: object, own_parts: Collection[str] = ()) -> dict[str, int]:
    """Return the sizes that the file's layers reveal, keyed by setting, ANCHORS_PER_CELL or MASK_DOUBLINGS.

    `own_parts` names the settings that replace a built-in part. The layers of those parts are ignored.

    Raises:
        ValueError: Two layers disagree, or one has a shape that no setting gives.
    """
    shapes = _kernel_shapes(stored)
    axes = {layer: names for part, x in _KERNEL_AXES.items() if part not in own_parts for layer, names in x.items()}
    if isinstance(backbone, str) and backbone in _FIRST_LAYERS:
        axes[_FIRST_LAYERS[backbone]] = ("IMAGE_CHANNEL_COUNT", "")
    sizes: dict[str, int] = {}
    told_by: dict[str, str] = {}
    for layer in filter(shapes.__contains__, axes):
        shape, names, each = shapes[layer], axes[layer], _OUTPUTS_EACH.get(layer, 1)
        if len(shape) < len(names) or 0 in shape or shape[-1] % each:
            raise _not_this_design(stored, f"the kernel of {layer} has the shape {shape}, which no setting gives")
        for name, size in zip(names, (*shape[-len(names) : -1], shape[-1] // each), strict=True):
            if not name or (name == _DEPTH and "NECK" in own_parts):
                continue
            if sizes.setdefault(name, size) != size:
                raise _not_this_design(stored, f"{name} is {sizes[name]} in {told_by[name]} and {size} in {layer}")
            told_by.setdefault(name, layer)
    for name, part, pattern in [
        (MASK_DOUBLINGS, "MASK_HEAD", r"mrcnn_mask_deconv\d?"),
        ("KEYPOINT_HEAD_DEPTH", "KEYPOINT_HEAD", r"mrcnn_keypoint_conv\d+"),
    ]:
        if part not in own_parts and (count := sum(bool(re.fullmatch(pattern, layer)) for layer in shapes)):
            sizes[name] = count
    return sizes


def _not_this_design(stored: StoredWeights, cause: str) -> ValueError:
    return ValueError(
        f"The weights in {stored.source} do not make one Mask R-CNN: {cause}. To use the layers that fit, build "
        "MaskRCNN(mode, config, model_dir) and call load_weights with exclude=[...]."
    )


def infer_settings(stored: StoredWeights, given: Mapping[str, Any]) -> dict[str, Any]:
    """Infer the settings of a whole detector whose file has no config. `given` holds those that the caller knows.

    Raises:
        ValueError: Layers are missing or contradict each other, or a setting that cannot be guessed is not given.
    """
    shapes = _kernel_shapes(stored)
    if not any(re.fullmatch(HEAD_LAYERS, layer) for layer in shapes):
        content = "holds a backbone alone; expected a whole detector"
        if heads := [key for key in stored.dropped if _FOREIGN_HEAD.search(key)]:
            content = (
                f"is a detector with heads ({abbreviate(heads, 3)}), but only its backbone can be read. Whole "
                "detectors are read from torchvision's Mask R-CNN and Keypoint R-CNN, and from matterport's code"
            )
        raise ValueError(
            f"{stored.source} {content}. To train a detector from the backbone, pass the file to `mrcnn train` as "
            "--weights, or build MaskRCNN('training', config, model_dir) and call load_weights."
        )
    has_masks = any(layer in shapes for layer in _KERNEL_AXES["MASK_HEAD"])
    parts = ["NECK", "RPN_HEAD", "BOX_STAGE", "MASK_HEAD"] if has_masks else ["NECK", "RPN_HEAD", "BOX_STAGE"]
    own_parts = changed_parts(given)
    needed = [layer for part in parts if part not in own_parts for layer in _KERNEL_AXES[part]]
    if missing := [layer for layer in needed if layer not in shapes]:
        raise _not_this_design(stored, f"it lacks {', '.join(missing)}")
    if stored.backbone is None and "BACKBONE" not in given:
        raise ValueError(
            f"{stored.source} stores no config, and its backbone is not one of the known ResNets. Pass the name or "
            "the function that it was trained with: from_checkpoint(path, BACKBONE=...)."
        )
    sizes = sizes_in(stored, given.get("BACKBONE", stored.backbone), own_parts)
    anchors, doublings = sizes.pop(ANCHORS_PER_CELL, None), sizes.pop(MASK_DOUBLINGS, None)
    ratios = given.get("RPN_ANCHOR_RATIOS", Config.RPN_ANCHOR_RATIOS)
    if anchors not in (None, np.size(ratios)):
        raise ValueError(
            f"{stored.source} has {anchors} anchors in a cell, and RPN_ANCHOR_RATIOS is {ratios!r}. The file does not "
            f"tell their shapes, so pass the {anchors} that it was trained with as RPN_ANCHOR_RATIOS."
        )
    settings: dict[str, Any] = {"BACKBONE": stored.backbone, **sizes, "USE_MASKS": has_masks}
    pool_size = given.get("MASK_POOL_SIZE", Config.MASK_POOL_SIZE)
    if doublings or "MASK_POOL_SIZE" in given:
        settings["MASK_SHAPE"] = [pool_size * 2 ** (doublings or 1)] * 2
    return {name: value for name, value in settings.items() if name not in given}


def describe_inference(source: str, read: Collection[str], given: Collection[str], config: Config) -> str:
    """Tell the user which settings were read from the shapes, and which are only assumed."""

    def listed(names: Iterable[str]) -> str:
        return ", ".join(f"{name}={np.asarray(getattr(config, name)).tolist()!r}" for name in names) or "nothing"

    assumed = [*_ASSUMED, "KEYPOINT_POOL_SIZE"] if config.NUM_KEYPOINTS else _ASSUMED
    return (
        f"{source} stores no config.\n  Read from its weights: {listed(read)}\n"
        f"  Assumed: {listed(name for name in assumed if name not in given)}\n"
        "  If it was trained with other values, pass them as settings, or the detections will be poor."
    )


def with_background(class_names: Iterable[str], count: int, source: str) -> list[str]:
    """Return `count` names, the background first. `class_names` may begin with the background or leave it out."""
    names = list(class_names) if isinstance(class_names, Iterable) and not isinstance(class_names, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f'class_names is {reprlib.repr(class_names)}. Pass a list of names, such as ["cat", "dog"].')
    # The background is recognised by its name, so that one name too many or too few cannot shift all the others.
    names = list(map(str, names if names and _BACKGROUND.fullmatch(names[0]) else ["BG", *names]))
    if len(names) != count:
        raise ValueError(
            f"class_names has {len(names) - 1} names beside the background, and {source} has {count - 1} classes. "
            'Give one for each, in the order of their ids. The background may come first, as "BG" or "background".'
        )
    return names
