"""Count a dataset's images and objects, list every problem, and exit with 1 if any is an error."""

import argparse
import json
from pathlib import Path

from mrcnn.config import Config
from mrcnn.datasets import load_splits
from mrcnn.datasets.problems import Problem
from mrcnn.io.outputs.folder import check_file
from mrcnn.scripting.options import add_data_arguments, add_size_option, data_options
from mrcnn.scripting.settings import add_settings_option, parse_settings
from mrcnn.training.check import check
from mrcnn.training.checking import draw_sheet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser, several=True)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--sheet", type=Path, metavar="PNG", help="draw a contact sheet of the labels to this file")
    add_size_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = parse_settings(arguments.settings, Config())
    if arguments.sheet:
        check_file(arguments.sheet, "check")
    try:
        splits = load_splits(arguments.data, **data_options(arguments), warn=False, strict=False)
    except (OSError, ValueError) as error:
        if arguments.json:
            paths = ", ".join(map(str, arguments.data))
            problem = Problem("malformed", paths, paths, str(error))
            print(json.dumps({"errors": 1, "problems": [problem.to_dict()]}, indent=2))
        raise
    report = check(splits, size=arguments.size, **settings)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.sheet:
        draw_sheet(splits, arguments.sheet, report)
    return int(bool(report.errors))
