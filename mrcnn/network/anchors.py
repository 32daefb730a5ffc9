"""Anchors in the network's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.config import SIZE_MULTIPLE, Config
from mrcnn.conventions import conventions_of
from mrcnn.geometry.anchors import image_anchors
from mrcnn.geometry.boxes import norm_boxes
from mrcnn.network.tensors import Float32Layer


def normalised_anchors(config: Config, image_shape: Sequence[int]) -> np.ndarray:
    """float32 [A, 4] for a molded image of `image_shape` (height, width, ...)."""
    height, width = image_shape[:2]
    # P6 is only subsampled from P5, so it alone may come out uneven.
    if height % (SIZE_MULTIPLE // 2) or width % (SIZE_MULTIPLE // 2):
        raise ValueError(
            f"The network needs sides that are multiples of {SIZE_MULTIPLE // 2}, but the image is {height} x {width} "
            f"after IMAGE_RESIZE_MODE = {config.IMAGE_RESIZE_MODE!r}. Use 'pad64' or 'square'."
        )
    continuous = conventions_of(config).continuous_boxes
    return np.ascontiguousarray(norm_boxes(image_anchors(config, image_shape), (height, width), continuous=continuous))


class AnchorsLayer(Float32Layer):
    """Gives [batch, A, 4] for images [batch, H, W, C]."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config

    def call(self, images: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(images)
        anchors = tf.numpy_function(lambda size: normalised_anchors(self.config, size), [shape[1:]], tf.float32)
        return tf.tile(tf.reshape(anchors, [1, -1, 4]), [shape[0], 1, 1])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return input_shape[0], None, 4
