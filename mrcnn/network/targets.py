"""Training targets for the box and mask heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.boxes import box_refinement_graph, cell_centres, is_filled, off_the_border, overlaps_graph
from mrcnn.network.tensors import Float32Layer, pad_rows, per_image

POSITIVE_IOU = 0.5
CROWD_IOU = 0.001


class Sample(NamedTuple):
    """One image's TRAIN_ROIS_PER_IMAGE slots: positives, then negatives, then zeros."""

    rois: tf.Tensor  # [slots, 4]
    class_ids: tf.Tensor  # [slots], 0 unless positive
    proposal_ids: tf.Tensor  # [slots], the proposal in each slot
    instance_ids: tf.Tensor  # [slots], the object that a positive covers


SAMPLE_DTYPES = Sample(tf.float32, tf.int32, tf.int32, tf.int32)


def positive_slots(config: Config) -> int:
    return int(config.TRAIN_ROIS_PER_IMAGE * config.ROI_POSITIVE_RATIO)


def object_boxes(gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor) -> tf.Tensor:
    """The boxes [..., G, 4] that USE_GT_ROIS adds to the proposals: zeros in place of crowds and padding."""
    return tf.where(gt_class_ids[..., None] > 0, gt_boxes, 0.0)


def sample_rois(
    proposals: tf.Tensor, priorities: tf.Tensor, gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor, config: Config
) -> Sample:
    """Choose among one image's `proposals` [N, 4], in the order of their random `priorities` [N].

    `gt_class_ids` [G] is 0 on padding and negative on crowds, which are neither object nor background.
    """
    order = tf.math.top_k(priorities, tf.shape(priorities)[0]).indices
    shuffled = tf.gather(proposals, order)
    overlaps = overlaps_graph(shuffled, gt_boxes)
    with_objects = tf.where(gt_class_ids > 0, overlaps, 0.0)
    is_positive = tf.reduce_max(with_objects, 1) >= POSITIVE_IOU
    on_crowd = tf.reduce_max(tf.where(gt_class_ids < 0, overlaps, 0.0), 1) >= CROWD_IOU

    slots = config.TRAIN_ROIS_PER_IMAGE
    positives = tf.where(is_positive)[: positive_slots(config), 0]
    found = tf.size(positives)
    # Negatives keep the ratio, so few positives leave slots unfilled; an image without objects fills them all.
    filled = tf.cast(1.0 / config.ROI_POSITIVE_RATIO * tf.cast(found, tf.float32), tf.int32)
    filled = tf.where(tf.reduce_any(gt_class_ids > 0), tf.minimum(filled, slots), slots)
    negatives = tf.where(~is_positive & ~on_crowd & is_filled(shuffled))[: filled - found, 0]

    chosen = tf.concat([positives, negatives], 0)
    instance_ids = tf.gather(tf.argmax(with_objects, 1, tf.int32), positives)
    parts = tf.gather(shuffled, chosen), tf.gather(gt_class_ids, instance_ids), tf.gather(order, chosen), instance_ids
    return Sample(*(pad_rows(part, slots) for part in parts))


def box_targets(rois: tf.Tensor, gt_boxes: tf.Tensor, positive: tf.Tensor, config: Config) -> tf.Tensor:
    """The scaled deltas [..., 4] from each ROI to its object; zero where bool `positive` [...] is False."""
    # Swap the other boxes out first: a NaN that is masked afterwards still reaches the gradient.
    rois, gt_boxes = (tf.where(positive[..., None], boxes, [0.0, 0.0, 1.0, 1.0]) for boxes in (rois, gt_boxes))
    return box_refinement_graph(rois, gt_boxes) / tf.constant(config.BBOX_STD_DEV, tf.float32)


def mask_targets(
    rois: tf.Tensor, instance_ids: tf.Tensor, gt_boxes: tf.Tensor, gt_masks: tf.Tensor, config: Config
) -> tf.Tensor:
    """Zeros and ones [N, *MASK_SHAPE]: the mask of object `instance_ids[i]` inside `rois[i]`.

    `gt_boxes` is [G, 4] and `gt_masks` [G, height, width], which span the image, or the box if they are mini masks.
    """
    if config.USE_MINI_MASK:
        boxes = tf.gather(gt_boxes, instance_ids)
        corner = tf.tile(boxes[:, :2], [1, 2])
        rois = tf.math.divide_no_nan(rois - corner, tf.tile(boxes[:, 2:], [1, 2]) - corner)
    masks = tf.cast(gt_masks, tf.float32)[..., None]
    if conventions_of(config).continuous_boxes:
        # With a blank rim, the masks' edges lie half a pixel inside the corners that crop_and_resize goes by.
        size, masks = (
            tf.tile(tf.cast(tf.shape(masks)[1:3], tf.float32), [2]),
            tf.pad(masks, [(0, 0), *[(1, 1)] * 2, (0, 0)]),
        )
        rois = (cell_centres(rois, config.MASK_SHAPE) * size + 0.5) / (size + 1)
    crops = tf.image.crop_and_resize(masks, off_the_border(rois), instance_ids, config.MASK_SHAPE)
    return tf.stop_gradient(tf.round(crops[..., 0]))


def detection_targets_graph(
    proposals: tf.Tensor, gt_class_ids: tf.Tensor, gt_boxes: tf.Tensor, gt_masks: tf.Tensor, config: Config
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """One image's ROIs [slots, 4], class ids [slots], deltas [slots, 4] and masks [slots, *MASK_SHAPE].

    `gt_masks` is [height, width, G]. The other arguments are `sample_rois`'s.
    """
    if config.USE_GT_ROIS:
        proposals = tf.concat([proposals, object_boxes(gt_class_ids, gt_boxes)], 0)
    priorities = tf.random.uniform(tf.shape(proposals)[:1])
    sample = sample_rois(proposals, priorities, tf.cast(gt_class_ids, tf.int32), gt_boxes, config)
    positive = sample.class_ids > 0
    deltas = box_targets(sample.rois, tf.gather(gt_boxes, sample.instance_ids), positive, config)
    masks = mask_targets(sample.rois, sample.instance_ids, gt_boxes, tf.transpose(gt_masks, [2, 0, 1]), config)
    return sample.rois, sample.class_ids, deltas, tf.where(positive[:, None, None], masks, 0.0)


class DetectionTargetLayer(Float32Layer):
    """`detection_targets_graph` for a batch. Takes [proposals, gt_class_ids, gt_boxes, gt_masks]."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config

    def call(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        dtypes = (tf.float32, tf.int32, tf.float32, tf.float32)
        return list(per_image(lambda *image: detection_targets_graph(*image, self.config), inputs, dtypes))  # type: ignore[call-arg]

    def compute_output_shape(self, input_shape: Any) -> list[tuple[int | None, ...]]:
        slots = (input_shape[0][0], self.config.TRAIN_ROIS_PER_IMAGE)
        return [(*slots, 4), slots, (*slots, 4), (*slots, *self.config.MASK_SHAPE)]
