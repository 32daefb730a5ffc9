"""Where a model's ImageNet weights come from."""

import os
import re
from typing import Any

from mrcnn.config import Config
from mrcnn.network.backbones import backbone_of
from mrcnn.network.backbones.applications import APPLICATIONS
from mrcnn.weights.downloads import imagenet_weights_path, keras_cache
from mrcnn.weights.h5 import write_h5
from mrcnn.weights.sources import locate_weights, open_weights
from mrcnn.weights.stored import HEAD_LAYERS, StoredWeights

_FROM_RESNET_50 = ("resnet50", "resnet101", "tiny")


def imagenet_weights_for(config: Config) -> str:
    """Return the path of the backbone's ImageNet weights, downloaded if need be."""
    if not callable(config.BACKBONE) and config.BACKBONE in APPLICATIONS:
        path = keras_cache() / f"mrcnn_{config.BACKBONE}_imagenet.h5"
        if not path.is_file():
            write_h5(path, from_keras_application(config.BACKBONE, "imagenet"))
        return str(path)
    source = backbone_of(config).imagenet or imagenet_weights_path
    if source is imagenet_weights_path and not (callable(config.BACKBONE) or config.BACKBONE in _FROM_RESNET_50):
        raise ValueError(f"The backbone {config.BACKBONE!r} declares no ImageNet weights. Register it with imagenet=.")
    return os.fspath(source() if callable(source) else locate_weights(source))


def open_weights_for(backbone: Any, source: str | os.PathLike[str]) -> StoredWeights:
    """Open weights as `open_weights` does. For a backbone of keras.applications, Keras's own file is accepted too."""
    stored = open_weights(source)
    ours = stored.backbone or stored.config or any(re.fullmatch(HEAD_LAYERS, name) for name in stored.groups)
    return stored if ours or backbone not in APPLICATIONS else from_keras_application(backbone, os.fspath(source))


def from_keras_application(backbone: str, weights: str) -> StoredWeights:
    """Convert Keras's weights for `backbone`. `weights` is "imagenet", which Keras downloads, or a "no top" file."""
    try:
        arrays = APPLICATIONS[backbone].convert(weights)
    except Exception as error:  # Keras reports a failed download as a plain Exception
        kind = OSError if weights == "imagenet" else ValueError
        raise kind(
            f"Keras could not load {weights} into {APPLICATIONS[backbone].constructor}(include_top=False): {error}. "
            "Fetch its 'no top' file another way, and pass that path."
        ) from error
    return StoredWeights(weights, {backbone: arrays}, backbone=backbone)
