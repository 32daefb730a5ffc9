"""The `mrcnn` command. Each subcommand is a module with `add_arguments` and `run`, and loads TensorFlow late."""

import argparse
from collections.abc import Sequence

from mrcnn import __version__
from mrcnn.cli import check, convert, dataset, demo, detect, doctor, evaluate, export, serve, train
from mrcnn.scripting.options import import_user_code
from mrcnn.scripting.printing import run_reporting_errors

_COMMANDS = {
    "demo": demo,
    "check": check,
    "train": train,
    "evaluate": evaluate,
    "detect": detect,
    "dataset": dataset,
    "serve": serve,
    "export": export,
    "convert": convert,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mrcnn", description="Train and run Mask R-CNN.")
    parser.add_argument("--version", action="version", version=f"mask-rcnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)

    def job() -> int:
        for name in getattr(arguments, "imports", ()):
            import_user_code(name, getattr(arguments, "device", "cpu"))
        return _COMMANDS[arguments.command].run(arguments)

    return run_reporting_errors(job, f"mrcnn {arguments.command}")
