"""Reading Keras's optimizers and callbacks.

A Keras optimizer takes no step here, but holds the rate and the momentum where callbacks look for them.
"""

import contextlib
import json
import re
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.compat import with_lr_alias
from mrcnn.training.optimizers import OptimizerOptions, Schedule

KerasOptimizer: TypeAlias = tf.keras.optimizers.Optimizer
_BATCH_HOOKS = [f"on_{kind}batch_{end}" for kind in ("", "train_", "test_") for end in ("begin", "end")]
_RULES = ("sgd", "adam", "adamw")
_REFUSED = {
    "amsgrad": "Leave it out.",
    "use_ema": "Set Config.EMA_DECAY instead.",
    "gradient_accumulation_steps": "Set Config.GRADIENT_ACCUMULATION_STEPS instead.",
    "loss_scale_factor": "Leave it out: Config.PRECISION = 'mixed_float16' scales the loss by itself.",
    "exclude_from_weight_decay": "Config.OPTIMIZER = 'adamw' decays only kernels, by Config.WEIGHT_DECAY.",
    "gradient_transformers": "Use clipnorm, clipvalue or global_clipnorm.",
}


def _is_schedule(value: object) -> bool:
    return isinstance(value, tf.keras.optimizers.schedules.LearningRateSchedule)


def keras_optimizer(rule: str, learning_rate: float | Schedule, momentum: float) -> KerasOptimizer:
    """Make the Keras optimizer that stands for Config.OPTIMIZER. Adam stands for "adamw" and "muon" too."""
    kind = tf.keras.optimizers.SGD if rule == "sgd" else tf.keras.optimizers.Adam
    if not _is_schedule(learning_rate):
        if callable(learning_rate):
            raise TypeError(f"Expected a number or a Keras LearningRateSchedule as the rate, received {learning_rate}.")
        learning_rate = float(learning_rate)
    # It lives on the host, where reading the rate does not wait for a GPU.
    with tf.device("CPU:0"):
        return with_lr_alias(kind)(learning_rate, float(momentum), **({"beta_2": 0.99} if rule == "muon" else {}))


def schedule_of(optimizer: KerasOptimizer) -> tf.keras.optimizers.schedules.LearningRateSchedule | None:
    """Find the schedule that `optimizer` was given. In newer Keras, `learning_rate` is only its present value."""
    held = (*vars(optimizer).values(), optimizer.learning_rate)
    return next((value for value in held if _is_schedule(value)), None)


def describe_schedule(optimizer: KerasOptimizer) -> str | None:
    """Return text that tells whether a later call continues this schedule or starts another."""
    schedule = schedule_of(optimizer)
    return None if schedule is None else json.dumps(schedule, sort_keys=True, default=_described)


def _described(value: object) -> object:
    """Describe `value` for JSON without its address, which differs in the process that resumes."""
    if tf.is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        return np.asarray(value).tolist()
    name = getattr(value, "__qualname__", type(value).__qualname__)
    with contextlib.suppress(NotImplementedError):
        return [name, getattr(value, "get_config", dict)()]
    return name


def rate_of(optimizer: KerasOptimizer) -> float:
    """Return the rate that callbacks can change. Under a schedule it is 1, and the schedule multiplies it."""
    return float(optimizer.learning_rate.numpy()) if schedule_of(optimizer) is None else 1.0


def momentum_of(optimizer: KerasOptimizer) -> float:
    return float(optimizer.beta_1 if hasattr(optimizer, "beta_1") else optimizer.momentum)


def _with_time_decay(schedule: Schedule | None, decay: float) -> Schedule:
    """Divide the rate by 1 + decay * steps, as does the `decay` of Keras 2's older optimizers."""
    return lambda steps: (schedule(steps) if schedule else 1.0) / (1 + decay * tf.cast(steps, tf.float32))


def options_of(optimizer: KerasOptimizer, config: Config) -> OptimizerOptions:
    """Combine the options of `optimizer` and `config`. A subclass's own `compile` may have chosen any optimizer."""
    name = type(optimizer).__name__
    if (rule := name.lower()) not in _RULES:
        raise ValueError(f"Expected SGD, Adam or AdamW as the optimizer, received {name}. Compile with one of those.")
    # Names are matched by their start, since Keras keeps the exclusions under several names.
    given = [key.lstrip("_") for key, value in vars(optimizer).items() if _is_set(value)]
    for option, fix in _REFUSED.items():
        if any(key.startswith(option) for key in given):
            raise ValueError(f"Training cannot honour the option {option} of the optimizer {name}. {fix}")

    def number(option: str, default: float = 0) -> float:
        value = getattr(optimizer, option, None)
        return default if value is None else float(value)

    decoupled = config.OPTIMIZER in ("adamw", "muon")
    if rule == "sgd" and decoupled:
        raise ValueError(
            f"Config.OPTIMIZER is {config.OPTIMIZER!r}, and the model is compiled with SGD. Change one of the two."
        )
    if config.WHITENING and config.OPTIMIZER != "muon":
        raise ValueError(f"Config.WHITENING needs OPTIMIZER = 'muon', not {config.OPTIMIZER!r}. Change one of the two.")
    from_config = decoupled and not number("weight_decay")
    schedule = schedule_of(optimizer)
    limits = [limit for limit in (config.GRADIENT_CLIP_NORM, number("global_clipnorm")) if limit]
    return OptimizerOptions(
        rule=config.OPTIMIZER if decoupled else rule,
        nesterov=bool(getattr(optimizer, "nesterov", False)),
        beta_2=number("beta_2", OptimizerOptions.beta_2),
        epsilon=number("epsilon", OptimizerOptions.epsilon),
        penalty=0 if decoupled else config.WEIGHT_DECAY,
        weight_decay=config.WEIGHT_DECAY if from_config else number("weight_decay"),
        decay_kernels_only=from_config,
        global_clipnorm=float(min(limits)) if limits else None,
        clipnorm=number("clipnorm"),
        clipvalue=number("clipvalue"),
        backbone_factor=config.BACKBONE_LR_FACTOR,
        ema_decay=config.EMA_DECAY,
        schedule=_with_time_decay(schedule, number("decay")) if number("decay") else schedule,
    )


def _is_set(value: object) -> bool:
    return (
        bool(len(value))
        if isinstance(value, list | set | tuple)
        else isinstance(value, int | float | re.Pattern) and bool(value)
    )


def follows_batches(callback: keras.callbacks.Callback) -> bool:
    """Tell whether `callback` overrides a method that is called at every batch."""
    hooks = {name: getattr(callback, name) for name in _BATCH_HOOKS}
    return any(getattr(x, "__func__", x) is not getattr(keras.callbacks.Callback, name) for name, x in hooks.items())


def acts_between_steps(callback: keras.callbacks.Callback) -> bool:
    """Tell whether `callback` may read or change the model after a step, so that the next step has to wait."""
    if type(callback) is keras.callbacks.ModelCheckpoint:
        return callback.save_freq != "epoch"
    return follows_batches(callback) and type(callback) is not keras.callbacks.TensorBoard
