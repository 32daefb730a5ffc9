"""Folding frozen batch norm into the kernel and bias of the convolution before it, many layers at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from mrcnn.network.fast.fusion import FoldedWeights, detecting
from mrcnn.network.layers.batch_norm import BatchNorm


class Foldable(NamedTuple):
    """A convolution, the batch norm that is its only reader, and the name of the stage that they are in.

    The kernels of one `stage` are scaled together, so their gradients arrive together. Stages do not wait for each
    other, and the sum of a late stage's gradients over replicas can start while the backward pass still runs.
    """

    convolution: keras.layers.Layer
    norm: BatchNorm
    stage: str


def fold_batch_norms(pairs: Iterable[Foldable], target: str) -> dict[int, FoldedWeights]:
    """Return the folded weights of each pair, keyed by the `id` of both its layers."""
    groups: dict[object, list[Foldable]] = {}
    for pair in pairs:
        layer, norm, _ = pair
        # A frozen layer is kept apart from trained ones, or the backward pass would run through it for nothing.
        kind = None if layer.bias is None else layer.trainable, norm.trainable, layer.compute_dtype, norm.epsilon
        # An export folds each layer separately, so that converters can turn the results into constants.
        groups.setdefault(id(layer) if target == "portable" else kind, []).append(pair)
    folded = {}
    for group in groups.values():
        by_shape: dict[object, list[Foldable]] = {}
        for pair in group:
            layer, _, stage = pair
            # Stacking copies the kernels, which costs a CPU more than the ops that it saves.
            stack = (stage, layer.trainable, *layer.kernel.shape) if target == "gpu" else id(pair)
            by_shape.setdefault(stack, []).append(pair)
        for (layer, norm, _), weights in _fold(list(by_shape.values())):
            folded[id(layer)] = folded[id(norm)] = weights
    return folded


def _fold(stacks: Sequence[Sequence[Foldable]]) -> Iterable[tuple[Foldable, FoldedWeights]]:
    """Fold every pair in `stacks`. The kernels within one stack must have the same shape."""
    pairs = [pair for stack in stacks for pair in stack]
    first, dtype = pairs[0], pairs[0].convolution.compute_dtype
    gamma, beta, mean, variance = (
        _joined([getattr(pair.norm, role) for pair in pairs])
        for role in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    scale = tf.math.rsqrt(variance + first.norm.epsilon) * gamma
    if first.convolution.bias is None:
        shift = beta - mean * scale
    else:
        shift = beta + (_joined([pair.convolution.bias for pair in pairs]) - mean) * scale

    scales = _parts(scale, [len(stack) * stack[0].convolution.filters for stack in stacks])
    kernels = []
    for stack, own_scale in zip(stacks, scales, strict=True):
        plain = [_read(pair.convolution.kernel) for pair in stack]
        if len(stack) == 1:
            kernels.append(tf.cast(plain[0] * own_scale, dtype))
        else:
            kernels += tf.unstack(tf.cast(tf.stack(plain) * tf.reshape(own_scale, [len(stack), 1, 1, 1, -1]), dtype))
    biases = _parts(tf.cast(shift, dtype), [pair.convolution.filters for pair in pairs])
    return zip(pairs, map(FoldedWeights, kernels, biases), strict=True)


def _read(weight: tf.Variable) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(weight), tf.float32)


def _parts(vector: tf.Tensor, sizes: list[int]) -> list[tf.Tensor]:
    return tf.split(vector, sizes) if len(sizes) > 1 else [vector]


def _joined(weights: Sequence[tf.Variable]) -> tf.Tensor:
    """Concatenate the vectors. The gradient is a single split, where tf.concat's would be a slice for each vector."""
    vectors = [_read(weight) for weight in weights]
    if len(vectors) == 1:
        return vectors[0]
    if detecting():
        return tf.concat(vectors, 0)

    @tf.custom_gradient
    def join(*parts: tf.Tensor) -> tuple[tf.Tensor, object]:
        return tf.concat(parts, 0), lambda upstream: tf.split(upstream, [vector.shape[0] for vector in vectors])

    return join(*vectors)
