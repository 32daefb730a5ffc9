"""The layers of the heads, which take ROI crops [batch, N, height, width, channels] or [N, height, width, channels].

They merge the ROIs into the batch axis, because Keras 3's TimeDistributed unrolls the ROIs, and drops some when N is
dynamic. Their weights have the same shapes as those of Conv2D and Conv2DTranspose.
"""

from typing import Any

import keras
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.conventions import conventions_of
from mrcnn.network.fast import fusion
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.layers.convolution import convolve
from mrcnn.network.ops.tensors import shape_of
from mrcnn.network.parts import Part


class _RoiLayer(keras.layers.Layer):
    def __init__(self, filters: int, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.activation = activation

    def _add_weights(self, kernel_shape: tuple[int, ...], initializer: Any = "glorot_uniform") -> None:
        self.kernel = self.add_weight(name="kernel", shape=kernel_shape, initializer=initializer)
        self.bias = self.add_weight(name="bias", shape=(self.filters,), initializer="zeros")

    def _convolve(self, crops: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def call(self, rois: tf.Tensor) -> tf.Tensor:
        weights = fusion.folded_weights(self) or (self.kernel, self.bias)
        kernel, bias = (tf.cast(tf.convert_to_tensor(weight), rois.dtype) for weight in weights)
        crops = rois if rois.shape.rank == 4 else tf.reshape(rois, [-1, *rois.shape[2:]])
        result = tf.nn.bias_add(self._convolve(crops, kernel), bias)
        if self.activation:
            result = {"relu": tf.nn.relu, "sigmoid": tf.sigmoid}[self.activation](result)
        # Without reshapes between them, a GPU keeps a run of convolutions in its own layout.
        if rois.shape.rank == result.shape.rank:
            return result
        return tf.reshape(result, [*shape_of(rois)[:-3], *self.compute_output_shape(rois.shape)[-3:]])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters, "activation": self.activation}


class RoiConv(_RoiLayer):
    """A convolution that keeps the crop's size."""

    def __init__(
        self, filters: int, size: int, activation: str | None = None, initializer: str = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(filters, activation, **kwargs)
        self.size, self.initializer = size, initializer

    def build(self, input_shape: Any) -> None:
        self._add_weights((self.size, self.size, input_shape[-1], self.filters), self.initializer)

    def _convolve(self, crops: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return convolve(crops, kernel, 1, "SAME", large=crops.shape[1] >= 12)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "initializer": self.initializer}


class RoiDense(_RoiLayer):
    """A convolution as large as the crop, which leaves [batch, N, 1, 1, filters]: one matrix product."""

    def build(self, input_shape: Any) -> None:
        self._add_weights((*input_shape[-3:], self.filters))

    def _convolve(self, crops: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        matrix = tf.reshape(kernel, [-1, self.filters])
        return tf.matmul(tf.reshape(crops, [-1, matrix.shape[0]]), matrix)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-3], 1, 1, self.filters)


class RoiDeconv(_RoiLayer):
    """A 2x2 transposed convolution of stride 2. With `start_as_repeat` it begins by repeating each pixel."""

    def __init__(self, filters: int, activation: str | None = None, start_as_repeat: bool = False, **kwargs: Any):
        super().__init__(filters, activation, **kwargs)
        self.start_as_repeat = start_as_repeat

    def build(self, input_shape: Any) -> None:
        def repeat(shape: Any, dtype: Any = None) -> tf.Tensor:
            return tf.eye(shape[2], shape[3], batch_shape=shape[:2], dtype=dtype)

        self._add_weights((2, 2, self.filters, input_shape[-1]), repeat if self.start_as_repeat else "glorot_uniform")

    def _convolve(self, crops: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # The 2x2 outputs do not overlap, so this is a matrix product and a shuffle.
        _, _, width, depth = crops.shape
        blocks = tf.matmul(tf.reshape(crops, [-1, depth]), tf.reshape(kernel, [-1, depth]), transpose_b=True)
        rows = tf.transpose(tf.reshape(blocks, [-1, width, 2, 2 * self.filters]), [0, 2, 1, 3])
        return tf.reshape(rows, [-1, self.filters])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-3], 2 * input_shape[-3], 2 * input_shape[-2], self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "start_as_repeat": self.start_as_repeat}


class RoiHeatmaps(_RoiLayer):
    """A 4x4 transposed convolution of stride 2, then bilinear doubling."""

    def build(self, input_shape: Any) -> None:
        self._add_weights((4, 4, self.filters, input_shape[-1]), keras.initializers.RandomNormal(stddev=0.001))

    def _convolve(self, crops: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        _, height, width, _ = crops.shape
        doubled = tf.nn.conv2d_transpose(crops, kernel, [tf.shape(crops)[0], 2 * height, 2 * width, self.filters], 2)
        return tf.image.resize(doubled, (4 * height, 4 * width))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-3], 4 * input_shape[-3], 4 * input_shape[-2], self.filters)


class Block(Part):
    """A layer, then batch norm if the conventions have it, then a ReLU. The box and mask heads are made of these.

    The layer's name must contain "conv", which is replaced by "bn" to name the batch norm.
    """

    def __init__(self, config: Config, layer: keras.layers.Layer) -> None:
        super().__init__(config)
        self.layer, self.relu, name = layer, keras.layers.Activation("relu"), layer.name.replace("conv", "bn")
        normalised = conventions_of(config).head_batch_norm
        self.norm = BatchNorm(forced_training=config.TRAIN_BN, name=name) if normalised else None

    def __call__(self, x: tf.Tensor, **norm_arguments: object) -> tf.Tensor:
        x = self.layer(x)
        if self.norm is None or self.norm.is_folded():
            return self.relu(x)
        if len(x.shape) == 4:  # the batch norm is built for [batch, N, height, width, channels]
            return self.relu(tf.squeeze(self.norm(tf.expand_dims(x, 0), **norm_arguments), 0))
        return self.relu(self.norm(x, **norm_arguments))
