"""A box stage for short runs on few images: it learns from more boxes, and looks at each proposal twice."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.layers.roi import RoiConv, RoiDense
from mrcnn.network.ops.boxes import BoxCoder, clip_boxes_graph, enlarged, generalised_iou, is_filled, overlaps_graph
from mrcnn.network.ops.detections import DetectionLayer
from mrcnn.network.ops.losses import Loss, is_labelled
from mrcnn.network.ops.sampling import POSITIVE_IOU, best_objects, is_on_a_crowd, jittered_boxes, positive_slots
from mrcnn.network.ops.tensors import only_wanted, parse_image_meta_graph, shape_of
from mrcnn.network.parts import Part, register_part, roi_count
from mrcnn.network.rpn import numbered
from mrcnn.network.structures import Features, Proposals, Rois, Truth

# A crop is this many times as large as its box, so that the head sees an edge that lies outside the box.
_CONTEXT = 1.3
_FILTERS = 64
# The target probability of a box's class rises from 0 at the first IoU to 1 at the second. The background gets the
# rest.
_SCORED_IOUS = (0.3, 0.9)
# This brings 1 - GIoU to the size of the usual loss on deltas, so that LOSS_WEIGHTS suit both.
_BOX_LOSS_SCALE = 2.0
# A refined box trains as a positive from this IoU with an object. Its soft label keeps a poor fit's score low.
_SECOND_IOU = 0.4
_WHOLE = (0, 0, 1, 1)


@register_part("two_pass_box")
class TwoPassBoxStage(BoxStage):
    """Two convolutions and a dense layer. All classes share the regressor, and a score tells how well a box fits.

    Args:
        head_rois: the largest number of an image's positive ROIs that the later heads learn from.
    """

    by_class: Sequence[str] = ("mrcnn_class_logits",)
    deviations = {"mrcnn_class_logits": 0.01, "mrcnn_box_deltas": 0.001}
    gains = {r"mrcnn_box_hidden\d": 1.3}

    def __init__(self, config: Config, head_rois: int = 16) -> None:
        Part.__init__(self, config)
        self.head_rois = roi_count("BOX_STAGE", "head_rois", head_rois)
        self.hidden = [RoiConv(_FILTERS, 3, "relu", name=f"mrcnn_box_hidden{number}") for number in (1, 2)]
        self.hidden.append(RoiDense(config.FPN_CLASSIF_FC_LAYERS_SIZE, "relu", name="mrcnn_box_hidden3"))
        self.classify = keras.layers.Dense(config.NUM_CLASSES, dtype="float32", name="mrcnn_class_logits")
        self.regress = keras.layers.Dense(4, dtype="float32", name="mrcnn_box_deltas")
        self.coder = BoxCoder.of(config, config.BBOX_STD_DEV)
        self.select = DetectionLayer(config, name="mrcnn_detection")

    def outputs(self, features: Features, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return logits [batch, N, classes] and deltas [batch, N, 4] for `boxes` [batch, N, 4]."""
        crops = features.crop_slots(enlarged(boxes, _CONTEXT), self.config.POOL_SIZE)
        crops = tf.reshape(crops, [-1, *crops.shape[2:]])
        for layer in self.hidden:
            crops = layer(crops)
        rows = tf.reshape(crops, [*shape_of(boxes)[:2], crops.shape[-1]])
        return self.classify(rows), self.regress(rows)

    def losses(self, features: Features, proposals: Proposals, truth: Truth) -> tuple[Rois, dict[str, Loss]]:
        slots = positive_slots(self.config)
        # Until the RPN has learned, few of its proposals cover an object.
        extra = jittered_boxes(truth.class_ids, truth.boxes, truth.batch["seeds"], slots)
        extra_ids = numbered(extra, shape_of(features.anchors)[0] + proposals.boxes.shape[1])
        proposals = Proposals(tf.concat([proposals.boxes, extra], 1), tf.concat([proposals.ids, extra_ids], 1))
        sample = self.sample(features, proposals, truth)
        filled, refined = is_filled(sample.rois), tf.stop_gradient(self._first_pass(features, sample.rois)[1])
        fields = sample.rois, sample.class_ids, sample.instance_ids, filled
        if self.config.TRAIN_ON_REFINED_ROIS:
            # Detection scores refined boxes, which differ from proposals: the first pass fits even a false box to a
            # shape.
            again = refined, *_matched_anew(refined, filled, truth)
            fields = tuple(tf.concat(pair, 1) for pair in zip(fields, again, strict=True))
        boxes, class_ids, instance_ids, counted = fields

        logits, deltas = self.outputs(features, boxes)
        objects = tf.gather(truth.boxes, instance_ids, batch_dims=1)
        iou, giou = generalised_iou(self.coder.decode(boxes, deltas), objects)
        losses = {
            "mrcnn_class_loss": self._scoring_loss(features, class_ids, logits, iou, counted),
            "mrcnn_bbox_loss": Loss.over(_BOX_LOSS_SCALE * (1 - giou), class_ids > 0),
        }
        # The other heads learn from boxes as good as those that they will be given.
        first = (x[:, : min(slots, self.head_rois)] for x in (boxes, refined, iou, class_ids, instance_ids))
        boxes, refined, iou, class_ids, instance_ids = first
        boxes = tf.stop_gradient(tf.where(tf.expand_dims(iou > POSITIVE_IOU, 2), refined, boxes))
        return Rois.from_slots(boxes, class_ids, instance_ids, features.fixed_shapes), losses

    def _first_pass(self, features: Features, boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the logits of `boxes` [batch, N, 4], and the refined boxes. Padding has no size, and so stays put."""
        logits, deltas = self.outputs(features, boxes)
        return logits, clip_boxes_graph(self.coder.decode(boxes, deltas), _WHOLE)

    def _scoring_loss(
        self, features: Features, class_ids: tf.Tensor, logits: tf.Tensor, iou: tf.Tensor, counted: tf.Tensor
    ) -> Loss:
        """Return cross-entropy with soft labels that follow `iou` [batch, N]."""
        (lowest, highest), classes = _SCORED_IOUS, self.config.NUM_CLASSES
        shares = tf.clip_by_value((tf.stop_gradient(iou) - lowest) / (highest - lowest), 0, 1)
        background = np.eye(1, classes, dtype=np.float32)
        labels = background + (tf.one_hot(class_ids, classes) - background) * tf.expand_dims(shares, 2)
        entropy = -tf.reduce_sum(labels * tf.nn.log_softmax(logits), 2)
        active = parse_image_meta_graph(features.metas)["active_class_ids"]
        return Loss.over(entropy, counted & is_labelled(logits, active))

    def predict(self, features: Features, proposals: tf.Tensor) -> tf.Tensor:
        logits, boxes = self._first_pass(features, self._without_padding(features, proposals))
        if lowest := self.config.SECOND_PASS_MIN_SCORE:
            is_likely = 1 - tf.nn.softmax(logits)[..., 0] >= lowest
            boxes = only_wanted(boxes, is_likely & is_filled(boxes), features.fixed_shapes)
        logits, deltas = self.outputs(features, boxes)
        by_class = tf.tile(tf.expand_dims(deltas, 2), [1, 1, self.config.NUM_CLASSES, 1])
        return self.select([boxes, tf.nn.softmax(logits), by_class, features.metas])


def _matched_anew(boxes: tf.Tensor, filled: tf.Tensor, truth: Truth) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the class id and the object of each of `boxes` [batch, N, 4], and whether it counts in the class loss."""
    overlaps = overlaps_graph(boxes, truth.boxes)
    best_ious, instance_ids = best_objects(overlaps, truth.class_ids)
    positive = best_ious >= _SECOND_IOU
    class_ids = tf.gather(tf.cast(truth.class_ids, tf.int64), instance_ids, batch_dims=1)
    counted = filled & (positive | ~is_on_a_crowd(overlaps, truth.class_ids))
    return tf.where(positive, class_ids, np.int64(0)), instance_ids, counted
