"""The engine that runs the network in TensorFlow, on one device or several."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from mrcnn.config import Config, validate
from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import Engine, Prediction
from mrcnn.inference.molding import Molded
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.network.crowds import CAPPED, CROWDED, Outputs, Room, predict_crowded, predict_within_limits
from mrcnn.network.distribute.replicas import local_replicas
from mrcnn.network.model import NetworkModel, build_network
from mrcnn.network.rcnn import RCNN
from mrcnn.weights.stored import Provenance


def predict(network: RCNN, rules: Rules | None, *inputs: tf.Tensor, crowded: bool) -> Outputs:
    """Return `RCNN.predict`'s outputs for its `inputs`.

    With `rules` they also have CAPPED, and CROWDED unless this is the search of a `crowded` image.
    """
    if rules is None:
        return network.predict(*inputs)
    search = predict_crowded if crowded else predict_within_limits
    return search(network, Room(rules.free, rules.min_score), *inputs)


class TensorFlowEngine:
    """Runs the network of `weights` on its replicas. One trace serves images of all sizes.

    A crowded image is searched again by a second function, which is traced when the first such image comes.
    """

    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(self, weights: NetworkModel) -> None:
        self.weights, self.network, self.replicas = weights, weights.network, weights.replicas
        self._anchors = functools.lru_cache(8 * self.replicas.count)(self._placed_anchors)
        self._lock = threading.Lock()
        self._traced: dict[tuple[Rules | None, bool], Callable[..., list[Outputs]]] = {}

    @classmethod
    def build(cls, config: Config) -> "TensorFlowEngine":
        """Return an engine for a new network, whose weights still have to be assigned."""
        check_buildable(config)
        weights: NetworkModel = build_network(config, local_replicas(config.GPU_COUNT, config.DEVICE))
        weights.detects = True
        return cls(weights)

    @property
    def config(self) -> Config:
        return self.network.config

    @property
    def provenance(self) -> Provenance | None:
        return self.weights.provenance

    def run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        if not tf.executing_eagerly():
            # Web back ends wrap detect() in `with graph.as_default()`, which holds for their own thread only.
            with ThreadPoolExecutor(1) as elsewhere:
                return elsewhere.submit(self._run, images, rules).result()
        return self._run(images, rules)

    def traced(self, rules: Rules | None = None, crowded: bool = False) -> Callable[..., list[Outputs]]:
        """Return `predict` as a graph function. It takes lists, with a tensor for each replica."""
        config, batch = self.config, 1 if crowded else None
        shapes = [batch, None, None, config.IMAGE_CHANNEL_COUNT], [batch, config.IMAGE_META_SIZE], [None, 4], [batch, 8]
        on_replica = functools.partial(predict, self.network, rules, crowded=crowded)
        with self._lock:
            if (rules, crowded) not in self._traced:
                function = tf.function(lambda *args: self.replicas.run(on_replica, *args), autograph=False)
                specs = ([tf.TensorSpec(shape)] * self.replicas.count for shape in shapes)
                self._traced[rules, crowded] = function.get_concrete_function(*specs)
        return self._traced[rules, crowded]

    def _run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        by_size = defaultdict(list)
        for index, molded in enumerate(images):
            by_size[molded.image.shape].append(index)
        # The images of one replica must have one size, but the replicas' sizes may differ.
        each = -(-len(images) // self.replicas.count)
        shares = [group[i : i + each] for group in by_size.values() for i in range(0, len(group), each)]
        results = self._run_shares(images, shares, rules, crowded=False)
        crowded = [[index] for index, outputs in results.items() if outputs.pop(CROWDED, False)]
        results |= self._run_shares(images, crowded, rules, crowded=True)
        return [_as_prediction(results[index]) for index in range(len(images))]

    def _run_shares(
        self, images: Sequence[Molded], shares: list[list[int]], rules: Rules | None, crowded: bool
    ) -> dict[int, dict[str, np.ndarray]]:
        """Give each share, a list of indices into `images`, to one replica. Return the outputs by those indices."""
        frames = [[*each.window, *each.original_shape[:2], *each.origin] for each in images]
        inputs = [each.image for each in images], [each.meta for each in images], frames
        count, results = self.replicas.count, dict[int, dict[str, np.ndarray]]()
        for turn in (shares[i : i + count] for i in range(0, len(shares), count)):
            # A replica with nothing to do repeats an image, because a convolution fails on an empty batch.
            filled = turn + [turn[0][:1]] * (count - len(turn))
            pixels, metas, placed_frames = (
                self.replicas.place([np.array([items[i] for i in share], np.float32) for share in filled])
                for items in inputs
            )
            sizes = (images[share[0]].image.shape[:2] for share in filled)
            anchors = list(map(self._anchors, sizes, self.replicas.devices))
            by_replica = self.traced(rules, crowded)(pixels, metas, anchors, placed_frames)
            for share, outputs in zip(turn, by_replica, strict=False):
                arrays = {name: values.numpy() for name, values in outputs.items()}
                results |= {i: {name: x[row] for name, x in arrays.items()} for row, i in enumerate(share)}
        return results

    def _placed_anchors(self, size: tuple[int, int], device: str) -> tf.Tensor:
        with tf.device(device):
            return tf.convert_to_tensor(self.network.pyramid.anchors(size))


def _as_prediction(outputs: dict[str, np.ndarray]) -> Prediction:
    # Without rules, an image is capped if it filled every slot, even with empty boxes.
    capped = bool(outputs.pop(CAPPED, outputs["detections"][-1, 4] > 0))
    return Prediction(outputs.pop("detections"), outputs.pop("masks", None), outputs, capped)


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
        raise TypeError(f"This needs a model that runs in TensorFlow, and this one runs in {type(engine).__name__}.")
    return engine.weights
