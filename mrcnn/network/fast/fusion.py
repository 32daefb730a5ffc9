"""What the layers inside a Keras model need to know in order to take their fused forms.

Keras passes no argument of ours through a functional model, so `RCNN.fused_layers` sets this for its own thread. In
matterport's Keras graph each layer's own output has to be right, so there nothing is fused.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf


class FoldedWeights(NamedTuple):
    kernel: tf.Tensor
    bias: tf.Tensor


class CpuDetection(NamedTuple):
    """Set while a CPU detects, where no gradient is needed and memory is what counts."""

    # Ids of the batch norms that their convolutions apply to their own outputs. Folding would copy every kernel.
    norms: frozenset[int]
    # The results of the convolutions in bands so far. Each waits for the last.
    turns: list[tf.Tensor]


class Fusion(NamedTuple):
    target: str  # "cpu", "gpu", or "portable" for an export, which keeps to operations that ONNX has too
    image_side: int  # the usual one, in pixels
    folded: Mapping[int, FoldedWeights]  # by the id of a convolution, and of the batch norm that it does the work of
    cpu_detection: CpuDetection | None = None
    detecting: bool = False  # no gradient will be taken


_CURRENT: contextvars.ContextVar[Fusion | None] = contextvars.ContextVar("fusion", default=None)


def current() -> Fusion | None:
    return _CURRENT.get()


def target() -> str | None:
    fusion = current()  # not with :=, which AutoGraph in TensorFlow 2.10 warns of
    return fusion.target if fusion else None


def cpu_detection() -> CpuDetection | None:
    fusion = current()
    return fusion.cpu_detection if fusion else None


def detecting() -> bool:
    """Whether no gradient will be taken. Operations then have to do without `tf.custom_gradient`.

    TensorFlow registers each use of it for the life of the process, and with it the traced graph and its weights.
    """
    fusion = current()
    return bool(fusion and fusion.detecting)


def folded_weights(layer: object) -> FoldedWeights | None:
    fusion = current()
    return fusion.folded.get(id(layer)) if fusion else None


@contextlib.contextmanager
def using(fusion: Fusion) -> Iterator[None]:
    token = _CURRENT.set(fusion)
    try:
        yield
    finally:
        _CURRENT.reset(token)
