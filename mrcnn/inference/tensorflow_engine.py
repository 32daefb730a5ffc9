"""The engine that runs the network in TensorFlow, on one device or several."""

import contextlib
import copy
import functools
import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from mrcnn.config import Config, validate
from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import Engine, Prediction, network_inputs, prediction_of, thresholds
from mrcnn.inference.molding import Molded
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.io.threads import map_in_order
from mrcnn.network.compat import all_variables
from mrcnn.network.crowds import Outputs, Room, predict_crowded, predict_within_limits
from mrcnn.network.distribute.replicas import local_replicas, place_on
from mrcnn.network.model import NetworkModel, build_network
from mrcnn.network.ops.detections import Threshold, replacing_threshold
from mrcnn.network.rcnn import RCNN
from mrcnn.network.replica_sums import SummingContext
from mrcnn.structures.image_meta import CROWDED
from mrcnn.weights.stored import Provenance

Tensors = Mapping[str, tf.Tensor]
Traced = Callable[[Tensors], Outputs]
Arrays = dict[str, np.ndarray]
# Reading, resizing and pasting an image take several times as long as a GPU's work on it.
THREADS_FOR_A_GPU = 4


def predict(network: RCNN, rules: Rules | None, inputs: Tensors, *, crowded: bool) -> Outputs:
    """Return `RCNN.predict`'s outputs. `inputs` has its four arguments by name, and the three `thresholds`.

    With `rules` the outputs also have CAPPED, and CROWDED unless this is the search of one `crowded` image.
    """
    tensors = (inputs[name] for name in ("images", "metas", "anchors", "frames"))
    with replacing_threshold(network.config, Threshold(inputs["min_score"], inputs["every_class"])):
        if rules is None:
            return network.predict(*tensors)
        search = predict_crowded if crowded else predict_within_limits
        return search(network, Room(rules.free, inputs["room_score"]), *tensors)


class _Alone(SummingContext):
    """A replica that reads its own copy of every variable, and sums nothing with the others."""

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        return value


class TensorFlowEngine:
    """Runs the network of `weights` on its replicas. One trace serves all image sizes, thresholds and devices.

    The devices do not wait for each other: each batch goes to the one that has least to do. A crowded image is searched
    again by a second function, which is traced when the first such image comes.
    """

    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(self, weights: NetworkModel) -> None:
        self.weights, self.network, self.replicas = weights, weights.network, weights.replicas
        self.config = self.network.config
        self._anchors = functools.lru_cache(8 * self.replicas.count)(self._placed_anchors)
        self._lock = threading.Lock()
        self._traced: dict[tuple[frozenset[str] | None, bool], list[Traced]] = {}
        self._calls_under_way = [0] * len(self.replicas.devices)
        self._turns = [threading.Lock() for _ in self.replicas.devices]
        # A known batch size spares a GPU the loops over the images, in each turn of which it waits for the host.
        self._batch = 1 if self.config.IMAGES_PER_GPU == 1 else None

    @classmethod
    def build(cls, config: Config) -> "TensorFlowEngine":
        """Return an engine for a new network, whose weights still have to be assigned."""
        check_buildable(config)
        weights: NetworkModel = build_network(config, local_replicas(config.GPU_COUNT, config.DEVICE))
        weights.detects = True
        return cls(weights)

    def with_threshold(self, config: Config) -> "TensorFlowEngine":
        engine = copy.copy(self)
        engine.config = config
        return engine

    @property
    def provenance(self) -> Provenance | None:
        return self.weights.provenance

    @property
    def concurrency(self) -> int:
        return len(self.replicas.devices) * (THREADS_FOR_A_GPU if self.network.target == "gpu" else 1)

    @property
    def is_tuned_for_each_size(self) -> bool:
        return self.network.target == "gpu"

    def run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        if not tf.executing_eagerly():
            # Web back ends wrap detect() in `with graph.as_default()`, which holds for their own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(self._run, images, rules).result()
        return self._run(images, rules)

    def traced(self, rules: Rules | None = None, crowded: bool = False) -> list[Traced]:
        """Return `predict` as a graph function for each device."""
        key = rules.free if rules else None, crowded
        with self._lock:
            if key not in self._traced:
                self._traced[key] = self._trace(rules, crowded)
        return self._traced[key]

    def _trace(self, rules: Rules | None, crowded: bool) -> list[Traced]:
        config, devices, batch = self.config, self.replicas.devices, 1 if crowded else self._batch
        specs = {
            "images": tf.TensorSpec([batch, None, None, config.IMAGE_CHANNEL_COUNT]),
            "metas": tf.TensorSpec([batch, config.IMAGE_META_SIZE]),
            "anchors": tf.TensorSpec([None, 4]),
            "frames": tf.TensorSpec([batch, 8]),
            **{name: tf.TensorSpec([], value.dtype) for name, value in thresholds(config, rules).items()},
        }

        def trace_on(device: str, function: Traced) -> tf.types.experimental.ConcreteFunction:
            def placed(inputs: Tensors) -> Outputs:
                with tf.device(device):
                    return function(inputs)

            return tf.function(placed, autograph=False).get_concrete_function(specs)

        def as_replica(index: int, inputs: Tensors) -> Outputs:
            with _Alone(self.replicas.strategy, index) if len(devices) > 1 else contextlib.nullcontext():
                return predict(self.network, rules, inputs, crowded=crowded)

        shared = trace_on("", functools.partial(as_replica, 0)) if len(devices) > 1 else None
        if not shared or not (captures := self.replicas.captures_of(shared, all_variables(self.weights))):
            return [trace_on(device, functools.partial(as_replica, index)) for index, device in enumerate(devices)]
        functions = []
        for device, own in zip(devices, captures, strict=True):
            shared.set_external_captures(own)
            functions.append(trace_on(device, shared))
        return functions

    def _run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        by_size, devices = defaultdict(list), len(self.replicas.devices)
        for index, molded in enumerate(images):
            by_size[molded.image.shape].append(index)
        each = self._batch or -(-len(images) // devices)
        batches = [group[i : i + each] for group in by_size.values() for i in range(0, len(group), each)]

        def search(batch: list[int]) -> dict[int, Arrays]:
            results = dict(zip(batch, self._call([images[i] for i in batch], rules, crowded=False), strict=True))
            crowded = [index for index, outputs in results.items() if outputs.pop(CROWDED, False)]
            return results | {index: self._call([images[index]], rules, crowded=True)[0] for index in crowded}

        results = dict(ChainMap(*map_in_order(search, batches, min(devices, len(batches)) or 1)))
        return [prediction_of(results[index]) for index in range(len(images))]

    def _call(self, batch: Sequence[Molded], rules: Rules | None, crowded: bool) -> list[Arrays]:
        """Run the network on images of one size, and return each one's outputs."""
        functions = self.traced(rules, crowded)
        inputs = network_inputs(batch) | thresholds(self.config, rules)
        with self._least_busy_device() as index:
            device = self.replicas.devices[index]
            placed = place_on(device, inputs) | {"anchors": self._anchors(batch[0].image.shape[:2], device)}
            # A GPU takes one batch at a time, so that whether a batch fits in its memory does not depend on the others.
            with self._turns[index] if self.network.target == "gpu" else contextlib.nullcontext():
                outputs = functions[index](placed)
                arrays = {name: values.numpy() for name, values in outputs.items()}
        return [{name: values[row] for name, values in arrays.items()} for row in range(len(batch))]

    @contextlib.contextmanager
    def _least_busy_device(self) -> Iterator[int]:
        with self._lock:
            index = int(np.argmin(self._calls_under_way))
            self._calls_under_way[index] += 1
        try:
            yield index
        finally:
            with self._lock:
                self._calls_under_way[index] -= 1

    def _placed_anchors(self, size: tuple[int, int], device: str) -> tf.Tensor:
        with tf.device(device):
            return tf.convert_to_tensor(self.network.pyramid.anchors(size))


def check_buildable(config: Config) -> None:
    """Raise an error if no network can be built with these settings, or in TensorFlow's present mode."""
    validate(config)
    scaling_of(config)  # This refuses an INTENSITY_SCALING that cannot work.
    if not tf.executing_eagerly():
        raise RuntimeError(
            "A model cannot be built in TensorFlow 1's graph mode. Delete disable_eager_execution() or "
            "disable_v2_behavior(), and build it outside `with graph.as_default()` and `with Session()`."
        )


def weights_of(engine: Engine) -> NetworkModel:
    """Return the Keras layers behind `engine`, which exporting, scoring and matterport's class need."""
    if not isinstance(engine, TensorFlowEngine):
        raise TypeError("This needs a model that runs in TensorFlow, and an export does not. Load its checkpoint.")
    return engine.weights
