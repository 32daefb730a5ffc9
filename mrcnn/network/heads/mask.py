"""The mask head, its targets and its loss."""

import math
from collections.abc import Sequence

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.fast.folding import Foldable
from mrcnn.network.layers.roi import Block, RoiConv, RoiDeconv
from mrcnn.network.ops.coordinates import Coordinates
from mrcnn.network.ops.losses import Loss
from mrcnn.network.ops.tensors import shape_of
from mrcnn.network.parts import RoiHead, register_part
from mrcnn.network.structures import Features, Rois, Truth


@register_part("mask")
class MaskHead(RoiHead):
    """Four convolutions and a transposed one, which give a mask of MASK_SHAPE inside each ROI."""

    loss_names: Sequence[str] = ("mrcnn_mask_loss",)
    by_class: Sequence[str] = ("mrcnn_mask",)
    deviations = {"mrcnn_mask": 0.01}
    gains = {r"mrcnn_mask_conv\d": 2**0.5}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width, doublings = config.MASK_HEAD_WIDTH, round(math.log2(config.MASK_SHAPE[0] / config.MASK_POOL_SIZE))
        self.blocks = [Block(config, RoiConv(width, 3, name=f"mrcnn_mask_conv{number}")) for number in (1, 2, 3, 4)]
        # Further doublings start as plain enlargement, so weights trained without them still give their masks.
        self.deconvs = [RoiDeconv(width, "relu", name="mrcnn_mask_deconv")] + [
            RoiDeconv(width, "relu", start_as_repeat=True, name=f"mrcnn_mask_deconv{number}")
            for number in range(2, doublings + 1)
        ]
        self.output = RoiConv(config.NUM_CLASSES, 1, "sigmoid", dtype="float32", name="mrcnn_mask")

    def losses(self, features: Features, rois: Rois, truth: Truth) -> dict[str, Loss]:
        targets = targets_for(features, rois, truth, self.config)
        return {"mrcnn_mask_loss": self.loss(targets, self.logits(features, rois), rois.real)}

    def loss(self, targets: tf.Tensor, logits: tf.Tensor, real: tf.Tensor) -> Loss:
        """Return binary cross-entropy over the pixels [N, height, width] of the ROIs that are `real` [N]."""
        return Loss.over(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), real)

    def predict(self, features: Features, rois: Rois) -> dict[str, tf.Tensor]:
        return {"masks": tf.sigmoid(self.logits(features, rois))}

    def hidden(self, crops: tf.Tensor, **norm_arguments: object) -> tf.Tensor:
        """Return the input of the output layer, [..., *MASK_SHAPE, MASK_HEAD_WIDTH]."""
        for block in self.blocks:
            crops = block(crops, **norm_arguments)
        for deconv in self.deconvs:
            crops = deconv(crops)
        return crops

    def logits(self, features: Features, rois: Rois) -> tf.Tensor:
        """Return logits [N, *MASK_SHAPE] for each ROI's own class only. Batch norm ignores the padding ROIs."""
        crops = features.crop(rois, self.config.MASK_POOL_SIZE)
        hidden = self.hidden(crops, training=features.training, counted=tf.expand_dims(rois.real, 0))
        if not self.output.built:
            self.output(hidden)
        side, depth = hidden.shape[2:]
        kernel, bias = map(tf.convert_to_tensor, (self.output.kernel, self.output.bias))
        kernels = tf.gather(tf.transpose(tf.reshape(kernel, [depth, -1])), rois.class_ids)
        logits = tf.matmul(
            tf.reshape(tf.cast(hidden, tf.float32), [-1, side * side, depth]), tf.expand_dims(kernels, 2)
        )
        return tf.reshape(logits, [-1, side, side]) + tf.gather(tf.reshape(bias, [-1, 1, 1]), rois.class_ids)

    def foldable(self, target: str) -> list[Foldable]:
        # A CPU sees so few ROIs that normalising their crops is less work than folding.
        return [Foldable(x.layer, x.norm, "mask head") for x in self.blocks if x.norm and target == "gpu"]


def targets_for(features: Features, rois: Rois, truth: Truth, config: Config) -> tf.Tensor:
    """Return binary targets [N, *MASK_SHAPE]: the mask of each ROI's object, cropped to the ROI."""
    masks = tf.reshape(truth.batch["gt_masks"], [-1, *shape_of(truth.batch["gt_masks"])[2:]])
    return mask_targets(
        rois.boxes, truth.rows(rois), tf.reshape(truth.boxes, [-1, 4]), masks, config, features.coordinates
    )


def mask_targets(
    rois: tf.Tensor, rows: tf.Tensor, gt_boxes: tf.Tensor, gt_masks: tf.Tensor, config: Config, coordinates: Coordinates
) -> tf.Tensor:
    """Return binary targets [N, *MASK_SHAPE]: the mask of object `rows[i]`, cropped to `rois[i]`.

    `gt_boxes` is [G, 4] and `gt_masks` is [G, height, width]. A mask spans the image, or its box if it is a mini mask.
    """
    if config.USE_MINI_MASK:
        near, far = tf.split(tf.gather(gt_boxes, rows), 2, 1)
        rois = tf.math.divide_no_nan(rois - tf.tile(near, [1, 2]), tf.tile(far - near, [1, 2]))
    return tf.round(coordinates.crop_masks(gt_masks, rows, tf.stop_gradient(rois), config.MASK_SHAPE))
