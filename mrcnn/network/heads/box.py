"""The box stage: it samples proposals, classifies them, and refines their boxes."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.layers.roi import Block, RoiConv, RoiDense
from mrcnn.network.ops.boxes import BoxCoder, is_filled
from mrcnn.network.ops.detections import DetectionLayer
from mrcnn.network.ops.losses import Loss, bbox_loss, class_loss
from mrcnn.network.ops.sampling import Sample, object_boxes, positive_slots, sample_rois
from mrcnn.network.ops.tensors import only_wanted, parse_image_meta_graph, shape_of
from mrcnn.network.parts import Part, layer_count, register_part
from mrcnn.network.rpn import numbered
from mrcnn.network.structures import Features, Proposals, Rois, Truth


class BoxHead(Part):
    """Optional 3x3 convolutions, fully connected layers, and then a classifier and a box regressor.

    The layers' names start with `prefix`.
    """

    def __init__(self, config: Config, prefix: str = "mrcnn", convolutions: int = 0, dense_layers: int = 2) -> None:
        super().__init__(config)
        classes, width = config.NUM_CLASSES, config.FPN_CLASSIF_FC_LAYERS_SIZE
        layers = [
            *(RoiConv(config.TOP_DOWN_PYRAMID_SIZE, 3, name=f"{prefix}_box_conv{n + 1}") for n in range(convolutions)),
            *(RoiDense(width, name=f"{prefix}_class_conv{n + 1}") for n in range(dense_layers)),
        ]
        self.blocks = [Block(config, layer) for layer in layers]
        self.squeeze = keras.layers.Reshape((-1, width), name=f"{prefix}_pool_squeeze".removeprefix("mrcnn_"))
        self.classify = keras.layers.Dense(classes, dtype="float32", name=f"{prefix}_class_logits")
        self.softmax = keras.layers.Activation("softmax", dtype="float32", name=f"{prefix}_class")
        self.refine = keras.layers.Dense(4 * classes, dtype="float32", name=f"{prefix}_bbox_fc")
        self.split = keras.layers.Reshape((-1, classes, 4), dtype="float32", name=f"{prefix}_bbox")

    def __call__(self, crops: tf.Tensor, training: bool | None = None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Classify and refine `crops` [batch, N, side, side, depth].

        Returns logits [batch, N, classes], their softmax, and deltas [batch, N, classes, 4].
        """
        for block in self.blocks:
            crops = block(crops, training=training)
        hidden = self.squeeze(crops)
        logits = self.classify(hidden)
        return logits, self.softmax(logits), self.split(self.refine(hidden))


@register_part("box")
class BoxStage(Part):
    """Fast R-CNN's box stage. To replace it, subclass it and override `losses` and `predict`.

    Args:
        convolutions: the number of 3x3 convolutions, of the pyramid's depth, that each crop goes through first.
        dense_layers: the number of fully connected layers that follow, each of FPN_CLASSIF_FC_LAYERS_SIZE units.
    """

    loss_names: Sequence[str] = ("mrcnn_class_loss", "mrcnn_bbox_loss")
    by_class: Sequence[str] = ("mrcnn_class_logits", "mrcnn_bbox_fc")
    deviations = {"mrcnn_.*class_logits": 0.01, "mrcnn_.*bbox_fc": 0.001}
    gains = {r"mrcnn_.*class_conv\d": 1.0, r"mrcnn_.*box_conv\d": 2**0.5}

    def __init__(self, config: Config, convolutions: int = 0, dense_layers: int = 2) -> None:
        super().__init__(config)
        self.head = BoxHead(
            config,
            convolutions=layer_count("BOX_STAGE", "convolutions", convolutions, least=0),
            dense_layers=layer_count("BOX_STAGE", "dense_layers", dense_layers, least=1),
        )
        self.select = DetectionLayer(config, name="mrcnn_detection")

    def losses(self, features: Features, proposals: Proposals, truth: Truth) -> tuple[Rois, dict[str, Loss]]:
        """Return the ROIs that the other heads learn from, and this stage's losses."""
        config, slots = self.config, positive_slots(self.config)
        sample = self.sample(features, proposals, truth)
        logits, _, deltas = self.head(features.crop_slots(sample.rois, config.POOL_SIZE), features.training)
        rois, class_ids, proposal_ids, instance_ids = (field[:, :slots] for field in sample)
        objects, coder = tf.gather(truth.boxes, instance_ids, batch_dims=1), BoxCoder.of(config, config.BBOX_STD_DEV)
        targets = coder.encode(proposals.with_gradient(rois, proposal_ids), objects, class_ids > 0)
        return Rois.from_slots(rois, class_ids, instance_ids, features.fixed_shapes), {
            "mrcnn_class_loss": self.class_loss(features, sample.class_ids, logits),
            "mrcnn_bbox_loss": bbox_loss(class_ids, targets, deltas[:, :slots]),
        }

    def predict(self, features: Features, proposals: tf.Tensor) -> tf.Tensor:
        """Turn proposals [batch, N, 4] into [batch, DETECTION_MAX_INSTANCES, (y1, x1, y2, x2, class id, score)]."""
        proposals = self._without_padding(features, proposals)
        _, probs, deltas = self.head(features.crop_slots(proposals, self.config.POOL_SIZE), False)
        return self.select([proposals, probs, deltas, features.metas])

    def _without_padding(self, features: Features, proposals: tf.Tensor) -> tf.Tensor:
        if not self.config.RPN_MIN_OBJECTNESS:  # There is then too little padding to be worth a change of shape.
            return proposals
        return only_wanted(proposals, is_filled(proposals), features.fixed_shapes)

    def sample(self, features: Features, proposals: Proposals, truth: Truth) -> Sample:
        """Sample TRAIN_ROIS_PER_IMAGE proposals of each image. `proposal_ids` holds values of `proposals.ids`."""
        boxes, ids = proposals.boxes, proposals.ids
        if self.config.USE_GT_ROIS:
            ids = tf.concat([ids, numbered(truth.boxes, shape_of(features.anchors)[0] + boxes.shape[1])], 1)
            boxes = tf.concat([boxes, object_boxes(truth.class_ids, truth.boxes)], 1)
        # Priorities are drawn by anchor and not by rank, since rounding can swap two ranks when the number of devices
        # changes.
        count = shape_of(features.anchors)[0] + shape_of(boxes)[1]
        priorities = tf.stack([tf.random.stateless_uniform([count], seed) for seed in tf.unstack(truth.batch["seeds"])])
        sample = sample_rois(boxes, tf.gather(priorities, ids, batch_dims=1), truth.class_ids, truth.boxes, self.config)
        return sample._replace(proposal_ids=tf.gather(ids, sample.proposal_ids, batch_dims=1))

    def class_loss(self, features: Features, class_ids: tf.Tensor, logits: tf.Tensor) -> Loss:
        """Return the cross-entropy of slots [batch, N], except those predicted as a class that the source lacks."""
        return class_loss(class_ids, logits, parse_image_meta_graph(features.metas)["active_class_ids"])
