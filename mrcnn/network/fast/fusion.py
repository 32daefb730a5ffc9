"""The context that tells the layers inside a Keras model to take their fused forms.

Keras passes no argument of ours through a functional model, so `RCNN.fused_layers` sets a context variable for its own
thread. Nothing is fused in matterport's Keras graph, since users read the outputs of single layers there.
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
    """The state of detection on a CPU, where no gradient is needed and the aim is to save memory."""

    # The ids of the batch norms that the preceding convolution applies itself. Folding them would copy every kernel.
    norms: frozenset[int]
    # The results of the banded convolutions so far. Each new one waits for the previous one.
    turns: list[tf.Tensor]


class Fusion(NamedTuple):
    target: str  # "cpu", "gpu", or "portable" for an export, which keeps to operations that ONNX has too
    image_side: int  # the side of a typical image, in pixels
    folded: Mapping[int, FoldedWeights]  # keyed by the id of the convolution, and by that of its batch norm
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
    """Return whether no gradient will be taken. Operations must then avoid `tf.custom_gradient`.

    TensorFlow keeps each use of `tf.custom_gradient` for the life of the process, along with the traced graph and its
    weights.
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
