"""Some of Keras's layers, with quicker forms: frozen batch norm is folded in, and a CPU uses Winograd's method."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.fast import fusion
from mrcnn.network.fast.bands import convolve_in_bands
from mrcnn.network.fast.folding import Foldable
from mrcnn.network.fast.winograd import winograd_convolution
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.ops.tensors import along_rows

# With fewer channels or a smaller map, Winograd's transforms cost as much as they save.
_FEWEST_CHANNELS, _SMALLEST_SIDE = 128, 48


def suits_winograd(kernel: tf.Tensor, stride: int, padding: str) -> bool:
    size, _, inputs, outputs = kernel.shape
    is_wide = min(inputs, outputs) >= _FEWEST_CHANNELS
    return (size, stride, padding) == (3, 1, "SAME") and is_wide and kernel.dtype == tf.float32


def convolve(features: tf.Tensor, kernel: tf.Tensor, stride: int, padding: str, large: bool) -> tf.Tensor:
    """Compute `tf.nn.conv2d` in its quickest form. `large` says that `features` has thousands of pixels in all."""
    if fusion.target() == "cpu" and features.dtype == tf.float32:
        if kernel.shape[0] == 1 and stride > 1:
            features, stride = tf.nn.max_pool2d(features, 1, stride, "VALID"), 1
        if large and suits_winograd(kernel, stride, padding):
            return (convolve_in_bands if fusion.cpu_detection() else winograd_convolution)(features, kernel)
    return tf.nn.conv2d(features, kernel, stride, padding)


class Conv2D(keras.layers.Conv2D):
    """Keras's Conv2D with fused forms. It keeps that name, since scripts look for layers by class name.

    `map_stride` is the stride of the layer's output, in pixels of the image.
    """

    def __init__(self, *args: Any, map_stride: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.map_stride = map_stride
        # The batch norm is held in a function, or Keras would count its weights as this layer's.
        self._norm: Callable[[], BatchNorm | None] = lambda: None

    def feeding(self, norm: BatchNorm) -> BatchNorm:
        """Declare that `norm` is the only reader of this layer's output, and return `norm`."""
        self._norm = lambda: norm
        return norm

    def foldable(self) -> Foldable | None:
        """Return this layer and the batch norm that it feeds, if any. The stem is folded with the first stage."""
        norm = self._norm()
        return None if norm is None else Foldable(self, norm, f"stride {max(self.map_stride or 0, 4)}")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        fused = fusion.current()
        if fused is None:
            return super().call(inputs)
        kernel, bias = fusion.folded_weights(self) or (
            tf.convert_to_tensor(self.kernel),
            tf.convert_to_tensor(self.bias) if self.use_bias else None,
        )
        large = self.map_stride is not None and fused.image_side >= _SMALLEST_SIDE * self.map_stride
        kernel = tf.cast(kernel, inputs.dtype)
        if max(self.dilation_rate) > 1 or len(set(self.strides)) > 1:  # a script has changed the layer
            result = self.convolution_op(inputs, kernel)
        else:
            result = self.fused_convolution(inputs, kernel, large)
        norm = self._norm()
        if norm is not None and norm.is_applied_by_convolution():
            return self.activation(norm.after_convolution(result, bias))
        return self.activation(result if bias is None else tf.nn.bias_add(result, tf.cast(bias, inputs.dtype)))

    def fused_convolution(self, inputs: tf.Tensor, kernel: tf.Tensor, large: bool) -> tf.Tensor:
        return convolve(inputs, kernel, self.strides[0], self.padding.upper(), large)


class DepthwiseConv(Conv2D):
    """Filters each of its `filters` channels separately.

    The kernel is [height, width, 1, channels], as a grouped convolution's is, so batch norm folds into its last axis.
    """

    def build(self, input_shape: Sequence[int | None]) -> None:
        # Keras would run a layer with `groups` through XLA, so the kernel is built as if for one input channel.
        super().build((*input_shape[:-1], 1))
        self.input_spec = keras.layers.InputSpec(ndim=4, axes={-1: self.filters})

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        kernel = tf.reshape(tf.cast(tf.convert_to_tensor(kernel), inputs.dtype), [*self.kernel_size, self.filters, 1])
        strides, padding = [1, *self.strides, 1], self.padding.upper()
        return tf.nn.depthwise_conv2d(inputs, kernel, strides, padding, dilations=self.dilation_rate)

    def fused_convolution(self, inputs: tf.Tensor, kernel: tf.Tensor, large: bool) -> tf.Tensor:
        return self.convolution_op(inputs, kernel)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return tuple(super().compute_output_shape((*input_shape[:-1], 1)))


class Add(keras.layers.Add):
    """Adds maps of the same shape.

    If the shape is unknown while tracing, the gradient of `+` does extra work to allow for broadcasting, and that of
    add_n does not.
    """

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.add_n(inputs) if fusion.target() == "gpu" else super().call(inputs)


class Rescaling(keras.layers.Rescaling):
    """Keras's Rescaling, which an export applies to whole rows."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if fusion.target() != "portable":
            return super().call(inputs)
        return inputs * along_rows(self.scale, inputs) + along_rows(self.offset, inputs)
