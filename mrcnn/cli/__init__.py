"""The `mrcnn` command. Each subcommand is a module with `add_arguments` and `run`, and loads TensorFlow late."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from mrcnn import __version__
from mrcnn.inference.onnx_file import is_onnx
from mrcnn.scripting.options import import_user_code
from mrcnn.scripting.printing import run_reporting_errors

_COMMANDS = (
    "demo",
    "check",
    "train",
    "evaluate",
    "compare",
    "detect",
    "dataset",
    "serve",
    "export",
    "convert",
    "doctor",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mrcnn", description="Train and run Mask R-CNN.")
    parser.add_argument("--version", action="version", version=f"mask-rcnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    words = list(sys.argv[1:] if argv is None else argv)
    # A command starts sooner without the others' imports. They are needed only to list the commands.
    needed = words[:1] if words and words[0] in _COMMANDS else _COMMANDS
    modules = {name: importlib.import_module(f"mrcnn.cli.{name}") for name in needed}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(words)

    def job() -> int:
        models = getattr(arguments, "models", [getattr(arguments, "checkpoint", "")])
        for name in getattr(arguments, "imports", ()):
            import_user_code(name, with_tensorflow=not all(is_onnx(Path(each)) for each in models))
        return modules[arguments.command].run(arguments)

    return run_reporting_errors(job, f"mrcnn {arguments.command}")
