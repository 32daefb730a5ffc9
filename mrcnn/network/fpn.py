"""The neck: a feature pyramid network over the backbone's stages."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.layers.convolution import Add, Conv2D
from mrcnn.network.ops.tensors import shape_of
from mrcnn.network.parts import Part, register_part


class Upsample(keras.layers.Layer):
    """Doubles height and width by repeating. Keras 3's UpSampling2D is slow where the size is not static."""

    def call(self, features: tf.Tensor) -> tf.Tensor:
        if fusion.target() == "gpu":  # a GPU has no deterministic kernel for the gradient of resizing
            batch, height, width, depth = shape_of(features)
            spread = tf.broadcast_to(
                tf.reshape(features, [-1, 1, width, 1, depth]), [batch * height, 2, width, 2, depth]
            )
            return tf.reshape(spread, [batch, 2 * height, 2 * width, depth])
        # tf.image.resize would use half-pixel centres, which change nothing here but are deprecated in ONNX.
        doubled = tf.raw_ops.ResizeNearestNeighbor(
            images=tf.cast(features, tf.float32), size=2 * tf.shape(features)[1:3]
        )
        doubled.set_shape(self.compute_output_shape(features.shape))
        return tf.cast(doubled, features.dtype)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        batch, height, width, channels = input_shape
        return batch, height and 2 * height, width and 2 * width, channels


@register_part("fpn")
class FPN(Part):
    """The feature pyramid network. To replace the neck, subclass it and override `levels`."""

    gains = {r"fpn_c\dp\d": 0.5, r"fpn_p\d": 0.7}

    def levels(self, stages: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Apply Keras layers to the symbolic C2 to C5, and return P2 to P6, of strides 4 to 64. It is called once."""
        depth, merged = self.config.TOP_DOWN_PYRAMID_SIZE, None
        levels: list[tf.Tensor] = []
        for level in (5, 4, 3, 2):
            lateral = keras.layers.Conv2D(depth, 1, name=f"fpn_c{level}p{level}")(stages[level - 2])
            if merged is not None:
                above = Upsample(name=f"fpn_p{level + 1}upsampled")(merged)
                lateral = Add(name=f"fpn_p{level}add")([above, lateral])
            merged = lateral
            levels.insert(0, Conv2D(depth, 3, padding="same", map_stride=2**level, name=f"fpn_p{level}")(merged))
        return [*levels, keras.layers.MaxPooling2D(1, 2, name="fpn_p6")(levels[-1])]
