"""From the RPN's scores and deltas to region proposals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.boxes import apply_box_deltas_graph, clip_boxes_graph
from mrcnn.network.tensors import Float32Layer, pad_rows, per_image


class Candidates(NamedTuple):
    """One image's best anchors, best first, at each stage up to non-maximum suppression."""

    anchor_ids: tf.Tensor  # [N]
    pre_nms_anchors: tf.Tensor  # [N, 4]
    refined_anchors: tf.Tensor  # [N, 4]
    refined_anchors_clipped: tf.Tensor  # [N, 4]
    kept: tf.Tensor  # [at most proposal_count] indices into N


class ProposalLayer(Float32Layer):
    """Takes [probabilities [batch, A, 2], deltas [batch, A, 4], anchors [batch, A, 4]].

    Gives proposals [batch, proposal_count, 4], best first and padded with zeros.
    """

    def __init__(self, proposal_count: int, nms_threshold: float, config: Config | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.proposal_count = proposal_count
        self.nms_threshold = nms_threshold
        self.config = config or Config()

    def refine(self, anchors: tf.Tensor, deltas: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`anchors` moved by the RPN's `deltas`, and the same cut to the image."""
        moved = apply_box_deltas_graph(anchors, deltas * tf.constant(self.config.RPN_BBOX_STD_DEV, tf.float32))
        return moved, clip_boxes_graph(moved, [0, 0, 1, 1])

    def candidates(self, probs: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor) -> Candidates:
        # A NaN would leave the order undefined; it still shows in the losses.
        scores = tf.where(tf.math.is_nan(probs[:, 1]), 0.0, probs[:, 1])
        scores, anchor_ids = tf.math.top_k(scores, tf.minimum(self.config.PRE_NMS_LIMIT, tf.shape(scores)[0]))
        best = tf.gather(anchors, anchor_ids)
        moved, clipped = self.refine(best, tf.gather(deltas, anchor_ids))
        kept = tf.image.non_max_suppression(clipped, scores, self.proposal_count, self.nms_threshold)
        return Candidates(anchor_ids, best, moved, clipped, kept)

    def propose(self, probs: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One image's proposals [proposal_count, 4] and the anchor that each came from [proposal_count]."""
        found = self.candidates(probs, deltas, anchors)
        boxes, anchor_ids = (tf.gather(x, found.kept) for x in (found.refined_anchors_clipped, found.anchor_ids))
        # crop_and_resize refuses a box that is not finite, which would end the run instead of skipping the step.
        boxes = tf.where(tf.math.is_finite(boxes), boxes, 0.0)
        return pad_rows(boxes, self.proposal_count), pad_rows(anchor_ids, self.proposal_count)

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return per_image(self.propose, inputs, (tf.float32, tf.int32))[0]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0][0], self.proposal_count, 4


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
