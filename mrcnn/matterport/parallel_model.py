"""ParallelModel: any Keras model, with each batch split over replicas."""

import types
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.compat import plain_copy, tf_variable, updating_statistics_once
from mrcnn.network.distribute.replicas import Replicas, local_replicas
from mrcnn.network.variables import synchronise_batch_norm

_DEFAULT_BATCH_SIZE = 32


def _split(inputs: Any, count: int) -> tuple[list[Any], tf.Tensor]:
    """Cut a nest of [batch, ...] into `count` runs of rows, and say how many rows of each run count: int32 [count].

    A batch with fewer rows than replicas goes whole to each of them, and only the first one's result counts. So no
    layer meets an empty batch, and synchronised statistics stay those of the batch.
    """
    rows = tf.shape(next(x for x in tf.nest.flatten(inputs) if x.shape.rank != 0))[0]
    index = tf.range(count)
    sizes = tf.where(rows < count, tf.where(tf.equal(index, 0), rows, 0), (rows + count - 1 - index) // count)
    starts = tf.where(rows < count, 0, tf.cumsum(sizes, exclusive=True))
    ends = tf.where(rows < count, rows, starts + sizes)

    def shard(position: int) -> Any:
        return tf.nest.map_structure(lambda x: x if x.shape.rank == 0 else x[starts[position] : ends[position]], inputs)

    return [shard(position) for position in range(count)], sizes


def _merge(parts: Sequence[tf.Tensor], sizes: tf.Tensor) -> tf.Tensor:
    """Join the replicas' values of one output: scalars by their mean over the batch's rows, the rest end to end."""

    def mean() -> tf.Tensor:
        shares = tf.cast(sizes / tf.reduce_sum(sizes), tf.float64)
        value = tf.reduce_sum(tf.stack([tf.cast(tf.reshape(part, []), tf.float64) for part in parts]) * shares)
        return tf.cast(value if parts[0].dtype.is_floating else tf.round(value), parts[0].dtype)

    def joined() -> tf.Tensor:
        return tf.concat([part[: tf.shape(part)[0] * tf.sign(sizes[i])] for i, part in enumerate(parts)], 0)

    if parts[0].shape.rank is None:
        return tf.cond(tf.equal(tf.rank(parts[0]), 0), mean, joined)
    return joined() if parts[0].shape.rank else mean()


class ParallelModel(keras.Model):
    """Runs `keras_model` on `gpu_count` replicas. Saving, loading and `summary` go to `inner_model`.

    Outputs with a batch axis are concatenated in order, and scalar outputs are averaged. To Keras this is a model
    on one device, so `fit` clips, scales and applies the whole batch's gradient once.

    Args:
        keras_model: any Keras model, built inside a strategy's scope or not.
        gpu_count: the number of replicas.
        device: "auto" for GPUs unless MRCNN_DEVICE says otherwise, or "cpu" for logical CPU devices.
    """

    def __init__(self, keras_model: Any, gpu_count: int, device: str = "auto", *, replicas: Replicas | None = None):
        super().__init__(name=f"parallel_{keras_model.name}", dtype="float32", autocast=False)
        self.inner_model = keras_model
        self.gpu_count = gpu_count
        self.replicas = replicas or _replicas_for(
            keras_model, gpu_count, Config().DEVICE if device == "auto" else device
        )
        self.jit_compile = False
        # This is a namespace, because Keras would track and lock a list.
        self._latest = types.SimpleNamespace(losses=[], predict=None, copies={}, stand_ins={})
        for name in ("inputs", "outputs", "input_names", "output_names"):
            if (value := getattr(keras_model, name, None)) is not None:
                setattr(self, name, value)
        self.built = keras_model.built

    def build(self, input_shape: Any) -> None:
        self.built = True

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.compute_output_spec(*args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        inner = self.inner_model
        if self.replicas.count == 1 or tf.distribute.has_strategy():  # in a strategy's scope, Keras splits the batch
            outputs = inner(inputs, training=training)
            self._latest.losses = list(inner.losses)
            return outputs
        inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
        if not inner.built:
            inner(inputs, training=False)
        synchronise_batch_norm(inner)
        shards, sizes = _split(inputs, len(self.replicas.devices))
        with updating_statistics_once(inner, len(shards)):
            results = self._on_replicas(shards, training)
        outputs, added_loss = tf.nest.map_structure(lambda *parts: _merge(parts, sizes), *results)
        self._latest.losses = [added_loss]
        return outputs

    def _on_replicas(self, shards: list[Any], training: bool | None) -> list[Any]:
        """Return each replica's (outputs, sum of added losses). Each backward pass also runs on its own device."""
        inner, replicas = self.inner_model, self.replicas
        variables = [tf_variable(weight) for weight in inner.trainable_weights]
        tapes = [tf.GradientTape(persistent=True) for _ in shards]
        results: list[Any] = []
        contexts: dict[tf.GradientTape, Any] = {}

        def forward(tape: tf.GradientTape, shard: Any) -> Any:
            contexts[tape] = tf.distribute.get_replica_context()
            with tape:
                tape.watch([*variables, *(x for x in tf.nest.flatten(shard) if x.dtype.is_floating)])
                outputs = inner(shard, training=training)
                return outputs, tf.add_n([tf.zeros([]), *(tf.cast(tf.reduce_sum(x), tf.float32) for x in inner.losses)])

        def backward(tape: tf.GradientTape, shard: Any, result: Any, upstream: Any) -> tuple[list[Any], list[Any]]:
            pairs = zip(tf.nest.flatten(result), tf.nest.flatten(upstream), strict=True)
            targets, seeds = zip(*((y, dy) for y, dy in pairs if y.dtype.is_floating and dy is not None), strict=True)
            sources = [x if x.dtype.is_floating else tf.zeros([]) for x in tf.nest.flatten(shard)]
            # The gradient of an all-reduce runs only in the context that the all-reduce ran in.
            with contexts[tape]:
                return tape.gradient(list(targets), (sources, variables), list(seeds))

        # A caller's tape cannot see into the replicas' threads, so the weights are passed as arguments for it to see.
        @tf.custom_gradient
        def run(*_: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            results.extend(replicas.run(forward, tapes, shards))

            def gradient(*upstream: Any, variables: Any = None) -> Any:
                by_replica = replicas.run(backward, tapes, shards, results, tf.nest.pack_sequence_as(results, upstream))
                of_inputs = [each for of_shard, _ in by_replica for each in of_shard]
                of_weights = [_add(parts) for parts in zip(*(of_weights for _, of_weights in by_replica), strict=True)]
                return (of_inputs + of_weights, [None] * len(variables)) if variables else of_inputs + of_weights

            return tf.nest.flatten(results), gradient

        flat = run(*tf.nest.flatten(shards), *(tf.convert_to_tensor(tf_variable(x)) for x in self.trainable_weights))
        return tf.nest.pack_sequence_as(results, flat)

    @property
    def trainable_weights(self) -> list[Any]:
        """The inner model's weights. During `fit`, plain copies replace mirrored ones, which Keras cannot update."""
        return [self._latest.stand_ins.get(id(weight), weight) for weight in self.inner_model.trainable_weights]

    trainable_variables = trainable_weights

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        mirrored = self.inner_model.distribute_strategy is not self.distribute_strategy
        if mirrored and not self._latest.copies:
            self._latest.copies = {id(weight): plain_copy(weight) for weight in self.inner_model.weights}
        self._latest.stand_ins = self._latest.copies
        try:
            return super().fit(*args, **kwargs)
        finally:
            self._latest.stand_ins = {}

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> Any:
        both = zip(self.inner_model.trainable_weights, self.trainable_weights, strict=True)
        pairs = [(tf_variable(weight), tf_variable(copy)) for weight, copy in both if copy is not weight]
        for variable, copy in pairs:
            copy.assign(variable)
        logs = super().train_step(data)
        for variable, copy in pairs:
            variable.assign(copy)
        return logs

    def compile(self, *args: Any, **kwargs: Any) -> None:
        # XLA cannot compile a step that spans devices.
        super().compile(*args, **{**kwargs, "jit_compile": False})

    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = "auto", **kwargs: Any) -> Any:
        """Predict as Keras does, except that for arrays a scalar output is averaged over all rows."""
        if any(kwargs.values()) or not all(isinstance(part, np.ndarray | tf.Tensor) for part in tf.nest.flatten(x)):
            return super().predict(x, batch_size, verbose, **kwargs)
        if self._latest.predict is None:
            self._latest.predict = tf.function(lambda batch: self(batch, training=False), reduce_retracing=True)
        rows, size = len(tf.nest.flatten(x)[0]), batch_size or _DEFAULT_BATCH_SIZE
        starts = range(0, rows, size)
        results = []
        for start in starts:
            outputs = self._latest.predict(tf.nest.map_structure(lambda part, i=start: part[i : i + size], x))
            with tf.device("/device:CPU:0"):
                results.append(tf.nest.map_structure(tf.identity, outputs))
        sizes = tf.constant([min(size, rows - start) for start in starts])
        with tf.device("/device:CPU:0"):
            return tf.nest.map_structure(lambda *parts: _merge(parts, sizes).numpy(), *results)

    @property
    def losses(self) -> list[tf.Tensor]:
        return self._latest.losses

    @property
    def layers(self) -> list[Any]:
        return self.inner_model.layers

    def get_layer(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.get_layer(*args, **kwargs)

    def summary(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.summary(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner_model.load_weights(*args, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        return self.inner_model.get_weights()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        self.inner_model.set_weights(weights)

    def _make_predict_function(self) -> None:
        """Scripts call this before starting threads. Nothing needs preparing."""


def _add(gradients: Sequence[Any]) -> tf.Tensor | None:
    present = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
    return tf.add_n(present) if present else None


def _replicas_for(model: Any, gpu_count: int, device: str) -> Replicas:
    """Return the replicas of the strategy that `model` was built in, if any. Its variables work in no other."""
    strategy = model.distribute_strategy
    if not isinstance(strategy, tf.distribute.MirroredStrategy):
        return local_replicas(gpu_count, device)
    if strategy.num_replicas_in_sync != gpu_count:
        raise ValueError(
            f"{model.name} was built in a strategy of {strategy.num_replicas_in_sync} replicas, but gpu_count is "
            f"{gpu_count}. Use the same number, or build the model outside the strategy's scope."
        )
    return Replicas(strategy, strategy.extended.worker_devices)
