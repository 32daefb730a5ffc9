"""Count a dataset's images and objects, list every problem, and exit with 1 if any is an error."""

import argparse
import json
from pathlib import Path

from mrcnn.cli.options import add_data_arguments, add_size_option, data_options, sized_config
from mrcnn.cli.settings import add_settings_option, apply_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--sheet", type=Path, metavar="PNG", help="draw a contact sheet of the labels to this file")
    add_size_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from mrcnn.checking import check, draw_sheet
    from mrcnn.checking.checker import declared_keypoints
    from mrcnn.datasets import load_splits
    from mrcnn.datasets.problems import Problem

    config = sized_config(arguments.size)
    try:
        splits = load_splits(arguments.data, **data_options(arguments), warn=False, strict=False)
    except (OSError, ValueError) as error:
        if arguments.json:
            problem = Problem("malformed", str(arguments.data), str(arguments.data), str(error))
            print(json.dumps({"errors": 1, "problems": [problem.to_dict()]}, indent=2))
        raise
    config.NUM_CLASSES = next(iter(splits.values())).num_classes
    config.NUM_KEYPOINTS = declared_keypoints(splits)
    apply_settings(config, arguments.settings)
    report = check(splits, config)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.sheet:
        draw_sheet(splits, arguments.sheet, report)
    return int(bool(report.errors))
