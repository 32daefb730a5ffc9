"""SGD, Adam, AdamW and Muon on all trained weights at once, with clipping, weight decay, averaging and schedules."""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.variables import read_variable
from mrcnn.training.flat import FlatLayout
from mrcnn.training.muon import matrix_shape, orthogonalised, suits_muon
from mrcnn.training.state import OptimizerState
from mrcnn.training.whitening import Matrices, Whitening
from mrcnn.weights.stored import HEAD_LAYERS

# A function from an optimizer's number of steps to its rate, such as a Keras LearningRateSchedule.
Schedule = Callable[[tf.Tensor], tf.Tensor]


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


def _is_hidden(key: str, shape: Sequence[int]) -> bool:
    return _is_of_the_heads(key) and suits_muon(shape)


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(zlib.crc32(np.ascontiguousarray(array).data) for array in arrays.values())


class Optimizer:
    """Moves `weights`, which are keyed "layer/role". It has to be made in the replicas' scope.

    Matrices are [rows, WIDTH], as `layout` has them. Every replica makes the same update to its own copies.
    """

    def __init__(
        self,
        weights: Mapping[str, tf.Variable],
        options: OptimizerOptions,
        whitening: Matrices | None = None,
        on_gpu: bool = False,
    ) -> None:
        """`whitening` is the result of `measure_whitening`, which only Muon uses."""
        self.weights, self.options, self._on_gpu, whitening = weights, options, on_gpu, whitening or {}
        self.layout = layout = FlatLayout({key: variable.shape.as_list() for key, variable in weights.items()})
        self.variables: list[tf.Variable] = []
        zeros = np.zeros(layout.shape, np.float32)
        self._updates = self._variable(0, tf.int64)
        self._moments = [self._variable(zeros) for _ in range(1 if options.rule == "sgd" else 2)]
        self._steps = [self._variable(zeros) for _ in self._moments[1:]]  # Adam writes its steps here.
        self._average = self._variable(zeros) if options.ema_decay else None
        self._shown_checksum: int | None = None

        def penalty(key: str) -> float:
            return 0 if key.endswith(("/gamma", "/beta")) else 2 * options.penalty / layout.sizes[key]

        def decay(key: str) -> float:
            return 0 if options.decay_kernels_only and len(layout.shapes[key]) < 2 else options.weight_decay

        def rate_factor(key: str) -> float:
            return 1 if _is_of_the_heads(key) else options.backbone_factor

        self._penalties, self._decays, self._rate_factors = map(self._column, (penalty, decay, rate_factor))
        self._whiten = Whitening(whitening, layout.shapes, self._variable)
        self._turned = FlatLayout({k: x for k, x in layout.shapes.items() if k in whitening or _is_hidden(k, x)})
        self._owners = self._variable(layout.owners(), tf.int64)
        # A cluster broadcasts each new variable, and TensorFlow 2.22 can crash in the broadcast of an empty one.
        self._turned_owners = self._variable(self._turned.owners(), tf.int64) if self._turned.keys else None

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
            steps = self._adam(gradient, momentum, applied, count)
            turns = options.rule == "muon" and self._turned.keys
            weights -= rates * (self._muon(steps, gradient, momentum) if turns else steps)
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

    def _adam(self, gradient: tf.Tensor, momentum: tf.Tensor, applied: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Update the moments, and return Adam's steps for a rate of 1, which one fused op adds to zeros."""
        beta_2, (steps, means, squares) = self.options.beta_2, (*self._steps, *self._moments)
        steps.assign(tf.zeros_like(gradient), read_value=False)
        tf.raw_ops.ResourceApplyAdam(
            var=steps.handle,
            m=means.handle,
            v=squares.handle,
            beta1_power=momentum**count,
            beta2_power=beta_2**count,
            lr=-1.0,
            beta1=tf.where(applied, momentum, 1.0),
            beta2=tf.where(applied, beta_2, 1.0),
            # With an epsilon of 0, a weight without a gradient would give 0 / 0.
            epsilon=max(self.options.epsilon, 1e-30),
            grad=gradient,
        )
        return tf.convert_to_tensor(steps)

    def _muon(self, steps: tf.Tensor, gradient: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
        """Return Adam's `steps`, with the heads' hidden kernels turned into Muon's direction, and any kernels whitened.

        Each step keeps its length, measured between the two halves of the whitening. So a head that has had no gradient
        for a while comes to rest.
        """
        turned, owners, steps = self._turned, tf.convert_to_tensor(self._turned_owners), self.layout.split(steps)

        def squared_lengths(matrix: tf.Tensor) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(_row_squares(matrix), owners, len(turned.keys))

        nesterov = self._whiten(self.layout.split(momentum * self._moments[0] + (1 - momentum) * gradient))
        hidden = {key: nesterov[key] for key in turned.keys if _is_hidden(key, turned.shapes[key])}
        directions = turned.join(nesterov | orthogonalised(hidden, self._on_gpu))
        # The squared length of Muon's direction counts as its matrix's shorter side.
        squares = np.array([[min(matrix_shape(x)) * (key in hidden)] for key, x in turned.shapes.items()], np.float32)
        if not squares.all():
            squares = tf.where(squares > 0, squares, squared_lengths(directions))
        factors = tf.sqrt(tf.math.divide_no_nan(squared_lengths(turned.join(steps)), squares))
        return self.layout.join(steps | self._whiten(turned.split(directions * tf.gather(factors, owners))))

    def _read_weights(self) -> dict[str, np.ndarray]:
        return {key: read_variable(variable) for key, variable in self.weights.items()}

    def _assign_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        for key, variable in self.weights.items():
            # An array would be converted again for each replica.
            variable.assign(tf.constant(arrays[key], variable.dtype, variable.shape))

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
            state.raw_weights = self._read_weights()
            state.average_checksum = self._shown_checksum = _checksum(average)
            self._assign_weights(average)

    def hide_average(self, state: OptimizerState) -> None:
        """Undo `show_average`. If the model's weights have been changed since, training goes on from them."""
        if self._average is None and state.raw_weights is None:
            return
        shown = self._read_weights()
        checksum = _checksum(shown)
        if self._average is not None and checksum != self._shown_checksum:
            self._average.assign(self.layout.from_arrays(shown))
        if state.raw_weights is not None and state.average_checksum == checksum:
            self._assign_weights(state.raw_weights)
        state.raw_weights = state.average_checksum = None
