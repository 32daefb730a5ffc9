"""DINOv2's vision transformer, as transformers defines it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.network.backbones.adapters import Resize
from mrcnn.network.backbones.convnext import ChannelScale, Linear, Shape, layer_norm, mlp, small_normal
from mrcnn.network.layers.convolution import Add
from mrcnn.network.ops.tensors import Size, shape_of
from mrcnn.weights.foreign.key_plans import ViTDesign

# The image is resized so that a patch covers this many of its pixels, which lines the patches up with the anchors.
STRIDE = 16
# The slope of the cubic kernel at a distance of 1, in PyTorch. TensorFlow's bicubic resizing has -0.5.
_CUBIC_SLOPE = -0.75


def bicubic_matrix(outputs: Size, inputs: int) -> tf.Tensor:
    """Return the float32 matrix [outputs, inputs] of PyTorch's "bicubic" resizing, without `align_corners`."""
    centres = (tf.cast(tf.range(outputs), tf.float32) + 0.5) * (inputs / tf.cast(outputs, tf.float32)) - 0.5
    cells = np.arange(-2, inputs + 2)
    distance = tf.abs(centres[:, None] - cells.astype(np.float32))
    # The kernel has one piece for distances from 0 to 1 and one for 1 to 2. Clipping makes each zero outside its range.
    near, far = tf.minimum(distance, 1.0), tf.clip_by_value(distance, 1.0, 2.0)
    weights = (near - 1) * ((_CUBIC_SLOPE + 2) * near * near - near - 1)
    weights += _CUBIC_SLOPE * (far - 1) * tf.square(far - 2)
    # Cells beyond an edge repeat the one at the edge.
    return tf.matmul(weights, np.eye(inputs, dtype=np.float32)[cells.clip(0, inputs - 1)])


class Tokens(keras.layers.Layer):
    """Turns patches [batch, h, w, C] into tokens [batch, 1 + h * w, C], with the class token first.

    Each token gets a position embedding. The embeddings are stored for `grid` x `grid` patches, and resized to h x w.
    """

    def __init__(self, grid: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.grid = grid

    def build(self, input_shape: Shape) -> None:
        width, count = input_shape[-1], 1 + self.grid**2
        self.class_token = self.add_weight(name="class_token", shape=(1, 1, width), initializer=small_normal())
        self.positions = self.add_weight(name="positions", shape=(1, count, width), initializer=small_normal())

    def call(self, patches: tf.Tensor) -> tf.Tensor:
        batch, rows, columns, width = shape_of(patches)
        of_class, of_grid = tf.split(tf.convert_to_tensor(self.positions), [1, self.grid**2], 1)
        by_row = tf.matmul(bicubic_matrix(rows, self.grid), tf.reshape(of_grid, [self.grid, -1]))
        by_cell = tf.matmul(bicubic_matrix(columns, self.grid), tf.reshape(by_row, [rows, self.grid, width]))
        first = tf.tile(tf.convert_to_tensor(self.class_token) + of_class, [batch, 1, 1])
        others = tf.reshape(patches, [batch, rows * columns, width]) + tf.reshape(by_cell, [1, -1, width])
        return tf.concat([first, others], 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, rows, columns, width = input_shape
        return batch, rows and columns and 1 + rows * columns, width

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "grid": self.grid}


class PatchGrid(keras.layers.Layer):
    """Takes [tokens, patches], drops the class token, and reshapes the other tokens to the patches' grid."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        tokens, patches = inputs
        return tf.reshape(tokens[:, 1:], shape_of(patches))

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[1]


class Attention(keras.layers.Layer):
    """Scaled dot-product attention with several heads, from [queries, keys, values], each [batch, tokens, C]."""

    def __init__(self, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        batch, count, width = shape_of(inputs[0])
        depth = width // self.heads
        queries, keys, values = (
            tf.transpose(tf.reshape(x, [batch, count, self.heads, depth]), [0, 2, 1, 3]) for x in inputs
        )
        shares = tf.nn.softmax(tf.matmul(queries * depth**-0.5, keys, transpose_b=True))
        return tf.reshape(tf.transpose(tf.matmul(shares, values), [0, 2, 1, 3]), [batch, count, width])

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "heads": self.heads}


def _block(tokens: tf.Tensor, design: ViTDesign, name: str) -> tf.Tensor:
    x = layer_norm(f"{name}_norm1")(tokens)
    projected = [Linear(design.width, name=f"{name}_{part}")(x) for part in ("query", "key", "value")]
    x = Linear(design.width, name=f"{name}_output")(Attention(design.heads, name=f"{name}_attention")(projected))
    tokens = Add()([tokens, ChannelScale(1.0, name=f"{name}_scale1")(x)])
    x = mlp(layer_norm(f"{name}_norm2")(tokens), name)
    return Add(name=f"{name}_out")([tokens, ChannelScale(1.0, name=f"{name}_scale2")(x)])


def vit_graph(image: tf.Tensor, design: ViTDesign, train_bn: bool | None) -> list[tf.Tensor]:
    """Return the features [batch, H / 16, W / 16, C] after each quarter of the blocks, each with the final norm.

    `image` is standardised. `train_bn` is unused, since there is no batch norm.
    """
    embed = keras.layers.Conv2D(
        design.width, design.patch, design.patch, kernel_initializer=small_normal(), name="vit_patches"
    )
    patches = embed(Resize(design.patch, STRIDE, name="vit_resized")(image))
    tokens, final_norm, stages = Tokens(design.grid, name="vit_tokens")(patches), layer_norm("vit_norm"), []
    for stage, blocks in enumerate(np.split(np.arange(design.depth), 4), 2):
        for block in blocks:
            tokens = _block(tokens, design, f"vit{block}")
        stages.append(PatchGrid(name=f"vit_stage{stage}")([final_norm(tokens), patches]))
    return stages
