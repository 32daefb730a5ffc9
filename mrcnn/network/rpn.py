"""The region proposal network: an object score and box deltas for each anchor, and the boxes that follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.fast import fusion
from mrcnn.network.fast.sparse_rpn import rpn_at_anchors, rpn_everywhere
from mrcnn.network.layers.convolution import Conv2D
from mrcnn.network.ops.losses import Loss, rpn_bbox_loss, rpn_class_loss
from mrcnn.network.ops.proposals import ProposalLayer
from mrcnn.network.ops.tensors import Float32Layer, Size, shape_of
from mrcnn.network.parts import Part, layer_count, register_part
from mrcnn.network.structures import Features, Proposals, Truth

_AtAnchors = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class _RowPerAnchor(Float32Layer):
    """Reshapes [batch, H, W, anchors * columns] to [batch, H * W * anchors, columns]."""

    def __init__(self, columns: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = columns

    def call(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.reshape(grid, [tf.shape(grid)[0], -1, self.columns])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0], None, self.columns

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": self.columns}


def rpn_graph(feature_map: Any, anchors_per_location: int, anchor_stride: int, width: int = 512) -> list[Any]:
    """Return one level's logits [batch, A, (background, object)], their softmax, and deltas [batch, A, 4]."""
    shared = Conv2D(width, 3, anchor_stride, "same", activation="relu", map_stride=4, name="rpn_conv_shared")
    hidden = shared(feature_map)
    logits = _RowPerAnchor(2)(keras.layers.Conv2D(2 * anchors_per_location, 1, name="rpn_class_raw")(hidden))
    deltas = _RowPerAnchor(4)(keras.layers.Conv2D(4 * anchors_per_location, 1, name="rpn_bbox_pred")(hidden))
    return [logits, keras.layers.Activation("softmax", dtype="float32", name="rpn_class_xxx")(logits), deltas]


def build_rpn_model(anchor_stride: int, anchors_per_location: int, depth: int, width: int = 512) -> Any:
    """Return `rpn_graph` as a model, so that all pyramid levels share its weights."""
    level = keras.Input((None, None, depth), name="input_rpn_feature_map")
    return keras.Model(level, rpn_graph(level, anchors_per_location, anchor_stride, width), name="rpn_model")


def numbered(boxes: tf.Tensor, first: Size) -> tf.Tensor:
    """Return ids [batch, N], counting from `first`, for boxes [batch, N, 4] that come from no anchor."""
    # Cast first, or a GPU would send the stacked int32 values back to the host.
    return tf.stack([tf.cast(first + tf.range(shape_of(boxes)[1]), tf.int64)] * boxes.shape[0])


@register_part("rpn")
class RPN(Part):
    """The region proposal network. To change its layers, subclass it and override `head`.

    Args:
        convolutions: the number of 3x3 convolutions before the outputs. The last has RPN_HEAD_WIDTH filters, and the
            others have the pyramid's depth.
    """

    loss_names: Sequence[str] = ("rpn_class_loss", "rpn_bbox_loss")
    deviations = {"rpn_class_raw|rpn_bbox_pred": 0.01}
    gains = {"rpn_conv_shared": 1.0, r"rpn_conv\d": 2**0.5}

    def __init__(self, config: Config, convolutions: int = 1) -> None:
        super().__init__(config)
        self.convolutions = layer_count("RPN_HEAD", "convolutions", convolutions, least=1)
        level = keras.Input((None, None, config.TOP_DOWN_PYRAMID_SIZE), name="input_rpn_feature_map")
        self.model = keras.Model(level, self.head(level), name="rpn_model")
        self.for_training, self.for_inference = (
            ProposalLayer(count, config.RPN_NMS_THRESHOLD, config, name="ROI")
            for count in (config.POST_NMS_ROIS_TRAINING, config.POST_NMS_ROIS_INFERENCE)
        )
        # Training does not clip proposals to the window, since augmentation can move the picture into the padding.
        self.for_training.detects = False

    def held_layers(self) -> list[keras.layers.Layer]:
        return [layer for layer in super().held_layers() if not isinstance(layer, ProposalLayer)]

    def head(self, level: tf.Tensor) -> list[tf.Tensor]:
        """Apply Keras layers to one symbolic level, and return what `rpn_graph` does. All levels share them."""
        config, depth = self.config, level.shape[-1]
        for number in range(1, self.convolutions):
            level = Conv2D(depth, 3, padding="same", activation="relu", map_stride=4, name=f"rpn_conv{number}")(level)
        return rpn_graph(level, len(config.RPN_ANCHOR_RATIOS), config.RPN_ANCHOR_STRIDE, config.RPN_HEAD_WIDTH)

    def predict(self, features: Features) -> tf.Tensor:
        """Return proposals [batch, POST_NMS_ROIS_INFERENCE, 4], best first and padded with zeros."""
        return self.propose(features, *self.scored(features))

    def scored(self, features: Features) -> tuple[tf.Tensor, tf.Tensor]:
        """Return all anchors' probabilities [batch, A, (background, object)] and deltas [batch, A, 4], to detect."""
        if type(self).head is RPN.head and fusion.cpu_detection():
            probs, deltas, _ = rpn_everywhere(self.model, features.maps[: len(self.config.RPN_ANCHOR_SCALES)])
        else:
            (_, probs, deltas), _ = self._dense(features)
        return probs, deltas

    def propose(self, features: Features, probs: tf.Tensor, deltas: tf.Tensor) -> tf.Tensor:
        anchors = tf.broadcast_to(features.anchors, [tf.shape(probs)[0], tf.shape(features.anchors)[0], 4])
        return self.for_inference([probs, deltas, anchors, features.metas])

    def losses(self, features: Features, truth: Truth) -> tuple[Proposals, dict[str, Loss]]:
        (probs, deltas, sizes), at_anchors = self._for_losses(features)
        labels, selector, anchors = truth.batch["anchor_labels"], self.for_training.selector, features.anchors
        logits, labelled_deltas = at_anchors(truth.batch["anchor_ids"])
        losses = {
            "rpn_class_loss": rpn_class_loss(labels, logits),
            "rpn_bbox_loss": rpn_bbox_loss(labels, truth.batch["anchor_deltas"], labelled_deltas),
        }
        if not self.config.USE_RPN_ROIS:
            boxes = features.coordinates.normalise(truth.batch["rois"], features.size)
            return Proposals(boxes, numbered(boxes, shape_of(anchors)[0])), losses

        def with_gradient(boxes: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
            from_anchor = ids < tf.cast(shape_of(anchors)[0], tf.int64)
            ids *= tf.cast(from_anchor, tf.int64)
            again = selector.refine(tf.gather(anchors, ids), at_anchors(ids)[1])[1]
            return boxes + tf.where(tf.expand_dims(from_anchor, 2), again - tf.stop_gradient(again), 0.0)

        boxes, ids = selector.for_batch(tf.stop_gradient(probs[..., 1]), tf.stop_gradient(deltas), anchors, sizes)
        return Proposals(boxes, ids, with_gradient) if selector.passes_gradient else Proposals(boxes, ids), losses

    def _dense(self, features: Features) -> tuple[list[tf.Tensor], list[Size]]:
        """Return the head's outputs for all anchors, and how many anchors each level has."""
        maps = features.maps[: len(self.config.RPN_ANCHOR_SCALES)]
        by_level = [self.model(level, training=features.training) for level in maps]
        return [tf.concat(x, 1) for x in zip(*by_level, strict=True)], [shape_of(x[0])[1] for x in by_level]

    def _for_losses(self, features: Features) -> tuple[tuple[tf.Tensor, tf.Tensor, list[Size]], _AtAnchors]:
        """Return (all anchors' probabilities, their deltas, each level's anchor count), and a function.

        The function takes anchor ids, and returns those anchors' logits and deltas with gradients.
        """
        # Only the built-in layers have the sparse form. Any others are differentiated densely.
        sparse = type(self).head is RPN.head
        if sparse and features.fixed_shapes:
            everywhere = rpn_everywhere(self.model, features.maps[: len(self.config.RPN_ANCHOR_SCALES)])
        else:
            (logits, probs, deltas), sizes = self._dense(features)
            everywhere = probs, deltas, sizes
        if sparse:
            return everywhere, functools.partial(rpn_at_anchors, self.model, features.table)
        return everywhere, lambda ids: (tf.gather(logits, ids, batch_dims=1), tf.gather(deltas, ids, batch_dims=1))
