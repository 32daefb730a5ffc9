"""SAM 2.1 for box prompts on single images: the neck, the prompt encoder and the mask decoder."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.network.distribute.devices import SPARE_CPU_DEVICES, check_gpus, claim_cpus, device_kind
from mrcnn.network.ops.tensors import shape_of
from mrcnn.outlining.hiera import Weights, attend, hiera
from mrcnn.weights.foreign.resnet_designs import IMAGENET_MEAN, IMAGENET_STD

_HEADS = 8
_WIDTH = 256
_MASKS = 4
_EPSILON = 1e-5
# Away from a box, the decoder reads one cell in this many along each axis.
_FAR_STEP = 4


class Embedding(NamedTuple):
    """An image of h x w cells of 16 pixels, in the form that the decoder reads. The first two axes are the cells."""

    cells: tf.Tensor  # [h, w, 256]
    positions: tf.Tensor  # [h, w, 256]
    stride8: tf.Tensor  # [h, w, 2 * 2 * 64]
    stride4: tf.Tensor  # [h, w, 2 * 2 * 2 * 2 * 32]


class Sam:
    """The network. Its two functions are traced once, and take any size."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str = "auto") -> None:
        self._device = _start_devices(device)
        with tf.device(self._device):
            self._weights = Weights.from_pytorch(arrays)
        embedding = Embedding(*(tf.TensorSpec([None, None, width]) for width in (_WIDTH, _WIDTH, 256, 512)))
        self._encode = tf.function(self._encoder, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 3]))
        self._decode = tf.function(self._decoder, autograph=False).get_concrete_function(
            embedding,
            tf.TensorSpec([None, 4]),
            tf.TensorSpec([None, None], tf.int32),
            tf.TensorSpec([None, None]),
            tf.TensorSpec([2], tf.int32),
        )

    def encode(self, image: np.ndarray) -> Embedding:
        """Encode an RGB image [H, W, 3] on the scale 0 to 255. 32 divides H and W."""
        with tf.device(self._device):
            return self._encode(tf.constant(image, tf.float32))

    def decode(self, embedding: Embedding, boxes: np.ndarray, near: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return four masks for each box, as logits [N, 4 * h, 4 * w, 4], and their estimated IoUs [N, 4].

        `boxes` [N, (y1, x1, y2, x2)] are in the encoded image's pixels. `near` [N, (y1, x1, y2, x2)] are rectangles
        of h x w cells, one around each box, which the logits cover. The decoder reads all of those cells and a
        sample of the others, so it is exactly the published one only if the rectangle is the whole embedding.
        """
        cells, bias = _cells_to_read(embedding.cells.shape[:2], near)
        with tf.device(self._device):
            logits, ious = self._decode(
                embedding,
                tf.constant(boxes, tf.float32),
                tf.constant(cells, tf.int32),
                tf.constant(bias, tf.float32),
                tf.constant(near[0, 2:] - near[0, :2], tf.int32),
            )
        return logits.numpy(), ious.numpy()

    def _encoder(self, image: tf.Tensor) -> Embedding:
        weights = self._weights
        stages = hiera(weights / "vision_encoder.backbone", ((image - IMAGENET_MEAN) / IMAGENET_STD)[None])
        # The neck numbers its convolutions from the coarsest stage.
        p2, p3, p4, p5 = (weights.linear(f"vision_encoder.neck.convs.{3 - n}", x) for n, x in enumerate(stages))
        cells = (p4 + tf.repeat(tf.repeat(p5, 2, 1), 2, 2))[0]
        # These two say that there is no earlier frame, and no mask among the prompts.
        cells += weights["no_memory_embedding"] + weights["prompt_encoder.no_mask_embed.weight"]
        ys, xs = ((tf.cast(tf.range(n), tf.float32) + 0.5) / tf.cast(n, tf.float32) for n in shape_of(cells)[:2])
        positions = self._waves("shared_image_embedding", tf.stack(tf.meshgrid(ys, xs, indexing="ij"), -1))
        stride8 = tf.nn.space_to_depth(weights.linear("mask_decoder.conv_s1", p3), 2)
        stride4 = tf.nn.space_to_depth(tf.nn.space_to_depth(weights.linear("mask_decoder.conv_s0", p2), 2), 2)
        return Embedding(cells, positions, stride8[0], stride4[0])

    def _waves(self, name: str, points: tf.Tensor) -> tf.Tensor:
        """Return the Fourier features [..., 256] of points [..., (y, x)], which run from 0 to 1 across the image."""
        along_x, along_y = tf.unstack(self._weights[f"{name}.positional_embedding"])
        centred = 2 * points - 1
        angles = 2 * np.pi * (centred[..., :1] * along_y + centred[..., 1:] * along_x)
        return tf.concat([tf.sin(angles), tf.cos(angles)], -1)

    def _tokens(self, corners: tf.Tensor) -> tf.Tensor:
        """Return the tokens [N, 9, 256] of boxes [N, 2, (y, x)]: presence, IoU, four masks, two corners and an end."""
        weights, count = self._weights, tf.shape(corners)[0]
        outputs = [weights[f"mask_decoder.{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")]
        box = self._waves("prompt_encoder.shared_embedding", corners) + weights["prompt_encoder.point_embed.weight"][2:]
        before, after = (
            tf.tile(x[None], [count, 1, 1])
            for x in (tf.concat(outputs, 0), weights["prompt_encoder.not_a_point_embed.weight"])
        )
        return tf.concat([before, box, after], 1)

    def _decoder(
        self, embedding: Embedding, boxes: tf.Tensor, cells: tf.Tensor, bias: tf.Tensor, extent: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`cells` and `bias` are from `_cells_to_read`, and `extent` is the (h, w) of the near cells."""
        weights = self._weights / "mask_decoder"
        count, rows, columns = tf.shape(boxes)[0], extent[0], extent[1]
        image, positions = (_gather(x, cells) for x in (embedding.cells, embedding.positions))
        stride8, stride4 = (_gather(x, cells[:, : rows * columns]) for x in (embedding.stride8, embedding.stride4))
        size = 16 * tf.cast(tf.shape(embedding.cells)[:2], tf.float32)
        prompt = self._tokens((tf.reshape(boxes, [-1, 2, 2]) + 0.5) / size)
        tokens, image = _transformer(weights / "transformer", prompt, image, positions, bias)

        fine = _upscale(weights / "upscale_conv1", image[:, : rows * columns], stride8)
        fine = tf.nn.gelu(weights.norm("upscale_layer_norm", fine))
        fine = tf.nn.gelu(_upscale(weights / "upscale_conv2", fine, stride4))
        kernels = [_head(weights / f"output_hypernetworks_mlps.{n}", tokens[:, 2 + n]) for n in range(_MASKS)]
        logits = tf.reshape(tf.matmul(fine, tf.stack(kernels, -1)), [count, rows, columns, 16 * _MASKS])
        ious = tf.sigmoid(_head(weights / "iou_prediction_head", tokens[:, 1]))
        return tf.nn.depth_to_space(tf.nn.depth_to_space(logits, 2), 2), ious


def _start_devices(device: str) -> str:
    """Return the device to run on, and leave a later model free to use any number of GPUs or CPU replicas."""
    # Asking for no GPU hides none of them, and stops TensorFlow from taking all their memory.
    device_kind(0, "auto")
    claim_cpus(SPARE_CPU_DEVICES)
    if device == "cpu":
        return "/device:CPU:0"
    check_gpus(1)
    # A new tensor shows the default device.
    return tf.identity(0.0).device


def _cells_to_read(size: Sequence[int], near: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices [N, K] of each rectangle's cells and then of a coarse grid, and their attention bias.

    A cell of the grid stands for _FAR_STEP ** 2 cells, and its bias gives it their share of the attention. Where the
    grid crosses the rectangle, it gets none.
    """
    rows, columns = np.indices(near[0, 2:] - near[0, :2]).reshape(2, 1, -1) + near.T[:2, :, None]
    ys, xs = np.indices(size)[:, _FAR_STEP // 2 :: _FAR_STEP, _FAR_STEP // 2 :: _FAR_STEP].reshape(2, -1)
    y1, x1, y2, x2 = near.T[:, :, None]
    repeated = (y1 <= ys) & (ys < y2) & (x1 <= xs) & (xs < x2)
    cells = np.hstack([rows * size[1] + columns, np.broadcast_to(ys * size[1] + xs, repeated.shape)])
    return cells, np.hstack([np.zeros(rows.shape), np.where(repeated, -1e9, 2 * np.log(_FAR_STEP))])


def _gather(grid: tf.Tensor, cells: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(grid, [-1, grid.shape[-1]]), cells)


def _attention(
    weights: Weights, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor | None = None
) -> tf.Tensor:
    projected = weights.linear("q_proj", queries), weights.linear("k_proj", keys), weights.linear("v_proj", values)
    return weights.linear("o_proj", attend(*projected, _HEADS, bias))


def _transformer(
    weights: Weights, prompt: tf.Tensor, image: tf.Tensor, positions: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Let the tokens [N, 9, 256] and the image's cells [N, cells, 256] read each other, and return both.

    `prompt` is both the tokens' first value and their position embedding. `bias` [N, cells] weighs the cells.
    """
    tokens = prompt
    for index in range(2):
        layer = weights / f"layers.{index}"
        if index:
            tokens += _attention(layer / "self_attn", tokens + prompt, tokens + prompt, tokens)
        else:
            tokens = _attention(layer / "self_attn", tokens, tokens, tokens)
        tokens = layer.norm("layer_norm1", tokens, _EPSILON)
        placed = image + positions
        tokens += _attention(layer / "cross_attn_token_to_image", tokens + prompt, placed, image, bias)
        tokens = layer.norm("layer_norm2", tokens, _EPSILON)
        tokens += layer.linear("mlp.proj_out", tf.nn.relu(layer.linear("mlp.proj_in", tokens)))
        tokens = layer.norm("layer_norm3", tokens, _EPSILON)
        image += _attention(layer / "cross_attn_image_to_token", placed, tokens + prompt, tokens)
        image = layer.norm("layer_norm4", image, _EPSILON)
    tokens += _attention(weights / "final_attn_token_to_image", tokens + prompt, image + positions, image, bias)
    return weights.norm("layer_norm_final_attn", tokens, _EPSILON), image


def _upscale(weights: Weights, x: tf.Tensor, skip: tf.Tensor) -> tf.Tensor:
    """Apply a transposed 2x2 convolution of stride 2 to pixels [N, P, C], and add `skip`. Returns [N, 4 * P, C'].

    Each pixel becomes four of its own, so this is a product of matrices, and the pixels can be put in order later.
    """
    inputs, outputs = weights["weight"].shape[:2]
    kernel = tf.reshape(tf.transpose(weights["weight"], [0, 2, 3, 1]), [inputs, 4 * outputs])
    shape = [tf.shape(x)[0], -1, outputs]
    return tf.reshape(tf.matmul(tf.reshape(x, [-1, inputs]), kernel), shape) + weights["bias"] + tf.reshape(skip, shape)


def _head(weights: Weights, token: tf.Tensor) -> tf.Tensor:
    hidden = tf.nn.relu(weights.linear("layers.0", tf.nn.relu(weights.linear("proj_in", token))))
    return weights.linear("proj_out", hidden)
