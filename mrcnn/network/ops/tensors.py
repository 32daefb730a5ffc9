"""Small tensor helpers: per-image work, padding, and the image meta vector."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from mrcnn.network.fast import fusion
from mrcnn.structures.image_meta import META_COLUMNS

FEWEST_ROIS = 4
# These arguments of tf.function keep its calls from being inlined. TensorFlow 2.10 has no such argument.
KEPT_APART = (
    {"experimental_attributes": {"_noinline": True}}
    if "experimental_attributes" in inspect.signature(tf.function).parameters
    else {}
)

Size: TypeAlias = int | tf.Tensor  # an int32 scalar where it is not known while tracing
Nest = TypeVar("Nest")  # a tensor, or a dict of them


class Float32Layer(keras.layers.Layer):
    """A layer without weights that computes in float32 whatever the model's precision."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})


def shape_of(tensor: tf.Tensor) -> list[Size]:
    """Return a tensor's shape. Sizes that are known while tracing are ints, so that arithmetic on them adds no ops."""
    known = tensor.shape.as_list()
    if None not in known:
        return known
    measured = tf.unstack(tf.shape(tensor), len(known))
    return [measured[axis] if size is None else size for axis, size in enumerate(known)]


def per_image(function: Callable[..., Any], tensors: Sequence[tf.Tensor], dtypes: Any) -> Any:
    """Call `function` on each image's slice of `tensors`, and stack its results, which are of `dtypes`."""
    count = tensors[0].shape[0]
    if count is None:
        return tf.map_fn(lambda slices: function(*slices), tuple(tensors), fn_output_signature=dtypes)
    results = [function(*(tensor[index] for tensor in tensors)) for index in range(count)]
    return tf.nest.map_structure(lambda *parts: tf.stack(parts), *results)


def in_chunks(function: Callable[[tf.Tensor], Nest], size: int, columns: int) -> Callable[[tf.Tensor], Nest]:
    """Wrap a `function` of float32 [size, columns] so that it takes any number of rows.

    `function` is traced once, and called on one chunk after another. The last chunk is padded with zeros, and the
    results are concatenated.
    """
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([size, columns]))
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), traced.structured_outputs)

    def on_all(rows: tf.Tensor) -> Nest:
        count = (tf.shape(rows)[0] + size - 1) // size
        chunks = tf.reshape(tf.pad(rows, [(0, count * size - tf.shape(rows)[0]), (0, 0)]), [-1, size, columns])
        results = tf.map_fn(traced, chunks, fn_output_signature=specs, parallel_iterations=1)
        return tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *shape_of(x)[2:]]), results)

    return on_all


def along_rows(values: ArrayLike, images: tf.Tensor) -> tf.Tensor:
    """Repeat the `values` of one pixel to [width, channels], for `images` [..., width, channels].

    ONNX Runtime broadcasts a whole row some twenty times as quickly as it does a pixel.
    """
    pixel = tf.constant(np.broadcast_to(np.ravel(values), (1, images.shape[-1])), images.dtype)
    return tf.tile(pixel, [tf.shape(images)[-2], 1])


def pad_rows(rows: tf.Tensor, count: Size) -> tf.Tensor:
    """Append zero rows to [N, ...] until there are `count`."""
    padded = tf.pad(rows, [(0, count - tf.shape(rows)[0])] + [(0, 0)] * (rows.shape.rank - 1))
    # set_shape would not survive conversion to ONNX.
    return tf.ensure_shape(padded, [None if tf.is_tensor(count) else count, *rows.shape[1:]])


def roi_count_for(needed: tf.Tensor) -> tf.Tensor:
    """Return the first of 4, 6, 8, 12, 16, 24, ... that holds `needed` ROIs.

    oneDNN prepares a convolution anew for each shape, and an empty batch fails, so the heads see only these sizes.
    ONNX Runtime takes any size as quickly, so an export pads only an empty batch.
    """
    if fusion.target() == "portable":
        return tf.maximum(needed, 1)
    sizes = tf.constant([FEWEST_ROIS * 2**power * half // 2 for power in range(20) for half in (2, 3)])
    return sizes[tf.reduce_sum(tf.cast(sizes < needed, tf.int32))]


def pack_slots(filled: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the int64 indices at which bool `filled` [N] is True, and a mask of the real ones among them.

    The indices are padded with zeros to a size from `roi_count_for`.
    """
    places = tf.reshape(tf.where(filled), [-1])
    needed = tf.shape(places)[0]
    count = roi_count_for(needed)
    # A GPU cannot pad int64.
    padded = tf.concat([places, tf.zeros([count - needed], tf.int64)], 0)
    return tf.ensure_shape(padded, [None]), tf.range(count) < needed


def only_wanted(boxes: tf.Tensor, wanted: tf.Tensor, fixed_shapes: bool) -> tf.Tensor:
    """Return the `boxes` [batch, N, 4] that are `wanted` [batch, N], in order, and zeros in place of the others.

    Without `fixed_shapes`, the zeros come last, and N shrinks to what the fullest image needs.
    """
    boxes = tf.where(tf.expand_dims(wanted, 2), boxes, 0.0)
    if fixed_shapes:
        return boxes
    flags = tf.cast(wanted, tf.float32)
    count = roi_count_for(tf.cast(tf.reduce_max(tf.reduce_sum(flags, 1)), tf.int32))
    order = tf.math.top_k(flags, tf.minimum(count, tf.shape(boxes)[1]))[1]
    return tf.gather(boxes, order, batch_dims=1)


def unpack_slots(rows: tf.Tensor, filled: tf.Tensor, fixed_shapes: bool) -> tf.Tensor:
    """Put packed `rows` back into the slots that are `filled`, bool [batch, slots].

    Returns [batch, slots, ...]. An empty slot holds a copy of some other row. With `fixed_shapes`, each slot has a row.
    """
    if fixed_shapes:
        return tf.reshape(rows, [-1, filled.shape[1], *shape_of(rows)[1:]])
    places = tf.maximum(tf.cumsum(tf.cast(tf.reshape(filled, [-1]), tf.int64)) - 1, 0)
    return tf.gather(rows, tf.reshape(places, [-1, filled.shape[1]]))


def parse_image_meta_graph(meta: tf.Tensor) -> dict[str, tf.Tensor]:
    """Name the columns of [batch, meta size]; see `compose_image_meta`. The window is in pixels."""
    return {name: meta[:, place] for name, place in META_COLUMNS.items()}


def log2_graph(x: tf.Tensor) -> tf.Tensor:
    return tf.math.log(x) / tf.math.log(2.0)
