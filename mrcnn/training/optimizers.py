"""SGD, Adam, AdamW and Muon on all trained weights at once, with clipping, weight decay, averaging and schedules.

Muon (Jordan et al., 2024) steps along a kernel's momentum with all its singular values brought near to 1. A few
directions dominate the gradient of one image. Adam follows only those, whereas Muon learns the others as quickly.
"""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.variables import read_variable
from mrcnn.training.flat import FlatLayout
from mrcnn.training.state import OptimizerState
from mrcnn.weights.stored import HEAD_LAYERS

# Five rounds of s -> a s + b s^3 + c s^5 take every singular value in [0.002, 1] into [0.7, 1.2].
_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS = 5
# Muon leaves narrower kernels to Adam. They belong to output layers, whose columns need steps of different sizes.
_FEWEST_CHANNELS = 24

# A function from an optimizer's number of steps to its rate, such as a Keras LearningRateSchedule.
Schedule = Callable[[tf.Tensor], tf.Tensor]


def _suits_muon(shape: Sequence[int]) -> bool:
    """Tell whether a weight of `shape` is the kernel of a hidden convolution."""
    return len(shape) == 4 and min(shape[2:]) >= _FEWEST_CHANNELS


def orthogonalised(kernels: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Bring the singular values of each kernel, as a matrix [inputs, outputs], near to 1. A zero kernel stays zero."""
    by_side: dict[int, dict[str, tf.Tensor]] = defaultdict(dict)
    for key, kernel in kernels.items():
        matrix = tf.reshape(kernel, [-1, kernel.shape[-1]])
        by_side[min(matrix.shape)][key] = matrix
    results = {}
    for matrices in by_side.values():
        tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices.values()]
        grams = [tf.matmul(x, x, is_tall, not is_tall) for x, is_tall in zip(matrices.values(), tall, strict=True)]
        factors = tf.unstack(_inverse_roots(tf.stack(grams)))
        for (key, matrix), factor, is_tall in zip(matrices.items(), factors, tall, strict=True):
            results[key] = tf.reshape(matrix @ factor if is_tall else factor @ matrix, kernels[key].shape)
    return results


def _inverse_roots(grams: tf.Tensor) -> tf.Tensor:
    """Approximate G^(-1/2) for the Gram matrices [N, side, side], which are much smaller than the kernels."""
    # In a GPU's TensorFloat-32, rounding would make eigenvalues negative, and those grow without limit.
    grams, identity = tf.cast(grams, tf.float64), tf.eye(grams.shape[1], dtype=tf.float64)
    squared_norms = tf.reduce_sum(grams * identity, [1, 2], keepdims=True) + 1e-24
    grams, factors = grams / squared_norms, None
    for remaining in reversed(range(_ITERATIONS)):
        polynomial = _A * identity + _B * grams + _C * (grams @ grams)
        factors = polynomial if factors is None else factors @ polynomial
        if remaining:
            grams = polynomial @ grams @ polynomial
    return tf.cast(factors * tf.math.rsqrt(squared_norms), tf.float32)


def schedule_factor(config: Config, step: tf.Tensor, first_step: int, end_step: int) -> tf.Tensor:
    """Return the factor of warm-up and LR_SCHEDULE on the learning rate at `step`, which is 0 when the run starts.

    A cosine falls from 1 at `first_step`, or when the warm-up is over, to 0 at `end_step`.
    """
    step = tf.cast(step, tf.float64)
    factor = tf.minimum((step + 1) / max(config.LR_WARMUP_STEPS, 1), 1.0)
    if config.LR_SCHEDULE == "cosine":
        start = max(first_step, config.LR_WARMUP_STEPS)
        progress = tf.clip_by_value((step - start) / max(end_step - start, 1), 0, 1)
        factor *= (1 + tf.cos(math.pi * progress)) / 2
    elif len(config.LR_DECAY_STEPS):
        passed = step >= tf.constant([float(drop) for drop in config.LR_DECAY_STEPS], tf.float64)
        factor *= tf.constant(config.LR_DECAY_FACTOR, tf.float64) ** tf.reduce_sum(tf.cast(passed, tf.float64))
    return tf.cast(factor, tf.float32)


@dataclass(frozen=True)
class OptimizerOptions:
    """The options that stay the same at every step. Those that Keras's optimizers also have mean the same as there."""

    rule: str = "sgd"  # as Config.OPTIMIZER
    nesterov: bool = False
    beta_2: float = 0.999
    epsilon: float = 1e-7
    penalty: float = 0  # matterport's weight decay: a loss, on the mean square of each weight but gamma and beta
    weight_decay: float = 0  # decoupled: a step shrinks a weight by this times the rate
    decay_kernels_only: bool = False
    global_clipnorm: float | None = None
    clipnorm: float | None = None
    clipvalue: float | None = None
    backbone_factor: float = 1
    ema_decay: float | None = None
    schedule: Schedule | None = None  # multiplies the rate


def own_variable(value: np.ndarray | float, dtype: tf.DType = tf.float32) -> tf.Variable:
    """Make a variable that each replica updates by itself. It has to be made in the replicas' scope."""
    return tf.Variable(value, dtype=dtype, trainable=False)


def _row_squares(matrix: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(matrix), 1, keepdims=True)


def _is_of_the_heads(key: str) -> bool:
    return bool(re.fullmatch(HEAD_LAYERS, key.rpartition("/")[0]))


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays.values())


class Optimizer:
    """Moves `weights`, which are keyed "layer/role". It has to be made in the replicas' scope.

    Matrices are [rows, WIDTH], as `layout` has them. Every replica makes the same update to its own copies.
    """

    def __init__(self, weights: Mapping[str, tf.Variable], options: OptimizerOptions) -> None:
        self.weights, self.options = weights, options
        self.layout = layout = FlatLayout({key: variable.shape.as_list() for key, variable in weights.items()})
        self.variables: list[tf.Variable] = []
        zeros = np.zeros(layout.shape, np.float32)
        self._updates = self._variable(0, tf.int64)
        self._moments = [self._variable(zeros) for _ in range(1 if options.rule == "sgd" else 2)]
        self._average = self._variable(zeros) if options.ema_decay else None

        def penalty(key: str) -> float:
            return 0 if key.endswith(("/gamma", "/beta")) else 2 * options.penalty / layout.sizes[key]

        def decay(key: str) -> float:
            return 0 if options.decay_kernels_only and len(layout.shapes[key]) < 2 else options.weight_decay

        def rate_factor(key: str) -> float:
            return 1 if _is_of_the_heads(key) else options.backbone_factor

        self._penalties, self._decays, self._rate_factors = map(self._column, (penalty, decay, rate_factor))
        numbers = {key: number for number, key in enumerate(layout.keys)}
        self._owners = self._variable(layout.column(numbers.__getitem__, np.int64)[:, 0], tf.int64)

    def _variable(self, value: np.ndarray | float, dtype: tf.DType = tf.float32) -> tf.Variable:
        self.variables.append(own_variable(value, dtype))
        return self.variables[-1]

    def _column(self, value_of: Callable[[str], float]) -> tf.Variable:
        """Make a variable with a number for each row, or with a single number if all rows have the same."""
        column = self.layout.column(value_of)
        return self._variable(column[0, 0] if (column == column[0]).all() else column)

    def penalty(self, weights: tf.Tensor) -> tf.Tensor:
        """Return the loss term of weight decay."""
        return tf.reduce_sum(_row_squares(weights) * self._penalties) / 2 if self.options.penalty else tf.zeros([])

    def apply(
        self, weights: tf.Tensor, gradient: tf.Tensor, rate: tf.Tensor, momentum: tf.Tensor, losses_finite: tf.Tensor
    ) -> tf.Tensor:
        """Take a step from `weights` if the losses and `gradient` are finite. Weight decay is added here.

        Returns whether it did. A skipped step runs the same ops with factors of 0, since a branch waits for the host.
        """
        options = self.options
        if options.penalty:
            gradient += weights * self._penalties
        squares = _row_squares(gradient)
        applied = losses_finite & tf.math.is_finite(tf.reduce_sum(squares))
        gate = tf.cast(applied, tf.float32)
        gradient = tf.math.multiply_no_nan(gradient, tf.where(applied, self._clipping(squares), 0.0))
        if options.clipvalue:
            gradient = tf.clip_by_value(gradient, -options.clipvalue, options.clipvalue)
        updates = self._updates + tf.cast(applied, tf.int64)
        self._updates.assign(updates)
        count = tf.maximum(tf.cast(updates, tf.float32), 1)

        rates = gate * rate * self._rate_factors
        if options.weight_decay:
            weights *= 1 - rates * self._decays
        if options.rule == "sgd":
            weights += self._sgd(gradient, rates, momentum, applied)
        else:
            steps, means = self._adam(gradient, rates, momentum, gate, count)
            weights -= self._muon(steps, means, gradient, momentum) if options.rule == "muon" else steps
        for key, value in self.layout.split(weights).items():
            self.weights[key].assign(value, read_value=False)
        if self._average is not None:
            # The decay grows towards its setting, so that a short run's average forgets the starting weights.
            decay = tf.minimum(options.ema_decay, (1 + count) / (10 + count))
            self._average.assign_add(gate * (1 - decay) * (weights - self._average), read_value=False)
        return applied

    def _clipping(self, squares: tf.Tensor) -> tf.Tensor:
        """Return the factor that clips the gradient, from the sum of squares of each of its rows."""
        factor = tf.ones([])
        if limit := self.options.global_clipnorm:
            factor = limit / tf.maximum(tf.sqrt(tf.reduce_sum(squares)), limit)
        if limit := self.options.clipnorm:
            owners = tf.convert_to_tensor(self._owners)
            norms = factor * tf.sqrt(tf.math.unsorted_segment_sum(squares, owners, len(self.layout.keys)))
            factor *= tf.gather(limit / tf.maximum(norms, limit), owners)
        return factor

    def _sgd(self, gradient: tf.Tensor, rates: tf.Tensor, momentum: tf.Tensor, applied: tf.Tensor) -> tf.Tensor:
        push = rates * gradient
        velocity = tf.where(applied, momentum, 1.0) * self._moments[0] - push
        self._moments[0].assign(velocity, read_value=False)
        gate = tf.cast(applied, tf.float32)
        return gate * momentum * velocity - push if self.options.nesterov else gate * velocity

    def _adam(
        self, gradient: tf.Tensor, rates: tf.Tensor, momentum: tf.Tensor, gate: tf.Tensor, count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return Adam's steps, and the gradient's moving mean."""
        beta_2, (means, squares) = self.options.beta_2, map(tf.convert_to_tensor, self._moments)
        means += gate * (1 - momentum) * (gradient - means)
        squares += gate * (1 - beta_2) * (tf.square(gradient) - squares)
        for variable, value in zip(self._moments, (means, squares), strict=True):
            variable.assign(value, read_value=False)
        unbiased = rates * (tf.sqrt(1 - beta_2**count) / (1 - momentum**count))
        # With an epsilon of 0, the padding would give 0 / 0.
        return tf.math.divide_no_nan(unbiased * means, tf.sqrt(squares) + self.options.epsilon), means

    def _muon(self, steps: tf.Tensor, means: tf.Tensor, gradient: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
        """Return Adam's `steps`, with those of the heads' hidden kernels turned into Muon's direction.

        Each step keeps its length, so that a head which has had no gradient for a while comes to rest.
        """
        steps, nesterov = self.layout.split(steps), self.layout.split(momentum * means + (1 - momentum) * gradient)
        kernels = {key: x for key, x in nesterov.items() if _is_of_the_heads(key) and _suits_muon(x.shape)}
        for key, direction in orthogonalised(kernels).items():
            matrix = math.prod(direction.shape[:-1]), direction.shape[-1]
            steps[key] = direction * tf.sqrt(tf.nn.l2_loss(steps[key]) * (2 / min(matrix)))
        return self.layout.join(steps)

    def _read_weights(self) -> dict[str, np.ndarray]:
        return {key: read_variable(variable) for key, variable in self.weights.items()}

    def _assign_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        for key, variable in self.weights.items():
            variable.assign(arrays[key].reshape(variable.shape))

    def restore(self, state: OptimizerState) -> None:
        """Take over the moments of `state`."""
        self._updates.assign(state.updates)
        for variable, arrays in zip(self._moments, state.moments, strict=False):
            variable.assign(self.layout.from_arrays(arrays))

    def store(self, state: OptimizerState) -> None:
        """Give `state` the moments."""
        state.updates = int(read_variable(self._updates))
        state.moments = [self.layout.to_arrays(read_variable(variable)) for variable in self._moments]

    def show_average(self, state: OptimizerState) -> None:
        """With EMA_DECAY, put the averaged weights into the model, and keep the raw weights in `state`."""
        if self._average is not None:
            average = self.layout.to_arrays(read_variable(self._average))
            state.raw_weights, state.average_checksum = self._read_weights(), _checksum(average)
            self._assign_weights(average)

    def hide_average(self, state: OptimizerState) -> None:
        """Undo `show_average`. If the model's weights have been changed since, training goes on from them."""
        if self._average is None and state.raw_weights is None:
            return
        shown = self._read_weights()
        if self._average is not None:
            self._average.assign(self.layout.from_arrays(shown))
        if state.raw_weights is not None and state.average_checksum == _checksum(shown):
            self._assign_weights(state.raw_weights)
        state.raw_weights = state.average_checksum = None
