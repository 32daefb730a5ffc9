"""`MaskRCNN.keras_model`: matterport's Keras graph over the layers of a network."""

import keras

from mrcnn.config import Config
from mrcnn.matterport.graph import wire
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
