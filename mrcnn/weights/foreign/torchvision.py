"""Converting a state dict of torchvision's Mask R-CNN (either version) or Keypoint R-CNN to our layers."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrcnn.config import Config
from mrcnn.conventions import TORCHVISION
from mrcnn.weights.foreign.resnet import EPSILON, convert_torch_resnet
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import StoredWeights, in_groups

_DETECTOR_KEY = "rpn.head.cls_logits.weight"
_BODY = "backbone.body."
# Only the second version has batch norm outside the ResNet.
_V2_KEY = "backbone.fpn.inner_blocks.0.1.running_var"
_YX_FROM_XY = [1, 0, 3, 2]
# These are torchvision's defaults, which a state dict does not record.
_SETTINGS = {
    "CONVENTIONS": TORCHVISION.to_stored(),
    "IMAGE_RESIZE_MODE": "fit",
    "IMAGE_MIN_DIM": 800,
    "IMAGE_MAX_DIM": 1333,
    "RPN_ANCHOR_SCALES": [32, 64, 128, 256, 512],
    "PRE_NMS_LIMIT": 1000,
    "POST_NMS_ROIS_INFERENCE": 1000,
    "DETECTION_CLASSES": "every",
    "DETECTION_MIN_CONFIDENCE": 0.05,
    "DETECTION_NMS_THRESHOLD": 0.5,
    "USE_GT_ROIS": True,
}


def is_detector(state: Mapping[str, np.ndarray]) -> bool:
    return any(key.endswith(_DETECTOR_KEY) for key in state)


class _Heads:
    """Takes torchvision's layers out of `left`, one by one, and puts ours into `converted`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], source: str, epsilon: float) -> None:
        self.left, self.source = {_current_name(key): array for key, array in arrays.items()}, source
        self.epsilon = epsilon
        self.converted: dict[str, np.ndarray] = {}

    def has(self, theirs: str) -> bool:
        return f"{theirs}.weight" in self.left

    def take(self, theirs: str, *shape: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's kernel as [..., in, out], and its bias. `shape` is PyTorch's, with None for any size."""
        return self._kernel(theirs, *shape), self._pop(f"{theirs}.bias", None)

    def _kernel(self, theirs: str, *shape: int | None) -> np.ndarray:
        kernel = self._pop(f"{theirs}.weight", *shape)
        return kernel.transpose((2, 3, 1, 0) if kernel.ndim == 4 else (1, 0))

    def _pop(self, key: str, *shape: int | None) -> np.ndarray:
        if (array := self.left.pop(key, None)) is None:
            raise self.unsupported(f"it lacks {key}")
        if array.ndim != len(shape) or any(b not in (a, None) for a, b in zip(array.shape, shape, strict=True)):
            raise self.unsupported(f"{key} is {array.shape}, not {shape}".replace("None", "any"))
        return array

    def put(self, ours: str, kernel: np.ndarray, bias: np.ndarray) -> None:
        self.converted[f"{ours}/kernel"] = np.ascontiguousarray(kernel, np.float32)
        self.converted[f"{ours}/bias"] = np.ascontiguousarray(bias, np.float32)

    def move(self, theirs: str, ours: str, *shape: int | None) -> int:
        """Convert one layer, and return its number of outputs."""
        self.put(ours, *self.take(theirs, *shape))
        return len(self.converted[f"{ours}/bias"])

    def move_block(self, theirs: str, ours: str, *shape: int | None) -> int:
        """Convert a convolution, fold in any batch norm that follows it, and return its number of outputs."""
        if not self.has(f"{theirs}.1"):
            return self.move(f"{theirs}.0", ours, *shape)
        kernel = self._kernel(f"{theirs}.0", *shape)
        gamma, beta, mean, variance = (
            self._pop(f"{theirs}.1.{role}", kernel.shape[-1]).astype(np.float64)
            for role in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / _deviation(variance, self.epsilon)
        self.put(ours, kernel * scale, beta - mean * scale)
        return len(scale)

    def count(self, pattern: str) -> int:
        """Count the remaining layers whose names match `pattern`."""
        return sum(bool(re.fullmatch(rf"{pattern}\.weight", key)) for key in self.left)

    def unsupported(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.source} is a torchvision detector that cannot be converted: {cause}. Expected the design of "
            "maskrcnn_resnet50_fpn, maskrcnn_resnet50_fpn_v2 or keypointrcnn_resnet50_fpn. "
            "`mrcnn convert --family torch` takes the backbone alone."
        )


def _deviation(variance: np.ndarray, epsilon: float) -> np.ndarray:
    return np.sqrt(np.maximum(variance + epsilon, np.finfo(np.float32).tiny))


def _current_name(key: str) -> str:
    """Update a key of the first version's files, which predate the blocks around these convolutions."""
    key = re.sub(r"(_blocks\.\d)\.(weight|bias)$", r"\1.0.\2", key)
    key = re.sub(r"rpn\.head\.conv\.(weight|bias)$", r"rpn.head.conv.0.0.\1", key)
    return re.sub(r"mask_head\.mask_fcn(\d)", lambda x: f"mask_head.{int(x[1]) - 1}.0", key)


def convert_detector(state: Mapping[str, np.ndarray], source: str, epsilon: float | None = None) -> StoredWeights:
    """Convert every key, or raise ValueError. `epsilon` is the batch norm's epsilon, if that is known."""
    prefix = next(key for key in state if key.endswith(_DETECTOR_KEY)).removesuffix(_DETECTOR_KEY)
    own = {key.removeprefix(prefix): array for key, array in state.items() if key.startswith(prefix)}
    in_heads = {key: array for key, array in own.items() if not key.startswith(_BODY)}
    counters = [key for key in in_heads if key.endswith(".num_batches_tracked")]
    if epsilon is None and _V2_KEY in own:  # torchvision changes the epsilon only in the first version.
        epsilon = EPSILON
    weights = {key: array for key, array in in_heads.items() if key not in counters}
    heads = _Heads(weights, source, EPSILON if epsilon is None else epsilon)
    settings: dict[str, Any] = {**_SETTINGS, **_convert_pyramid_and_rpn(heads)}
    settings |= _convert_box_head(heads, settings["TOP_DOWN_PYRAMID_SIZE"])
    settings |= _convert_mask_head(heads, settings["NUM_CLASSES"]) | _convert_keypoint_head(heads)
    if heads.left:
        raise heads.unsupported(f"it also has {abbreviate(list(heads.left), 4)}")

    body = convert_torch_resnet({key: array for key, array in own.items() if key.startswith(_BODY)}, source)
    _fold_epsilon(body, epsilon)
    outside = [key for key in state if not key.startswith(prefix)]
    groups = body.groups | in_groups(heads.converted)
    config = settings | {"BACKBONE": body.backbone}
    return StoredWeights(source, groups, config, None, body.backbone, body.dropped + counters + outside)


def _convert_pyramid_and_rpn(heads: _Heads) -> dict[str, Any]:
    for level in (2, 3, 4, 5):
        depth = heads.move_block(f"backbone.fpn.inner_blocks.{level - 2}", f"fpn_c{level}p{level}", None, None, 1, 1)
        heads.move_block(f"backbone.fpn.layer_blocks.{level - 2}", f"fpn_p{level}", depth, depth, 3, 3)
    convolutions = max(heads.count(r"rpn\.head\.conv\.\d\.0"), 1)
    for number in range(1, convolutions):
        heads.move_block(f"rpn.head.conv.{number - 1}", f"rpn_conv{number}", depth, depth, 3, 3)
    width = heads.move_block(f"rpn.head.conv.{convolutions - 1}", "rpn_conv_shared", None, depth, 3, 3)

    # torchvision's ratios are height / width and ours are width / height, so the three anchors are reversed.
    def as_softmax(logits: np.ndarray) -> np.ndarray:
        return np.stack([np.zeros_like(logits), logits[..., ::-1]], -1).reshape(*logits.shape[:-1], 6)

    def as_scaled_deltas(deltas: np.ndarray) -> np.ndarray:
        by_anchor = deltas.reshape(*deltas.shape[:-1], 3, 4)[..., ::-1, :]
        return (by_anchor[..., _YX_FROM_XY] / Config.RPN_BBOX_STD_DEV).reshape(deltas.shape)

    heads.put("rpn_class_raw", *map(as_softmax, heads.take("rpn.head.cls_logits", 3, width, 1, 1)))
    heads.put("rpn_bbox_pred", *map(as_scaled_deltas, heads.take("rpn.head.bbox_pred", 12, width, 1, 1)))
    part = {"RPN_HEAD": {"name": "rpn", "convolutions": convolutions}} if convolutions > 1 else {}
    return {"TOP_DOWN_PYRAMID_SIZE": depth, "RPN_HEAD_WIDTH": width, **part}


def _convert_box_head(heads: _Heads, depth: int) -> dict[str, Any]:
    side, convolutions = Config.POOL_SIZE, heads.count(r"roi_heads\.box_head\.\d\.0")
    for index in range(convolutions):
        heads.move_block(f"roi_heads.box_head.{index}", f"mrcnn_box_conv{index + 1}", depth, depth, 3, 3)
    # The second version numbers its layers, the flattening and each ReLU among them.
    numbered = [str(convolutions + 1 + 2 * index) for index in range(heads.count(r"roi_heads\.box_head\.\d+"))]
    dense = [f"roi_heads.box_head.{name}" for name in numbered or ("fc6", "fc7")]
    kernel, bias = heads.take(dense[0], None, depth * side * side)
    width = len(bias)
    heads.put("mrcnn_class_conv1", kernel.reshape(depth, side, side, width).transpose(1, 2, 0, 3), bias)
    for number, theirs in enumerate(dense[1:], 2):
        kernel, bias = heads.take(theirs, width, width)
        heads.put(f"mrcnn_class_conv{number}", kernel[None, None], bias)
    classes = heads.move("roi_heads.box_predictor.cls_score", "mrcnn_class_logits", None, width)
    order = np.arange(4 * classes).reshape(-1, 4)[:, _YX_FROM_XY].ravel()
    deltas = heads.take("roi_heads.box_predictor.bbox_pred", 4 * classes, width)
    heads.put("mrcnn_bbox_fc", *(array[..., order] for array in deltas))
    options = {"name": "box", "convolutions": convolutions, "dense_layers": len(dense)}
    part = {"BOX_STAGE": options} if (convolutions, len(dense)) != (0, 2) else {}
    return {"FPN_CLASSIF_FC_LAYERS_SIZE": width, "NUM_CLASSES": classes, **part}


def _convert_mask_head(heads: _Heads, classes: int) -> dict[str, Any]:
    if not any(key.startswith("roi_heads.mask_") for key in heads.left):
        return {"USE_MASKS": False}
    width = None
    for number in (1, 2, 3, 4):
        width = heads.move_block(f"roi_heads.mask_head.{number - 1}", f"mrcnn_mask_conv{number}", width, width, 3, 3)
    # A transposed convolution is [in, out, h, w] in PyTorch and [h, w, out, in] in Keras, so `move` fits it too.
    heads.move("roi_heads.mask_predictor.conv5_mask", "mrcnn_mask_deconv", width, width, 2, 2)
    heads.move("roi_heads.mask_predictor.mask_fcn_logits", "mrcnn_mask", classes, width, 1, 1)
    return {"MASK_HEAD_WIDTH": width}


def _convert_keypoint_head(heads: _Heads) -> dict[str, Any]:
    depth, width = 0, None
    while heads.has(theirs := f"roi_heads.keypoint_head.{2 * depth}"):
        depth += 1
        width = heads.move(theirs, f"mrcnn_keypoint_conv{depth}", width, width, 3, 3)
    if not depth:
        return {}
    count = heads.move("roi_heads.keypoint_predictor.kps_score_lowres", "mrcnn_keypoint", width, None, 4, 4)
    return {"NUM_KEYPOINTS": count, "KEYPOINT_HEAD_WIDTH": width, "KEYPOINT_HEAD_DEPTH": depth}


def _fold_epsilon(body: StoredWeights, epsilon: float | None) -> None:
    """Change each gamma, so that our layers' EPSILON gives what `epsilon` gave."""
    doubtful = 0
    for name, group in body.groups.items():
        if name.startswith("bn"):
            variance = group[f"{name}/moving_variance"].astype(np.float64)
            doubtful += int(np.sum((variance < 50 * EPSILON) & (np.abs(group[f"{name}/gamma"]) > 1e-3)))
            if epsilon is not None:
                factor = np.sqrt((variance + EPSILON) / np.maximum(variance + epsilon, np.finfo(np.float32).tiny))
                group[f"{name}/gamma"] = (group[f"{name}/gamma"] * factor).astype(np.float32)
    if epsilon is None and doubtful:
        warnings.warn(
            f"{body.source} is read with a batch-norm epsilon of {EPSILON:g}, which matters in {doubtful} channels. "
            "torchvision sets it to 0 in a model built with its COCO weights. If this was fine-tuned from such a "
            "model, convert it with `mrcnn convert --epsilon 0`.",
            stacklevel=2,
        )
