"""Cascade R-CNN (Cai and Vasconcelos, 2018): each box head refines the last one's boxes, at a stricter IoU.

python cascade.py
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.extend import (
    BoxCoder,
    BoxHead,
    BoxStage,
    Config,
    Features,
    Loss,
    Proposals,
    Rois,
    Truth,
    bbox_loss,
    box_iou,
    clip_boxes,
    is_filled,
    positive_slots,
    register_part,
)


@register_part("cascade")
class Cascade(BoxStage):
    """The built-in box head comes first, and then one more for each of `later_ious`."""

    def __init__(self, config: Config, later_ious: Sequence[float] = (0.6, 0.7)) -> None:
        super().__init__(config)
        self.ious = [0.5, *later_ious]
        self.prefixes = ["mrcnn", *(f"mrcnn_stage{number}" for number in range(2, len(self.ious) + 1))]
        self.heads = [self.head, *(BoxHead(config, prefix) for prefix in self.prefixes[1:])]
        # Later heads make smaller corrections, so their deltas are scaled up more.
        self.coders = [BoxCoder.of(config, config.BBOX_STD_DEV / n) for n in range(1, len(self.ious) + 1)]
        self.loss_names = [f"{prefix}_{kind}_loss" for prefix in self.prefixes for kind in ("class", "bbox")]
        self.by_class = [f"{prefix}_{layer}" for prefix in self.prefixes for layer in ("class_logits", "bbox_fc")]

    def losses(self, features: Features, proposals: Proposals, truth: Truth) -> tuple[Rois, dict[str, Loss]]:
        sample, losses = self.sample(features, proposals, truth), {}
        boxes = sample.rois
        for prefix, head, coder, iou in zip(self.prefixes, self.heads, self.coders, self.ious, strict=True):
            class_ids, objects = match(boxes, truth, iou)
            logits, probs, deltas = head(features.crop_slots(boxes, self.config.POOL_SIZE), features.training)
            losses[f"{prefix}_class_loss"] = self.class_loss(features, class_ids, logits)
            losses[f"{prefix}_bbox_loss"] = bbox_loss(class_ids, coder.encode(boxes, objects, class_ids > 0), deltas)
            boxes = tf.stop_gradient(refine(coder, boxes, probs, deltas))
        # The mask head learns from the first stage's positives, which come first in the sample.
        rois, class_ids, _, instance_ids = (field[:, : positive_slots(self.config)] for field in sample)
        return Rois.from_slots(rois, class_ids, instance_ids, features.fixed_shapes), losses

    def predict(self, features: Features, proposals: tf.Tensor) -> tf.Tensor:
        boxes, all_probs = proposals, []
        for head, coder in zip(self.heads, self.coders, strict=True):
            _, probs, deltas = head(features.crop_slots(boxes, self.config.POOL_SIZE), False)
            all_probs.append(probs)
            if head is not self.heads[-1]:
                boxes = refine(coder, boxes, probs, deltas)
        # `select` takes deltas on the first stage's scale.
        return self.select([boxes, tf.add_n(all_probs) / len(all_probs), deltas / len(self.heads), features.metas])


def match(boxes: tf.Tensor, truth: Truth, least_iou: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the class and the box of the object that each of the boxes [batch, N, 4] covers, or class 0."""
    overlaps = tf.where(truth.class_ids[:, None] > 0, box_iou(boxes, truth.boxes), 0.0)
    best, covered = tf.argmax(overlaps, 2), tf.reduce_max(overlaps, 2) >= least_iou
    class_ids = tf.gather(tf.cast(truth.class_ids, tf.int64), best, batch_dims=1) * tf.cast(covered, tf.int64)
    return class_ids, tf.gather(truth.boxes, best, batch_dims=1)


def refine(coder: BoxCoder, boxes: tf.Tensor, probs: tf.Tensor, deltas: tf.Tensor) -> tf.Tensor:
    """Move each box by the deltas of its likeliest class but the background. Padding stays zeros."""
    likeliest = tf.one_hot(tf.argmax(probs[..., 1:], 2) + 1, probs.shape[-1])
    moved = clip_boxes(coder.decode(boxes, tf.reduce_sum(deltas * likeliest[..., None], 2)), (0, 0, 1, 1))
    return tf.where(is_filled(boxes)[..., None], moved, 0.0)


SETTINGS: dict[str, Any] = {"BOX_STAGE": "cascade"}

if __name__ == "__main__":
    print(mrcnn.train(Shapes(range(200), 128), size=128, epochs=2, out="runs/cascade", **SETTINGS).best_metrics)
