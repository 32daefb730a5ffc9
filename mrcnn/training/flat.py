"""All trained weights as one matrix, so that decay, the norm and the update are a few large ops."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

# Each weight fills whole rows of this width, so a number for each weight is a column that broadcasts.
WIDTH = 64
# A bucket ends after these shares of the gradient. The last bucket is small, as its all-reduce overlaps with no work.
_BUCKET_ENDS = (0.25, 0.5, 0.7, 0.85, 0.95)


class FlatLayout:
    """The place of each weight in a matrix [rows, WIDTH]. `shapes` lists the weights from the input to the output.

    The weights lie in the order in which the backward pass finishes them. Vectors come last, since the gradients of all
    folded batch norms are finished together.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.keys = sorted(shapes, key=lambda key: len(shapes[key]) > 1)[::-1]
        self.shapes = {key: tuple(shapes[key]) for key in self.keys}
        self.sizes = {key: math.prod(shape) for key, shape in self.shapes.items()}
        self._rows = [-(-size // WIDTH) for size in self.sizes.values()]
        self._starts = dict(zip(self.keys, (WIDTH * np.cumsum([0, *self._rows])).tolist(), strict=False))
        self.shape = (sum(self._rows), WIDTH)

    def buckets(self) -> list[list[str]]:
        """Cut `keys` into the groups whose gradients are summed together."""
        shares = np.cumsum(self._rows) / self.shape[0]
        numbers = np.searchsorted(_BUCKET_ENDS, shares)
        numbers[[len(self.shapes[key]) < 2 for key in self.keys]] = len(_BUCKET_ENDS)
        return [[key for key, n in zip(self.keys, numbers, strict=True) if n == own] for own in np.unique(numbers)]

    def owners(self) -> np.ndarray:
        """Return int64 [rows], with the index in `keys` of the weight that each row belongs to."""
        return np.repeat(np.arange(len(self.keys), dtype=np.int64), self._rows)

    def column(self, value_of: Callable[[str], float]) -> np.ndarray:
        """Return [rows, 1], with the value of the weight that each row belongs to."""
        return np.repeat(np.array([value_of(key) for key in self.keys], np.float32), self._rows)[:, None]

    def pieces(self, tensors: Mapping[str, tf.Tensor], keys: Sequence[str]) -> list[tf.Tensor]:
        """Return vectors that, when joined, are the rows of `keys`."""
        paddings = {size: tf.zeros([size]) for size in {-self.sizes[key] % WIDTH for key in keys} - {0}}
        pieces = []
        for key in keys:
            tensor = tf.convert_to_tensor(tensors[key])
            pieces.append(tensor if tensor.shape == [self.sizes[key]] else tf.reshape(tensor, [self.sizes[key]]))
            if padding := -self.sizes[key] % WIDTH:
                pieces.append(paddings[padding])
        return pieces

    def join(self, tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.reshape(tf.concat(self.pieces(tensors, self.keys), 0), self.shape)

    def split(self, matrix: tf.Tensor) -> dict[str, tf.Tensor]:
        lengths = [(key, n) for own, size in self.sizes.items() for key, n in ((own, size), ("", -size % WIDTH)) if n]
        parts = tf.split(tf.reshape(matrix, [-1]), [length for _, length in lengths])
        return {
            key: part if len(self.shapes[key]) == 1 else tf.reshape(part, self.shapes[key])
            for (key, _), part in zip(lengths, parts, strict=True)
            if key
        }

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        vector = np.zeros(math.prod(self.shape), np.float32)
        for key, start in self._starts.items():
            vector[start : start + self.sizes[key]] = arrays[key].ravel()
        return vector.reshape(self.shape)

    def to_arrays(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        vector = matrix.ravel()
        return {key: vector[at : at + self.sizes[key]].reshape(self.shapes[key]) for key, at in self._starts.items()}
