"""One training step, the same on any number of replicas.

Each replica divides its loss sums by the counts of the whole batch, so the replicas' gradients add up to the
gradient on one device. They are summed in buckets while the backward pass runs, and only then clipped and checked.
Whatever changes from step to step is in variables, so a step is one compiled call that needs nothing from Python.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.compat import all_variables
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.rcnn import RCNN
from mrcnn.network.replica_sums import sum_over_replicas
from mrcnn.network.variables import first_copy, flat_variables, leaf_layers, read_variable
from mrcnn.training.optimizers import Optimizer, OptimizerOptions, own_variable, schedule_factor
from mrcnn.training.shared_trace import Inputs, ReplicaFunction, compile_for_replicas
from mrcnn.training.state import FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_LOSS_SCALE, OptimizerState
from mrcnn.training.whitening import Matrices

Signature = Mapping[str, tf.TensorSpec]
# A compiled step takes inputs by batch and by local replica, and returns the vector that `read_report` takes.
CompiledStep = Callable[[Sequence[Sequence[Inputs]]], tf.Tensor]
_numbers = itertools.count()


class StepReport(NamedTuple):
    """What a step or a validation batch gives. It is the same on every replica."""

    losses: np.ndarray  # in the order of `log_names`
    applied: bool  # False if a loss or a gradient was not finite, and nothing changed
    loss_scale: float
    rate: float  # after warm-up and decay
    message: np.ndarray  # the sum of what the machines gave to `set_control`


class TrainingStep:
    """The compiled functions and their variables, for the layers of `model` that are trainable now.

    Args:
        message_size: how many numbers each machine sends along with its gradient.
        steps: the run's steps from the start of this optimizer to the end of training, for schedules.
        whitening: the result of `measure_whitening`, if the optimizer whitens its steps.
    """

    def __init__(
        self,
        model: keras.Model,
        network: RCNN,
        replicas: Replicas,
        config: Config,
        options: OptimizerOptions,
        message_size: int = 0,
        steps: range = range(0),
        whitening: Matrices | None = None,
    ) -> None:
        self.network, self.replicas, self.config, self.steps = network, replicas, config, steps
        self.log_names = ("loss", *network.loss_names)
        self.trained = flat_variables(model, trainable=True)
        # A forward pass changes the moving averages of these batch norm layers.
        live = {x.name for x in leaf_layers(model) if x.trainable and getattr(x, "forced_training", None) is not False}
        self._statistics = [v for key, v in flat_variables(model, False).items() if key.rpartition("/")[0] in live]
        self._scales_loss = network.config.PRECISION == "mixed_float16"
        self._batches = config.GRADIENT_ACCUMULATION_STEPS
        with replicas.scope():
            self.optimizer = Optimizer(self.trained, options, whitening, on_gpu=network.target == "gpu")
            self._step, self._clean_steps = own_variable(0, tf.int64), own_variable(0, tf.int64)
            self._loss_scale = own_variable(FIRST_LOSS_SCALE if self._scales_loss else 1.0)
            # This holds the rate, the momentum and the message on a machine's first replica, and zeros on the others.
            self._control = own_variable(np.zeros(2 + message_size, np.float32))
            shapes = [list(self.optimizer.layout.shape), [len(self.log_names)], []] if self._batches > 1 else []
            # Accumulation sums the gradient, the losses and the batches, and keeps the statistics from before the step.
            self._sums = [own_variable(np.zeros(shape, np.float32)) for shape in shapes]
            self._kept = [own_variable(read_variable(v), v.dtype) for v in self._statistics] if self._sums else []
        own = [self._step, self._clean_steps, self._loss_scale, self._control, *self._sums, *self._kept]
        self.variables = [*all_variables(model), *self.optimizer.variables, *own]
        self._last_control = np.zeros(2 + message_size, np.float32)
        self._number = next(_numbers)
        self.traced: dict[tuple[object, ...], tf.types.experimental.ConcreteFunction] = {}

    def restore(self, step: int, state: OptimizerState) -> None:
        self._step.assign(step)
        self.optimizer.restore(state)
        if self._scales_loss:
            self._loss_scale.assign(state.loss_scale)
            self._clean_steps.assign(state.steps_since_overflow)

    def store(self, state: OptimizerState) -> None:
        self.optimizer.store(state)
        if self._scales_loss:
            state.loss_scale = float(read_variable(self._loss_scale))
            state.steps_since_overflow = int(read_variable(self._clean_steps))

    def set_control(self, rate: float, momentum: float, message: Sequence[float] = ()) -> None:
        """Set what the coming steps use and send. Only the chief's rate and momentum count."""
        control = np.zeros_like(self._last_control)
        control[:2], control[2 : 2 + len(message)] = (rate, momentum) if self.replicas.is_chief else 0, message
        if not np.array_equal(control, self._last_control):
            first_copy(self._control).assign(control)
            self._last_control = control

    def read_report(self, vector: tf.Tensor) -> StepReport:
        losses, (applied, loss_scale, rate), message = np.split(vector.numpy(), np.cumsum([len(self.log_names), 3]))
        return StepReport(losses, bool(applied), float(loss_scale), float(rate), message)

    def training(self, signature: Signature) -> CompiledStep:
        """Return the step on the mean gradient of GRADIENT_ACCUMULATION_STEPS batches, traced once a signature."""
        if self._batches == 1:
            train = self._compiled(self._train, signature)
            return lambda batches: train(list(batches[0]))[0]
        accumulate, apply = self._compiled(self._accumulate, signature), self._compiled(self._apply_sums, {})

        def step(batches: Sequence[Sequence[Inputs]]) -> tf.Tensor:
            for batch in batches:
                accumulate(list(batch))
            return apply([{} for _ in self.replicas.devices])[0]

        return step

    def validation(self, signature: Signature) -> CompiledStep:
        """Return the function that computes the losses of one batch."""
        validate = self._compiled(self._validate, signature)
        return lambda batches: validate(list(batches[0]))[0]

    def _compiled(self, function: ReplicaFunction, signature: Signature) -> tf.types.experimental.ConcreteFunction:
        key = function.__name__, *signature.values()
        if key not in self.traced:
            label = self._number, function.__name__
            self.traced[key] = compile_for_replicas(self.replicas, function, dict(signature), self.variables, label)
        return self.traced[key]

    # The rest runs on each replica, inside the graph.

    def _loss_shares(self, batch: Inputs, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return this replica's share of the total loss, and of all losses in `log_names`, without weight decay."""
        sums, counts = map(tf.stack, zip(*self.network.losses(batch, training).values(), strict=True))
        if batch["images"].dtype.is_floating:
            # The network may hide a bad pixel: oneDNN's fused convolution and ReLU makes 0 of NaN.
            sums += tf.where(tf.reduce_all(tf.math.is_finite(batch["images"])), 0.0, np.nan)
        weights = tf.constant([self.config.LOSS_WEIGHTS.get(name, 1.0) for name in self.log_names[1:]], tf.float32)
        # The counts are known once the ROIs are sampled, so they are summed while the heads run.
        parts = sums * (weights / tf.maximum(sum_over_replicas(counts), 1))
        layers = [self.network.pyramid.model, *(x for part in self.network.all_parts[1:] for x in part.held_layers())]
        regularisers = [tf.cast(x, tf.float32) / self.replicas.count for layer in layers for x in layer.losses]
        total = tf.add_n([tf.reduce_sum(parts), *regularisers])
        return total, tf.concat([tf.reshape(total, [1]), parts], 0)

    def _gradients(self, batch: Inputs) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """Return this replica's gradients, times the loss scale, and its shares of the losses."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(self.trained.values()))
            total, shares = self._loss_shares(batch, training=True)
        found = tape.gradient(total, list(self.trained.values()), tf.convert_to_tensor(self._loss_scale))
        return {
            key: tf.zeros(variable.shape) if gradient is None else gradient
            for (key, variable), gradient in zip(self.trained.items(), found, strict=True)
        }, shares

    def _train(self, batch: Inputs) -> tf.Tensor:
        statistics = [tf.identity(variable) for variable in self._statistics]
        gradients, shares = self._gradients(batch)
        layout = self.optimizer.layout
        buckets = layout.buckets() if self.replicas.count > 1 else [layout.keys]
        return self._update([layout.pieces(gradients, keys) for keys in buckets], shares, statistics)

    def _accumulate(self, batch: Inputs) -> tf.Tensor:
        first = tf.equal(self._sums[-1], 0)
        for kept, variable in zip(self._kept, self._statistics, strict=True):
            kept.assign(tf.where(first, variable, kept))
        gradients, shares = self._gradients(batch)
        for total, value in zip(self._sums, (self.optimizer.layout.join(gradients), shares, 1.0), strict=True):
            total.assign_add(value)
        return shares

    def _apply_sums(self, _: Inputs) -> tf.Tensor:
        gradient, shares, count = map(tf.convert_to_tensor, self._sums)
        report = self._update([[tf.reshape(gradient / count, [-1])]], shares / count, self._kept)
        for total in self._sums:
            total.assign(tf.zeros(total.shape))
        return report

    def _update(self, buckets: list[list[tf.Tensor]], shares: tf.Tensor, statistics: Sequence[tf.Tensor]) -> tf.Tensor:
        """Sum the gradient's `buckets` over the replicas, and take the step. A skipped step restores `statistics`."""
        layout, step = self.optimizer.layout, tf.convert_to_tensor(self._step)
        scale, (rate, momentum, message) = tf.convert_to_tensor(self._loss_scale), tf.split(self._control, [1, 1, -1])
        # The losses and the control values travel in the last bucket, which saves them an all-reduce of their own.
        extras = [shares, rate * self._rate_factor(step), momentum, message]
        if self.replicas.count > 1:
            *sums, last = (sum_over_replicas(tf.concat(x, 0)) for x in (*buckets[:-1], [*buckets[-1], *extras]))
            sizes = [extra.shape[0] for extra in extras]
            last, *extras = tf.split(last, [last.shape[0] - sum(sizes), *sizes])
            buckets = [[*sums, last]]
        gradient, (losses, rate, momentum, message) = tf.reshape(tf.concat(buckets[0], 0), layout.shape), extras
        if self._scales_loss:
            gradient *= 1 / scale
        # The weights are copied only after the backward pass, so that the copy does not add to the memory's peak.
        with tf.control_dependencies([gradient]):
            weights = layout.join(self.trained)
        losses = self._with_penalty(losses, weights)
        finite = tf.reduce_all(tf.math.is_finite(losses))
        applied = self.optimizer.apply(weights, gradient, tf.squeeze(rate), tf.squeeze(momentum), finite)
        for variable, before in zip(self._statistics, statistics, strict=True):
            variable.assign(tf.where(applied, variable, before))
        if self._scales_loss:
            self._adjust_loss_scale(scale, applied, overflowed=finite & ~applied)
        self._step.assign(step + 1)
        return tf.concat([losses, [tf.cast(applied, tf.float32), scale], rate, message], 0)

    def _with_penalty(self, losses: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return losses + tf.pad([self.optimizer.penalty(weights)], [(0, len(self.log_names) - 1)])

    def _rate_factor(self, step: tf.Tensor) -> tf.Tensor:
        factor = schedule_factor(self.config, step, self.steps.start, self.steps.stop)
        if schedule := self.optimizer.options.schedule:
            # It is a tf.function of its own, so that AutoGraph converts any `if` in it, as it does under Keras's `fit`.
            factor *= tf.cast(tf.function(lambda steps: schedule(steps))(step - self.steps.start), tf.float32)
        return factor

    def _adjust_loss_scale(self, scale: tf.Tensor, applied: tf.Tensor, overflowed: tf.Tensor) -> None:
        clean = (self._clean_steps + tf.cast(applied, tf.int64)) * tf.cast(~overflowed, tf.int64)
        doubled = applied & (clean >= STEPS_TO_DOUBLE_LOSS_SCALE)
        self._loss_scale.assign(tf.where(overflowed, tf.maximum(scale / 2, 1), tf.where(doubled, scale * 2, scale)))
        self._clean_steps.assign(clean * tf.cast(~doubled, tf.int64))

    def _validate(self, batch: Inputs) -> tf.Tensor:
        _, shares = self._loss_shares(batch, training=False)
        summed = sum_over_replicas(tf.concat([shares, self._control[2:]], 0))
        losses, message = tf.split(summed, [shares.shape[0], -1])
        return tf.concat([self._with_penalty(losses, self.optimizer.layout.join(self.trained)), [0, 1, 0], message], 0)
