"""Where a model's ImageNet weights come from."""

import os

from mrcnn.config import Config
from mrcnn.network.backbones import backbone_of
from mrcnn.network.backbones.applications import APPLICATIONS
from mrcnn.weights.downloads import imagenet_weights_path, keras_cache
from mrcnn.weights.h5 import write_h5
from mrcnn.weights.sources import locate_weights
from mrcnn.weights.stored import StoredWeights


def imagenet_weights_for(config: Config) -> str:
    """The path of the backbone's ImageNet weights, downloaded if need be. Keras's ResNet-50, if it declares none."""
    if not callable(config.BACKBONE) and config.BACKBONE in APPLICATIONS:
        path = keras_cache() / f"mrcnn_{config.BACKBONE}_imagenet.h5"
        if not path.is_file():
            write_h5(path, from_keras_application(config.BACKBONE, "imagenet"))
        return str(path)
    source = backbone_of(config).imagenet or imagenet_weights_path
    return os.fspath(source() if callable(source) else locate_weights(source))


def from_keras_application(backbone: str, weights: str) -> StoredWeights:
    """`weights` is "imagenet", which Keras downloads and checks, or a file for its network without the top."""
    try:
        arrays = APPLICATIONS[backbone].convert(weights)
    except Exception as error:  # Keras reports a failed download as a plain Exception
        kind = OSError if weights == "imagenet" else ValueError
        raise kind(
            f"Keras could not load {weights} into {APPLICATIONS[backbone].constructor}(include_top=False): {error}. "
            "Fetch its 'no top' file another way, and pass that path."
        ) from error
    return StoredWeights(weights, {backbone: arrays}, backbone=backbone)
