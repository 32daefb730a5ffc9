"""Fine-tune on a dataset of any format, track its validation AP, and score the model."""

import argparse
from pathlib import Path

from mrcnn.compatibility import require_tensorflow
from mrcnn.config import Config
from mrcnn.scripting import options
from mrcnn.scripting.settings import add_settings_option, parse_settings
from mrcnn.training import recipe

_PASSED_ON = "config out resume model weights size epochs patience folds layers flips seed replicas device"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_data_arguments(parser, optional=True, several=True)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="repeat a run from its config.yaml, which the other flags override"
    )
    parser.add_argument("--model", choices=list(recipe.MODELS), help="a preset in place of --weights (default: fast)")
    parser.add_argument(
        "--weights",
        metavar="W",
        help=f"a checkpoint, a foreign file, a name such as coco, or {recipe.NO_WEIGHTS} to train from scratch "
        f"(default: {recipe.WEIGHTS}, or the ImageNet weights of BACKBONE)",
    )
    options.add_size_option(parser)
    parser.add_argument(
        "--epochs",
        type=options.positive_int,
        metavar="N",
        help=f"passes over the data (default: {recipe.EPOCHS} epochs, which repeat a small dataset)",
    )
    parser.add_argument(
        "--patience",
        type=options.positive_int,
        metavar="N",
        help="stop once the validation AP has not risen for this many epochs (default: train all the epochs)",
    )
    parser.add_argument(
        "--folds",
        type=int,
        metavar="K",
        help="also cross-validate: train K more models, so that every image is scored by one that never saw it",
    )
    parser.add_argument(
        "--flips",
        choices=list(recipe.FLIPS),
        help="how images are mirrored (default: horizontal, or none if that would turn one class into another)",
    )
    parser.add_argument("--layers", help=f"heads, 3+, 4+, 5+, all or a regular expression (default: {recipe.LAYERS})")
    parser.add_argument(
        "--resume", action="store_true", help="continue the latest run in --out with its settings, or start one"
    )
    options.add_training_options(parser, "runs/train")
    # These have no defaults here, so that a resumed or a repeated run keeps its own values.
    parser.set_defaults(seed=None, replicas=None, out=None)
    options.add_import_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    require_tensorflow()
    from mrcnn.training.train import train

    settings = parse_settings(arguments.settings, Config())
    flags = {name: getattr(arguments, name) for name in _PASSED_ON.split()}
    done = train(arguments.data or None, **flags, **options.data_options(arguments), **settings)
    if done.metrics:
        print(f"\n{done}")
    return 0
