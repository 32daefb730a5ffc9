"""ParallelModel around ordinary Keras models, against the same model on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.model import BatchNorm
from mrcnn.network.distribute.replicas import local_replicas
from mrcnn.parallel_model import ParallelModel

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(14, 4)).astype(np.float32), RNG.normal(size=(14, 2)).astype(np.float32)


def regressor(*middle):
    tf.keras.utils.set_random_seed(0)
    x = features = keras.Input((4,))
    for layer in (keras.layers.Dense(5, "tanh", kernel_regularizer="l2"), *middle, keras.layers.Dense(2)):
        x = layer(x)
    return keras.Model(features, x)


class Mixed(keras.Model):
    """Rows, a scalar, and one of each whose rank is unknown until it runs, as that of matterport's losses is."""

    def call(self, inputs, training=None):
        x = inputs["a"] + inputs["b"]

        def unknown_rank(value):
            return tf.raw_ops.PlaceholderWithDefault(input=value, shape=None)

        mean = tf.reduce_mean(x)
        return {"rows": 2 * x, "mean": mean, "late_rows": unknown_rank(x[:, 0]), "late_mean": unknown_rank(mean)}


@pytest.mark.parametrize("how", ["eager", "traced", "predict"])
@pytest.mark.parametrize("rows", [1, 2, 3, 7])
def test_rows_are_joined_in_order_and_scalars_averaged(how, rows):
    model, inputs = ParallelModel(Mixed(), 3, "cpu"), {"a": X[:rows], "b": X[-rows:]}
    spec = {name: tf.TensorSpec([None, 4]) for name in inputs}
    run = {
        "eager": model,
        "traced": tf.function(lambda batch: model(batch), input_signature=[spec]),
        "predict": lambda batch: model.predict(batch, batch_size=4),
    }[how]
    x = X[:rows] + X[-rows:]
    want = {"rows": 2 * x, "mean": x.mean(), "late_rows": x[:, 0], "late_mean": x.mean()}
    for name, got in run(inputs).items():
        assert np.shape(got) == np.shape(want[name])
        np.testing.assert_allclose(got, want[name], atol=1e-6)


def test_each_replica_computes_its_own_rows_on_its_own_device():
    seen = []

    class Witness(keras.layers.Layer):
        def call(self, x):
            if tf.executing_eagerly():
                seen.append(((x + 1).device[-5:], len(x)))
            return x

    model = ParallelModel(regressor(Witness()), 3, "cpu")
    seen.clear()
    model(X[:7])
    assert seen[-3:] == [("CPU:0", 3), ("CPU:1", 2), ("CPU:2", 2)]


@pytest.mark.parametrize("built_in_scope", [False, True])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_fit_equals_fit_on_one_device(built_in_scope, batch_norm):
    # Keras 2.10's own layer cannot be synchronised.
    can_synchronise = hasattr(keras.layers.BatchNormalization(), "synchronized")
    layer = keras.layers.BatchNormalization if can_synchronise else BatchNorm

    def build():
        return regressor(*[layer(momentum=0.5)] * batch_norm)

    def fit(model):
        model.compile(tf.keras.optimizers.SGD(0.5, momentum=0.9, global_clipnorm=0.1), "mse", metrics=["mae"])
        # Batches of 4, 4, 4 and 2 rows on three replicas: none divides, and the last is too small.
        return model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, validation_data=(X, Y), verbose=0).history

    with (local_replicas(3, "cpu") if built_in_scope else local_replicas(1, "cpu")).scope():
        inner = build()
    alone, parallel = build(), ParallelModel(inner, 3, "cpu")
    want, got = fit(alone), fit(parallel)
    assert got.keys() == want.keys()
    # Keras 2 moves a shared average once for each replica, which only approximates one move.
    # And our layer's variance is unbiased by the count of rows, which the last batch has once on each replica.
    rough = batch_norm and (layer is BatchNorm or (not built_in_scope and keras.__version__ < "3"))
    for name in want if not rough else ("loss", "mae"):
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4)
    for mine, its in zip(inner.trainable_weights, alone.trainable_weights, strict=True):
        np.testing.assert_allclose(mine.numpy(), its.numpy(), atol=1e-5)
    assert np.abs(alone.get_weights()[0] - build().get_weights()[0]).max() > 1e-3


def test_summary_saving_and_loading_go_to_the_inner_model(tmp_path, capsys):
    model, path = ParallelModel(regressor(), 2, "cpu"), str(tmp_path / "a.weights.h5")
    model.summary()
    assert model.inner_model.layers[1].name in capsys.readouterr().out
    model.set_weights([weight + 1 for weight in model.get_weights()])
    model.save_weights(path)
    model.save(str(tmp_path / "a.h5"))
    plain, again = regressor(), ParallelModel(regressor(), 3, "cpu")
    plain.load_weights(path)
    again.load_weights(path)
    for restored in (plain, again, keras.models.load_model(str(tmp_path / "a.h5"))):
        np.testing.assert_allclose(restored(X), model(X), atol=1e-5)


def test_a_model_from_a_strategy_of_another_size_is_refused():
    with local_replicas(2, "cpu").scope():
        inner = regressor()
    with pytest.raises(ValueError, match=r"2 replicas.*gpu_count is 3"):
        ParallelModel(inner, 3, "cpu")
