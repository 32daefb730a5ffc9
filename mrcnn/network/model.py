"""A network's layers as one Keras model, which reads and writes checkpoints in matterport's .h5 format."""

import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import numpy as np

from mrcnn.config import BUILT_IN_NAMES, Config
from mrcnn.conventions import conventions_of
from mrcnn.network.assembly import assemble, building, make_weights
from mrcnn.network.distribute.replicas import Replicas
from mrcnn.network.pretrained import open_weights_for
from mrcnn.network.rcnn import RCNN
from mrcnn.network.variables import (
    LayerGroup,
    flat_variables,
    named_variables,
    read_variable,
    synchronise_batch_norm,
    top_layers,
)
from mrcnn.weights.h5 import write_h5
from mrcnn.weights.head_depths import warn_of_skipped_depth
from mrcnn.weights.matching import LoadReport, abbreviate, match_weights
from mrcnn.weights.stored import Provenance, StoredWeights
from mrcnn.weights.stored_config import config_to_json

FilePath = str | os.PathLike[str]


class NetworkModel(keras.Model):
    """Holds the layers of `network`, so that Keras's callbacks can reach their weights. It is not the forward pass.

    Attributes:
        detects: whether the model is for detection. Loading then warns of layers that are left random.
        settings: the config that checkpoints store.
        class_names: the class names of the training set or of the loaded checkpoint, if known.
        provenance: where the weights come from, by the loaded checkpoint or the run. Checkpoints store it.
    """

    network: RCNN
    replicas: Replicas
    detects: bool = False
    settings: Config
    class_names: Sequence[str] | None = None
    provenance: Provenance | None = None
    # A checksum of some weights as they were built; None once a file has been loaded.
    initial_checksum: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Keras 3 would turn XLA on where there is a GPU, and XLA has no crop_and_resize.
        self.jit_compile = False

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.layers.Layer:
        """Return a layer by name or index. The layers of a user's own parts are found by name too."""
        found = [layer for layer in top_layers(self) if layer.name == name and index is None]
        return found[0] if found else super().get_layer(name, index)

    def write(self, filepath: FilePath, training_state: tuple[dict[str, Any], np.ndarray] | None = None) -> None:
        """Write a checkpoint. In a cluster only the chief does."""
        if not self.replicas.is_chief:
            return
        groups = {
            group: {key: read_variable(variable) for key, variable in variables.items()}
            for group, variables in named_variables(self).items()
        }
        # The settings of BUILT_IN_NAMES are stored as the model was built, since later changes had no effect.
        built = config_to_json(self.network.config)
        config = config_to_json(self.settings) | {name: built[name] for name in BUILT_IN_NAMES}
        names = None if self.class_names is None else list(self.class_names)
        stored = StoredWeights(os.fspath(filepath), groups, config, names, self._backbone_name())
        stored.provenance = self.provenance
        write_h5(filepath, stored, training_state)

    def save_weights(self, filepath: FilePath, overwrite: bool = True, *_: Any, **__: Any) -> None:
        """Write matterport's format, with the config and class names, whatever the file is called."""
        if not overwrite and os.path.exists(filepath):
            raise FileExistsError(f"{os.fspath(filepath)} exists. Choose another name, or pass overwrite=True.")
        self.write(filepath)

    def save(self, filepath: FilePath, overwrite: bool = True, *_: Any, **__: Any) -> None:
        """Call `save_weights`. Open the file with MaskRCNN.from_checkpoint or load_weights, not Keras's load_model."""
        self.save_weights(filepath, overwrite)

    def load_weights(
        self, filepath: FilePath, by_name: bool = False, skip_mismatch: bool = False, **_: Any
    ) -> LoadReport:
        """Load by weight name, whatever `by_name` says. `skip_mismatch` excludes the layers whose shapes differ."""
        stored = self.open_weights(filepath)
        exclude = []
        if skip_mismatch:
            shapes = {key: tuple(variable.shape) for key, variable in flat_variables(self).items()}
            arrays = (item for group in stored.groups.values() for item in group.items())
            exclude = sorted({key.rpartition("/")[0] for key, x in arrays if shapes.get(key, x.shape) != x.shape})
        return self.assign(stored, exclude)

    def open_weights(self, filepath: FilePath) -> StoredWeights:
        return open_weights_for(self._backbone_name(), filepath)

    def assign(self, stored: StoredWeights, exclude: Sequence[str] | str | None) -> LoadReport:
        """Load the weights of `stored` by name, and print what was done. If there is an error, no weight changes."""
        wanted = {
            group: {key: tuple(variable.shape) for key, variable in variables.items()}
            for group, variables in named_variables(self).items()
        }
        arrays, report = match_weights(
            stored, wanted, exclude, self._backbone_name(), conventions_of(self.network.config)
        )
        variables = flat_variables(self)
        # The largest arrays go first, so that each reuses the memory that the previous one freed. In another order, a
        # third of the memory is lost to gaps.
        for key, array in sorted(arrays.items(), key=lambda item: -item[1].size):
            variables[key].assign(array.astype(variables[key].dtype.as_numpy_dtype, copy=False))
        if stored.class_names and "mrcnn_class_logits" in report.loaded:
            self.class_names = stored.class_names
        self.provenance, self.initial_checksum = stored.provenance, None
        print(report)
        warn_of_skipped_depth(stored, report)
        if report.left_random and self.detects:
            fix = "Drop exclude=, which is for training." if report.excluded else "Check BACKBONE, and the file."
            warnings.warn(
                f"These layers were left random, so detections will be too: {abbreviate(report.left_random)}. {fix}",
                stacklevel=3,
            )
        return report

    def is_untrained(self) -> bool:
        """Return whether the weights are still random, by a checksum, since scripts may set them without a file."""
        if self.initial_checksum is not None:
            # Variables cannot be read inside a caller's `with graph.as_default()`, which holds for its own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                if elsewhere.submit(_checksum, self.network).result() != self.initial_checksum:
                    self.initial_checksum = None
        return self.initial_checksum is not None

    def _backbone_name(self) -> str | None:
        backbone = self.network.config.BACKBONE
        return None if callable(backbone) else backbone


def _checksum(network: RCNN) -> int:
    """Return the checksum of the RPN's weights, which are few, and which any trained detector has changed."""
    return zlib.crc32(b"".join(read_variable(x).tobytes() for x in flat_variables(network.rpn.model).values()))


def _holding_layers(network: RCNN) -> NetworkModel:
    """Return a model that is quick to build: the pyramid's graph, plus one layer that holds all other layers."""
    make_weights(network)
    pyramid = network.pyramid
    inside = {id(layer) for layer in pyramid.model.layers}
    others = {id(x): x for part in network.all_parts for x in part.held_layers() if x.weights and id(x) not in inside}
    holder = LayerGroup(list(others.values()), dtype="float32", name="own_layers")
    return NetworkModel(pyramid.image, [*pyramid.levels[:-1], holder(pyramid.levels[-1])], name="mask_rcnn")


Built = TypeVar("Built", bound=NetworkModel)


def build_network(
    config: Config,
    replicas: Replicas,
    as_model: Callable[[RCNN], Built] = _holding_layers,
) -> Built:
    """Build a network on `replicas`, with initial weights. `as_model` makes the Keras model around its layers."""
    with replicas.scope(), building(config):
        network = assemble(config, "cpu" if "CPU" in replicas.devices[0] else "gpu")
        model = as_model(network)
    variables = flat_variables(model)
    if config.HEAD_INIT == "fine_tuning":
        for part in network.all_parts:
            part.start_for_fine_tuning(variables, config.SEED or 0)
    if replicas.count > 1:
        synchronise_batch_norm(model)
    model.network, model.replicas, model.settings = network, replicas, config
    model.initial_checksum = _checksum(network)
    return model
