"""Looking inside a model: intermediate tensors, and array statistics."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.matterport.keras_model import KerasModel
from mrcnn.network.ops.proposals import ProposalLayer
from mrcnn.network.ops.tensors import Float32Layer, per_image

# Each key is a tensor's name in matterport's TensorFlow 1 graph, and its value is that field of Candidates.
_PROPOSAL_STAGES = {
    "ROI/pre_nms_anchors:0": "pre_nms_anchors",
    "ROI/refined_anchors:0": "refined_anchors",
    "ROI/refined_anchors_clipped:0": "refined_anchors_clipped",
    "ROI/rpn_non_max_suppression:0": "kept",
    "ROI/rpn_non_max_suppression/NonMaxSuppressionV2:0": "kept",
    "ROI/rpn_non_max_suppression/NonMaxSuppressionV3:0": "kept",
}


class ProposalStage(Float32Layer):
    """Gives one field of a ProposalLayer's Candidates from that layer's inputs, for inspection.

    Boxes come as [batch, N, 4]; "kept" is the first image's, without a batch axis.
    """

    def __init__(self, proposals: ProposalLayer, field: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.candidates = proposals.candidates
        self.field = field

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        if self.field == "kept":
            return self.candidates(*(tensor[0] for tensor in inputs)).kept
        return per_image(lambda *image: getattr(self.candidates(*image), self.field), inputs, tf.float32)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (None,) if self.field == "kept" else (input_shape[0][0], None, 4)


def log(text: str, array: Any = None) -> None:
    """Print `text`, followed by the shape, range and type of `array` if there is one."""
    if array is not None:
        array = np.asarray(array)
        low, high = (f"{float(value):10.5f}" for value in (array.min(), array.max())) if array.size else [" " * 10] * 2
        text = f"{text:25}shape: {array.shape!s:20}  min: {low}  max: {high}  {array.dtype}"
    print(text)


def find_ancestor(model: KerasModel, tensor: Any, name: str | re.Pattern[str]) -> Any:
    """Return the tensor called `name` among those that `tensor` is computed from, or None."""
    pattern = re.compile(name) if isinstance(name, str) else name
    layers = keras.Model(model.inputs, [tensor, *model.inputs]).layers
    proposals = next((layer for layer in layers if isinstance(layer, ProposalLayer)), None)
    for known, field in _PROPOSAL_STAGES.items():
        if pattern.fullmatch(known) and proposals is not None:
            return ProposalStage(proposals, field)(proposals.input)
    return next((x.output for x in layers if pattern.fullmatch(x.name) or pattern.fullmatch(f"{x.name}:0")), None)


def evaluate_tensors(model: KerasModel, tensors: Sequence[Any], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the values of symbolic `tensors` of `model` for `inputs`."""
    probe = keras.Model(model.inputs, [*tensors, *model.inputs])
    values = probe([np.asarray(array, np.float32) for array in inputs], training=False)
    return [np.asarray(value) for value in values[: len(tensors)]]
