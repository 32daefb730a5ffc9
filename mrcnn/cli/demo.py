"""Train a small model on generated shapes, with no download, and score it on unseen ones."""

import argparse
import time

from mrcnn.datasets import Shapes
from mrcnn.demo import DemoConfig
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.scripting.options import add_training_options, apply_training_options, positive_int
from mrcnn.scripting.printing import write_results
from mrcnn.startup import start_tensorflow
from mrcnn.training.results import SCORE_FILES

_BATCH_SIZE, _EPOCHS, _VALIDATION_IMAGES = 4, 4, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser, "runs/demo")
    parser.add_argument("--steps", type=positive_int, default=600, metavar="N", help="training steps (default: 600)")


def run(arguments: argparse.Namespace) -> int:
    OutputFolder(arguments.out, "evaluate").check(SCORE_FILES)
    start_tensorflow(arguments.device)
    from mrcnn.matterport.mask_rcnn import MaskRCNN
    from mrcnn.network.distribute.devices import claim_gpus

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
    model = MaskRCNN("training", config, arguments.out)
    started = time.perf_counter()
    model.train(training, validation, config.LEARNING_RATE, epochs, "all")
    print(f"Trained in {time.perf_counter() - started:.0f} s.")
    write_results(model, validation, arguments.out)
    return 0
