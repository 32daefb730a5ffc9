import functools
import logging

import numpy as np
import pytest
import tensorflow as tf

from mrcnn.model import MaskRCNN
from mrcnn.training import loop, state
from mrcnn.weights.h5 import read_training_state
from tests.support import Data, tiny_config, update_error, weights_in, weights_of

pytestmark = pytest.mark.gpu

# Given ROIs, so that rounding cannot change which are sampled.
FIXED = {"USE_RPN_ROIS": False, "STEPS_PER_EPOCH": 1, "HEAD_INIT": "fine_tuning"}


def one_step(folder, **settings):
    model = MaskRCNN("training", tiny_config(**FIXED | settings), folder)
    start = weights_of(model)
    model.train(Data(), None, 0.01, 1, "heads")
    return model, start


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return one_step(tmp_path_factory.mktemp("exact"))


@pytest.mark.parametrize(("precision", "error"), [("mixed_float16", 0.02), ("mixed_bfloat16", 0.1)])
def test_a_mixed_step_is_close_to_the_exact_one(tmp_path, exact, precision, error):
    model, start = one_step(tmp_path, PRECISION=precision)
    assert 1e-5 < update_error(start, weights_in(model.find_last()), weights_of(exact[0])) < error
    assert {weight.dtype.name for weight in weights_in(model.find_last()).values()} == {"float32"}

    def dtype(name):
        return tf.as_dtype(model.keras_model.get_layer(name).output.dtype).name

    assert dtype("fpn_p2") == dtype("mrcnn_mask_conv1") == precision.removeprefix("mixed_")
    assert {dtype(name) for name in ("ROI", "rpn_bbox", "mrcnn_bbox", "mrcnn_mask_loss")} == {"float32"}
    found = MaskRCNN.from_checkpoint(model.find_last(), PRECISION=precision).detect([Data().load_image(0)])[0]
    assert np.isfinite(found["scores"]).all()


def test_an_overflow_lowers_the_loss_scale_on_all_replicas_alike(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loop, "OptimizerState", functools.partial(state.OptimizerState, loss_scale=2.0**30))
    with caplog.at_level(logging.INFO, "mrcnn"):
        model, start = one_step(tmp_path, PRECISION="mixed_float16", GPU_COUNT=2, STEPS_PER_EPOCH=16)
    overflows = sum("overflowed" in message for message in caplog.messages)
    assert 3 < overflows < 16
    assert read_training_state(model.find_last())[0]["optimiser"]["loss_scale"] == 2.0 ** (30 - overflows)
    assert_replicas_agree(model)
    assert all(np.isfinite(value).all() for value in weights_of(model).values())
    assert (weights_of(model)["fpn_p2/kernel"] != start["fpn_p2/kernel"]).any()


def assert_replicas_agree(model):
    from mrcnn.network.variables import flat_variables

    for variable in flat_variables(model.inner_model).values():
        np.testing.assert_array_equal(*variable.values)


def test_the_loss_scale_doubles_after_enough_clean_steps(tmp_path, monkeypatch):
    nearly = {"loss_scale": 8.0, "steps_since_overflow": state.STEPS_TO_DOUBLE_LOSS_SCALE - 2}
    monkeypatch.setattr(loop, "OptimizerState", functools.partial(state.OptimizerState, **nearly))
    model, _ = one_step(tmp_path, PRECISION="mixed_float16", STEPS_PER_EPOCH=3)
    stored = read_training_state(model.find_last())[0]["optimiser"]
    assert (stored["loss_scale"], stored["steps_since_overflow"]) == (16, 1)
