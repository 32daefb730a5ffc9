"""matterport's layers and `*_graph` functions, on top of the network's parts. Boxes are normalised."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import MATTERPORT, as_conventions, conventions_of
from mrcnn.network.heads.box import BoxHead
from mrcnn.network.heads.mask import MaskHead, mask_targets
from mrcnn.network.ops.boxes import BoxCoder, is_filled
from mrcnn.network.ops.coordinates import coordinates_for
from mrcnn.network.ops.losses import Loss, bbox_loss, class_loss, rpn_bbox_loss, rpn_class_loss
from mrcnn.network.ops.roi_align import pooler_for
from mrcnn.network.ops.sampling import object_boxes, sample_rois
from mrcnn.network.ops.tensors import Float32Layer, per_image

Tensors = Sequence[tf.Tensor]


class PyramidROIAlign(Float32Layer):
    """Takes [boxes [batch, N, 4], image metas, P2, P3, P4, P5]; gives crops [batch, N, *pool_shape, depth]."""

    def __init__(self, pool_shape: Sequence[int], *, conventions: object = MATTERPORT, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_shape, self.conventions = tuple(pool_shape), as_conventions(conventions)

    def crop(self, boxes: tf.Tensor, images: tf.Tensor, metas: tf.Tensor, levels: Tensors) -> tf.Tensor:
        """Return crops [N, *pool_shape, depth] of `boxes` [N, 4], box i lying in the batch's image `images[i]`."""
        return pooler_for(self.conventions).crop(boxes, images, metas, levels, self.pool_shape)

    def call(self, inputs: Tensors) -> tf.Tensor:
        boxes, metas, *levels = inputs
        batch, count = tf.shape(boxes)[0], tf.shape(boxes)[1]
        crops = self.crop(tf.reshape(boxes, [-1, 4]), tf.range(batch * count) // count, metas, levels)
        crops = tf.reshape(crops, [batch, count, *self.pool_shape, levels[0].shape[-1]])
        crops.set_shape(self.compute_output_shape([tensor.shape for tensor in inputs]))
        return crops

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[0][:2], *self.pool_shape, input_shape[2][-1])

    def get_config(self) -> dict[str, Any]:
        own = {"pool_shape": self.pool_shape, "conventions": dataclasses.asdict(self.conventions)}
        return {**super().get_config(), **own}


def _config(**settings: object) -> Config:
    config = Config()
    vars(config).update(settings)
    return config


def fpn_classifier_graph(
    rois: tf.Tensor,
    feature_maps: Tensors,
    image_meta: tf.Tensor,
    pool_size: int,
    num_classes: int,
    train_bn: bool | None = True,
    fc_layers_size: int = 1024,
) -> tuple[tf.Tensor, ...]:
    """Return a new box head's logits and probabilities [batch, N, classes] and deltas [batch, N, classes, 4]."""
    head = BoxHead(_config(NUM_CLASSES=num_classes, TRAIN_BN=train_bn, FPN_CLASSIF_FC_LAYERS_SIZE=fc_layers_size))
    return head(PyramidROIAlign((pool_size,) * 2, name="roi_align_classifier")([rois, image_meta, *feature_maps[:4]]))


def build_fpn_mask_graph(
    rois: tf.Tensor,
    feature_maps: Tensors,
    image_meta: tf.Tensor,
    pool_size: int,
    num_classes: int,
    train_bn: bool | None = True,
) -> tf.Tensor:
    """Return a new mask head's probabilities [batch, N, 2 * pool_size, 2 * pool_size, classes]."""
    head = MaskHead(_config(NUM_CLASSES=num_classes, TRAIN_BN=train_bn))
    crops = PyramidROIAlign((pool_size,) * 2, name="roi_align_mask")([rois, image_meta, *feature_maps[:4]])
    return head.output(head.hidden(crops))


def detection_targets_graph(
    proposals: tf.Tensor, gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor, gt_masks: tf.Tensor, config: Config
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return one image's ROIs [slots, 4], class ids [slots], deltas [slots, 4] and masks [slots, *MASK_SHAPE].

    `gt_masks` is [height, width, G]. The other arguments are `sample_rois`'s, without the batch axis.
    """
    if config.USE_GT_ROIS:
        proposals = tf.concat([proposals, object_boxes(gt_class_ids, gt_boxes)], 0)
    priorities = tf.random.uniform(tf.shape(proposals)[:1])
    batched = (tf.expand_dims(x, 0) for x in (proposals, priorities, tf.cast(gt_class_ids, tf.int32), gt_boxes))
    rois, class_ids, _, instance_ids = (field[0] for field in sample_rois(*batched, config))  # type: ignore[call-arg]
    deltas = BoxCoder.of(config, config.BBOX_STD_DEV).encode(rois, tf.gather(gt_boxes, instance_ids), class_ids > 0)
    gt_masks, coordinates = tf.transpose(gt_masks, [2, 0, 1]), coordinates_for(conventions_of(config))
    masks = mask_targets(rois, instance_ids, gt_boxes, gt_masks, config, coordinates)
    return rois, tf.cast(class_ids, tf.int32), deltas, tf.where(class_ids[:, None, None] > 0, masks, 0.0)


class DetectionTargetLayer(Float32Layer):
    """`detection_targets_graph` for a batch. Takes [proposals, gt_class_ids, gt_boxes, gt_masks]."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config

    def call(self, inputs: Tensors) -> list[tf.Tensor]:
        dtypes = (tf.float32, tf.int32, tf.float32, tf.float32)
        return list(per_image(lambda *image: detection_targets_graph(*image, self.config), inputs, dtypes))  # type: ignore[call-arg]

    def compute_output_shape(self, input_shape: Any) -> list[tuple[int | None, ...]]:
        slots = (input_shape[0][0], self.config.TRAIN_ROIS_PER_IMAGE)
        return [(*slots, 4), slots, (*slots, 4), (*slots, *self.config.MASK_SHAPE)]


# The losses take dense targets, and return the mean.


def rpn_class_loss_graph(rpn_match: tf.Tensor, rpn_class_logits: tf.Tensor) -> tf.Tensor:
    """`rpn_match` [batch, anchors, 1] is 1 on objects, -1 on background and 0 on anchors left out."""
    return rpn_class_loss(tf.convert_to_tensor(rpn_match)[..., 0], rpn_class_logits).mean()


def rpn_bbox_loss_graph(config: Config, target_bbox: tf.Tensor, rpn_match: tf.Tensor, rpn_bbox: tf.Tensor) -> tf.Tensor:
    """`target_bbox` [batch, RPN_TRAIN_ANCHORS_PER_IMAGE, 4] has a row for each positive anchor, in their order."""
    labels = tf.convert_to_tensor(rpn_match)[..., 0]
    rows = tf.nn.relu(tf.cumsum(tf.cast(labels > 0, tf.int32), 1) - 1)
    return rpn_bbox_loss(labels, tf.gather(tf.cast(target_bbox, tf.float32), rows, batch_dims=1), rpn_bbox).mean()


def mrcnn_class_loss_graph(
    target_class_ids: tf.Tensor, pred_class_logits: tf.Tensor, active_class_ids: tf.Tensor
) -> tf.Tensor:
    return class_loss(tf.cast(target_class_ids, tf.int32), pred_class_logits, active_class_ids).mean()


def mrcnn_bbox_loss_graph(target_bbox: tf.Tensor, target_class_ids: tf.Tensor, pred_bbox: tf.Tensor) -> tf.Tensor:
    return bbox_loss(tf.cast(target_class_ids, tf.int32), target_bbox, pred_bbox).mean()


def mrcnn_mask_loss_graph(target_masks: tf.Tensor, target_class_ids: tf.Tensor, pred_masks: tf.Tensor) -> tf.Tensor:
    """`pred_masks` holds probabilities [batch, N, height, width, classes]."""
    class_ids = tf.cast(target_class_ids, tf.int32)
    probs = tf.clip_by_value(tf.gather(pred_masks, class_ids, axis=4, batch_dims=2), 1e-7, 1 - 1e-7)
    errors = tf.nn.sigmoid_cross_entropy_with_logits(target_masks, tf.math.log(probs / (1 - probs)))
    return Loss.over(errors, class_ids > 0).mean()


def trim_zeros_graph(boxes: tf.Tensor, name: str = "trim_zeros") -> tuple[tf.Tensor, tf.Tensor]:
    """Return the rows of boxes [N, 4] that are not padding, and the bool [N] that marks them."""
    filled = is_filled(boxes)
    return tf.boolean_mask(boxes, filled, name=name), filled


def batch_pack_graph(x: tf.Tensor, counts: tf.Tensor, num_rows: int) -> tf.Tensor:
    """Join the first `counts[i]` items of each of the first `num_rows` rows of [batch, N, ...]."""
    return tf.boolean_mask(x[:num_rows], tf.sequence_mask(counts[:num_rows], tf.shape(x)[1]))


@tf.autograph.experimental.do_not_convert
def batch_slice(inputs: Any, graph_fn: Callable[..., Any], batch_size: int, names: Sequence[str] | None = None) -> Any:
    """Call `graph_fn` on each of `batch_size` images of `inputs`, a tensor or a list, and stack each output."""
    tensors = inputs if isinstance(inputs, list) else [inputs]
    results = [tf.nest.flatten(graph_fn(*(tensor[index] for tensor in tensors))) for index in range(batch_size)]
    stacked = [
        tf.stack(parts, name=names[position] if names else None)
        for position, parts in enumerate(zip(*results, strict=True))
    ]
    return stacked if len(stacked) > 1 else stacked[0]
