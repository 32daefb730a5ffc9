"""The base classes of the network's replaceable parts, their registry, and the checks of their options."""

import inspect
import numbers
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.fast.folding import Foldable
from mrcnn.network.ops.losses import Loss
from mrcnn.network.structures import Features, Rois, Truth
from mrcnn.setting import brief

# These limit the options of the built-in parts, which may come from an untrusted checkpoint.
_MOST_LAYERS = 8
_MOST_ROIS = 1_000_000


class Part:
    """A replaceable part of the network. It is not a Keras model.

    A part holds its Keras layers in attributes, either directly or inside lists, dicts and other Parts.

    Attributes:
        loss_names: the keys of the dict that `losses` returns. They appear in the logs and in LOSS_WEIGHTS.
        by_class: the layers whose outputs are ordered by class. Fine-tuning keeps the outputs of known classes.
        deviations, gains: the initial weights for HEAD_INIT = "fine_tuning", keyed by a regular expression for layer
            names. A kernel's standard deviation is its entry in `deviations`, or its gain / sqrt(fan-in).
    """

    loss_names: Sequence[str] = ()
    by_class: Sequence[str] = ()
    deviations: Mapping[str, float] = {}
    gains: Mapping[str, float] = {}

    def __init__(self, config: Config) -> None:
        self.config = config

    def held_layers(self) -> list[keras.layers.Layer]:
        return list({id(layer): layer for layer in _layers_in(list(vars(self).values()))}.values())

    def foldable(self, target: str) -> list[Foldable]:
        """Return the part's convolutions into which the frozen batch norm after them can be folded."""
        return []

    def start_for_fine_tuning(self, variables: Mapping[str, tf.Variable], seed: int) -> None:
        """Reinitialise the part's kernels by `deviations` and `gains`. `variables` is keyed "layer/role".

        With Glorot's initialisation the output layers start far from zero. Their errors then fill the clipped gradient
        for hundreds of steps, which is most of a short run.
        """
        for key, variable in variables.items():
            shape = tuple(variable.shape)
            gains = {pattern: gain / np.sqrt(np.prod(shape[:-1])) for pattern, gain in self.gains.items()}
            for pattern, deviation in {**self.deviations, **gains}.items():
                if re.fullmatch(f"({pattern})/kernel", key):
                    rng = np.random.default_rng([seed, zlib.crc32(key.encode())])
                    variable.assign(rng.standard_normal(shape, np.float32) * np.float32(deviation))


def _layers_in(value: object) -> Iterator[keras.layers.Layer]:
    if isinstance(value, keras.layers.Layer):
        yield value
    elif isinstance(value, Part):
        yield from value.held_layers()
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)


class RoiHead(Part):
    """A head that learns from the ROIs that cover objects, and adds outputs to each detection.

    Attributes:
        labels: the head's own ground truth: each name maps to the shape and type of one object's value. For "colours",
            `Dataset.load_colours(image_id)` gives a row for each instance of `load_mask`, and `truth.of` looks it up.
    """

    labels: Mapping[str, tf.TensorSpec] = {}

    def losses(self, features: Features, rois: Rois, truth: Truth) -> dict[str, Loss]:
        raise NotImplementedError(f"Write {type(self).__name__}.losses(features, rois, truth).")

    def predict(self, features: Features, rois: Rois) -> dict[str, tf.Tensor]:
        """Return outputs [N, ...] by name. They appear in the results under those names, with three exceptions.

        "masks" are probabilities [N, h, w], which are stretched over the boxes. "revised_boxes" [N, 4] replace the
        boxes, and "score_factors" [N], from 0 to 1, multiply the scores.
        """
        raise NotImplementedError(f"Write {type(self).__name__}.predict(features, rois).")


Kind = TypeVar("Kind", bound=Part)
_PARTS: dict[str, type[Part]] = {}


def register_part(name: str) -> Callable[[type[Kind]], type[Kind]]:
    """Return a class decorator that registers a part, so that settings such as MASK_HEAD can choose it by `name`.

    Checkpoints store the name, so run the decorator before opening one.
    """
    if not isinstance(name, str):
        raise TypeError(f'Expected the part\'s name, as in @register_part("colour"), received {name!r}.')

    def register(part: type[Kind]) -> type[Kind]:
        if not (isinstance(part, type) and issubclass(part, Part)):
            raise TypeError(f"Expected a subclass of RoiHead, BoxStage, RPN or FPN as {name!r}, received {part!r}.")
        # A notebook's cell may run twice, so only the built-in names are final.
        if name in _PARTS and _PARTS[name].__module__.startswith("mrcnn."):
            raise ValueError(f"{name!r} is a built-in part, and checkpoints rely on that. Choose another name.")
        _PARTS[name] = part
        return part

    return register


def make_part(config: Config, setting: str, choice: str | Mapping[str, object], kind: type[Kind]) -> Kind:
    """Build the part that `choice` names, with its options. `choice` is the value of `setting`, or one entry of it."""
    options = {"name": choice} if isinstance(choice, str) else dict(choice)
    name = str(options.pop("name"))
    if (part := _PARTS.get(name)) is None:
        known = [each for each, registered in _PARTS.items() if issubclass(registered, kind)]
        raise ValueError(
            f"Config.{setting} needs the part {name!r}, which is not registered; those that are: {', '.join(known)}. "
            f"A checkpoint holds no code, so first import the module that has @register_part({name!r}), or give its "
            "file to a command with --import."
        )
    if not issubclass(part, kind):
        raise ValueError(f"Config.{setting} needs a subclass of {kind.__name__}, and {name!r} is not one.")
    try:
        inspect.signature(part).bind(config, **options)
    except TypeError as error:
        raise ValueError(f"Config.{setting} gives the part {name!r} the options {options}: {error}.") from None
    return part(config, **options)


def layer_count(setting: str, option: str, value: object, least: int) -> int:
    """Return `value` as a number of layers, or raise a ValueError that names `setting` and `option`."""
    return _count(setting, option, value, least, _MOST_LAYERS)


def roi_count(setting: str, option: str, value: object) -> int:
    return _count(setting, option, value, 1, _MOST_ROIS)


def _count(setting: str, option: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(
            f"Config.{setting} has the option {option}={brief(value)}. Set it to a whole number from {least} to {most}."
        )
    return int(value)
