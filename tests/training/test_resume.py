import shutil

import keras
import numpy as np
import pytest

from mrcnn.model import Flip, LoaderError, MaskRCNN
from mrcnn.weights.h5 import read_training_state
from tests.support import Data, tiny_config, update_error, weights_of

pytestmark = pytest.mark.gpu

DATA = Data(7, {3: "empty"})
SCHEDULE = {"LR_WARMUP_STEPS": 4, "LR_DECAY_STEPS": [5], "IMAGES_PER_GPU": 2}


def train(model, epochs, rate=0.01, layers="heads"):
    halve = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: halve_rate(model.keras_model.optimizer))
    model.train(DATA, None, rate, epochs, layers, Flip(), [halve])
    return model


def halve_rate(optimizer):
    optimizer.learning_rate.assign(optimizer.learning_rate * 0.5)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    model = MaskRCNN("training", tiny_config(**SCHEDULE), tmp_path_factory.mktemp("logs"))
    return weights_of(model), train(model, 3)


def from_first_epoch(unbroken, folder, **settings):
    # No SEED: the data's order has to come from the checkpoint.
    model = MaskRCNN("training", tiny_config(**SCHEDULE | settings, SEED=None), folder)
    model.load_weights(unbroken[1].checkpoint_for(1))
    return model


@pytest.mark.parametrize(("replicas", "error"), [(1, 1e-5), (2, 1e-3)])
def test_a_resumed_run_ends_where_an_unbroken_one_does(unbroken, tmp_path, replicas, error):
    resumed = train(from_first_epoch(unbroken, tmp_path, GPU_COUNT=replicas, IMAGES_PER_GPU=2 // replicas), 3)
    assert update_error(unbroken[0], weights_of(resumed), weights_of(unbroken[1])) < error
    want = unbroken[1].keras_model.history.history["loss"][1:]
    np.testing.assert_allclose(resumed.keras_model.history.history["loss"], want, rtol=error)


@pytest.mark.parametrize("change", [{"rate": 0.02}, {"layers": "mrcnn_mask"}])
def test_other_layers_or_another_rate_start_a_fresh_optimiser(unbroken, tmp_path, change):
    """With every loss weighted by 0, only inherited momentum can move a weight."""
    still = {"LOSS_WEIGHTS": dict.fromkeys(tiny_config().LOSS_WEIGHTS, 0), "WEIGHT_DECAY": 0}
    model = from_first_epoch(unbroken, tmp_path, **still)
    before = weights_of(model)
    np.testing.assert_equal(weights_of(train(model, 2, **change)), before)
    assert read_training_state(unbroken[1].checkpoint_for(1))[1].any()
    assert read_training_state(model.find_last())[0]["step"] == 4


def test_a_data_fault_saves_the_steps_taken_and_a_schedule_does_not_repeat(tmp_path):
    data, rates = Data(8), []
    model = MaskRCNN("training", tiny_config(STEPS_PER_EPOCH=3), tmp_path)
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    spoil = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: data.faults.update(dict.fromkeys(range(8), "bug"))
    )
    with pytest.raises(LoaderError, match="polygons"):
        model.train(data, None, 0.02, 1, "mrcnn_mask", custom_callbacks=[halve, spoil])
    model.load_weights(model.find_last())
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(model.keras_model.optimizer.learning_rate.numpy())
    )
    model.train(Data(8), None, 0.02, 1, "mrcnn_mask", custom_callbacks=[halve, watch])
    assert rates == pytest.approx([0.01, 0.01])


def test_a_copied_checkpoint_says_that_it_starts_a_new_run(unbroken, tmp_path, capsys):
    model = MaskRCNN("training", tiny_config(), tmp_path)
    model.load_weights(shutil.copy(unbroken[1].checkpoint_for(2), tmp_path))
    assert model.epoch == 0
    assert "starts a new run" in capsys.readouterr().out


def test_no_checkpoint_is_pruned_by_default(unbroken):
    assert all(read_training_state(unbroken[1].checkpoint_for(epoch)) for epoch in (1, 2, 3))
