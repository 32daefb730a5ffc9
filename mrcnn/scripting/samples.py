"""What the scripts in samples/ share: their flags, the model that the flags describe, and staged training.

Importing this does not load TensorFlow; `build_model` does, once the flags and the weights file have been checked.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mrcnn.config import ARCHITECTURE_NAMES, Config, validate
from mrcnn.inference.loading import load
from mrcnn.scripting.options import add_device_option, positive_int
from mrcnn.scripting.printing import run_reporting_errors
from mrcnn.scripting.settings import add_settings_option, apply_settings, parse_settings
from mrcnn.startup import start_tensorflow
from mrcnn.training import runs
from mrcnn.weights.downloads import download_trained_weights
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_to_json

if TYPE_CHECKING:
    from mrcnn.matterport.mask_rcnn import MaskRCNN


class Stage(NamedTuple):
    """Train `layers` until the run has `until_epoch` epochs, at `rate` times LEARNING_RATE."""

    layers: str
    until_epoch: int
    rate: float = 1.0


def make_parser(
    description: str | None, commands: Sequence[str], logs: str, weights: str | None = None
) -> argparse.ArgumentParser:
    """Return a parser with every sample's flags. `logs` and `weights` are defaults; None makes --weights required."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument(
        "--weights",
        "--model",
        required=weights is None,
        default=weights,
        metavar="W",
        help="a .h5 file, a backbone such as timm/resnet18.a1_in1k, or one of coco (matterport's model), imagenet, "
        "last (the newest checkpoint under --logs) and none (random weights)",
    )
    parser.add_argument("--logs", default=logs, metavar="DIR", help="where run folders go (default: %(default)s)")
    parser.add_argument("--replicas", type=positive_int, metavar="N", help="devices to run on (default: GPU_COUNT)")
    add_device_option(parser)
    parser.add_argument(
        "--epochs", type=positive_int, metavar="N", help="epochs in the whole run; each stage keeps its share"
    )
    parser.add_argument("--layers", help="train these in every stage: heads, 3+, 4+, 5+, all or a regular expression")
    add_settings_option(parser)
    return parser


def folder(text: str) -> str:
    """An argparse type for a folder that must exist. It expands the ~ that a shell leaves in --flag=~/data."""
    path = os.path.expanduser(text)
    if not os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"expected a folder, but {os.path.abspath(path)} is none. Check the path.")
    return path


def run(main: Callable[[], object]) -> int:
    """Call `main` and return an exit status. Bad input gives a message, or a traceback if MRCNN_TRACEBACK is set."""

    def job() -> int:
        main()
        return 0

    return run_reporting_errors(job, os.path.basename(sys.argv[0]))


def build_model(arguments: argparse.Namespace, config: Config, coco_path: str) -> MaskRCNN:
    """Change `config` by the flags, and return the loaded model: for training under `train`, else for inference.

    `coco_path` is where matterport's COCO weights are, or are downloaded to.
    """
    training, logs = arguments.command == "train", os.path.expanduser(arguments.logs)
    config.GPU_COUNT = arguments.replicas or config.GPU_COUNT
    config.DEVICE = arguments.device or config.DEVICE
    apply_settings(config, arguments.settings)
    validate(config)
    path = _weights_path(arguments.weights, config, logs, coco_path)
    if path is None and not training:
        raise ValueError(f"--weights none leaves the model random, and {arguments.command} needs it trained. Try last.")
    exclude = _compare(open_weights(path), config, training) if path else []
    config.display()

    start_tensorflow()
    from mrcnn.matterport.mask_rcnn import MaskRCNN

    model = MaskRCNN("training" if training else "inference", config, logs)
    if path:
        model.load_weights(path, by_name=True, exclude=exclude)
    if exclude:
        # A model of other classes is a starting point, even if it lies in a run folder.
        model.set_log_dir()
    return model


def open_model(arguments: argparse.Namespace, name: str) -> MaskRCNN:
    """Open the checkpoint that the flags name, with its own settings. `name` is the run name for `--weights last`."""
    logs, path = os.path.expanduser(arguments.logs), os.path.expanduser(arguments.weights)
    settings = {"DEVICE": arguments.device or Config().DEVICE} | parse_settings(arguments.settings, Config())
    return load(runs.last_checkpoint(logs, name) if path == "last" else path, **settings).mask_rcnn


def _weights_path(name: str, config: Config, logs: str, coco_path: str) -> str | None:
    match name.lower():
        case "none":
            return None
        case "last":
            return runs.last_checkpoint(logs, runs.run_name(config))
        case "imagenet":
            start_tensorflow()
            from mrcnn.network.pretrained import imagenet_weights_for

            return imagenet_weights_for(config)
        case "coco":
            if not os.path.exists(coco_path):
                download_trained_weights(coco_path)
            return coco_path
    return os.path.expanduser(name)


def _compare(stored: StoredWeights, config: Config, training: bool) -> list[str]:
    """Warn of settings that the weights were not trained with, and return the layers that have to start afresh."""
    bias = stored.groups.get("mrcnn_class_logits", {}).get("mrcnn_class_logits/bias")
    new_classes = training and bias is not None and len(bias) != config.NUM_CLASSES
    saved, own = stored.config or {}, config_to_json(config)
    if "CONVENTIONS" in saved:  # load_weights explains a difference in these itself.
        saved = saved | {"CONVENTIONS": own["CONVENTIONS"]}
    names = [name for name in ARCHITECTURE_NAMES if name in saved and not (new_classes and name == "NUM_CLASSES")]
    if changed := [f"{name}={saved[name]}".replace(" ", "") for name in names if saved[name] != own[name]]:
        flags = " ".join(f"--set {shlex.quote(setting)}" for setting in changed)
        warnings.warn(f"{stored.source} was trained with other settings. To match them, add: {flags}", stacklevel=3)
    return stored.layers_by_class() if new_classes else []


def train_in_stages(
    model: MaskRCNN,
    training: Any,
    validation: Any,
    stages: Sequence[Stage],
    epochs: int | None = None,
    layers: str | None = None,
    augmentation: Any = None,
) -> None:
    """Call `model.train` for each stage that the run has not completed.

    `epochs` stretches or shrinks the whole schedule to that length, and `layers` replaces every stage's own.
    """
    planned = stages[-1].until_epoch
    total = epochs or planned
    if model.epoch >= total:
        raise ValueError(
            f"Nothing to train: the run in {model.log_dir} has completed {model.epoch} epoch(s), and the schedule ends "
            f"at {total}. Pass --epochs above {model.epoch}, or copy the checkpoint out of its folder to start anew."
        )
    for stage in stages:
        end, rate = -(-stage.until_epoch * total // planned), model.config.LEARNING_RATE * stage.rate
        if end > model.epoch:
            print(f"Epochs {model.epoch + 1} to {end}: layers {layers or stage.layers}, learning rate {rate:g}")
            model.train(training, validation, rate, end, layers or stage.layers, augmentation=augmentation)
    print(f"Checkpoint: {model.checkpoint_for(model.epoch)}")


def detect_each(model: MaskRCNN, images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield each image with its detections. Images are drawn a batch at a time, so that every replica has work."""
    remaining = iter(images)
    while batch := list(itertools.islice(remaining, model.config.BATCH_SIZE)):
        yield from zip(batch, model.detect(batch), strict=True)


def stamped_path(parent: str, prefix: str, suffix: str = "") -> Path:
    """Return `parent`/<prefix><YYYYMMDD>T<HHMMSS><suffix> for now, or for the first later second that is free."""
    moment = datetime.datetime.now()
    while (path := Path(parent, f"{prefix}{moment:%Y%m%dT%H%M%S}{suffix}")).exists():
        moment += datetime.timedelta(seconds=1)
    return path
