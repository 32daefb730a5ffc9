"""matterport's Keras graph, with its inputs, outputs and layer names, wired from an RCNN's own layers.

Training and detection do not run it. It is there for scripts that look inside `keras_model`. It does all of
matterport's work, so tests also compare the network with it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.matterport import graph_functions as functions
from mrcnn.network.assembly import has_own_parts
from mrcnn.network.heads.box import BoxStage
from mrcnn.network.heads.keypoint import KeypointHead
from mrcnn.network.heads.mask import MaskHead
from mrcnn.network.ops.boxes import overlaps_graph
from mrcnn.network.ops.proposals import ProposalLayer
from mrcnn.network.ops.tensors import Float32Layer, parse_image_meta_graph, per_image
from mrcnn.network.parts import Part
from mrcnn.network.rcnn import RCNN
from mrcnn.network.variables import LayerGroup
from mrcnn.structures.anchors import normalised_anchors

Tensors = list[tf.Tensor]


class AnchorsLayer(Float32Layer):
    """Gives the normalised anchors [batch, A, 4] for images [batch, H, W, C]."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config

    def call(self, images: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(images)
        anchors = tf.numpy_function(lambda size: normalised_anchors(self.config, size), [shape[1:]], tf.float32)
        return tf.tile(tf.reshape(anchors, [1, -1, 4]), [shape[0], 1, 1])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0], None, 4


class LossLayer(Float32Layer):
    """One of the `*_graph` losses as a layer with a scalar output."""

    def __init__(self, function: Callable[..., tf.Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.function = function

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return self.function(*inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[()]:
        return ()


def _function_layer(function: Callable[..., tf.Tensor], name: str) -> keras.layers.Layer:
    return keras.layers.Lambda(function, dtype="float32", name=name)


def _predicts_as(part: Part, built_in: type[Part]) -> bool:
    return getattr(type(part), "predict", None) is getattr(built_in, "predict", None)


def _keypoint_loss(head: KeypointHead, name: str, *tensors: tf.Tensor) -> tf.Tensor:
    rois, class_ids, *maps, gt_class_ids, gt_boxes, gt_points, images = tensors

    def of_objects(own_rois: tf.Tensor, ids: tf.Tensor, boxes: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, tf.argmax(tf.where(ids > 0, overlaps_graph(own_rois, boxes), 0.0), 1))

    objects = [per_image(of_objects, [rois, gt_class_ids, gt_boxes, x], tf.float32) for x in (gt_boxes, gt_points)]
    return head.losses_of(maps, rois, class_ids > 0, objects, tf.shape(images)[1:3])[name].mean()


class _Wiring:
    def __init__(self, network: RCNN) -> None:
        self.network, self.config, self.image = network, network.config, network.pyramid.image
        self.metas = keras.Input((self.config.IMAGE_META_SIZE,), name="input_image_meta")
        self.mask_head, self.keypoint_head = (
            next((head for head in network.heads if _predicts_as(head, kind)), None)
            for kind in (MaskHead, KeypointHead)
        )
        by_level = [network.rpn.model(x) for x in network.pyramid.levels[: len(self.config.RPN_ANCHOR_SCALES)]]
        self.rpn_outputs = [
            keras.layers.Concatenate(1, dtype="float32", name=name)(list(parts))
            for name, *parts in zip(("rpn_class_logits", "rpn_class", "rpn_bbox"), *by_level, strict=True)
        ]

    def _propose(self, layer: ProposalLayer, anchors: tf.Tensor) -> tf.Tensor:
        return layer([*self.rpn_outputs[1:], anchors, *([self.metas] if layer.selector.reads_metas else [])])

    def _crops(self, rois: tf.Tensor, side: int, name: str) -> tf.Tensor:
        align = functions.PyramidROIAlign((side, side), conventions=self.config.CONVENTIONS, name=f"roi_align_{name}")
        return align([rois, self.metas, *self.network.pyramid.levels[:4]])

    def _boxes(self, rois: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return self.network.box_stage.head(self._crops(rois, self.config.POOL_SIZE, "classifier"))

    def _masks(self, rois: tf.Tensor) -> Tensors:
        if not isinstance(head := self.mask_head, MaskHead):
            return []
        return [head.output(head.hidden(self._crops(rois, self.config.MASK_POOL_SIZE, "mask")))]

    def _heatmaps(self, rois: tf.Tensor) -> Tensors:
        if not isinstance(head := self.keypoint_head, KeypointHead):
            return []
        return head.maps(self._crops(rois, self.config.KEYPOINT_POOL_SIZE, "keypoint"))

    def inference(self) -> tuple[Tensors, Tensors]:
        inputs = [self.image, self.metas, keras.Input((None, 4), name="input_anchors")]
        rois = self._propose(self.network.rpn.for_inference, inputs[2])
        if not _predicts_as(self.network.box_stage, BoxStage):
            return inputs, [rois, *self.rpn_outputs[1:]]
        _, probs, deltas = self._boxes(rois)
        detections = self.network.box_stage.select([rois, probs, deltas, self.metas])
        boxes = _function_layer(lambda rows: rows[..., :4], "detection_boxes")(detections)
        masks, heatmaps = self._masks(boxes), self._heatmaps(boxes)
        return inputs, [detections, probs, deltas, *masks, rois, *self.rpn_outputs[1:], *heatmaps]

    def training(self) -> tuple[Tensors, Tensors]:
        config, image, coordinates = self.config, self.image, self.network.pyramid.coordinates
        mask_size = config.MINI_MASK_SHAPE if config.USE_MINI_MASK else (None, None)
        inputs = [
            image,
            self.metas,
            anchor_labels := keras.Input((None, 1), dtype="int32", name="input_rpn_match"),
            anchor_targets := keras.Input((None, 4), name="input_rpn_bbox"),
            gt_class_ids := keras.Input((None,), dtype="int32", name="input_gt_class_ids"),
            gt_boxes := keras.Input((None, 4), name="input_gt_boxes"),
            gt_masks := keras.Input((*mask_size, None), dtype="bool", name="input_gt_masks"),
        ]
        if self.keypoint_head:
            inputs.append(gt_points := keras.Input((None, config.NUM_KEYPOINTS, 3), name="input_gt_keypoints"))

        def normalised(boxes: tf.Tensor, name: str) -> tf.Tensor:
            return _function_layer(lambda x: coordinates.normalise(x[0], tf.shape(x[1])[1:3]), name)([boxes, image])

        anchors = AnchorsLayer(config, name="anchors")(image)
        candidates = proposals = self._propose(self.network.rpn.for_training, anchors)
        if not config.USE_RPN_ROIS:
            inputs.append(keras.Input((config.POST_NMS_ROIS_TRAINING, 4), dtype="int32", name="input_roi"))
            candidates = normalised(inputs[-1], "normalised_rois")
        gt_boxes = normalised(gt_boxes, "normalised_gt_boxes")
        rois, class_ids, target_deltas, target_masks = functions.DetectionTargetLayer(config, name="proposal_targets")(
            [candidates, gt_class_ids, gt_boxes, gt_masks]
        )
        logits, _, deltas = box_outputs = self._boxes(rois)
        masks = self._masks(rois)
        active = _function_layer(lambda x: parse_image_meta_graph(x)["active_class_ids"], "active_classes")(self.metas)
        terms: list[tuple[Callable[..., tf.Tensor], Tensors]] = [
            (functions.rpn_class_loss_graph, [anchor_labels, self.rpn_outputs[0]]),
            (partial(functions.rpn_bbox_loss_graph, config), [anchor_targets, anchor_labels, self.rpn_outputs[2]]),
            (functions.mrcnn_class_loss_graph, [class_ids, logits, active]),
            (functions.mrcnn_bbox_loss_graph, [target_deltas, class_ids, deltas]),
            *((functions.mrcnn_mask_loss_graph, [target_masks, class_ids, each]) for each in masks),
        ]
        if isinstance(head := self.keypoint_head, KeypointHead):
            tensors = [rois, class_ids, *self._heatmaps(rois), gt_class_ids, gt_boxes, gt_points, image]
            terms += [(partial(_keypoint_loss, head, name), tensors) for name in head.loss_names]
        means = [LossLayer(loss, name=name)(x) for name, (loss, x) in zip(self.network.loss_names, terms, strict=True)]
        output_rois = keras.layers.Activation("linear", dtype="float32", name="output_rois")(rois)
        return inputs, [*self.rpn_outputs, *box_outputs, *masks, proposals, output_rois, *means]


def wire(network: RCNN, mode: str) -> tuple[Tensors, Tensors]:
    """Return the inputs and outputs of matterport's model for `mode`.

    matterport has no graph for a user's own parts. With such parts, both modes get the inference graph as far as the
    built-in parts go, and one layer that holds all other layers, so that Keras knows their weights.
    """
    wiring = _Wiring(network)
    if not has_own_parts(network):
        return wiring.training() if mode == "training" else wiring.inference()
    inputs, outputs = wiring.inference()
    # This layer makes every input and every level part of the graph, however early the graph ends.
    outputs[0] = _function_layer(lambda x: x[0], "first_output")([outputs[0], *inputs, *network.pyramid.levels])
    wired = {id(layer) for layer in keras.Model(inputs, outputs).layers}
    others = [x for part in network.all_parts for x in part.held_layers() if x.weights and id(x) not in wired]
    return inputs, [LayerGroup(others, dtype="float32", name="own_layers")(outputs[0]), *outputs[1:]]
