"""`mrcnn doctor`'s comparisons: the same work on one replica and on several, and on a GPU and on the CPU.

Where a config's model lands on the CPU, it can stand in for a GPU by taking the GPU's forms of the ops.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.datasets import Shapes
from mrcnn.demo import DemoConfig
from mrcnn.detections import Detections
from mrcnn.inference.limit import InstanceLimitWarning
from mrcnn.inference.loading import load
from mrcnn.inference.model import Model
from mrcnn.inference.tensorflow_engine import weights_of
from mrcnn.loader.example import Example, ExampleSource
from mrcnn.network.model import NetworkModel
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.training.doctor_pace import with_batch
from mrcnn.training.feed import step_once
from mrcnn.training.keras_optimizers import keras_optimizer, options_of
from mrcnn.training.recipe.defaults import DEFAULTS
from mrcnn.training.recipe.network import for_new_heads
from mrcnn.training.step import TrainingStep
from mrcnn.training.trainer import network_for_training

ALLOWED_ERROR = 1e-3
# Rounding can swap two detections of nearly equal scores, so that another one survives the suppression.
LEAST_SHARE_ALIKE = 0.9
_LEAST_MASK_IOU = 0.98


class Agreement(NamedTuple):
    """The differences between two training steps, each relative to the size of the expected result."""

    losses: float
    update: float

    @property
    def holds(self) -> bool:
        return self.losses < ALLOWED_ERROR and self.update < ALLOWED_ERROR

    def __str__(self) -> str:
        return (
            f"The losses differ by {self.losses:.1e} and the update by {self.update:.1e}, of {ALLOWED_ERROR:g} allowed."
        )


class Matches(NamedTuple):
    """How many detections two devices have in common, out of the larger of their two counts."""

    alike: int
    total: int

    @property
    def holds(self) -> bool:
        return self.total > 0 and self.alike >= LEAST_SHARE_ALIKE * self.total

    def __str__(self) -> str:
        return f"{self.alike} of {self.total} detections are alike, and {LEAST_SHARE_ALIKE:.0%} have to be."


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Turn TensorFloat-32 off. It keeps ten bits, which is too few to tell a fault from rounding."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


def _small_recipe_config(device: str) -> Config:
    """Return the demo's small network with the recipe's heads and frozen batch norm, for two images on one replica.

    Its step is stable: noise of 3e-6 in the weights moves the update by at most 2e-4. The same noise moves the demo's
    own update by up to 4e-3, so a sound GPU's rounding could fail a comparison of that.
    """
    config = DemoConfig()
    vars(config).update(for_new_heads(config, DEFAULTS, {}), DEVICE=device, TRAIN_BN=False)
    vars(config).update(HEAD_INIT="fine_tuning", USE_GT_ROIS=True, TRAIN_ON_REFINED_ROIS=True)
    return with_batch(config, 1, 2)


def _one_step(model: NetworkModel) -> tuple[np.ndarray, np.ndarray]:
    """Take one step, and return its losses and the change of the weights on the first replica.

    The step is SGD's, which is linear in the gradient. Muon and Adam would magnify the rounding of small gradients.
    """
    config = model.settings
    source = ExampleSource(Shapes(range(config.BATCH_SIZE), config.IMAGE_MAX_DIM), config, 0)
    batch = [example for draw in range(config.BATCH_SIZE) if isinstance(example := source.example(draw), Example)]
    step = TrainingStep(model, model.network, model.replicas, config, options_of(keras_optimizer("sgd", 1, 0), config))

    def weights() -> np.ndarray:
        return np.concatenate([read_variable(variable).ravel() for variable in step.trained.values()], dtype=float)

    before = weights()
    # The rate is large, so that the update is not lost in the weights' rounding.
    return step_once(step, [batch], rate=1).losses, weights() - before


def _compare_steps(tested: NetworkModel, expected: NetworkModel) -> Agreement:
    start = flat_variables(expected)
    for key, variable in flat_variables(tested).items():
        variable.assign(read_variable(start[key]))
    with _full_precision():
        pairs = zip(_one_step(tested), _one_step(expected), strict=True)
    return Agreement(*(float(np.linalg.norm(got - want) / np.linalg.norm(want)) for got, want in pairs))


def compare_with_one(device: str, replicas: int) -> Agreement:
    """Take a step on `replicas` images, with one on each replica and with all on one."""
    config = _small_recipe_config(device)
    # The replicas come first, since a process keeps the GPUs of its first model.
    many = network_for_training(with_batch(config, replicas, 1))
    return _compare_steps(many, network_for_training(with_batch(config, 1, replicas)))


def compare_step_with_cpu(device: str) -> Agreement:
    """Take a step with the GPU's forms of the ops where DEVICE = `device` puts it, and the same step on the CPU."""
    tested = network_for_training(_small_recipe_config(device))
    tested.network.target = "gpu"
    return _compare_steps(tested, network_for_training(_small_recipe_config("cpu")))


def write_untrained_checkpoint(folder: str) -> Path:
    """Write a small network's random weights, with settings that keep its detections whatever their scores."""
    config, path = _small_recipe_config("cpu"), Path(folder, "untrained.h5")
    config.DETECTION_MIN_CONFIDENCE = 0
    network_for_training(config).write(path)
    return path


def load_with_gpu_forms(checkpoint: Path, device: str, replicas: int = 1) -> Model:
    """Load a model that takes the GPU's forms of the ops, even on the CPU, and that keeps to its limit on objects."""
    model = _load(checkpoint, device, replicas)
    weights_of(model.engine).network.target = "gpu"
    return model


def _load(checkpoint: Path, device: str, replicas: int = 1) -> Model:
    limits = ("DETECTION_MAX_INSTANCES", "POST_NMS_ROIS_INFERENCE", "PRE_NMS_LIMIT")
    return load(checkpoint, DEVICE=device, GPU_COUNT=replicas, **{name: getattr(DemoConfig, name) for name in limits})


def compare_detections_with_cpu(checkpoint: Path, device: str, images: Sequence[np.ndarray]) -> Matches:
    """Detect with the GPU's forms of the ops where DEVICE = `device` puts the model, and on the CPU."""
    tested, expected = load_with_gpu_forms(checkpoint, device), _load(checkpoint, "cpu")
    with _full_precision(), warnings.catch_warnings():
        # An untrained network fills every slot.
        warnings.simplefilter("ignore", InstanceLimitWarning)
        pairs = [(tested(image), expected(image)) for image in images]
    alike = sum(any(_are_alike(one, other) for one in got) for got, want in pairs for other in want)
    return Matches(alike, sum(max(len(got), len(want)) for got, want in pairs))


def _are_alike(got: Detections, want: Detections) -> bool:
    """Tell whether two single objects have one class, and nearly the same box, score and mask."""
    if got.class_ids[0] != want.class_ids[0] or np.abs(got.boxes - want.boxes).max() > 1:
        return False
    masks = [got.label_image() > 0, want.label_image() > 0]
    is_mask_alike = np.all(masks, 0).sum() >= _LEAST_MASK_IOU * np.any(masks, 0).sum()
    return bool(is_mask_alike and abs(got.scores[0] - want.scores[0]) < ALLOWED_ERROR)
