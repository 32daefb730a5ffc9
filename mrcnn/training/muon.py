"""Muon's direction (Jordan et al., 2024): a kernel's momentum, with all its singular values brought near to 1.

A few directions dominate the gradient of one image. Adam follows only those, whereas Muon learns the others as quickly.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

# Five rounds of s -> a s + b s^3 + c s^5 take every singular value in [0.002, 1] into [0.7, 1.2].
_A, _B, _C = 3.4445, -4.775, 2.0315
# For t = s * _SCALE, a round is t -> t ((t^2 + _SHIFT)^2 + _OFFSET), which takes fewer ops.
_SCALE, _SHIFT, _OFFSET = _C**0.25, _B / (2 * _C**0.5), _A - _B**2 / (4 * _C)
# The rounds work on a matrix's Gram matrix, which is much smaller. Rounding makes some of its eigenvalues negative, and
# each round multiplies those by 12. In a GPU's TensorFloat-32, it therefore has to be made anew after three rounds.
_ROUNDS_ON_EACH_GRAM = (2, 3)
# Muon leaves narrower kernels to Adam. They belong to output layers, whose columns need steps of different sizes.
_FEWEST_CHANNELS = 24
# Matrices up to this shape, that of a 3x3 kernel of 128 channels, are padded and stacked, to save a GPU launches.
_SMALL = (1152, 128)

Matrices = dict[str, tf.Tensor]


def suits_muon(shape: Sequence[int]) -> bool:
    """Tell whether a weight of `shape` is the kernel of a hidden convolution."""
    return len(shape) == 4 and min(shape[2:]) >= _FEWEST_CHANNELS


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return (inputs, outputs) for a kernel of `shape`."""
    return math.prod(shape[:-1]), shape[-1]


def orthogonalised(kernels: Mapping[str, tf.Tensor], pads: bool) -> Matrices:
    """Bring the singular values of each kernel, as a matrix, near to 1. A zero kernel stays zero.

    With `pads`, small matrices share one stack. That changes only the rounding.
    """
    stacks: dict[tuple[int, int], Matrices] = defaultdict(dict)
    for key, kernel in kernels.items():
        rows, columns = shape = matrix_shape(kernel.shape)
        is_small = pads and rows <= _SMALL[0] and columns <= _SMALL[1]
        stacks[_SMALL if is_small else shape][key] = tf.reshape(kernel, shape)
    turned = {key: matrix for stack in stacks.values() for key, matrix in _orthogonalise_padded(stack).items()}
    return {key: tf.reshape(turned[key], kernel.shape) for key, kernel in kernels.items()}


def _orthogonalise_padded(matrices: Matrices) -> Matrices:
    """Pad the matrices with zeros to one shape, which keeps their singular vectors, and orthogonalise them together."""
    rows, columns = (max(matrix.shape[axis] for matrix in matrices.values()) for axis in (0, 1))
    # Matrices of one width are joined before they are padded to the right, and the reverse afterwards.
    by_width: dict[int, Matrices] = defaultdict(dict)
    for key, matrix in matrices.items():
        by_width[matrix.shape[1]][key] = matrix
    blocks = []
    for width, own in by_width.items():
        pieces = [piece for x in own.values() for piece in (x, tf.zeros([rows - x.shape[0], width]))]
        blocks.append(tf.pad(tf.concat(pieces, 0), [(0, 0), (0, columns - width)]))

    stack = _newton_schulz(tf.reshape(tf.concat(blocks, 0), [-1, rows, columns]))

    blocks, results = tf.split(tf.reshape(stack, [-1, columns]), [block.shape[0] for block in blocks]), Matrices()
    for (width, own), block in zip(by_width.items(), blocks, strict=True):
        heights = [height for x in own.values() for height in (x.shape[0], rows - x.shape[0])]
        results |= dict(zip(own, tf.split(block[:, :width], heights)[::2], strict=True))
    return results


def _newton_schulz(stack: tf.Tensor) -> tf.Tensor:
    """Orthogonalise the matrices [N, rows, columns]."""
    is_tall, identity = stack.shape[1] > stack.shape[2], np.eye(min(stack.shape[1:]), dtype=np.float32)
    stack = tf.math.l2_normalize(stack, [1, 2], epsilon=1e-24) * _SCALE
    for rounds in _ROUNDS_ON_EACH_GRAM:
        gram, factor = tf.matmul(stack, stack, is_tall, not is_tall), None
        for remaining in reversed(range(rounds)):
            shifted = gram + _SHIFT * identity
            polynomial = tf.matmul(shifted, shifted) + _OFFSET * identity
            factor = polynomial if factor is None else tf.matmul(factor, polynomial)
            if remaining:
                gram = tf.matmul(tf.matmul(polynomial, gram), polynomial)
        stack = tf.matmul(stack, factor) if is_tall else tf.matmul(factor, stack, transpose_a=True)
    return stack / _SCALE
