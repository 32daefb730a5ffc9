"""Train a small model on generated shapes, with no download, and score it on unseen ones."""

import argparse
import time

from mrcnn.datasets import Shapes
from mrcnn.demo import DemoConfig
from mrcnn.evaluation.scoring import SCORE_FILES
from mrcnn.inference.evaluate import evaluate
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.scripting.options import add_training_options, apply_training_options, positive_int
from mrcnn.scripting.printing import print_scores
from mrcnn.startup import start_tensorflow

_BATCH_SIZE, _EPOCHS, _VALIDATION_IMAGES = 4, 4, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser, "runs/demo")
    parser.add_argument("--steps", type=positive_int, default=600, metavar="N", help="training steps (default: 600)")


def run(arguments: argparse.Namespace) -> int:
    OutputFolder(arguments.out, "evaluate").check(SCORE_FILES)
    start_tensorflow()
    from mrcnn.network.distribute.devices import claim_gpus
    from mrcnn.training.folder import RunFolder
    from mrcnn.training.runs import run_name
    from mrcnn.training.trainer import Trainer, network_for_training

    config = DemoConfig()
    apply_training_options(config, arguments, _BATCH_SIZE)
    if arguments.device is None and config.DEVICE == "auto" and claim_gpus(config.GPU_COUNT) < config.GPU_COUNT:
        print(f"Fewer than {config.GPU_COUNT} GPU(s) found, so the demo runs on the CPU.")
        config.DEVICE = "cpu"
    epochs = min(_EPOCHS, arguments.steps)
    config.STEPS_PER_EPOCH = -(-arguments.steps // epochs)
    config.LR_WARMUP_STEPS, config.LR_DECAY_STEPS = arguments.steps // 20, [arguments.steps * 4 // 5]

    validation = Shapes(range(_VALIDATION_IMAGES))
    training = Shapes(range(_VALIDATION_IMAGES, _VALIDATION_IMAGES + arguments.steps * config.BATCH_SIZE))
    model, folder = network_for_training(config), RunFolder(str(arguments.out), run_name(config))
    started = time.perf_counter()
    Trainer(model, config, folder).train(training, validation, epochs, "all")
    print(f"Trained in {time.perf_counter() - started:.0f} s.")
    if model.replicas.is_chief:
        # The checkpoint is opened again, as a user would open it.
        checkpoint = folder.checkpoint_for(epochs)
        print_scores(evaluate(checkpoint, validation, out=arguments.out, DEVICE=config.DEVICE), arguments.out)
        print(f"Checkpoint: {checkpoint}")
    return 0
