"""The same batch, cut up in different ways, gives the same training."""

import functools
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from mrcnn.model import Flip, MaskRCNN
from tests.support import RECIPE, Data, tiny_config, training_step, update_error, weights_of

pytestmark = pytest.mark.gpu

# Images differ in their numbers of objects, and some replicas get none.
DATA = Data(12, {1: "empty", 4: "empty", 5: "empty", 8: "empty"})
SETTINGS = {"TRAIN_ON_EMPTY_IMAGES": True, "GRADIENT_CLIP_NORM": 1.0, "WEIGHT_DECAY": 0.1}


@functools.cache
def trained(replicas, images, train_bn=False, rate=0.02, **settings):
    config = tiny_config(GPU_COUNT=replicas, IMAGES_PER_GPU=images, TRAIN_BN=train_bn, **SETTINGS | settings)
    with tempfile.TemporaryDirectory() as folder:
        model = MaskRCNN("training", config, folder)
        start = weights_of(model)
        model.train(DATA, DATA, rate, 1, "all", augmentation=Flip())
    return SimpleNamespace(start=start, end=weights_of(model), history=model.keras_model.history.history)


def assert_same_training(got, want):
    assert got.history.keys() == want.history.keys()
    for name, values in want.history.items():
        assert values[0] > 0
        np.testing.assert_allclose(got.history[name], values, rtol=1e-3, err_msg=name)
    # Apart, since the moving statistics' change would hide an error in the weights'.
    for moving in {"moving" in key for key in want.start if (want.start[key] != want.end[key]).any()}:
        start = {key: value for key, value in want.start.items() if ("moving" in key) == moving}
        assert update_error(start, got.end, want.end) < 1e-3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("replicas", "images"), [(2, 3), slow(3, 2), slow(6, 1)])
def test_the_replica_count_changes_nothing(replicas, images):
    assert_same_training(trained(replicas, images), trained(1, 6))


@pytest.mark.parametrize("whitening", [slow(False), True])
def test_nor_does_it_with_the_parts_and_the_optimizer_of_mrcnn_train(whitening):
    settings = RECIPE | {"WHITENING": whitening, "TOP_DOWN_PYRAMID_SIZE": 24, "MASK_HEAD_WIDTH": 24, "rate": 0.0015}
    assert_same_training(trained(2, 2, **settings), trained(1, 4, **settings))


@pytest.mark.slow
def test_trained_batch_norm_is_synchronised():
    alone = trained(1, 6, None)
    assert (alone.start["bn2_conv1/moving_mean"] != alone.end["bn2_conv1/moving_mean"]).all()
    assert_same_training(trained(3, 2, None), alone)


def test_accumulating_takes_the_mean_of_the_batches_gradients(tmp_path):
    """Without momentum or clipping a step is linear in its gradient, so single steps give the answer."""
    from mrcnn.loader.example import ExampleSource
    from mrcnn.network.variables import flat_variables
    from mrcnn.training.feed import step_once

    config = tiny_config(GRADIENT_CLIP_NORM=None, GRADIENT_ACCUMULATION_STEPS=3, STEPS_PER_EPOCH=1, LEARNING_MOMENTUM=0)
    model = MaskRCNN("training", config, tmp_path)
    start = weights_of(model)
    model.train(Data(), None, 0.01, 1, "heads")
    accumulated, singles = weights_of(model), []
    step, source = training_step(model), ExampleSource(Data(), config, config.SEED)
    for draw in range(3):
        for key, variable in flat_variables(model.inner_model).items():
            variable.assign(start[key])
        step_once(step, [[source.example(draw)]], 0.01, 0)
        singles.append(weights_of(model))
    mean = {key: np.mean([single[key] for single in singles], 0, dtype=float) for key in start}
    assert update_error(start, accumulated, mean) < 1e-3
    assert update_error(start, singles[0], mean) > 0.1
