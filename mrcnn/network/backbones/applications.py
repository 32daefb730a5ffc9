"""Networks of keras.applications as backbones.

Keras builds the network, and we copy it. The copy has our batch norm, which honours TRAIN_BN. Its layer names are the
same in every build and in Keras 2 and 3, since checkpoints store weights by name.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.network.backbones.convnext import ChannelScale
from mrcnn.network.layers.batch_norm import BatchNorm
from mrcnn.network.variables import leaf_layers, own_weights
from mrcnn.weights.foreign.resnet_designs import IMAGENET_MEAN, IMAGENET_STD

_AUTOMATIC_NAME = re.compile(r"(conv2d|batch_normalization|activation)(?:_(\d+))?")


@dataclass(frozen=True)
class Application:
    name: str
    constructor: str  # in keras.applications
    stage_layers: tuple[str, ...]  # the layers that give C2 to C5, by their stable names
    mean: Any
    std: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    exact: bool = True
    normalise_stages: bool = False  # needed where the stages are raw sums of residuals

    def _original(self, channels: int, weights: str | None) -> Any:
        build = getattr(tf.keras.applications, self.constructor)
        return build(include_top=False, weights=weights, input_shape=(None, None, channels), **self.options)

    def _stable_names(self, model: Any) -> dict[str, str]:
        """Map Keras's name for each layer to a name that is the same in every build.

        Keras's automatic names, such as conv2d_94, count on from one build to the next, so they are renumbered from 0.
        """
        names, automatic = {}, []
        for layer in {*model.layers, *leaf_layers(model)}:
            if counted := _AUTOMATIC_NAME.fullmatch(layer.name):
                automatic.append((counted[1], int(counted[2] or 0), layer.name))
            spelt = layer.name.lower().replace("/", "_").replace("batchnorm", "bn")
            names[layer.name] = spelt.removeprefix(f"{self.name}_")
        for kind in {kind for kind, _, _ in automatic}:
            ranked = sorted(entry for entry in automatic if entry[0] == kind)
            names |= {name: f"{kind}_{rank}" for rank, (_, _, name) in enumerate(ranked)}
        return names

    def _trunk(self, original: Any) -> tuple[Any, dict[str, str]]:
        """Return the part of `original` that computes C2 to C5, and our name for each of its layers."""
        names = self._stable_names(original)
        by_name = {names[layer.name]: layer for layer in original.layers}
        trunk = keras.Model(original.input, [by_name[name].output for name in self.stage_layers], name=self.name)
        return trunk, {theirs: f"{self.name}_{ours}" for theirs, ours in names.items()}

    def features(self, image: Any, train_bn: bool | None) -> list[Any]:
        trunk, names = self._trunk(self._original(image.shape[-1], None))
        copy = tf.keras.models.clone_model(trunk, clone_function=lambda layer: _copy(layer, names, train_bn))
        stages = list(keras.Model(copy.input, copy.outputs, name=self.name)(image))
        if not self.normalise_stages:
            return stages
        return [keras.layers.LayerNormalization(name=f"fpn_c{n}norm")(x) for n, x in enumerate(stages, 2)]

    def convert(self, weights: str) -> dict[str, np.ndarray]:
        """Return the weights of our copy by key. `weights` is "imagenet", or the path of Keras's "no top" file."""
        trunk, names = self._trunk(self._original(3, weights))
        arrays = {}
        for layer in leaf_layers(trunk):
            for key, weight in own_weights(layer):
                role, array = key.rpartition("/")[2], weight.numpy()
                if _is_layer_scale(layer):
                    role = "gamma"
                elif _is_depthwise_conv2d(layer) and role == "kernel":
                    role, array = "depthwise_kernel", array.swapaxes(2, 3)
                arrays[f"{names[layer.name]}/{role}"] = array
        return arrays


def _is_layer_scale(layer: Any) -> bool:
    return type(layer).__name__ == "LayerScale"


def _is_depthwise_conv2d(layer: Any) -> bool:
    return type(layer) is keras.layers.Conv2D and layer.groups > 1


def _copy(layer: Any, names: Mapping[str, str], train_bn: bool | None) -> Any:
    if not getattr(layer, "weights", None):
        # Dropout would draw from a replica's own state, and a step must not depend on the number of replicas.
        return keras.layers.Activation("linear") if isinstance(layer, keras.layers.Dropout) else layer
    name = names[layer.name]
    if isinstance(layer, keras.Sequential):
        # Without an Input, Keras 2's clone_model never returns.
        first = keras.Input((None, None, layer.layers[0].input.shape[-1]))
        return keras.Sequential([first, *(_copy(inner, names, train_bn) for inner in layer.layers)], name=name)
    if isinstance(layer, keras.layers.BatchNormalization):
        # Some networks have a momentum of 0.999, with which the statistics would not catch up within a fine-tuning run.
        options = {"epsilon": layer.epsilon, "scale": layer.scale, "momentum": min(layer.momentum, 0.99)}
        return BatchNorm(forced_training=train_bn, name=name, **options)
    if _is_layer_scale(layer):
        return ChannelScale(name=name)
    if _is_depthwise_conv2d(layer):  # a grouped Conv2D has no gradient on a CPU without XLA
        return keras.layers.DepthwiseConv2D(layer.kernel_size, padding=layer.padding, name=name)
    return type(layer).from_config({**layer.get_config(), "name": name})


_RAW = {"include_preprocessing": False}
APPLICATIONS = {
    each.name: each
    for each in (
        Application(
            "mobilenet_v2",
            "MobileNetV2",
            ("block_3_expand_relu", "block_6_expand_relu", "block_13_expand_relu", "out_relu"),
            127.5,
            127.5,
        ),
        Application(
            "mobilenet_v3_large",
            "MobileNetV3Large",
            ("expanded_conv_2_add", "expanded_conv_5_add", "expanded_conv_11_add", "expanded_conv_14_add"),
            127.5,
            127.5,
            _RAW,
        ),
        Application(
            "densenet121",
            "DenseNet121",
            ("pool2_relu", "pool3_relu", "pool4_relu", "relu"),
            IMAGENET_MEAN,
            IMAGENET_STD,
        ),
        Application(
            "inception_v3", "InceptionV3", ("activation_4", "mixed2", "mixed7", "mixed10"), 127.5, 127.5, exact=False
        ),
        Application(
            "efficientnet_v2_s",
            "EfficientNetV2S",
            ("block2d_add", "block3d_add", "block5i_add", "block6o_add"),
            128,
            128,
            _RAW,
        ),
        Application(
            "convnext_tiny",
            "ConvNeXtTiny",
            tuple(f"stage_{stage}_block_{last}_identity" for stage, last in enumerate((2, 2, 8, 2))),
            IMAGENET_MEAN,
            IMAGENET_STD,
            _RAW,
            normalise_stages=True,
        ),
    )
}
