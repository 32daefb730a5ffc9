"""Write a checkpoint as a SavedModel, or as ONNX, that takes an image of any size and needs no mrcnn."""

import argparse
from pathlib import Path

from mrcnn.compatibility import require_tensorflow
from mrcnn.config import Config
from mrcnn.datasets import load_splits
from mrcnn.inference.export.quantising import quantise
from mrcnn.inference.loading import load
from mrcnn.scripting.options import (
    add_checkpoint_arguments,
    add_data_options,
    add_min_score_option,
    data_options,
    min_score_setting,
)
from mrcnn.scripting.settings import add_settings_option, parse_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a name that ends in .onnx, or a folder")
    parser.add_argument(
        "--masks",
        dest="output_masks",
        choices=["full", "small", "none"],
        default="full",
        help="of the image's size, or each box's probabilities as the network gives them (default: full)",
    )
    parser.add_argument(
        "--input-type",
        choices=["uint8", "uint16", "int16", "float32"],
        help="of the image, for a model with INTENSITY_SCALING (default: uint8 if it was trained on 8-bit images, "
        "and otherwise one that holds 16 bits)",
    )
    parser.add_argument(
        "--int8",
        type=Path,
        metavar="DATA",
        help="quantise the ONNX file on this labelled dataset, and print its AP and time before and after",
    )
    add_data_options(parser, masks_flag="--label-masks")
    add_min_score_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    require_tensorflow()
    settings = {"DEVICE": "cpu"} | min_score_setting(arguments) | parse_settings(arguments.settings, Config())
    model = load(arguments.checkpoint, class_names=arguments.class_names, **settings)
    masks = None if arguments.output_masks == "none" else arguments.output_masks
    if arguments.int8:
        data = load_splits(arguments.int8, warn=False, **data_options(arguments))
        quantise(model, data, arguments.out, masks=masks, input_type=arguments.input_type)
    else:
        model.export(arguments.out, masks=masks, input_type=arguments.input_type)
    print(f"Wrote {arguments.out}")
    return 0
