"""Whitening: scaling a kernel's step as if the layer's inputs were uncorrelated and of equal size.

A few directions, such as the mean of ReLU features, make up most of a layer's input. A step along those changes the
output most, so they limit the rate while all other directions learn slowly. A large batch's gradient is exact enough
for much longer steps, and whitening lets it take them. It is the input side of K-FAC (Martens and Grosse, 2015), with
statistics that are measured once.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from mrcnn.loader.batches import collate
from mrcnn.loader.example import Example
from mrcnn.network.backbones.convnext import Linear
from mrcnn.network.layers.roi import RoiConv, RoiDense
from mrcnn.network.model import NetworkModel
from mrcnn.network.variables import leaf_layers

MEASURED_EXAMPLES = 8
# This share of the mean variance is added to each direction's, which limits the gain of a direction that is never seen.
_DAMPING = 0.1
# Features that lie n pixels apart are taken to have a correlation of this to the power of n.
_NEIGHBOURS_CORRELATION = 0.7
# A layer with more input channels is left alone, as its matrix would be larger than its kernel.
_MOST_CHANNELS = 1024
_LAYERS = (keras.layers.Conv2D, keras.layers.Dense, Linear, RoiConv, RoiDense)

Kernels = dict[str, tf.Tensor]
Matrices = dict[str, np.ndarray]


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """Return the damped C^(-1/2) of a covariance C that is first scaled to a mean variance of 1."""
    variances, directions = np.linalg.eigh(covariance)
    variances = variances.clip(0) / max(variances.mean(), 1e-30)
    return (directions / np.sqrt(variances + _DAMPING) @ directions.T).astype(np.float32)


def measure_whitening(model: NetworkModel, examples: Iterable[Example], trained: Collection[str]) -> Matrices:
    """Return a matrix [channels, channels] that whitens the input of each `trained` kernel, by the kernel's key.

    The examples go through the network one by one, so the result does not depend on the batch or the devices.
    """
    products: Matrices = {}

    def add(key: str, inputs: tf.Tensor) -> None:
        rows = tf.cast(tf.reshape(inputs, [-1, inputs.shape[-1]]), tf.float32)
        product = tf.matmul(rows, rows, transpose_a=True).numpy().astype(np.float64)
        products[key] = products.get(key, 0) + (product if np.isfinite(product).all() else np.zeros_like(product))

    # The portable forms call every layer, which the RPN's quicker forms do not.
    network = dataclasses.replace(model.network, target="portable")
    with contextlib.ExitStack() as stack, tf.device(model.replicas.devices[0]):
        for layer in leaf_layers(model):
            if isinstance(layer, _LAYERS) and (key := f"{layer.name}/kernel") in trained:
                stack.enter_context(_watching_inputs(layer, functools.partial(add, key)))
        for example in examples:
            batch = {**collate([example]), "anchors": network.pyramid.anchors(example.image.shape[:2])}
            network.losses(tf.nest.map_structure(tf.convert_to_tensor, batch), training=False)
    return {key: _inverse_root(products[key]) for key in sorted(products)}


@contextlib.contextmanager
def _watching_inputs(layer: keras.layers.Layer, watch: Callable[[tf.Tensor], None]) -> Iterator[None]:
    call, channels = layer.call, layer.kernel.shape[-2]

    def watched(inputs: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        # A grouped or a transposed convolution has other channels on that axis of its kernel.
        if inputs.shape[-1] == channels <= _MOST_CHANNELS:
            watch(inputs)
        return call(inputs, *args, **kwargs)

    vars(layer)["call"] = watched
    try:
        yield
    finally:
        del vars(layer)["call"]


class Whitening:
    """Multiplies kernels [..., inputs, outputs] of `shapes` by their `matrices`, and by a fixed one over their pixels.

    `variable` makes a variable of each replica's own. Kernels of one shape are stacked, to save a GPU launches.
    """

    def __init__(
        self, matrices: Matrices, shapes: Mapping[str, tuple[int, ...]], variable: Callable[[np.ndarray], tf.Variable]
    ) -> None:
        by_shape, self._by_side = defaultdict(list), defaultdict(list)
        for key in matrices:
            by_shape[shapes[key]].append(key)
            if len(shapes[key]) == 4 and shapes[key][0] == shapes[key][1] > 2:
                self._by_side[shapes[key][0]].append(key)
        self._stacks = [(keys, variable(np.array([[matrices[key]] for key in keys]))) for keys in by_shape.values()]

    def __call__(self, kernels: Kernels) -> Kernels:
        """Return `kernels`, with those that have a matrix whitened."""
        results = dict(kernels)
        for keys, matrices in self._stacks:
            shape = kernels[keys[0]].shape
            stack = tf.reshape(tf.concat([kernels[key] for key in keys], 0), [len(keys), -1, *shape[-2:]])
            products = tf.split(tf.matmul(matrices, stack), len(keys))
            results |= {key: tf.reshape(product, shape) for key, product in zip(keys, products, strict=True)}
        for side, keys in self._by_side.items():
            along = _NEIGHBOURS_CORRELATION ** np.abs(np.arange(side)[:, None] - np.arange(side))
            columns = [tf.reshape(results[key], [side * side, -1]) for key in keys]
            joined = tf.matmul(_inverse_root(np.kron(along, along)), tf.concat(columns, 1))
            products = tf.split(joined, [each.shape[1] for each in columns], 1)
            results |= {key: tf.reshape(x, kernels[key].shape) for key, x in zip(keys, products, strict=True)}
        return results
