"""Adapters, which turn a pretrained network's stages into the maps that the neck takes.

An adapter's layers have no pretrained weights. Their names start with "fpn_", so they train with the heads and at the
heads' rate.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.backbones.convnext import Shape, layer_norm


class Resize(keras.layers.Layer):
    """Resizes a map bilinearly by the factor `outputs` / `inputs`, with samples at the cells' centres."""

    def __init__(self, outputs: int, inputs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells_out, self.cells_in = outputs, inputs

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        resized = tf.image.resize(tf.cast(maps, tf.float32), tf.shape(maps)[1:3] * self.cells_out // self.cells_in)
        resized.set_shape(self.compute_output_shape(maps.shape))
        return tf.cast(resized, maps.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sides = (side and side * self.cells_out // self.cells_in for side in input_shape[1:3])
        return (input_shape[0], *sides, input_shape[3])

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "outputs": self.cells_out, "inputs": self.cells_in}


def scale_stages(image: tf.Tensor, stages: Sequence[tf.Tensor], factor: float) -> list[tf.Tensor]:
    """Multiply each stage by `factor`. The neck's initial weights and its rate suit features of about unit size."""
    return [keras.layers.Rescaling(factor, name=f"fpn_c{level}_scaled")(x) for level, x in enumerate(stages, 2)]


def normalise_stages(image: tf.Tensor, stages: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Apply layer norm to each stage. A raw sum of residuals can reach values in the thousands."""
    return [layer_norm(f"fpn_c{level}norm")(stage) for level, stage in enumerate(stages, 2)]


def pyramid_from_one_stride(image: tf.Tensor, stages: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Make C2 to C5 from a vision transformer's four stages, which all have the stride 16.

    The last stage gives C4 as well as C5, so that the best features reach the neck at their full resolution. No stage
    resolves anything smaller than a patch, so C2 also gets two convolutions of the `image` itself.
    """
    c2, c3, c4, c5 = normalise_stages(image, [*stages[1:], stages[-1]])
    detail = image
    for number, width in enumerate((32, 64), 1):
        # An even kernel keeps each cell centred where the interpolated ones are.
        detail = keras.layers.Conv2D(
            width, 4, 2, "same", activation="relu", kernel_initializer="he_normal", name=f"fpn_detail{number}"
        )(detail)
    return [
        keras.layers.Concatenate(name="fpn_c2joined")([Resize(4, 1, name="fpn_c2resized")(c2), detail]),
        Resize(2, 1, name="fpn_c3resized")(c3),
        c4,
        Resize(1, 2, name="fpn_c5resized")(c5),
    ]
