"""From the arguments of `train`, or of `keras_model.fit`, to a Trainer and the examples that it trains on."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from mrcnn.config import Config, validate
from mrcnn.datasets.dataset import Dataset
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.augmentation import Flip, plain_steps
from mrcnn.loader.contract import check_dataset
from mrcnn.loader.example import ExampleSource, seed_for
from mrcnn.network.assembly import follow
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.rcnn import RCNN
from mrcnn.training.state import TrainingState


class FitCall(NamedTuple):
    config: Config
    datasets: list[Dataset | None]  # for training and for validation
    initial_epoch: int
    epochs: int
    callbacks: Sequence[keras.callbacks.Callback]
    options: Mapping[str, object]  # how to draw the training set


def read_fit_call(
    config: Config,
    generator: Any = None,
    steps_per_epoch: int | None = None,
    epochs: int = 1,
    verbose: object = 1,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    validation_data: Any = None,
    validation_steps: int | None = None,
    *,
    initial_epoch: int = 0,
    x: Any = None,
    max_queue_size: object = None,
    workers: object = None,
    use_multiprocessing: object = None,
) -> FitCall:
    """From the arguments of Keras 2's `fit_generator`. The loader reads the generators' datasets itself."""
    generators = [x if generator is None else generator, validation_data]
    if not all(hasattr(each, "options") for each in generators[: 1 if validation_data is None else 2]):
        raise TypeError(
            "A MaskRCNN's keras_model trains on what data_generator() or DataGenerator() returns, and on nothing "
            "else. Make changes to the data in the Dataset or an augmentation, and call MaskRCNN.train."
        )
    config = copy.copy(config)
    config.STEPS_PER_EPOCH = steps_per_epoch or config.STEPS_PER_EPOCH
    config.VALIDATION_STEPS = validation_steps or config.VALIDATION_STEPS
    datasets = [getattr(each, "dataset", None) for each in generators]
    return FitCall(config, datasets, initial_epoch, epochs, callbacks or (), generators[0].options)


def checked_datasets(
    network: RCNN, replicas: Replicas, config: Config, datasets: Sequence[Dataset | None], augmentation: object
) -> dict[str, Dataset]:
    """The training set and any validation set by role, once `network` follows `config` and all of them fit."""
    validate(config)
    follow(network, config)
    if not config.STEPS_PER_EPOCH > 0:
        raise ValueError(f"Config.STEPS_PER_EPOCH is {config.STEPS_PER_EPOCH}. Set it to 1 or more.")
    if config.BATCH_SIZE < 1 or config.BATCH_SIZE % len(replicas.devices):
        raise ValueError(
            f"Config.BATCH_SIZE is {config.BATCH_SIZE}, which {len(replicas.devices)} replica(s) cannot share. "
            "Set IMAGES_PER_GPU instead, and BATCH_SIZE follows."
        )
    by_role: dict[str, Any] = {"training": datasets[0]}
    if datasets[1] is not None and config.VALIDATION_STEPS:
        by_role["validation"] = datasets[1]
    check_dataset(datasets[0], config, "training")
    if layout := layout_of(config, datasets[0]):
        # So that checkpoints hold what only the dataset knew.
        vars(config).update(layout.as_settings())
        if any(type(x) is Flip and x.horizontal + x.vertical for x in plain_steps(augmentation)):
            layout.mirror_order()
    if "validation" in by_role:
        check_dataset(by_role["validation"], config, "validation")
    return by_role


def example_sources(
    network: RCNN, config: Config, datasets: Mapping[str, Dataset], seed: int, machines: int, **options: Any
) -> dict[str, ExampleSource]:
    """`options` say how to draw the training set."""
    common: dict[str, Any] = {
        "random_rois": 0 if config.USE_RPN_ROIS else config.POST_NMS_ROIS_TRAINING,
        "batch_size": config.BATCH_SIZE * machines,
        "labels": {name: np.zeros(spec.shape, spec.dtype.as_numpy_dtype) for name, spec in network.labels.items()},
    }
    return {
        role: ExampleSource(dataset, config, seed, role=role, **common, **options if role == "training" else {})
        for role, dataset in datasets.items()
    }


def state_to_continue(state: TrainingState | None, epoch: int, config: Config, replicas: Replicas) -> TrainingState:
    # On every machine, so that those with and without a checkpoint get as far as finding that they disagree.
    seed = int(replicas.from_chief([state.seed if state else seed_for(config) % 2**53])[0])
    if state is None:
        step = int(epoch * config.STEPS_PER_EPOCH)
        return TrainingState(seed, epoch, step, cursor=step * config.BATCH_SIZE * replicas.machines)
    if state.epoch != epoch:  # set by hand, or moved on by an early stop
        state.epoch, state.epoch_step, state.epoch_losses = epoch, 0, []
    if config.SEED is not None:
        state.seed = seed_for(config) % 2**53
    return state
