"""Steps that are queued ahead and read late, and steps that are traced once, against the plain ways."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.loader.example import ExampleSource
from mrcnn.model import MaskRCNN
from mrcnn.network.backbones.resnet import tiny_graph
from mrcnn.training.feed import step_once
from tests.support import Data, tiny_config, training_step, update_error, weights_of

LAYERS = "mrcnn_mask.*"


def trained(folder, callbacks=(), epochs=2):
    model = MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=4, VALIDATION_STEPS=3, DATA_WORKERS=1), folder)
    model.train(Data(), Data(5), 0.01, epochs, LAYERS, custom_callbacks=callbacks)
    return model


@pytest.fixture(scope="module")
def queued(tmp_path_factory):
    """No callback needs to get between its steps, and one only reads their logs."""
    folder = tmp_path_factory.mktemp("queued")
    return trained(folder, [keras.callbacks.TensorBoard(folder / "board", write_graph=False)])


def test_a_callback_gets_each_step_in_turn_and_changes_no_result(queued, tmp_path):
    events, losses = [], []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            events.append(("begin", batch))

        def on_train_batch_end(self, batch, logs=None):
            events.append(("end", batch))
            losses.append(logs["loss"])

    watched = trained(tmp_path, [Watch()])
    assert events == [(kind, batch) for batch in range(4) for kind in ("begin", "end")] * 2
    history = queued.keras_model.history.history
    assert np.reshape(losses, (2, 4)).mean(1) == pytest.approx(history["loss"], rel=1e-5)
    assert watched.keras_model.history.history["val_loss"] == pytest.approx(history["val_loss"], rel=1e-5)
    start = weights_of(MaskRCNN("training", tiny_config(), None))
    assert update_error(start, weights_of(watched), weights_of(queued)) < 1e-5


def test_ending_an_epoch_early_loses_no_image_that_was_fetched_ahead(queued, tmp_path):
    class Halves(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = False

    halved, start = trained(tmp_path, [Halves()], epochs=4), weights_of(MaskRCNN("training", tiny_config(), None))
    assert update_error(start, weights_of(halved), weights_of(queued)) < 1e-5


def test_the_step_behind_one_that_fails_is_not_taken(tmp_path):
    calls = itertools.count(1)

    def third_fails():
        if next(calls) == 3:
            raise MemoryError("the device is full")
        return np.float32(0)

    def backbone(image, stage5, train_bn):
        *stages, last = tiny_graph(image, train_bn)
        failing = lambda x: x + tf.reshape(tf.numpy_function(third_fails, [], tf.float32), [])  # noqa: E731
        return [*stages, keras.layers.Lambda(failing, output_shape=last.shape[1:])(last)]

    model = MaskRCNN("training", tiny_config(BACKBONE=staticmethod(backbone), STEPS_PER_EPOCH=6), tmp_path)
    calls = itertools.count(1)
    with pytest.raises(tf.errors.OpError, match="the device is full"):
        model.train(Data(), None, 0.01, 1, LAYERS)
    state = model.training_state
    assert (state.step, state.cursor, state.optimizer.updates) == (2, 2, 2)


class MeetsTheOthers(keras.layers.Layer):
    """Needs the strategy itself while it is traced."""

    def call(self, inputs):
        context = tf.distribute.get_replica_context()
        return (
            inputs if not context or context.num_replicas_in_sync == 1 else inputs + context.merge_call(lambda _: 0.0)
        )

    def compute_output_shape(self, input_shape):
        return input_shape


@pytest.mark.parametrize("extra", [MeetsTheOthers, keras.layers.BatchNormalization])
def test_a_backbone_with_layers_that_need_the_other_replicas_trains_as_on_one(extra):
    def backbone(image, stage5, train_bn):
        stages = tiny_graph(image, train_bn)
        return [*stages[:4], extra(name="extra")(stages[4])]

    results = []
    for replicas in (1, 2):
        config = tiny_config(BACKBONE=staticmethod(backbone), GPU_COUNT=replicas, IMAGES_PER_GPU=2 // replicas)
        model, source = MaskRCNN("training", config, None), ExampleSource(Data(), config, 0)
        model.set_trainable("extra|res5_conv2|fpn_c5p5")
        start = weights_of(model)
        assert step_once(training_step(model), [[source.example(0), source.example(1)]], 1.0).applied
        results.append(weights_of(model))
    assert update_error(start, *results) < 1e-3
