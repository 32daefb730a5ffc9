"""Padding or trimming a backbone's maps to the sizes for which the anchors are laid out."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mrcnn.config import SIZE_MULTIPLE, Config
from mrcnn.structures.anchors import compute_backbone_shapes

_EXACT_STRIDES = np.array([4, 8, 16, 32])


class Align(keras.layers.Layer):
    """Takes [map, image], and pads or trims the map evenly to ceil(image size / `stride`).

    "Valid" padding shortens a map at both ends, so its cells lie further into the image than their indices say. If an
    odd number of cells is missing, the extra one goes at the top or left, since an anchor sits at its cell's top left
    corner.
    """

    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        features, image = inputs
        size = (tf.shape(image)[1:3] + self.stride - 1) // self.stride
        lacking = size - tf.shape(features)[1:3]
        before = (lacking + 1) // 2
        padding, start = tf.maximum(tf.stack([before, lacking - before], 1), 0), tf.maximum(-before, 0)
        padded = tf.pad(features, tf.pad(padding, [(1, 1), (0, 0)]))
        aligned = padded[:, start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
        aligned.set_shape(self.compute_output_shape([features.shape, image.shape]))
        return aligned

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        sides = (side and -(-side // self.stride) for side in input_shape[1][1:3])
        return (input_shape[0][0], *sides, input_shape[0][3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stride": self.stride}


def _measure(trunk: Any, side: int) -> np.ndarray:
    """Return the stages' sizes [4, (rows, columns)] for a square image of `side` pixels.

    The backbone is traced where possible, since running it can change batch norm's statistics.
    """
    shape = 1, side, side, trunk.inputs[0].shape[-1]
    traced = tf.function(lambda image: trunk(image, training=False), autograph=False)
    maps = traced.get_concrete_function(tf.TensorSpec(shape)).structured_outputs
    if not all(x.shape[1:3].is_fully_defined() for x in maps):
        maps = traced(tf.zeros(shape))
    return np.array([x.shape[1:3] for x in maps])


def align_stages(image: Any, stages: list[Any], config: Config, exact: bool) -> tuple[list[Any], int]:
    """Return C2 to C5 at the anchors' sizes, and the smallest image side that the backbone takes, in pixels."""
    side = -(-int(config.IMAGE_SHAPE[0] or 512) // SIZE_MULTIPLE) * SIZE_MULTIPLE
    wanted = compute_backbone_shapes(config, (side, side, image.shape[-1]))
    if exact:
        real = np.repeat(side // _EXACT_STRIDES[:, None], 2, 1)
    else:
        trunk = keras.Model(image, stages)
        try:
            real = _measure(trunk, side)
        except ValueError as error:
            raise ValueError(
                f"The backbone cannot take an image of {side} x {side}. If it pads with 'valid', it needs a larger "
                f"IMAGE_MAX_DIM. TensorFlow said: {error}"
            ) from error
    levels = max(len(config.RPN_ANCHOR_SCALES), min(len(wanted), 4))
    with_p6 = np.vstack([real, -(-real[-1:] // 2)])
    # COMPUTE_BACKBONE_SHAPE may be right where the strides, which place the anchors, are not.
    declared_cells = side / np.array(config.BACKBONE_STRIDES[:levels], float)
    agree = len(declared_cells) == levels and np.abs(np.log2(with_p6[:levels, 0] / np.ceil(declared_cells))).max() < 0.5
    if agree and np.array_equal(with_p6[:levels], wanted[:levels]) and np.array_equal(real[:-1], 2 * real[1:]):
        return stages, 1

    strides = _EXACT_STRIDES if exact else side / np.maximum((_measure(trunk, 2 * side) - real).max(1), 1e-9)
    for index, (stride, declared) in enumerate(zip(strides, config.BACKBONE_STRIDES, strict=False)):
        if stride != declared or stride != strides[0] * 2**index:
            raise _size_error(f"C{index + 2}", side, real[index], [side // declared] * 2, _stride_advice(strides))
    all_strides = np.append(strides, 2 * strides[-1])
    if list(config.BACKBONE_STRIDES[:levels]) != all_strides[:levels].tolist():
        raise ValueError(f"Config.BACKBONE_STRIDES is {config.BACKBONE_STRIDES}. {_stride_advice(strides)}")
    for index, (stride, size) in enumerate(zip(all_strides[:levels], wanted, strict=False)):
        if (size != (aligned := int(np.ceil(side / stride)))).any():
            fix = "Delete COMPUTE_BACKBONE_SHAPE, which is not needed." if config.COMPUTE_BACKBONE_SHAPE else ""
            raise _size_error(f"P{index + 2}", side, [aligned] * 2, size, fix or _stride_advice(strides))
    smallest = int((side - (real.min(1) - 1) * strides).max())
    pairs = enumerate(zip(strides, stages, strict=True), 2)
    return [Align(int(stride), name=f"fpn_c{n}aligned")([x, image]) for n, (stride, x) in pairs], smallest


def _stride_advice(strides: np.ndarray) -> str:
    listed = ", ".join(f"{min(stride, 9999):.3g}" for stride in strides)
    if np.array_equal(strides[1:], 2 * strides[:-1]):
        return f"The stages have the strides {listed}: set BACKBONE_STRIDES = [{listed}, {2 * strides[-1]:g}]."
    return f"The stages have the strides {listed}, and each must be twice the one before. Return other layers' outputs."


def _size_error(level: str, side: int, real: Any, wanted: Any, fix: str) -> ValueError:
    return ValueError(
        f"For an image of {side} x {side}, {level} is {real[0]} x {real[1]}, and its anchors are laid out for "
        f"{wanted[0]} x {wanted[1]}. {fix}"
    )
