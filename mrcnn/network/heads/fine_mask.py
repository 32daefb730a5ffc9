"""A mask head that looks past its box and at the image's own pixels, and then corrects the box and the score."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.fpn import Upsample
from mrcnn.network.heads.mask import targets_for
from mrcnn.network.layers.roi import RoiConv, RoiDeconv
from mrcnn.network.ops.bilinear import blending
from mrcnn.network.ops.boxes import enlarged
from mrcnn.network.ops.losses import Loss
from mrcnn.network.parts import RoiHead, register_part
from mrcnn.network.structures import Features, Rois, Truth

# A crop is this many times as large as its box, so that a box that is too small does not cut the mask.
_CONTEXT = 1.25
_FINE_FILTERS = 32
# Pixels are divided by this, which is about the standard deviation of a photo's values.
_PIXEL_SCALE = 48.0
# Logits are multiplied by this. The output weights grow slowly, which would otherwise keep the masks uncertain for much
# of a short run.
_LOGIT_GAIN = 4.0


@register_part("fine_mask")
class FineMaskHead(RoiHead):
    """A small U-Net on each ROI, whose finest level reads the image. All classes share it."""

    loss_names: Sequence[str] = ("mrcnn_mask_loss",)
    deviations = {"mrcnn_mask_logits": 0.01}
    gains = {r"mrcnn_mask_(middle|coarse|fine)\d": 1.3}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width = config.MASK_HEAD_WIDTH
        self.middle = [RoiConv(width, 3, "relu", name=f"mrcnn_mask_middle{number}") for number in (1, 2, 3)]
        self.coarse = [RoiConv(width, 3, "relu", name=f"mrcnn_mask_coarse{number}") for number in (1, 2)]
        self.fine = [RoiConv(_FINE_FILTERS, 3, "relu", name=f"mrcnn_mask_fine{number}") for number in (1, 2)]
        self.from_coarse = Upsample(name="mrcnn_mask_upsample")
        self.to_fine = RoiDeconv(_FINE_FILTERS, "relu", name="mrcnn_mask_to_fine")
        # Each cell of the finest level reads and predicts `block` x `block` cells of the mask.
        self.block = int(config.MASK_SHAPE[0] // (2 * config.MASK_POOL_SIZE))
        self.output = RoiConv(self.block**2, 1, dtype="float32", name="mrcnn_mask_logits")

    def logits(self, features: Features, frames: Rois) -> tf.Tensor:
        """Return the mask logits [N, *MASK_SHAPE] inside `frames`, which are the enlarged boxes."""
        side = self.config.MASK_POOL_SIZE
        # A large object's own level is too coarse for its outline.
        crops = features.crop_both(frames, side)
        hidden = self.middle[0](crops + _position_encoding(side, crops.shape[-1]))
        coarse = self.coarse[1](self.coarse[0](tf.nn.avg_pool2d(hidden, 2, 2, "SAME")))
        hidden += self.from_coarse(coarse)[:, :side, :side]
        hidden = self.to_fine(self.middle[2](self.middle[1](hidden)))

        pixels = tf.cast(features.crop_image(frames, 2 * side * self.block) / _PIXEL_SCALE, hidden.dtype)
        pixels = tf.nn.space_to_depth(pixels, self.block) if self.block > 1 else pixels
        logits = self.output(hidden + self.fine[1](self.fine[0](tf.concat([hidden, pixels], 3))))
        return _LOGIT_GAIN * tf.squeeze(tf.nn.depth_to_space(logits, self.block) if self.block > 1 else logits, 3)

    def losses(self, features: Features, rois: Rois, truth: Truth) -> dict[str, Loss]:
        frames = dataclasses.replace(rois, boxes=enlarged(rois.boxes, _CONTEXT))
        targets = targets_for(features, frames, truth, self.config)
        return {"mrcnn_mask_loss": self.loss(targets, self.logits(features, frames), rois.real)}

    def loss(self, targets: tf.Tensor, logits: tf.Tensor, real: tf.Tensor) -> Loss:
        """Return cross-entropy plus Dice loss over the cells [N, height, width] of the ROIs that are `real` [N]."""
        probabilities = tf.sigmoid(logits)
        dice = (2 * _total(probabilities * targets) + 1) / (_total(tf.square(probabilities) + targets) + 1)
        entropy = tf.reduce_mean(tf.nn.softplus(logits) - logits * targets, [1, 2])
        return Loss.over(entropy + 1 - dice, real)

    def predict(self, features: Features, rois: Rois) -> dict[str, tf.Tensor]:
        frames = enlarged(rois.boxes, _CONTEXT)
        probabilities = tf.sigmoid(self.logits(features, dataclasses.replace(rois, boxes=frames)))
        inside = tf.cast(probabilities >= 0.5, tf.float32)
        # This estimates the mask's IoU with the true one, assuming that the probabilities are calibrated.
        quality = _total(probabilities * inside) / (_total(tf.maximum(probabilities, inside)) + 1e-6)

        corner, size = tf.tile(frames[:, :2], [1, 2]), tf.tile(frames[:, 2:] - frames[:, :2], [1, 2])
        boxes = features.clip_to_image(corner + size * _extents(inside), rois)
        shares = (boxes - corner) / tf.maximum(size, 1e-12)
        cells = probabilities.shape[1]
        centres = (np.arange(cells, dtype=np.float32) + 0.5) / cells
        down, across = (
            blending(shares[:, axis, None] * (1 - centres) + shares[:, axis + 2, None] * centres, cells)
            for axis in (0, 1)
        )
        masks = tf.matmul(down @ probabilities, across, transpose_b=True)
        return {"masks": masks, "revised_boxes": boxes, "score_factors": quality}


def _total(cells: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(cells, [1, 2])


def _position_encoding(side: int, depth: int) -> np.ndarray:
    """Return a position encoding [side, side, depth]: four channels locate each cell in the box, and the rest are 0."""
    ys, xs = np.meshgrid(*[((np.arange(side) + 0.5) * 2 / side - 1) * _CONTEXT] * 2, indexing="ij")
    marks = 2 * np.dstack([ys, xs, 1 - ys**2, 1 - xs**2, np.zeros((side, side, depth))])
    return marks[..., :depth].astype(np.float32)


def _extents(inside: tf.Tensor) -> tf.Tensor:
    """Return the tight box [N, 4], from 0 to 1, of each mask `inside` [N, cells, cells]. An empty one has y2 < y1."""
    edges = np.linspace(0, 1, inside.shape[1] + 1, dtype=np.float32)
    lines = tf.stack([tf.reduce_max(inside, 2), tf.reduce_max(inside, 1)], 1)
    return tf.concat([1 - tf.reduce_max(lines * (1 - edges[:-1]), 2), tf.reduce_max(lines * edges[1:], 2)], 1)
