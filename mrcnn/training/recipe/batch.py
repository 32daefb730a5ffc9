"""The batch, and the length, the rate and the other settings that follow from it. B is a step's number of images."""

import math

import msgspec

from mrcnn.config import Config
from mrcnn.training.recipe.defaults import BatchRule, Defaults, ScheduleRule
from mrcnn.training.recipe.network import is_subpixel


def images_in_a_step(config: Config, machines: int) -> int:
    return config.BATCH_SIZE * machines * config.GRADIENT_ACCUMULATION_STEPS


def can_whiten(config: Config) -> bool:
    """Whitening is measured once, so it needs a backbone whose features last, which one from scratch has not."""
    return is_subpixel(config) and config.OPTIMIZER == "muon" and config.TRAIN_BN is False


def images_for_a_gpu(config: Config, machines: int, rule: BatchRule) -> int:
    """Return a power of two. A GPU spends most of a step on one small image in launching kernels."""
    wanted = rule.on_gpus / (config.GPU_COUNT * machines * config.GRADIENT_ACCUMULATION_STEPS)
    room = rule.pixels_on_a_gpu / (config.TRAIN_CROP_DIM or config.IMAGE_MAX_DIM) ** 2
    return 2 ** math.floor(math.log2(max(min(wanted, room), 1)))


def extra_steps(step_size: int, rule: BatchRule) -> int:
    return round(rule.extra_steps * (1 - 1 / step_size))


def rate_factor(config: Config, step_size: int, rule: BatchRule | None) -> float:
    return math.sqrt(max(min(step_size, rule.fastest if rule and config.WHITENING else step_size) / 2, 1))


def for_whitened_steps(config: Config, step_size: int, rule: BatchRule) -> dict[str, object]:
    """Shorten the memories of the momentum and the weights' average, which are counted in steps."""
    settings: dict[str, object] = {"LEARNING_MOMENTUM": round(0.9 ** (min(step_size, rule.fastest) / 2), 2)}
    return settings | ({"EMA_DECAY": round(config.EMA_DECAY**step_size, 4)} if config.EMA_DECAY else {})


def schedule_for(config: Config, machines: int, defaults: Defaults) -> ScheduleRule:
    if not (defaults.batch and config.WHITENING):
        return defaults.schedule
    most = defaults.schedule.max_warmup_steps // images_in_a_step(config, machines)
    return msgspec.structs.replace(defaults.schedule, max_warmup_steps=max(most, defaults.batch.least_warmup_steps))
