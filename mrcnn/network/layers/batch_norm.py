"""Batch normalisation that honours Config.TRAIN_BN and is synchronised over replicas."""

from typing import Any

import keras
import tensorflow as tf

from mrcnn.network.compat import is_symbolic
from mrcnn.network.fast import fusion
from mrcnn.network.replica_sums import differentiable_sum_over_replicas


class BatchNorm(keras.layers.BatchNormalization):
    """Normalises the last axis.

    The `training` argument given while a model is built is kept, whatever the model is later called with:
    False always uses the stored statistics, True always the batch's, and None the batch's in training only.
    A layer that is not trainable uses the stored statistics.
    """

    def __init__(self, *args: Any, forced_training: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.forced_training = forced_training

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `training` is stored on the layer and kept out of the graph, where some versions of Keras override it and
        # others let it leak to later layers.
        if is_symbolic(inputs) and (training := kwargs.pop("training", None)) is not None:
            self.forced_training = bool(training)
        return super().__call__(inputs, *args, **kwargs)

    def uses_batch(self, training: bool | None) -> bool:
        """Return whether the layer normalises by the batch's statistics, and not by the stored ones."""
        return bool(self.trainable and (training if self.forced_training is None else self.forced_training))

    def is_folded(self) -> bool:
        """Return whether the preceding convolution currently does this layer's work."""
        return fusion.folded_weights(self) is not None or self.is_applied_by_convolution()

    def is_applied_by_convolution(self) -> bool:
        """Return whether the preceding convolution calls `after_convolution`, instead of folding the weights."""
        detection = fusion.cpu_detection()
        return detection is not None and id(self) in detection.norms

    def after_convolution(self, outputs: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        """Add a convolution's `bias` and normalise by the stored statistics, in an op that Grappler joins to it."""
        mean = tf.convert_to_tensor(self.moving_mean)
        return tf.raw_ops.FusedBatchNormV3(
            x=outputs,
            scale=tf.convert_to_tensor(self.gamma),
            offset=tf.convert_to_tensor(self.beta),
            mean=mean if bias is None else mean - bias,
            variance=tf.convert_to_tensor(self.moving_variance),
            epsilon=self.epsilon,
            is_training=False,
        ).y

    def scale_and_shift(self, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scale = tf.math.rsqrt(variance + self.epsilon)
        if self.scale:
            scale *= tf.convert_to_tensor(self.gamma)
        shift = -mean * scale
        return scale, shift + tf.convert_to_tensor(self.beta) if self.center else shift

    def call(self, inputs: tf.Tensor, training: bool | None = None, counted: tf.Tensor | None = None) -> tf.Tensor:
        """`counted`, bool [batch, N], limits the statistics to some ROIs of [batch, N, height, width, channels]."""
        if tf.nest.flatten(self.axis)[0] not in (-1, inputs.shape.rank - 1):
            raise ValueError(f"BatchNorm {self.name} has axis={self.axis}. Only the last axis is supported: use -1.")
        if self.is_folded():
            return inputs
        # These are read before the sum over replicas, so that replicas which share a variable all write the same
        # update.
        mean, variance = stored = tf.convert_to_tensor(self.moving_mean), tf.convert_to_tensor(self.moving_variance)
        if self.uses_batch(training):
            mean, variance, count = _moments_over_replicas(tf.cast(inputs, tf.float32), counted)
            if training:
                rate = (1 - self.momentum) * tf.cast(count > 1, tf.float32)
                unbiased = variance * tf.math.divide_no_nan(count, count - 1)
                self.moving_mean.assign(stored[0] + rate * (mean - stored[0]))
                self.moving_variance.assign(stored[1] + rate * (unbiased - stored[1]))
        scale, shift = self.scale_and_shift(mean, variance)
        if inputs.shape.rank == 5 and fusion.target() == "gpu":
            # Around a bias_add, Grappler would move the channels to the front and back again.
            return tf.cast(tf.cast(inputs, tf.float32) * scale + shift, self.compute_dtype)
        return tf.cast(tf.nn.bias_add(tf.cast(inputs, tf.float32) * scale, shift), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "forced_training": self.forced_training}


def _moments_over_replicas(values: tf.Tensor, counted: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the mean [channels], the variance [channels] and the number of values, over all replicas' batches."""
    rows = tf.reshape(values, [-1, values.shape[-1]])
    if counted is None:
        weights = tf.ones_like(rows[:, :1])
    else:
        weights = tf.broadcast_to(tf.cast(counted, tf.float32)[..., None, None], tf.shape(values)[:-1])
        weights = tf.reshape(weights, [-1, 1])
    count = tf.reduce_sum(weights)
    mean = tf.math.divide_no_nan(tf.matmul(weights, rows, transpose_a=True)[0], count)
    spread = tf.matmul(weights, tf.square(rows - tf.stop_gradient(mean)), transpose_a=True)[0]

    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return mean, tf.math.divide_no_nan(spread, count), count
    # The sums are in float64, since most digits cancel in mean(x ** 2) - mean(x) ** 2.
    count, mean, spread = (tf.cast(x, tf.float64) for x in (count, mean, spread))
    sums = tf.stack([tf.ones_like(mean) * count, mean * count, spread + count * mean**2])
    counts, total, squares = tf.unstack(differentiable_sum_over_replicas(sums), 3)
    mean = tf.math.divide_no_nan(total, counts)
    variance = tf.nn.relu(tf.math.divide_no_nan(squares, counts) - mean**2)
    return tf.cast(mean, tf.float32), tf.cast(variance, tf.float32), tf.cast(counts[0], tf.float32)
