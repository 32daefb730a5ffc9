"""The flat optimizers against Keras's own, and the settings that choose them."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from mrcnn.config import LOSS_NAMES, validate
from mrcnn.model import MaskRCNN
from mrcnn.training.keras_optimizers import describe_schedule, momentum_of, options_of, rate_of
from mrcnn.training.optimizers import Optimizer, schedule_factor
from mrcnn.training.state import OptimizerState
from mrcnn.weights.h5 import read_training_state
from tests.support import Data, tiny_config, update_error, weights_in, weights_of

optimizers = tf.keras.optimizers
SHAPES = {"res1/kernel": (3, 3, 2, 5), "res1/bias": (5,), "mrcnn_a/kernel": (16, 8), "mrcnn_a/gamma": (70,)}
NO_LOSSES = {"LOSS_WEIGHTS": dict.fromkeys(LOSS_NAMES, 0)}


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    return {key: rng.normal(size=shape).astype(np.float32) for key, shape in SHAPES.items()}


def stepped(keras_optimizer, gradients, **settings):
    """The weights after our steps along `gradients`."""
    config = tiny_config(**{"WEIGHT_DECAY": 0, "GRADIENT_CLIP_NORM": None} | settings)
    weights = {key: tf.Variable(value) for key, value in random_arrays(0).items()}
    ours = Optimizer(weights, options_of(keras_optimizer, config))
    numbers = tf.constant(rate_of(keras_optimizer)), tf.constant(momentum_of(keras_optimizer)), tf.constant(True)
    for gradient in gradients:
        ours.apply(ours.layout.join(weights), ours.layout.join(gradient), *numbers)
    return {key: variable.numpy() for key, variable in weights.items()}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.8}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "clipvalue": 0.5}),
        ("SGD", {"momentum": 0.8, "weight_decay": 0.3, "clipnorm": 3.0}),
        ("SGD", {"global_clipnorm": 2.0}),
        ("Adam", {}),
        ("Adam", {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.1, "weight_decay": 0.2}),
        ("AdamW", {"weight_decay": 0.5}),
    ],
)
def test_each_option_of_a_keras_optimizer_moves_the_weights_as_keras_does(kind, options):
    gradients, reference = [random_arrays(seed) for seed in range(1, 7)], getattr(optimizers, kind)(0.1, **options)
    variables = {key: tf.Variable(value) for key, value in random_arrays(0).items()}
    for gradient in gradients:
        reference.apply_gradients([(tf.constant(gradient[key]), variable) for key, variable in variables.items()])
    # A step on a gradient that is not finite leaves no trace.
    gradients.insert(3, {**gradients[0], "res1/bias": np.float32([0, 0, np.inf, np.nan, 0])})
    for key, value in stepped(getattr(optimizers, kind)(0.1, **options), gradients).items():
        np.testing.assert_allclose(value, variables[key].numpy(), atol=2e-5, err_msg=key)


def excluding():
    optimizer = optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (optimizers.RMSprop, "RMSprop"),
        (lambda: optimizers.Adam(amsgrad=True), "amsgrad"),
        (lambda: optimizers.SGD(use_ema=True), "use_ema.*EMA_DECAY"),
        (lambda: optimizers.SGD(gradient_accumulation_steps=2), "gradient_accumulation_steps"),
        (lambda: optimizers.SGD(loss_scale_factor=8.0), "loss_scale_factor"),
        (excluding, "exclude_from_weight_decay"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, name):
    with pytest.raises(ValueError, match=name):
        options_of(make(), tiny_config())


def test_adamw_shrinks_only_kernels_and_the_backbone_has_a_rate_of_its_own():
    start, zeros = random_arrays(0), {key: np.zeros(shape, np.float32) for key, shape in SHAPES.items()}
    end = stepped(optimizers.Adam(0.1), [zeros], OPTIMIZER="adamw", WEIGHT_DECAY=0.5, BACKBONE_LR_FACTOR=0.2)
    for key, factor in zip(SHAPES, (0.99, 1, 0.95, 1), strict=True):
        np.testing.assert_allclose(end[key], factor * start[key], rtol=1e-6)
    gradient = random_arrays(1)
    end = stepped(optimizers.SGD(0.1), [gradient], BACKBONE_LR_FACTOR=0.2)
    for key, rate in zip(SHAPES, (0.02, 0.02, 0.1, 0.1), strict=True):
        np.testing.assert_allclose(end[key], start[key] - rate * gradient[key], atol=1e-6)


def test_the_schedules_warm_up_and_fall():
    def factors(first, end, **settings):
        return [float(schedule_factor(tiny_config(**settings), step, first, end)) for step in range(first, end)]

    steps = factors(0, 7, LR_WARMUP_STEPS=4, LR_DECAY_STEPS=[5, 6], LR_DECAY_FACTOR=0.5)
    assert steps == [0.25, 0.5, 0.75, 1, 1, 0.5, 0.25]
    assert factors(0, 5, LR_WARMUP_STEPS=2, LR_SCHEDULE="cosine") == pytest.approx([0.5, 1, 1, 0.75, 0.25])
    assert factors(10, 12, LR_WARMUP_STEPS=2, LR_SCHEDULE="cosine") == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    "settings",
    [
        {"EMA_DECAY": 1},
        {"EMA_DECAY": "0.9"},
        {"BACKBONE_LR_FACTOR": -1},
        {"LR_DECAY_STEPS": [3], "LR_SCHEDULE": "cosine"},
    ],
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        validate(tiny_config(**settings))


def test_a_keras_schedule_counts_from_its_stage_and_resumes(tmp_path):
    """Without losses, AdamW shrinks a kernel by the rate at each step, which shows the rates that were used."""
    config = tiny_config(OPTIMIZER="adamw", WEIGHT_DECAY=1, **NO_LOSSES)
    model, schedule = MaskRCNN("training", config, tmp_path), optimizers.schedules.ExponentialDecay(0.4, 1, 0.5)
    start, model.epoch = weights_of(model)["mrcnn_mask/kernel"], 3
    model.train(Data(), None, schedule, 4, "mrcnn_mask")
    model.load_weights(model.find_last())
    model.train(Data(), None, schedule, 5, "mrcnn_mask")
    want = start * math.prod(1 - rate for rate in (0.4, 0.2, 0.1, 0.05))
    np.testing.assert_allclose(weights_of(model)["mrcnn_mask/kernel"], want, rtol=1e-5)


def test_a_schedule_around_another_is_known_again_by_its_settings():
    class Around(optimizers.schedules.LearningRateSchedule):
        def __init__(self, steps):
            self.inner = optimizers.schedules.CosineDecay(0.1, steps)

        def __call__(self, step):
            return self.inner(step)

        def get_config(self):
            return {"inner": self.inner}

    first, same, other = map(describe_schedule, [optimizers.SGD(Around(steps)) for steps in (5, 5, 6)])
    assert first == same != other


def test_the_average_is_validated_and_shipped_and_both_sets_resume(tmp_path):
    settings = {"OPTIMIZER": "adamw", "LR_SCHEDULE": "cosine", "EMA_DECAY": 0.3, "STEPS_PER_EPOCH": 3}
    model, raw, shown = MaskRCNN("training", tiny_config(**settings), tmp_path / "a"), [], []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: raw.append(weights_of(model)),
        on_test_begin=lambda logs: shown.append(weights_of(model)),
    )
    average = start = weights_of(model)
    model.train(Data(), Data(), 0.01, 2, "mrcnn_mask.*", custom_callbacks=[watch])
    for count, weights in enumerate(raw, 1):
        decay = min(0.3, (1 + count) / (10 + count))
        average = {key: decay * average[key] + (1 - decay) * weights[key] for key in start}
    assert update_error(start, raw[-1], average) > 0.01
    for weights in (shown[-1], weights_of(model), weights_in(model.find_last())):
        assert update_error(start, weights, average) < 1e-4

    resumed = MaskRCNN.from_checkpoint(
        model.checkpoint_for(1), "training", tmp_path / "b", DEVICE="cpu", DATA_WORKERS=0
    )
    resumed.train(Data(), None, 0.01, 2, "mrcnn_mask.*")
    assert update_error(start, weights_of(resumed), weights_of(model)) < 1e-5
    np.testing.assert_allclose(*(read_training_state(x.find_last())[1] for x in (resumed, model)), atol=1e-6)


def test_training_goes_on_from_weights_that_replace_the_average():
    weights = {key: tf.Variable(value) for key, value in random_arrays(0).items()}
    optimizer = Optimizer(weights, options_of(optimizers.SGD(), tiny_config(EMA_DECAY=0.9)))
    state = OptimizerState(0.1, {}, 0.1, "sgd")
    optimizer.show_average(state)
    for key, value in random_arrays(1).items():
        weights[key].assign(value)
    optimizer.hide_average(state)
    np.testing.assert_equal({key: x.numpy() for key, x in weights.items()}, random_arrays(1))


def test_adams_state_in_format_1_is_read():
    values = {"requested_rate": 0.1, "weights": [["a", 2], ["b", 1]], "rate": 0.1, "rule": "adam"}
    state = OptimizerState.from_stored(values, np.float32([1, 2, 3, 4, 5, 6, 7]))
    np.testing.assert_equal(state.moments, [{"a": [1, 2], "b": [3]}, {"a": [4, 5], "b": [6]}])
    assert state.updates == 7
