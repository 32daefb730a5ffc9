"""ROI align over the feature pyramid."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mrcnn.network.boxes import area
from mrcnn.network.tensors import Float32Layer, log2_graph, parse_image_meta_graph

# The FPN paper sends a box of this side, in pixels, to P4.
CANONICAL_SIDE = 224.0


class PyramidROIAlign(Float32Layer):
    """Takes [boxes [batch, N, 4], image metas, P2, P3, P4, P5]; gives crops [batch, N, *pool_shape, depth]."""

    def __init__(self, pool_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool_shape = tuple(pool_shape)

    def crop(self, boxes: tf.Tensor, images: tf.Tensor, metas: tf.Tensor, levels: Sequence[tf.Tensor]) -> tf.Tensor:
        """Crops [N, *pool_shape, depth] of `boxes` [N, 4], box i lying in the batch's image `images[i]`."""
        boxes = tf.stop_gradient(boxes)
        shape = parse_image_meta_graph(metas)["image_shape"][0]
        relative_side = tf.sqrt(tf.nn.relu(area(boxes))) / (CANONICAL_SIDE / tf.sqrt(shape[0] * shape[1]))
        # An empty box has a logarithm of minus infinity, so clip before the cast.
        chosen = tf.cast(tf.clip_by_value(2 + tf.round(log2_graph(relative_side)), 0, 3), tf.int32)
        members = [tf.where(tf.equal(chosen, index))[:, 0] for index in range(4)]
        crops = [
            tf.image.crop_and_resize(
                tf.cast(level, tf.float32), tf.gather(boxes, rows), tf.gather(images, rows), self.pool_shape
            )
            for level, rows in zip(levels[:4], members, strict=True)
        ]
        return tf.gather(tf.concat(crops, 0), tf.math.invert_permutation(tf.cast(tf.concat(members, 0), tf.int32)))

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        boxes, metas, *levels = inputs
        batch, count = tf.shape(boxes)[0], tf.shape(boxes)[1]
        crops = self.crop(tf.reshape(boxes, [-1, 4]), tf.range(batch * count) // count, metas, levels)
        crops = tf.reshape(crops, [batch, count, *self.pool_shape, levels[0].shape[-1]])
        crops.set_shape(self.compute_output_shape([tensor.shape for tensor in inputs]))
        return crops

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[0][:2], *self.pool_shape, input_shape[2][-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool_shape": self.pool_shape}
