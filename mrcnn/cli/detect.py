"""Find the objects in an image, a folder, a video, a live source or a dataset; count, measure, track and draw them."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrcnn.config import Config
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.scripting import options
from mrcnn.scripting.settings import add_settings_option, parse_settings

if TYPE_CHECKING:
    from mrcnn.inference.model import Model
    from mrcnn.inference.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": options.positive_int, "metavar": "N"}
    add = parser.add_argument
    options.add_checkpoint_arguments(parser)
    add(
        "source", metavar="SOURCE", help="an image, a folder, a video, a dataset, a camera number or an rtsp:// address"
    )
    add("--out", type=Path, metavar="DIR", help="where results go (default: a new folder in runs/detect)")
    options.add_min_score_option(parser)
    add("--split", help="of a dataset: train, val or test (default: every image)")
    options.add_stack_option(parser)
    add("--tile", **count, help="cut each image into squares of this side, in pixels")
    add("--overlap", **count, help="the pixels that tiles share (default: a quarter of --tile)")
    add("--max-megapixels", **count, help="the largest image that is read (default: 178)")
    add("--no-pictures", action="store_true", help="write only the JSON and the tables")
    add("--save-frames", action="store_true", help="keep frames, planes and database images as files")
    add("--format", choices=WRITTEN_FORMATS, help="also write the detections for a labelling tool, or as label images")
    add("--measure", action="store_true", help="add each object's position, shape and intensities to detections.csv")
    add("--pixel-size", metavar="SIZE", help="measure in real units too: 0.65um, or 0.2x0.25mm (default: the file's)")
    add("--track", action="store_true", help="give lasting ids in a video or a time series, and count each object once")
    add("--track-gap", **count, help="the frames that an object may go undetected and keep its id (default: 1 s)")
    add("--track-min-frames", **count, help="the frames in a row in which it must be detected (default: 1/6 s)")
    add("--replicas", **count, help="devices to run on (default: as many GPUs as the images can keep busy)")
    options.add_device_option(parser)
    add_settings_option(parser)


def _open_model(arguments: argparse.Namespace, settings: dict[str, Any], source: "Source") -> "Model":
    from mrcnn.inference.detect.job import load_for

    flags = {"DEVICE": arguments.device, "GPU_COUNT": arguments.replicas}
    given = {name: value for name, value in flags.items() if value}
    return load_for(source, arguments.checkpoint, arguments.class_names, given | settings)


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from mrcnn.inference.detect.job import run_detection
    from mrcnn.inference.detect.request import DetectOptions

    settings = options.min_score_setting(arguments) | parse_settings(arguments.settings, Config())
    given: dict[str, Any] = vars(arguments) | {"pictures": not arguments.no_pictures}
    detected = run_detection(
        DetectOptions(**{x.name: given[x.name] for x in dataclasses.fields(DetectOptions)}),
        lambda source: _open_model(arguments, settings, source),
        lambda fault: tqdm.write(f"skipped: {fault}", sys.stderr),
        arguments.checkpoint,
    )
    print(detected)
    return 128 + detected.stop_signal if detected.stop_signal else int(bool(detected.faults))
