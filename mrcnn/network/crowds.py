"""Raising the limits on proposals and detections for an image that holds more objects than they allow.

The parts keep their fixed shapes, and run on one chunk of boxes after another, so their memory does not grow with the
number of objects. Everything here is a graph operation, so an export does the same. Boxes are normalised.
"""

import copy
import dataclasses
from typing import NamedTuple

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.ops.boxes import area, clip_boxes_graph, is_filled, overlaps_graph
from mrcnn.network.ops.coordinates import normalised_windows
from mrcnn.network.ops.detections import DetectionLayer, revised, suppress
from mrcnn.network.ops.tensors import Size, in_chunks, only_wanted, pack_slots, per_image
from mrcnn.network.rcnn import RCNN
from mrcnn.network.rpn import RPN
from mrcnn.network.structures import Features
from mrcnn.structures.image_meta import CAPPED, CROWDED

ANCHORS, PROPOSALS, SLOTS = "PRE_NMS_LIMIT", "POST_NMS_ROIS_INFERENCE", "DETECTION_MAX_INSTANCES"
# The proposals "ran short" if they miss a likely object. That is an anchor with an objectness of _OBJECT_LIKE or more
# whose refined box has an IoU below _COVERING_IOU with every proposal.
_OBJECT_LIKE, _COVERING_IOU = 0.3, 0.5
# The check takes an evenly spaced sample of such anchors, so that it compares about this many pairs of boxes at most.
_MOST_PAIRS = 2**21
# An RPN that sees an object at more than this share of all anchors has not learned yet. Higher limits would only admit
# noise, at great cost, so they are not raised.
_UNTRAINED_SHARE = 0.4
# The second search takes this many times as many anchors and proposals.
_GROWTH = 4
_DETECTIONS_IN_A_CHUNK = 96

Outputs = dict[str, tf.Tensor]


class Room(NamedTuple):
    """Which limits a search may exceed, and for which detections.

    Attributes:
        free: the names of the settings whose limits may be exceeded. The other limits are fixed.
        min_score: limits are raised only for detections with this score or more.
    """

    free: frozenset[str]
    min_score: float | tf.Tensor


def predict_within_limits(
    network: RCNN, room: Room, images: tf.Tensor, metas: tf.Tensor, anchors: tf.Tensor, frames: tf.Tensor
) -> Outputs:
    """Return the outputs of `RCNN.predict`, and two more of bool [batch].

    CROWDED says that `predict_crowded` may find more objects in the image. CAPPED says that a fixed limit was reached.
    """
    with network.fused_layers(training=False, detecting=True):
        search = _Search(network, room, network.features(images, metas, anchors, False, frames))
        detections, short = search.within_limits()
        outputs = network.with_heads(search.features, detections)
    return outputs | {CROWDED: search.can_gain(detections, short), CAPPED: search.is_capped(detections, short)}


def predict_crowded(
    network: RCNN, room: Room, images: tf.Tensor, metas: tf.Tensor, anchors: tf.Tensor, frames: tf.Tensor
) -> Outputs:
    """Return `RCNN.predict`'s outputs and CAPPED for a batch of one image, with as many slots as it needs."""
    with network.fused_layers(training=False, detecting=True):
        search = _Search(network, room, network.features(images, metas, anchors, False, frames))
        detections, short = search.beyond_limits()
        outputs = _heads_in_chunks(network, search.features, detections[0])
    return outputs | {CAPPED: search.is_capped(detections, short)}


class _Search:
    """Runs the RPN and the box stage on the features of one batch."""

    def __init__(self, network: RCNN, room: Room, features: Features) -> None:
        self.network, self.room, self.features, self.config = network, room, features, network.config
        # If a subclass overrides `RPN.predict`, its anchors' scores and its limits are unknown.
        self.scored = network.rpn.scored(features) if type(network.rpn).predict is RPN.predict else None
        self.windows = normalised_windows(features.metas, features.coordinates)
        self.object_like = max(_OBJECT_LIKE, self.config.RPN_MIN_OBJECTNESS)
        self.untrained = tf.zeros_like(features.metas[:, 0], tf.bool)
        if self.scored:
            share = tf.reduce_mean(tf.cast(self.scored[0][..., 1] >= _OBJECT_LIKE, tf.float32), 1)
            self.untrained = share > _UNTRAINED_SHARE

    def count(self, detections: tf.Tensor) -> tf.Tensor:
        """Count the `detections` [..., slots, 6] that score at least `room.min_score`."""
        wanted = (detections[..., 4] > 0) & (detections[..., 5] >= self.room.min_score)
        return tf.reduce_sum(tf.cast(wanted, tf.int32), -1)

    def can_gain(self, detections: tf.Tensor, short: tf.Tensor) -> tf.Tensor:
        """Return bool [batch]: whether higher limits may add to `detections` [batch, slots, 6].

        `short`, bool [batch], says whether each image's proposals ran short.
        """
        full = self.count(detections) >= self.config.DETECTION_MAX_INSTANCES
        more_proposals = short & bool(self.room.free & {ANCHORS, PROPOSALS})
        return ~self.untrained & (full | more_proposals if SLOTS in self.room.free else ~full & more_proposals)

    def is_capped(self, detections: tf.Tensor, short: tf.Tensor) -> tf.Tensor:
        """Return bool [batch]: whether a limit that cannot be raised was reached."""
        full = detections[:, self.config.DETECTION_MAX_INSTANCES - 1, 4] > 0
        by_slots = full & (self.untrained | (SLOTS not in self.room.free))
        return by_slots | (short & ~self.untrained & bool({ANCHORS, PROPOSALS} - self.room.free))

    def within_limits(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return detections [batch, DETECTION_MAX_INSTANCES, 6], and whether each image's proposals ran short."""
        rpn, features = self.network.rpn, self.features
        if self.scored is None:
            return self.network.box_stage.predict(features, rpn.predict(features)), self.untrained
        proposals = rpn.propose(features, *self.scored)
        detections = self.network.box_stage.predict(features, proposals)
        short = per_image(self._ran_short, [*self.scored, self.windows, proposals], tf.bool)
        # If the best proposals hold no object, the others hold none either.
        return detections, short & (self.count(detections) > 0)

    def beyond_limits(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return what `within_limits` does for a batch of one image, with as many slots as it needs.

        A second search takes _GROWTH times as many proposals. If it finds more objects and still runs short, a third
        search takes every anchor that looks like an object. A search that is not needed runs on zero proposals instead
        of being skipped, since ONNX cannot convert a convolution in a loop within a branch or another loop.
        """
        (best, short), limit = self.within_limits(), self.config.DETECTION_MAX_INSTANCES
        stage, needed = _keeping_every_box(self.network.box_stage, self.config), self.can_gain(best, short)[0]
        classify = in_chunks(
            lambda chunk: stage.predict(dataclasses.replace(self.features), chunk[None])[0],
            self.config.POST_NMS_ROIS_INFERENCE,
            4,
        )
        for is_last in (False, True):
            proposals = self._proposals(needed, tf.where(short[0], _GROWTH, 1), is_last)
            rows = classify(proposals)
            slots = tf.shape(rows)[0] + limit if SLOTS in self.room.free else limit
            found = suppress(rows, rows[:, 4] > 0, self.config, slots)
            # Detections below `min_score` get no more slots than the original limit.
            found = found[: self.count(found) + limit]
            gained = self.count(found) > self.count(best[0])
            best = _either(gained, found, best[0])[None]
            if self.scored:
                (probs, deltas), some = (x[0] for x in self.scored), tf.pad(proposals, [(0, 1), (0, 0)])
                short &= ~needed | self._ran_short(probs * tf.cast(needed, probs.dtype), deltas, self.windows[0], some)
            needed = gained & short[0] & self.can_gain(best, short)[0]
        return best, short

    def _proposals(self, needed: tf.Tensor, factor: tf.Tensor, all_likely: bool) -> tf.Tensor:
        """Return the first image's proposals [N, 4] if they are `needed`, with each free limit multiplied by `factor`.

        With `all_likely`, the free limits also admit every anchor that looks like an object.
        """
        rpn, features = self.network.rpn, self.features
        if self.scored is None:
            return rpn.predict(features)[0, : self.config.POST_NMS_ROIS_INFERENCE * tf.cast(needed, tf.int32)]
        probs, deltas = (values[0] for values in self.scored)
        likely = tf.cast((probs[:, 1] >= self.object_like) & all_likely, tf.int32)

        def limit(name: str, wanted: tf.Tensor) -> Size:
            value = getattr(self.config, name)
            return tf.maximum(min(value, 2**28) * factor, tf.reduce_sum(wanted)) if name in self.room.free else value

        limits = limit(ANCHORS, likely) * tf.cast(needed, tf.int32), limit(PROPOSALS, likely)
        found = rpn.for_inference.candidates(probs, deltas, features.anchors, features.metas[0], limits)
        kept = found.kept[: limit(PROPOSALS, tf.gather(likely, tf.gather(found.anchor_ids, found.kept)))]
        boxes = tf.gather(found.refined_anchors_clipped, kept)
        return tf.where(tf.math.is_finite(boxes), boxes, 0.0)

    def _ran_short(self, probs: tf.Tensor, deltas: tf.Tensor, window: tf.Tensor, proposals: tf.Tensor) -> tf.Tensor:
        """Return whether the RPN sees an object in one image that none of its `proposals` [N, 4] covers."""
        likely, count = probs[:, 1] >= self.object_like, tf.maximum(tf.shape(proposals)[0], 1)
        ones, room = tf.cast(likely, tf.int64), tf.cast(tf.maximum(_MOST_PAIRS // count, 1), tf.int64)
        ids, real = pack_slots(likely & tf.equal(tf.cumsum(ones) % (tf.reduce_sum(ones) // room + 1), 0))
        layer, anchors = self.network.rpn.for_inference, tf.gather(self.features.anchors, ids)
        boxes = layer.refine(anchors, tf.gather(deltas, ids), window)[1]
        inside = clip_boxes_graph(proposals, window)
        inside = only_wanted(inside[None], is_filled(inside)[None], self.features.fixed_shapes)[0]
        covered = tf.reduce_max(overlaps_graph(boxes, inside), 1) >= min(_COVERING_IOU, layer.nms_threshold)
        return tf.reduce_any(real & (area(boxes) > 0) & ~covered)


def _either(condition: tf.Tensor, rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.cond(condition, lambda: rows, lambda: others)


def _keeping_every_box(stage: BoxStage, config: Config) -> BoxStage:
    """Return a copy of `stage` that keeps every box, since suppression must wait until all chunks are done."""
    config, stage = copy.copy(config), copy.copy(stage)
    config.DETECTION_MAX_INSTANCES = max(config.POST_NMS_ROIS_INFERENCE, config.DETECTION_MAX_INSTANCES)
    config.DETECTION_NMS_THRESHOLD = 1.0
    selectors = [name for name, value in vars(stage).items() if type(value) is DetectionLayer]
    vars(stage).update(dict.fromkeys(selectors, DetectionLayer(config)), config=config)
    return stage


def _heads_in_chunks(network: RCNN, features: Features, detections: tf.Tensor) -> Outputs:
    """Run `RCNN.with_heads` on one image's `detections` [slots, 6], a chunk at a time."""

    def on_chunk(chunk: tf.Tensor) -> Outputs:
        outputs = network.with_heads(dataclasses.replace(features), chunk[None])
        return {name: values[0] for name, values in outputs.items()}

    # Most images need only the first chunk. It stays outside the loop, so that it can be quantised.
    limit, count = network.config.DETECTION_MAX_INSTANCES, tf.reduce_sum(tf.cast(detections[:, 4] > 0, tf.int32))
    first = on_chunk(tf.ensure_shape(detections[:limit], [limit, 6]))
    rest = in_chunks(on_chunk, _DETECTIONS_IN_A_CHUNK, 6)(detections[limit:count])
    outputs = {name: tf.concat([rows, rest[name]], 0)[None, : tf.maximum(count, 1)] for name, rows in first.items()}
    # A head may have revised boxes and scores, so the chunks are sorted and suppressed together.
    return revised(outputs | {"score_factors": tf.ones_like(outputs["detections"][..., 5])}, network.config)
