"""A head with labels of its own: it tells the colour of each object, beside its class.

python attribute_head.py
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.extend import Config, Features, Loss, RoiHead, Rois, Truth, cross_entropy, register_part

COLOURS = ("red", "green", "blue")


@register_part("colour")
class ColourHead(RoiHead):
    loss_names = ("colour_loss",)
    # Each object has one whole number, which the Dataset's `load_colours` gives.
    labels = {"colours": tf.TensorSpec([], tf.int64)}

    def __init__(self, config: Config, colours: int, width: int = 64) -> None:
        super().__init__(config)
        self.hidden = keras.layers.Dense(width, "relu", name="mrcnn_colour_hidden")
        self.classify = keras.layers.Dense(colours, dtype="float32", name="mrcnn_colour_logits")

    def logits(self, features: Features, rois: Rois) -> tf.Tensor:
        """Return the logits [N, colours], computed from 3 x 3 samples of each ROI."""
        crops = features.crop(rois, 3)
        return self.classify(self.hidden(tf.reshape(crops, [-1, 9 * crops.shape[-1]])))

    def losses(self, features: Features, rois: Rois, truth: Truth) -> dict[str, Loss]:
        errors = cross_entropy(truth.of(rois, "colours"), self.logits(features, rois))
        return {"colour_loss": Loss.over(errors, rois.real)}

    def predict(self, features: Features, rois: Rois) -> dict[str, tf.Tensor]:
        probabilities = tf.nn.softmax(self.logits(features, rois))
        return {"colours": tf.argmax(probabilities, 1), "colour_scores": tf.reduce_max(probabilities, 1)}


class ColouredShapes(Shapes):
    """Generated shapes, each labelled with the channel in which it is brightest."""

    def load_colours(self, image_id: int) -> np.ndarray:
        image, (masks, _) = self.load_image(image_id), self.load_mask(image_id)
        return np.array([image[mask].mean(0).argmax() for mask in masks.transpose(2, 0, 1)], int)


SETTINGS: dict[str, Any] = {"EXTRA_HEADS": [{"name": "colour", "colours": len(COLOURS)}]}

if __name__ == "__main__":
    data = ColouredShapes(range(200), 128)
    run = mrcnn.train(data, size=128, epochs=2, out="runs/colour", **SETTINGS)
    found = mrcnn.load(run.best)(data.load_image(0))
    for name, colour in zip(found.names, found.colours, strict=True):
        print(COLOURS[colour], name)
