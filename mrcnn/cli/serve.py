"""Answer HTTP requests with a model: POST an image to /detect, or drop one on the page in a browser."""

import argparse
import dataclasses
import math

from mrcnn.config import Config
from mrcnn.inference.loading import load
from mrcnn.scripting import options
from mrcnn.scripting.settings import add_settings_option, parse_settings
from mrcnn.serving.launch import HOST, PORT, serve
from mrcnn.serving.limits import Limits, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_checkpoint_arguments(parser)
    parser.add_argument("--host", default=HOST, help=f"0.0.0.0 lets other machines connect (default: {HOST})")
    parser.add_argument("--port", type=int, default=PORT, help=f"0 takes a free one (default: {PORT})")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name beside localhost under which the server is reached, as through a proxy; repeat it for several",
    )
    options.add_min_score_option(parser)
    options.add_device_option(parser)
    add_settings_option(parser)
    group = parser.add_argument_group("limits, past which a request is refused")
    for limit in dataclasses.fields(Limits):
        kind = options.positive_int if limit.type is int else float
        meaning = f"{limit.metadata['description']} (default: {limit.default})"
        group.add_argument(flag(limit.name), type=kind, default=limit.default, metavar="N", help=meaning)


def run(arguments: argparse.Namespace) -> int:
    from PIL import Image

    limits = Limits(**{limit.name: getattr(arguments, limit.name) for limit in dataclasses.fields(Limits)})
    if Image.MAX_IMAGE_PIXELS:  # Pillow refuses an image at twice this value.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, math.ceil(limits.max_megapixels * 1e6 / 2))
    # Requests take turns, so further devices would only repeat the work of the first.
    settings = {"GPU_COUNT": 1, "DEVICE": arguments.device or Config().DEVICE}
    settings |= options.min_score_setting(arguments) | parse_settings(arguments.settings, Config())
    serve(
        lambda: load(arguments.checkpoint, class_names=arguments.class_names, **settings),
        arguments.host,
        arguments.port,
        limits,
        allow_hosts=arguments.allow_host,
    )
    return 0
