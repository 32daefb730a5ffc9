"""What MaskRCNN needs in order to wrap a Trainer: the arguments of `keras_model.fit`, and its run's attributes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import keras

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.training.folder import RunFolder

Value = TypeVar("Value")


class HasRunFolder(Protocol):
    run_folder: RunFolder


class OfRunFolder(Generic[Value]):
    """An attribute of a MaskRCNN, such as `log_dir`, that its `run_folder` holds under `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: HasRunFolder | None, _: type | None = None) -> Value:
        return cast(Value, self) if model is None else getattr(model.run_folder, self.name)

    def __set__(self, model: HasRunFolder, value: Value) -> None:
        if "run_folder" not in vars(model):  # A subclass's constructor need not call ours.
            model.run_folder = RunFolder("logs", "model")
        setattr(model.run_folder, self.name, value)


class FitCall(NamedTuple):
    """The arguments of `keras_model.fit`, as a Trainer takes them."""

    config: Config
    training: Dataset
    validation: Dataset | None
    initial_epoch: int
    epochs: int
    callbacks: Sequence[keras.callbacks.Callback]
    options: Mapping[str, object]  # These say how the training set is drawn.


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
    """Read the arguments of Keras 2's `fit_generator`. The loader reads the generators' datasets itself."""
    generators = [x if generator is None else generator, validation_data]
    if not all(hasattr(each, "options") for each in generators[: 1 if validation_data is None else 2]):
        raise TypeError(
            "A MaskRCNN's keras_model trains on what data_generator() or DataGenerator() returns, and on nothing "
            "else. Make changes to the data in the Dataset or an augmentation, and call MaskRCNN.train."
        )
    config = copy.copy(config)
    config.STEPS_PER_EPOCH = steps_per_epoch or config.STEPS_PER_EPOCH
    config.VALIDATION_STEPS = validation_steps or config.VALIDATION_STEPS
    training, validation = generators[0], getattr(validation_data, "dataset", None)
    return FitCall(config, training.dataset, validation, initial_epoch, epochs, callbacks or (), training.options)
