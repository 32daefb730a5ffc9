"""Score a model on a dataset: AP, precision, recall and the best threshold, with a report of where it is wrong."""

import argparse
from pathlib import Path

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.evaluation.scoring import SCORE_FILES, show_latest
from mrcnn.inference.evaluate import evaluate, images_to_score
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.scripting.options import add_checkpoint_arguments, add_data_arguments, add_device_option, data_options
from mrcnn.scripting.printing import print_scores
from mrcnn.scripting.settings import add_settings_option, parse_settings

_RUNS = Path("runs/evaluate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    add_data_arguments(parser, several=True)
    parser.add_argument("--split", help="train, val, test or all (default: val, or all of a lone val or test set)")
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="X",
        help="for precision, recall, confusion, counts and errors.csv (default: the model's threshold)",
    )
    parser.add_argument(
        "--include-trained", action="store_true", help="also score the images that the model was trained on"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"where results go (default: a new folder in {_RUNS})")
    add_device_option(parser)
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = {"DEVICE": arguments.device or Config().DEVICE} | parse_settings(arguments.settings, Config())
    splits = datasets.load_splits(arguments.data, **data_options(arguments))
    chosen, total = images_to_score(splits, arguments.split), sum(split.num_images for split in splits.values())
    print(f"Scoring {chosen.num_images} of {total} images. --split chooses among train, val, test and all.")
    options = {name: getattr(arguments, name) for name in ("split", "include_trained", "class_names")}
    out = arguments.out or OutputFolder.new(_RUNS, Path(arguments.checkpoint).stem, "evaluate")
    result = evaluate(arguments.checkpoint, splits, min_score=arguments.min_score, out=out, **options, **settings)
    print_scores(result, arguments.out or out.path)
    if not arguments.out:
        show_latest(out, SCORE_FILES)
    return 0
