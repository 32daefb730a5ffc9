"""Trainer: from a network, datasets and a learning rate to checkpoints in a run folder.

`mrcnn.train` and `MaskRCNN.train` both come here. The epochs run in loop.py, and each step in step.py calls the
network's `losses`, in network/rcnn.py.
"""

import re
import warnings
from collections.abc import Sequence

import keras
import numpy as np

from mrcnn.config import Config, validate
from mrcnn.datasets.dataset import Dataset
from mrcnn.inference.tensorflow_engine import check_buildable
from mrcnn.keypoint_layout import layout_of
from mrcnn.loader.augmentation import Flip, plain_steps
from mrcnn.loader.contract import check_dataset
from mrcnn.loader.example import ExampleSource, seed_for
from mrcnn.network.assembly import follow
from mrcnn.network.backbones.declaration import layers_from_stage
from mrcnn.network.distribute.cluster import training_replicas
from mrcnn.network.model import NetworkModel, build_network
from mrcnn.network.variables import leaf_layers
from mrcnn.training.folder import RunFolder
from mrcnn.training.keras_optimizers import keras_optimizer
from mrcnn.training.loop import DivergenceError as DivergenceError
from mrcnn.training.loop import TrainingLoop
from mrcnn.training.optimizers import Schedule
from mrcnn.training.state import TrainingState
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import HEAD_LAYERS

LAYER_GROUPS = {"heads": HEAD_LAYERS, **{f"{n}+": f"(res|bn)[{n}-5].*|{HEAD_LAYERS}" for n in (3, 4, 5)}, "all": ".*"}
Callbacks = Sequence[keras.callbacks.Callback]


def network_for_training(config: Config) -> NetworkModel:
    """Build the network of `config` with its initial weights, on this machine's replicas and any cluster's."""
    check_buildable(config)
    return build_network(config, training_replicas(config))


def set_trainable(model: keras.Model, layer_regex: str, freeze_bn: bool) -> str:
    """Train the layers whose whole name matches `layer_regex`, freeze the others, and return a line that says so."""
    # A frozen model hides its layers' weights, even if the layers are trainable.
    model.trainable = True
    layers = [layer for layer in leaf_layers(model) if layer.weights]
    for layer in layers:
        is_frozen_norm = freeze_bn and getattr(layer, "forced_training", None) is False
        layer.trainable = bool(re.fullmatch(layer_regex, layer.name)) and not is_frozen_norm
    names = [layer.name for layer in layers if layer.trainable]
    return f"Training {len(names)} of {len(layers)} layers: {abbreviate(names)}"


class Trainer:
    """Trains the network in `model` by `config`. The run's `folder` knows how far training has come.

    Args:
        keras_model: the model that callbacks get as `self.model`, if that is a ParallelModel around `model`.

    Attributes:
        pause_share: as in TrainingLoop.
    """

    pause_share = 1.0

    def __init__(
        self, model: NetworkModel, config: Config, folder: RunFolder, keras_model: keras.Model | None = None
    ) -> None:
        self.model, self.config, self.folder = model, config, folder
        self.keras_model = model if keras_model is None else keras_model

    def train(
        self,
        training: Dataset,
        validation: Dataset | None,
        epochs: int,
        layers: str,
        augmentation: object = None,
        callbacks: Callbacks = (),
    ) -> None:
        """Train `layers` at the config's LEARNING_RATE, until `epochs` are complete since the start of the run."""
        print(set_trainable(self.model, self.layer_regex(layers), self.config.FREEZE_BN), flush=True)
        self.check_trainable(layers)
        self.compile(self.config.LEARNING_RATE, self.config.LEARNING_MOMENTUM)
        self.fit(training, validation, epochs, callbacks, augmentation=augmentation)

    def layer_regex(self, layers: str) -> str:
        """Turn the name of a group, such as "3+", into a regular expression. Other text is one already."""
        if layers not in ("3+", "4+", "5+"):
            return LAYER_GROUPS.get(layers, layers)
        # The backbone's graph tells which layers belong to a stage, whatever they are called.
        pyramid = self.model.network.pyramid
        names = layers_from_stage(pyramid.image, pyramid.stages, int(layers[0]))
        return "|".join([LAYER_GROUPS[layers], *map(re.escape, sorted(names))])

    def check_trainable(self, layers: str) -> None:
        if not self.model.trainable_weights:
            raise ValueError(
                f"layers={layers!r} matches no layer. Use {', '.join(LAYER_GROUPS)} or a regular expression."
            )

    def compile(self, learning_rate: float | Schedule, momentum: float) -> None:
        """Give the model a Keras optimizer, whose learning rate and momentum each step reads."""
        optimizer = keras_optimizer(self.config.OPTIMIZER, learning_rate, momentum)
        self.keras_model.optimizer = self.model.optimizer = optimizer

    def fit(
        self,
        training: Dataset,
        validation: Dataset | None,
        epochs: int,
        callbacks: Callbacks = (),
        **options: object,
    ) -> None:
        """Train the trainable layers with the compiled optimizer. `options` go to the training set's ExampleSource."""
        config, folder = self.config, self.folder
        self._check_config()
        validation = validation if config.VALIDATION_STEPS else None
        self._check_datasets(training, validation, options.get("augmentation"))
        self.model.settings = config
        if epochs <= folder.epoch:
            warnings.warn(
                f"Nothing to train: epochs={epochs} counts from the start, and the run has completed {folder.epoch}. "
                f"For {epochs} more, pass epochs={folder.epoch + epochs}.",
                stacklevel=4,
            )
            return
        self.model.class_names = [str(name) for name in training.class_names]
        state = folder.state = self._state_to_continue()
        examples = self._examples(training, "training", state.seed, **options)
        validation_examples = None if validation is None else self._examples(validation, "validation", state.seed)
        self.loop(state).fit(examples, validation_examples, epochs, callbacks)

    def loop(self, state: TrainingState) -> TrainingLoop:
        loop = TrainingLoop(self.model, self.keras_model, self.config, state, self.folder)
        loop.pause_share = self.pause_share
        return loop

    def _check_config(self) -> None:
        """Validate the config, and give the network the settings that have changed since it was built."""
        config, replicas = self.config, len(self.model.replicas.devices)
        validate(config)
        follow(self.model.network, config)
        if not config.STEPS_PER_EPOCH > 0:
            raise ValueError(f"Config.STEPS_PER_EPOCH is {config.STEPS_PER_EPOCH}. Set it to 1 or more.")
        if config.BATCH_SIZE < 1 or config.BATCH_SIZE % replicas:
            raise ValueError(
                f"Config.BATCH_SIZE is {config.BATCH_SIZE}, which {replicas} replica(s) cannot share. "
                "Set IMAGES_PER_GPU instead, and BATCH_SIZE follows."
            )

    def _check_datasets(self, training: Dataset, validation: Dataset | None, augmentation: object) -> None:
        check_dataset(training, self.config, "training")
        if layout := layout_of(self.config, training):
            # Checkpoints store the config, so it takes over what only the dataset knew about the keypoints.
            vars(self.config).update(layout.as_settings())
            if any(type(x) is Flip and x.horizontal + x.vertical for x in plain_steps(augmentation)):
                layout.mirror_order()  # This raises if the keypoints' sides are unknown.
        if validation is not None:
            check_dataset(validation, self.config, "validation")

    def _state_to_continue(self) -> TrainingState:
        config, replicas, state, epoch = self.config, self.model.replicas, self.folder.state, self.folder.epoch
        # Every machine takes part, so that those with and without a checkpoint get as far as finding they disagree.
        seed = int(replicas.from_chief([state.seed if state else seed_for(config) % 2**53])[0])
        if state is None:
            step = int(epoch * config.STEPS_PER_EPOCH)
            return TrainingState(seed, epoch, step, cursor=step * config.BATCH_SIZE * replicas.machines)
        if state.epoch != epoch:  # The user has set the epoch, or `MaskRCNN.train` has after an early stop.
            state.epoch, state.epoch_step, state.epoch_losses = epoch, 0, []
        if config.SEED is not None:
            state.seed = seed_for(config) % 2**53
        return state

    def _examples(self, dataset: Dataset, role: str, seed: int, **options: object) -> ExampleSource:
        config, labels = self.config, self.model.network.labels
        return ExampleSource(
            dataset,
            config,
            seed,
            role=role,
            random_rois=0 if config.USE_RPN_ROIS else config.POST_NMS_ROIS_TRAINING,
            batch_size=config.BATCH_SIZE * self.model.replicas.machines,
            labels={name: np.zeros(spec.shape, spec.dtype.as_numpy_dtype) for name, spec in labels.items()},
            **options,  # type: ignore[arg-type]
        )
