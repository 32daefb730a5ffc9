"""Rewriting runs of ONNX nodes, which the converter leaves as TensorFlow has them, as single quicker ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnx


def simplify(graph: "onnx.GraphProto") -> None:
    """Rewrite `graph` in place. Its results stay the same, but for rounding."""
    import onnx

    makers, constants = {node.output[0]: node for node in graph.node}, {x.name: x for x in graph.initializer}

    def made_by(name: str, op_type: str) -> tuple[str, list[float]]:
        """If `name` is the result of `op_type` on one tensor and a few constants, return that tensor and those."""
        inputs = makers[name].input if name in makers and makers[name].op_type == op_type else ()
        tensors = [x for x in inputs if x not in constants]
        values = [onnx.numpy_helper.to_array(constants[x]).ravel() for x in inputs if x in constants]
        is_match = len(tensors) == 1 and sum(map(len, values)) <= 8
        return (tensors[0], np.concatenate([[], *values]).round(6).tolist()) if is_match else ("", [])

    for node in graph.node:
        clipped, factor = made_by(node.output[0], "Mul")
        shifted, bounds = made_by(clipped, "Clip")
        source, shift = made_by(shifted, "Add")
        if (shift, bounds, factor) == ([3], [0, 6], [round(1 / 6, 6)]):
            node.CopyFrom(onnx.helper.make_node("HardSigmoid", [source], list(node.output), node.name, alpha=1 / 6))
        elif node.op_type == "MaxPool" and not any("pad" in each.name for each in node.attribute):
            # A pool pads with minus infinity, which after a ReLU gives what zeros do, and saves three copies of a map.
            source, pads = made_by(node.input[0], "Pad")
            if len(pads) == 8 and made_by(source, "Relu")[0]:
                node.attribute.append(onnx.helper.make_attribute("pads", [int(x) for x in pads[2:4] + pads[6:]]))
                node.input[0] = source
    _drop_unread(graph)


def _drop_unread(graph: "onnx.GraphProto") -> None:
    read = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if read.isdisjoint(node.output):
            del graph.node[index]
        else:
            read.update(_names_read(node))
    for index in reversed([index for index, x in enumerate(graph.initializer) if x.name not in read]):
        del graph.initializer[index]


def _names_read(node: "onnx.NodeProto") -> Iterator[str]:
    """A loop or a branch also reads what the nodes inside it do."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)
