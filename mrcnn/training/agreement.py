"""Refusing a cluster whose machines would not take the same steps."""

import dataclasses
import math
import zlib
from collections.abc import Mapping

import keras
import numpy as np

from mrcnn.loader.example import ExampleSource
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.distribute.watchdog import ClusterError
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.training.optimizers import OptimizerOptions
from mrcnn.training.state import TrainingState


def training_facts(
    model: keras.Model, source: ExampleSource, state: TrainingState, options: OptimizerOptions, epochs: int
) -> dict[str, float]:
    """Return what has to be equal on all machines. The learning rate may differ, as only the chief's is used."""
    config = source.config
    shared = dataclasses.astuple(dataclasses.replace(options, schedule=None))
    return {
        "the step to resume from": state.step,
        "STEPS_PER_EPOCH": math.ceil(config.STEPS_PER_EPOCH),
        **{name: getattr(config, name) for name in ("BATCH_SIZE", "GRADIENT_ACCUMULATION_STEPS")},
        "epochs": epochs,
        "VALIDATION_STEPS": config.VALIDATION_STEPS or 0,
        "SEED": state.seed,
        "the optimizer's options (a checksum)": zlib.crc32(repr(shared).encode()),
        "the number of trained layers' weights": len(flat_variables(model, trainable=True)),
        "the number of images": len(source.image_ids),
        "the weights": sum(np.abs(read_variable(v)).sum(dtype=float) for v in flat_variables(model).values()),
    }


def check_machines_agree(replicas: Replicas, facts: Mapping[str, float]) -> None:
    table = np.zeros((replicas.machines, len(facts)))
    table[replicas.machine] = list(facts.values())
    table = replicas.sum_over_machines(table.ravel()).reshape(table.shape)
    for name, column in zip(facts, table.T, strict=True):
        if not np.allclose(column, column[0], rtol=1e-9, atol=0, equal_nan=True):
            raise ClusterError(
                f"The machines disagree on {name}: {column.tolist()}. Run the same script on the same data, and "
                "load the same checkpoint on each, from a model_dir that all of them see."
            )
