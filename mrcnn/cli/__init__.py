"""The `mrcnn` command. Each subcommand is a module with `add_arguments` and `run`, and loads TensorFlow late."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from mrcnn import __version__
from mrcnn.cli import check, demo, doctor, evaluate, train

_COMMANDS = {"demo": demo, "check": check, "train": train, "evaluate": evaluate, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mrcnn", description="Train and run Mask R-CNN.")
    parser.add_argument("--version", action="version", version=f"mask-rcnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return _COMMANDS[arguments.command].run(arguments)
        except KeyboardInterrupt:
            return 130
        except (ImportError, OSError, ValueError, RuntimeError, FloatingPointError) as error:
            if os.environ.get("MRCNN_TRACEBACK"):
                raise
            print(f"mrcnn {arguments.command}: {error}", file=sys.stderr)
            return 1
