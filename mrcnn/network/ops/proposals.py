"""From the RPN's scores and deltas to region proposals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.fast import fusion
from mrcnn.network.ops.boxes import BoxCoder, area, clip_boxes_graph
from mrcnn.network.ops.coordinates import coordinates_for, normalised_windows
from mrcnn.network.ops.tensors import (
    Float32Layer,
    Size,
    pad_rows,
    parse_image_meta_graph,
    per_image,
    shape_of,
)

_WHOLE = (0, 0, 1, 1)
# This many anchors are kept whatever their objectness, since an RPN that has learned little is sure of nothing.
_FEWEST_ANCHORS = 128


class Candidates(NamedTuple):
    """One image's best anchors at each step up to suppression, sorted by score overall or within each level."""

    anchor_ids: tf.Tensor  # [N]
    pre_nms_anchors: tf.Tensor  # [N, 4]
    refined_anchors: tf.Tensor  # [N, 4]
    refined_anchors_clipped: tf.Tensor  # [N, 4]
    kept: tf.Tensor  # [at most proposal_count] indices into N


def _without_nan(scores: tf.Tensor) -> tf.Tensor:
    """Replace NaN scores by 0, since a NaN would leave the order undefined. The losses still show the NaN."""
    return tf.where(tf.math.is_nan(scores), 0.0, scores)


def _best(scores: tf.Tensor, count: Size) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.math.top_k(scores, tf.minimum(count, tf.shape(scores)[-1]))


class Selector:
    """Chooses proposals as matterport does: it suppresses among the `pre_nms_limit` best anchors, and keeps `count`."""

    reads_metas, passes_gradient = False, True

    def __init__(self, config: Config, pre_nms_limit: Size, count: Size, threshold: float) -> None:
        self.config, self.pre_nms_limit, self.count, self.threshold = config, pre_nms_limit, count, threshold

    def _likeliest(self, scores: tf.Tensor, detects: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the best `scores` [A] and their ids. One that RPN_MIN_OBJECTNESS rules out is -1, or is left out."""
        lowest, limit = self.config.RPN_MIN_OBJECTNESS if detects else 0, self.pre_nms_limit
        if not lowest:
            return _best(scores, limit)
        if fusion.target() != "gpu":  # A GPU would wait for the host to learn the count.
            likely = tf.reduce_sum(tf.cast(scores >= lowest, tf.int32))
            return _best(scores, tf.minimum(limit, tf.maximum(likely, _FEWEST_ANCHORS)))
        scores, ids = _best(scores, limit)
        return tf.where((scores >= lowest) | (tf.range(tf.size(scores)) < _FEWEST_ANCHORS), scores, -1.0), ids

    def refine(self, anchors: tf.Tensor, deltas: tf.Tensor, window: Any = _WHOLE) -> tuple[tf.Tensor, tf.Tensor]:
        """Return `anchors` moved by the RPN's `deltas`, before and after clipping to `window`."""
        moved = BoxCoder.of(self.config, self.config.RPN_BBOX_STD_DEV).decode(anchors, deltas)
        return moved, clip_boxes_graph(moved, window)

    def candidates(
        self, scores: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, meta: tf.Tensor | None, detects: bool
    ) -> Candidates:
        """Choose, refine and suppress the anchors of one image."""
        scores, anchor_ids = self._likeliest(scores, detects)
        best = tf.gather(anchors, anchor_ids)
        moved, clipped = self.refine(best, tf.gather(deltas, anchor_ids))
        kept = tf.image.non_max_suppression(clipped, scores, self.count, self.threshold, -0.5)
        return Candidates(anchor_ids, best, moved, clipped, kept)

    def for_batch(
        self, scores: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, level_sizes: Sequence[Size]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return proposals [batch, count, 4] and their int64 indices into `anchors` [A, 4], in fixed shapes.

        `level_sizes` counts the anchors of each level. On a GPU only the suppression waits for the host.
        """
        scores, best_ids, first = _without_nan(scores), [], 0
        for part in self._groups(scores, level_sizes):
            # Each image is sorted separately, since a GPU gives each row of a batched sort only one of its
            # multiprocessors.
            ids = [tf.cast(_best(row, self.pre_nms_limit)[1], tf.int64) for row in tf.split(part, part.shape[0])]
            best_ids.append(tf.concat(ids, 0) + tf.cast(first, tf.int64))
            first = first + shape_of(part)[1]
        anchor_ids = tf.concat(best_ids, 1)
        boxes = self.refine(tf.gather(anchors, anchor_ids), tf.gather(deltas, anchor_ids, batch_dims=1))[1]
        scores = tf.gather(scores, anchor_ids, batch_dims=1)
        kept, real = self._survivors(boxes, scores, [shape_of(ids)[1] for ids in best_ids])
        boxes, anchor_ids = (tf.gather(x, kept, batch_dims=1) for x in (boxes, anchor_ids))
        boxes = tf.where(tf.math.is_finite(boxes) & tf.expand_dims(real, 2), boxes, 0.0)
        return boxes, tf.where(real, anchor_ids, np.int64(0))

    def _groups(self, values: tf.Tensor, sizes: Sequence[Size]) -> list[tf.Tensor]:
        """Split `values` [batch, N, ...] into the groups within which anchors compete."""
        return [values]

    def _survivors(self, boxes: tf.Tensor, scores: tf.Tensor, sizes: Sequence[Size]) -> tuple[tf.Tensor, tf.Tensor]:
        return self._suppress(boxes, scores, float("-inf"))

    def _suppress(self, boxes: tf.Tensor, scores: tf.Tensor, lowest_score: float) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the indices [batch, count] of the boxes that are kept, and a mask that is False on padding."""
        places, flags = [], []
        for own_boxes, own_scores in zip(tf.unstack(boxes), tf.unstack(scores), strict=True):
            kept, count = tf.raw_ops.NonMaxSuppressionV4(
                boxes=own_boxes,
                scores=own_scores,
                max_output_size=self.count,
                iou_threshold=self.threshold,
                score_threshold=lowest_score,
                pad_to_max_output_size=True,
            )
            # Broadcasting adds the batch axis. Grappler would move a stack of one image ahead of the cast, and an int32
            # op runs on the host.
            flags.append(tf.range(self.count, dtype=tf.int64)[None] < tf.cast(count, tf.int64))
            places.append(tf.where(flags[-1], tf.cast(kept, tf.int64), np.int64(0)))
        return tf.concat(places, 0), tf.concat(flags, 0)


class PerLevelSelector(Selector):
    """Chooses proposals as torchvision does: it limits and suppresses each level, and drops empty boxes."""

    reads_metas, passes_gradient = True, False

    @tf.autograph.experimental.do_not_convert
    def candidates(
        self, scores: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, meta: tf.Tensor | None, detects: bool
    ) -> Candidates:
        if meta is None:
            raise ValueError("With the convention proposals_per_level, ProposalLayer needs the metas as a 4th input.")
        config, levels = self.config, []
        window = normalised_windows(meta[None], coordinates_for(conventions_of(config)))[0] if detects else _WHOLE
        size = tf.cast(parse_image_meta_graph(meta[None])["image_shape"][0, :2], tf.int32)
        first_anchor = first_candidate = tf.constant(0)
        for stride in config.BACKBONE_STRIDES[: len(config.RPN_ANCHOR_SCALES)]:
            step = int(stride * config.RPN_ANCHOR_STRIDE)
            count = tf.reduce_prod((size + step - 1) // step) * len(config.RPN_ANCHOR_RATIOS)
            own_scores, ids = self._likeliest(scores[first_anchor : first_anchor + count], detects)
            best = tf.gather(anchors, ids := ids + first_anchor)
            moved, clipped = self.refine(best, tf.stop_gradient(tf.gather(deltas, ids)), window)
            own_scores = tf.where(area(clipped) > 0, own_scores, -1.0)
            kept = tf.image.non_max_suppression(clipped, own_scores, self.count, self.threshold, -0.5)
            levels.append(Candidates(ids, best, moved, clipped, kept + first_candidate))
            first_anchor, first_candidate = first_anchor + count, first_candidate + tf.shape(ids)[0]
        found = Candidates(*(tf.concat(parts, 0) for parts in zip(*levels, strict=True)))
        order = _best(tf.gather(scores, tf.gather(found.anchor_ids, found.kept)), self.count)[1]
        return found._replace(kept=tf.gather(found.kept, order))

    def _groups(self, values: tf.Tensor, sizes: Sequence[Size]) -> list[tf.Tensor]:
        return tf.split(values, tf.stack(sizes), 1, len(sizes))

    def _survivors(self, boxes: tf.Tensor, scores: tf.Tensor, sizes: Sequence[Size]) -> tuple[tf.Tensor, tf.Tensor]:
        by_level = (self._groups(x, sizes) for x in (boxes, tf.where(area(boxes) > 0, scores, -1.0)))
        places, flags = [], []
        for level, parts in enumerate(zip(*by_level, strict=True)):
            kept, real = self._suppress(parts[0], parts[1], -0.5)
            places.append(kept + tf.cast(sum(sizes[:level]), tf.int64))
            flags.append(real)
        kept = tf.concat(places, 1)
        scores = tf.where(tf.concat(flags, 1), tf.gather(scores, kept, batch_dims=1), -1.0)
        scores, order = tf.math.top_k(scores, self.count)
        return tf.gather(kept, order, batch_dims=1), scores >= 0


class ProposalLayer(Float32Layer):
    """Turns the RPN's outputs into proposals [batch, proposal_count, 4], best first and padded with zeros.

    It takes [probabilities [batch, A, 2], deltas [batch, A, 4], anchors [batch, A, 4]]. With the convention
    `proposals_per_level`, the image metas are a fourth input.
    """

    def __init__(self, proposal_count: int, nms_threshold: float, config: Config | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.proposal_count, self.nms_threshold, self.config = proposal_count, nms_threshold, config or Config()
        self.detects = True

    @property
    def selector(self) -> Selector:
        return self._selector(self.config.PRE_NMS_LIMIT, self.proposal_count)

    def _selector(self, pre_nms_limit: Size, count: Size) -> Selector:
        kind = PerLevelSelector if conventions_of(self.config).proposals_per_level else Selector
        return kind(self.config, pre_nms_limit, count, self.nms_threshold)

    def refine(self, anchors: tf.Tensor, deltas: tf.Tensor, window: Any = _WHOLE) -> tuple[tf.Tensor, tf.Tensor]:
        return self.selector.refine(anchors, deltas, window)

    def candidates(
        self, probs: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, meta: Any = None, limits: Sequence[Size] = ()
    ) -> Candidates:
        """Return one image's Candidates. `limits`, if given, replace PRE_NMS_LIMIT and `proposal_count`."""
        selector = self._selector(*limits) if limits else self.selector
        return selector.candidates(_without_nan(probs[:, 1]), deltas, anchors, meta, self.detects)

    def propose(
        self, probs: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, meta: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return one image's proposals [proposal_count, 4] and the anchor that each came from [proposal_count]."""
        found = self.candidates(probs, deltas, anchors, meta)
        boxes, anchor_ids = (tf.gather(x, found.kept) for x in (found.refined_anchors_clipped, found.anchor_ids))
        # crop_and_resize refuses a box that is not finite, which would end the run instead of skipping the step.
        boxes = tf.where(tf.math.is_finite(boxes), boxes, 0.0)
        return pad_rows(boxes, self.proposal_count), pad_rows(anchor_ids, self.proposal_count)

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return per_image(self.propose, inputs, (tf.float32, tf.int32))[0]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0][0], self.proposal_count, 4
