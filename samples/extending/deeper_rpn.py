"""An RPN with layers of its own: here one more convolution, which the built-in option `convolutions` also gives.

python deeper_rpn.py
"""

from typing import Any

import keras
import tensorflow as tf

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.extend import RPN, register_part


@register_part("deeper_rpn")
class DeeperRPN(RPN):
    gains = {**RPN.gains, "rpn_conv_extra": 2**0.5}

    def head(self, level: tf.Tensor) -> list[tf.Tensor]:
        extra = keras.layers.Conv2D(level.shape[-1], 3, padding="same", activation="relu", name="rpn_conv_extra")
        return super().head(extra(level))


SETTINGS: dict[str, Any] = {"RPN_HEAD": "deeper_rpn"}

if __name__ == "__main__":
    print(mrcnn.train(Shapes(range(200), 128), size=128, epochs=2, out="runs/deeper_rpn", **SETTINGS).best_metrics)
