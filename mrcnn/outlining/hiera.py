"""Hiera-tiny, the image encoder of SAM 2.1, as plain operations on its published arrays. Nothing here is trained."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from mrcnn.network.backbones.vit import bicubic_matrix
from mrcnn.network.ops.tensors import shape_of

# Each stage has a number of heads, and for each block the side of its attention's windows, where 0 is the whole map.
# The first block of a later stage halves the map, and attends within the windows of the stage before.
_STAGES = ((1, (8,)), (2, (8, 4)), (4, (4, 14, 0, 14, 0, 14, 0)), (8, (14, 7)))


class Weights:
    """The arrays whose names start with `prefix`, and the simple layers that they define."""

    def __init__(self, tensors: Mapping[str, tf.Tensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    @classmethod
    def from_pytorch(cls, arrays: Mapping[str, np.ndarray]) -> "Weights":
        # Constants, unlike variables, are not mirrored by an enclosing strategy.
        return cls({name: tf.constant(array, tf.float32) for name, array in arrays.items()})

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self._tensors, f"{self._prefix}{name}.")

    def __getitem__(self, name: str) -> tf.Tensor:
        return self._tensors[self._prefix + name]

    def linear(self, name: str, x: tf.Tensor) -> tf.Tensor:
        """Apply a dense layer or a 1x1 convolution to the last axis."""
        kernel = self[f"{name}.weight"]
        outputs, inputs = kernel.shape[:2]
        rows = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(kernel, [outputs, inputs]), transpose_b=True)
        return tf.reshape(tf.nn.bias_add(rows, self[f"{name}.bias"]), [*shape_of(x)[:-1], outputs])

    def norm(self, name: str, x: tf.Tensor, epsilon: float = 1e-6) -> tf.Tensor:
        """Apply layer normalisation to the last axis."""
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + epsilon)
        return centred * scale * self[f"{name}.weight"] + self[f"{name}.bias"]


def attend(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, heads: int, bias: tf.Tensor | None = None
) -> tf.Tensor:
    """Return scaled dot-product attention [batch, Q, C] of queries [batch, Q, C] to keys and values [batch, K, C].

    `bias` [batch, K] is added to each key's scores.
    """
    batch, count, width = shape_of(queries)
    depth = queries.shape[-1] // heads
    queries, keys, values = (
        tf.transpose(tf.reshape(x, [batch, -1, heads, depth]), [0, 2, 1, 3])
        for x in (queries * depth**-0.5, keys, values)
    )
    scores = tf.matmul(queries, keys, transpose_b=True)
    mixed = tf.matmul(tf.nn.softmax(scores if bias is None else scores + bias[:, None, None]), values)
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [batch, count, width])


def _halve(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(x, 2, 2, "VALID")


def _to_windows(x: tf.Tensor, side: int) -> tf.Tensor:
    """Turn [1, h, w, C] into [windows, side * side, C]. `side` divides h and w."""
    _, _, columns, width = shape_of(x)
    by_window = tf.transpose(tf.reshape(x, [-1, side, columns // side, side * width]), [0, 2, 1, 3])
    return tf.reshape(by_window, [-1, side * side, width])


def _attention(weights: Weights, x: tf.Tensor, heads: int, side: int, halves: bool) -> tf.Tensor:
    """Return the attention's output for the map `x` [1, h, w, C], at half the size if it `halves`."""
    _, rows, columns, _ = shape_of(x)
    projected = weights.linear("qkv", x)
    width = projected.shape[-1] // 3
    if not side:
        queries, keys, values = tf.split(tf.reshape(projected, [1, -1, 3 * width]), 3, -1)
        return weights.linear("proj", tf.reshape(attend(queries, keys, values, heads), [1, rows, columns, width]))
    # An image's sides are multiples of 32, so only the windows of 7 and 14 cells can overhang the map.
    if 8 % side:
        # The network was trained with zeros in the overhang, whose projection is the bias.
        bias = weights["qkv.bias"]
        projected = tf.pad(projected - bias, [[0, 0], [0, -rows % side], [0, -columns % side], [0, 0]]) + bias
    queries, keys, values = tf.split(projected, 3, -1)
    step = 2 if halves else 1
    queries, query_side = _halve(queries) if halves else queries, side // step
    mixed = attend(_to_windows(queries, query_side), _to_windows(keys, side), _to_windows(values, side), heads)
    by_window = tf.reshape(mixed, [-1, shape_of(queries)[2] // query_side, query_side, query_side * width])
    mixed = tf.reshape(tf.transpose(by_window, [0, 2, 1, 3]), shape_of(queries))
    return weights.linear("proj", tf.ensure_shape(mixed[:, : rows // step, : columns // step], [1, None, None, width]))


def _block(weights: Weights, x: tf.Tensor, heads: int, side: int, halves: bool) -> tf.Tensor:
    normed = weights.norm("layer_norm1", x)
    shortcut = _halve(weights.linear("proj", normed)) if halves else x
    x = shortcut + _attention(weights / "attn", normed, heads, side, halves)
    hidden = tf.nn.gelu(weights.linear("mlp.proj_in", weights.norm("layer_norm2", x)))
    return x + weights.linear("mlp.proj_out", hidden)


def _positions(weights: Weights, x: tf.Tensor) -> tf.Tensor:
    """Return the position embedding [h, w, C] of the map `x`: a stretched 7 x 7 grid plus a repeated 8 x 8 one."""
    _, rows, columns, width = shape_of(x)
    coarse, repeated = (tf.transpose(weights[name][0], [1, 2, 0]) for name in ("pos_embed", "pos_embed_window"))
    by_row = tf.matmul(bicubic_matrix(rows, 7), tf.reshape(coarse, [7, -1]))
    stretched = tf.matmul(bicubic_matrix(columns, 7), tf.reshape(by_row, [rows, 7, width]))
    return stretched + tf.tile(repeated, [rows // 8, columns // 8, 1])


def hiera(weights: Weights, image: tf.Tensor) -> list[tf.Tensor]:
    """Return the four stages, of stride 4 to 32, of a standardised image [1, H, W, 3]. 32 divides H and W."""
    kernel = tf.transpose(weights["patch_embed.projection.weight"], [2, 3, 1, 0])
    x = tf.nn.conv2d(image, kernel, 4, [[0, 0], [3, 3], [3, 3], [0, 0]]) + weights["patch_embed.projection.bias"]
    x += _positions(weights, x)
    stages: list[tf.Tensor] = []
    first = 0
    for heads, sides in _STAGES:
        for index, side in enumerate(sides):
            x = _block(weights / f"blocks.{first + index}", x, heads, side, halves=bool(stages) and not index)
        stages.append(x)
        first += len(sides)
    return stages
