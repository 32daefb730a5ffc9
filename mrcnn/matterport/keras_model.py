"""`MaskRCNN.keras_model`: matterport's Keras graph over the layers of a network."""

import keras

from mrcnn.config import Config
from mrcnn.matterport.graph import wire
from mrcnn.network.assembly import building
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.model import NetworkModel, build_network


class KerasModel(NetworkModel):
    """A NetworkModel with matterport's inputs, outputs and layer names."""

    mode: str

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # Scripts for Keras 2.2 add to this list. Nothing reads it.
        self.metrics_tensors: list[keras.metrics.Metric] = []

    def _make_predict_function(self) -> None:
        """Scripts call this before starting threads. Nothing needs preparing."""


def build_keras_model(mode: str, config: Config, replicas: Replicas) -> KerasModel:
    model = build_network(config, replicas, lambda network: KerasModel(*wire(network, mode), name="mask_rcnn"))
    model.mode, model.detects = mode, mode == "inference"
    return model


def keras_model_over(source: NetworkModel) -> KerasModel:
    """Return matterport's inference graph over the layers of `source`, with all that `source` knows of them."""
    with source.replicas.scope(), building(source.network.config):
        model = KerasModel(*wire(source.network, "inference"), name="mask_rcnn")
    for name in ("network", "replicas", "detects", "settings", "class_names", "provenance", "initial_checksum"):
        setattr(model, name, getattr(source, name))
    model.mode = "inference"
    return model
