"""Options that several commands share."""

import argparse
from pathlib import Path

from mrcnn.config import Config


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, received {text!r}")
    return int(text)


def add_training_options(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument(
        "--replicas", type=positive_int, default=1, metavar="N", help="devices to train on (default: 1)"
    )
    parser.add_argument(
        "--device", choices=["auto", "cpu"], help="'cpu' runs the replicas on the CPU (default: MRCNN_DEVICE, or auto)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="fixes the start and the data's order (default: 0)"
    )
    parser.add_argument("--out", type=Path, default=Path(out), metavar="DIR", help=f"where results go (default: {out})")


def apply_training_options(config: Config, arguments: argparse.Namespace, batch_size: int) -> None:
    """Share `batch_size` images among the replicas, or the next number that they divide."""
    config.GPU_COUNT = arguments.replicas
    config.IMAGES_PER_GPU = -(-batch_size // arguments.replicas)
    config.DEVICE = arguments.device or config.DEVICE
    config.SEED = arguments.seed
