"""A box stage for short runs on few images: it learns from more boxes, and looks at each proposal twice."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.layers.roi import RoiConv, RoiDense
from mrcnn.network.ops.boxes import BoxCoder, clip_boxes_graph, enlarged, generalised_iou, is_filled, overlaps_graph
from mrcnn.network.ops.detections import DetectionLayer
from mrcnn.network.ops.losses import Loss, is_labelled
from mrcnn.network.ops.sampling import POSITIVE_IOU, is_on_a_crowd, jittered_boxes, positive_slots
from mrcnn.network.ops.tensors import parse_image_meta_graph, shape_of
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
        logits, deltas = self.outputs(features, sample.rois)

        rois, class_ids, _, instance_ids = (field[:, :slots] for field in sample)
        refined, filled = self.coder.decode(sample.rois, deltas), is_filled(sample.rois)
        iou, giou = generalised_iou(refined[:, :slots], tf.gather(truth.boxes, instance_ids, batch_dims=1))
        losses = {
            "mrcnn_class_loss": self._scoring_loss(features, sample.class_ids, logits, iou, filled),
            "mrcnn_bbox_loss": Loss.over(_BOX_LOSS_SCALE * (1 - giou), class_ids > 0),
        }
        refined = tf.stop_gradient(clip_boxes_graph(refined, _WHOLE))
        if self.config.TRAIN_ON_REFINED_ROIS:
            second = self._second_pass_losses(features, refined, filled, truth)
            losses = {name: Loss(*map(tf.add, loss, second[name])) for name, loss in losses.items()}
        # The other heads learn from boxes as good as those that they will be given.
        rois = tf.where(tf.expand_dims(iou > POSITIVE_IOU, 2), refined[:, :slots], rois)
        rois, class_ids, instance_ids = (field[:, : self.head_rois] for field in (rois, class_ids, instance_ids))
        return Rois.from_slots(tf.stop_gradient(rois), class_ids, instance_ids, features.fixed_shapes), losses

    def _second_pass_losses(
        self, features: Features, boxes: tf.Tensor, filled: tf.Tensor, truth: Truth
    ) -> dict[str, Loss]:
        """Return the losses of the refined `boxes` [batch, N, 4] that are `filled`, each matched to an object anew.

        Detection scores such boxes, and they differ from proposals: the first pass fits even a false box to a shape.
        """
        overlaps, is_object = overlaps_graph(boxes, truth.boxes), tf.expand_dims(truth.class_ids > 0, 1)
        with_objects = tf.where(is_object, overlaps, 0.0)
        positive, instance_ids = filled & (tf.reduce_max(with_objects, 2) >= _SECOND_IOU), tf.argmax(with_objects, 2)
        class_ids = tf.gather(tf.cast(truth.class_ids, tf.int64), instance_ids, batch_dims=1)
        counted = positive | (filled & ~is_on_a_crowd(overlaps, truth.class_ids))
        logits, deltas = self.outputs(features, boxes)
        objects = tf.gather(truth.boxes, instance_ids, batch_dims=1)
        iou, giou = generalised_iou(self.coder.decode(boxes, deltas), objects)
        class_ids *= tf.cast(positive, tf.int64)
        return {
            "mrcnn_class_loss": self._scoring_loss(features, class_ids, logits, iou, counted),
            "mrcnn_bbox_loss": Loss.over(_BOX_LOSS_SCALE * (1 - giou), positive),
        }

    def _scoring_loss(
        self, features: Features, class_ids: tf.Tensor, logits: tf.Tensor, iou: tf.Tensor, filled: tf.Tensor
    ) -> Loss:
        """Return cross-entropy with soft labels that follow `iou`, which covers at least the positives' slots."""
        (lowest, highest), log_probs = _SCORED_IOUS, tf.nn.log_softmax(logits)
        labels = tf.clip_by_value((tf.stop_gradient(iou) - lowest) / (highest - lowest), 0, 1)
        labels = tf.pad(labels, [(0, 0), (0, logits.shape[1] - iou.shape[1])])
        terms = labels * tf.gather(log_probs, class_ids, batch_dims=2) + (1 - labels) * log_probs[..., 0]
        active = parse_image_meta_graph(features.metas)["active_class_ids"]
        return Loss.over(-terms, filled & is_labelled(logits, active))

    def predict(self, features: Features, proposals: tf.Tensor) -> tf.Tensor:
        # Padding has no size, and so stays where it is.
        boxes = clip_boxes_graph(self.coder.decode(proposals, self.outputs(features, proposals)[1]), _WHOLE)
        logits, deltas = self.outputs(features, boxes)
        by_class = tf.tile(tf.expand_dims(deltas, 2), [1, 1, self.config.NUM_CLASSES, 1])
        return self.select([boxes, tf.nn.softmax(logits), by_class, features.metas])
