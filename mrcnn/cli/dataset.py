"""Write a dataset, or a model's detections.json, in the format of a labelling tool."""

import argparse
from pathlib import Path

import mrcnn
from mrcnn import datasets
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.scripting.options import add_data_arguments, data_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser, several=True)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder, for the labels and copies of the photos")
    parser.add_argument("--format", required=True, choices=WRITTEN_FORMATS, help="the format to write")
    parser.add_argument("--outline", action="store_true", help="have SAM outline the objects that have only a box")


def run(arguments: argparse.Namespace) -> int:
    write = mrcnn.outline if arguments.outline else datasets.write
    print(write(arguments.data, arguments.out, arguments.format, **data_options(arguments)))
    return 0
