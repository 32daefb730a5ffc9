"""The flags that several commands and scripts share, and the importing of a user's code that `--import` asks for."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from mrcnn.config import SIZE_MULTIPLE, Config
from mrcnn.datasets.records import LABEL_VALUES, OPTION_NAMES, RUN_ORDERS, UNLABELLED_VALUES
from mrcnn.io.stacks import STACK_VALUES
from mrcnn.io.text import read_text
from mrcnn.startup import start_tensorflow


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, received {text!r}")
    return int(text)


def _size(text: str) -> int:
    if positive_int(text) % SIZE_MULTIPLE:
        raise argparse.ArgumentTypeError(f"expected a multiple of {SIZE_MULTIPLE}, such as 384 or 512, received {text}")
    return int(text)


def add_size_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=_size, metavar="N", help="the long side in pixels (default: to suit the objects)"
    )


def add_data_arguments(parser: argparse.ArgumentParser, optional: bool = False, several: bool = False) -> None:
    """Add DATA and the flags of `datasets.load`. With `several`, `arguments.data` is a list."""
    parser.add_argument(
        "data",
        type=Path,
        nargs=("*" if optional else "+") if several else "?" if optional else None,
        metavar="DATA",
        help="a dataset's folder, archive or annotation file, of any format" + "; several are merged" * several,
    )
    add_data_options(parser)


def add_data_options(parser: argparse.ArgumentParser, masks_flag: str = "--masks") -> None:
    parser.add_argument(
        "--class-attribute", metavar="NAME", help='for VIA, CSV or ImageJ, what holds the class, or "" for one class'
    )
    parser.add_argument("--label-values", choices=LABEL_VALUES, help="for label images, what their values stand for")
    parser.add_argument(
        masks_flag,
        dest="masks",
        metavar="NAME",
        help="for label images, their folder or the end of their names, such as _masks",
    )
    parser.add_argument(
        "--run-order", choices=RUN_ORDERS, help="for a run-length CSV, whether runs go along rows or down columns"
    )
    add_stack_option(parser)
    parser.add_argument(
        "--unlabelled",
        choices=UNLABELLED_VALUES,
        help="photos without a label file: skip them as not labelled yet, or take them for background with no objects",
    )


def add_stack_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stack", choices=STACK_VALUES, help="for TIFF files that do not say, what their pages are")


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `datasets.load`."""
    return {name: getattr(arguments, name) for name in OPTION_NAMES}


def add_import_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="run this Python code first, to register your own backbone or parts; repeat it for more",
    )


def _class_names(text: str) -> list[str]:
    file = Path(text).expanduser()
    try:
        is_file = os.path.isfile(file) or ("," not in text and file.suffix in (".txt", ".names", ".csv"))
        listed = read_text(file).strip() if is_file else text
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read the file of names: {error}") from None
    names = [name.strip() for name in (listed.splitlines() if "\n" in listed else listed.split(","))]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected a name for each class, and {text!r} has an empty one")
    return names


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    """Add CHECKPOINT, and flags for what a checkpoint may lack: class names, and the code of custom parts."""
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a .h5 file of this package or of matterport's code, an exported .onnx file, or coco to download one",
    )
    parser.add_argument(
        "--class-names",
        type=_class_names,
        metavar="A,B,C|FILE",
        help="for a checkpoint that has none: the classes in the order of their ids, or a file with one on each line",
    )
    add_import_option(parser)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu"],
        help="'cpu' leaves the GPUs alone, as an .onnx file always does (default: MRCNN_DEVICE, or auto)",
    )


def _score(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a score from 0 to 1, received {text}")
    return float(text)


def add_min_score_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--min-score", type=_score, metavar="X", help="the lowest score kept (default: the model's)")


def min_score_setting(arguments: argparse.Namespace) -> dict[str, Any]:
    return {} if arguments.min_score is None else {"DETECTION_MIN_CONFIDENCE": arguments.min_score}


def _count_or_all(text: str) -> int | str:
    return text if text == "all" else positive_int(text)


def add_training_options(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument(
        "--replicas", type=_count_or_all, default=1, metavar="N", help="devices to train on, or all (default: 1)"
    )
    add_device_option(parser)
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="fixes the start and the data's order (default: 0)"
    )
    parser.add_argument("--out", type=Path, default=Path(out), metavar="DIR", help=f"where results go (default: {out})")


def apply_training_options(config: Config, arguments: argparse.Namespace, batch_size: int) -> None:
    """Apply the flags to `config`. `batch_size` is rounded up to a multiple of the number of replicas."""
    from mrcnn.inference.loading import gpus_for

    config.DEVICE = arguments.device or config.DEVICE
    config.GPU_COUNT = max(gpus_for(config.DEVICE), 1) if arguments.replicas == "all" else arguments.replicas
    config.IMAGES_PER_GPU = -(-batch_size // config.GPU_COUNT)
    config.SEED = arguments.seed


def import_user_code(name: str, with_tensorflow: bool = True) -> None:
    """Import a .py file, which may import its neighbours, or a module that is installed or in the working folder.

    `with_tensorflow` imports TensorFlow first, so that its notices are hidden when the code imports it.
    """
    file = Path(name).expanduser().absolute()
    is_file = file.suffix == ".py" or os.sep in name or "/" in name
    if is_file and not (file.is_file() and file.suffix == ".py"):
        raise FileNotFoundError(f"Cannot import {name}: there is no such .py file. Check the path.")
    folder, module = (str(file.parent), file.stem) if is_file else (os.getcwd(), name)
    if not all(module.split(".")) or (is_file and "." in module):
        raise ImportError(f"Cannot import {name!r}. Expected a name such as parts.py or my_package.parts.")
    if with_tensorflow:
        start_tensorflow()
    # The folder stays on sys.path for the loader's processes. It comes last, so that it hides no installed package.
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(module)
    if spec is None:
        raise ImportError(f"Cannot import {name}: there is no such module. For a file, give its path with .py.")
    if is_file and not (spec.origin and os.path.isfile(spec.origin) and file.samefile(spec.origin)):
        raise ImportError(f"Cannot import {name}: Python has another module called {module}. Rename the file.")
    importlib.import_module(module)
