"""Turn a ResNet of PyTorch or Detectron, or a torchvision detector, into an .h5 file. PyTorch is not needed."""

import argparse
import os
from pathlib import Path

from mrcnn.compatibility import require_tensorflow
from mrcnn.config import LAYOUT_NAMES, Config, validate
from mrcnn.io.outputs.folder import check_file, output_file
from mrcnn.scripting.settings import add_settings_option, parse_settings


def _ratios(text: str) -> list[float]:
    ratios = [float(part) for part in text.split(",")]
    if len(ratios) != 3 or not min(ratios) > 0:
        raise argparse.ArgumentTypeError(f"expected three numbers above 0, such as 0.5,1,2, received {text}")
    return ratios


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, or a name such as coco or timm/resnet18.a1_in1k")
    parser.add_argument("out", type=Path, metavar="OUT.h5")
    parser.add_argument("--classes", metavar="A,B,C", help="a detector's class names, without the background")
    parser.add_argument(
        "--epsilon",
        type=float,
        metavar="X",
        help="a detector's batch-norm epsilon: 0 if it was tuned from the first version's COCO weights",
    )
    parser.add_argument("--aspect-ratios", type=_ratios, metavar="A,B,C", help="a detector's, as torchvision has them")
    parser.add_argument(
        "--family",
        choices=["torch", "detectron", "detectron2"],
        help="take the ResNet alone, with this family's strides and input, whatever its keys suggest",
    )
    add_settings_option(parser)


def run(arguments: argparse.Namespace) -> int:
    require_tensorflow()  # Converting does not use it, but needs the other packages of a full installation.
    from mrcnn.weights.h5 import write_h5
    from mrcnn.weights.matching import abbreviate
    from mrcnn.weights.sources import open_weights
    from mrcnn.weights.stored_config import config_from_json, config_to_json

    if all(map(os.path.exists, (arguments.source, arguments.out))) and arguments.out.samefile(arguments.source):
        raise ValueError(f"{arguments.out} is the source itself. Choose another name for the result.")
    check_file(arguments.out, "convert")
    if arguments.epsilon is not None and not 0 <= arguments.epsilon < 1:
        raise ValueError(f"--epsilon is {arguments.epsilon}. Give a small number, such as 0 or 1e-5.")
    asked = parse_settings(arguments.settings, Config())
    if fixed := [name for name in asked if name in (*LAYOUT_NAMES, "RPN_BBOX_STD_DEV", "MEAN_PIXEL")]:
        raise ValueError(f"--set {fixed[0]}: the weights decide this setting. Leave it out.")
    if "RPN_ANCHOR_RATIOS" in asked:
        raise ValueError("Give torchvision's own aspect_ratios as --aspect-ratios: it defines them otherwise.")
    if ratios := arguments.aspect_ratios:
        asked["RPN_ANCHOR_RATIOS"] = [1 / ratio for ratio in reversed(ratios)]
    stored = open_weights(arguments.source, epsilon=arguments.epsilon, family=arguments.family)
    if stored.config:
        config = config_from_json(stored.config, asked, stored.source)
        validate(config)
        stored.config = config_to_json(config)
        if arguments.classes:
            stored.class_names = _class_names(arguments.classes, config)
    elif asked or arguments.classes or arguments.epsilon is not None:
        raise ValueError(f"{stored.source} is not a whole detector, so the options for one do not apply.")
    with output_file(arguments.out, "convert") as path:
        write_h5(path, stored)

    arrays = [array for group in stored.groups.values() for array in group.values()]
    print(f"Wrote {len(arrays)} arrays, {sum(array.size for array in arrays):,} numbers, to {arguments.out}")
    if stored.dropped:
        print(f"Keys dropped ({len(stored.dropped)}): {abbreviate(stored.dropped)}")
    print(
        "Open it with MaskRCNN.from_checkpoint." if stored.config else f'Load it with BACKBONE = "{stored.backbone}".'
    )
    return 0


def _class_names(text: str, config: Config) -> list[str]:
    names = ["BG", *(name.strip() for name in text.split(","))]
    if len(names) != config.NUM_CLASSES:
        raise ValueError(
            f"--classes has {len(names) - 1} names, and the detector has {config.NUM_CLASSES - 1} classes beside the "
            "background. Give one for each."
        )
    return names
