"""Another mask loss: Dice, which weighs a thin object's pixels as much as its background's.

python dice_loss.py
"""

from typing import Any

import tensorflow as tf

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.extend import Loss, MaskHead, register_part


@register_part("dice_mask")
class DiceMaskHead(MaskHead):
    """This head keeps the built-in layers, so it can start from any checkpoint's mask head."""

    def loss(self, targets: tf.Tensor, logits: tf.Tensor, real: tf.Tensor) -> Loss:
        probabilities = tf.sigmoid(logits)
        shared = tf.reduce_sum(probabilities * targets, [1, 2])
        both = tf.reduce_sum(probabilities + targets, [1, 2])
        return Loss.over(1 - (2 * shared + 1) / (both + 1), real)


SETTINGS: dict[str, Any] = {"MASK_HEAD": "dice_mask"}

if __name__ == "__main__":
    print(mrcnn.train(Shapes(range(200), 128), size=128, epochs=2, out="runs/dice", **SETTINGS).best_metrics)
