"""Score runs, checkpoints or exports on the same images, and say whether they differ by more than noise."""

import argparse
from pathlib import Path

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.inference.compare import compare
from mrcnn.scripting import options
from mrcnn.scripting.settings import add_settings_option, parse_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a run's folder, a checkpoint or an .onnx file; the others are compared with the first",
    )
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        metavar="DATA",
        help="the dataset to score on; repeat it for more (default: the runs' own validation images)",
    )
    parser.add_argument("--split", help="train, val, test or all (default: val, or all of data without splits)")
    options.add_data_options(parser)
    options.add_device_option(parser)
    options.add_import_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = {"DEVICE": arguments.device or Config().DEVICE} | parse_settings(arguments.settings, Config())
    data = arguments.data and datasets.load_splits(arguments.data, **options.data_options(arguments))
    print(compare(*arguments.models, data=data, split=arguments.split, **settings))
    return 0
