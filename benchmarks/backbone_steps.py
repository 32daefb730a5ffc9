"""The CPU seconds that a training step takes with each backbone, on one image and with the same narrow heads."""

import argparse
import contextlib
import io
import statistics
import time

from mrcnn.datasets import Shapes
from mrcnn.loader.example import ExampleSource
from mrcnn.training import recipe
from mrcnn.training.feed import step_once
from mrcnn.training.folder import RunFolder
from mrcnn.training.keras_optimizers import keras_optimizer, options_of
from mrcnn.training.step import TrainingStep
from mrcnn.training.trainer import Trainer, network_for_training, set_trainable

WARM_UP = 2


def seconds_a_step(name: str, layers: str, size: int, steps: int) -> float:
    """The median, summed over the process's threads, so other work on the machine changes it little."""
    config = recipe.sized_config(size)
    vars(config).update(recipe.FINE_TUNING, BACKBONE=name, NUM_CLASSES=4, IMAGES_PER_GPU=1, DEVICE="cpu", SEED=0)
    vars(config).update(TOP_DOWN_PYRAMID_SIZE=128, RPN_HEAD_WIDTH=128, MASK_HEAD_WIDTH=128)
    vars(config).update(FPN_CLASSIF_FC_LAYERS_SIZE=512, STEPS_PER_EPOCH=1)
    model = network_for_training(config)
    set_trainable(model, Trainer(model, config, RunFolder("logs", name)).layer_regex(layers))
    options = options_of(keras_optimizer(config.OPTIMIZER, 1, 0), config)
    step = TrainingStep(model, model.network, model.replicas, config, options)
    source, seconds = ExampleSource(Shapes(range(8), size), config, 0), []
    for index in range(WARM_UP + steps):
        example, started = source.example(index), time.process_time()
        if not step_once(step, [[example]], 1e-5, 0.9).applied:
            raise RuntimeError(f"A step with {name} was not finite.")
        seconds.append(time.process_time() - started)
    return statistics.median(seconds[WARM_UP:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["torch_resnet18", "torch_convnext_tiny", "dinov2_small"])
    parser.add_argument("--layers", nargs="+", default=["heads", "3+"])
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    print(f"| Backbone | {' | '.join(arguments.layers)} |\n|---|{'---|' * len(arguments.layers)}")
    for name in arguments.names:
        with contextlib.redirect_stdout(io.StringIO()):
            row = [seconds_a_step(name, layers, arguments.size, arguments.steps) for layers in arguments.layers]
        print(f"| `{name}` | {' | '.join(f'{x:.2f}' for x in row)} |", flush=True)
