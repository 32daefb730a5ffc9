"""The layout of an exported ONNX file, which is three graphs in a row, and what it says about its model.

The first graph molds an image, the second is the network, and the third pastes the masks. A program that only has ONNX
Runtime runs all three. `mrcnn.load` takes the network alone, and does the rest with the code that a checkpoint uses.
"""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from mrcnn.compatibility import needing
from mrcnn.weights.sniffing import describe, sniff
from mrcnn.weights.stored import Provenance

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 1
_KEY = "mrcnn"
# These begin the names of each graph's nodes and weights.
_MOLDING, _NETWORK, _PASTING = "molding/", "network/", "pasting/"
# These begin the names of the network's inputs and outputs.
INPUT, OUTPUT = "network input/", "network output/"
# These are the fields of onnx.proto that `read_export` uses, with their numbers and types. It does without the onnx
# package, whose import would take as long as all the other imports of `mrcnn detect` together.
_FIELDS = {
    "Model": {"graph": (7, "Graph"), "metadata_props": (14, "Entry[]")},
    "Graph": {
        "node": (1, "Node[]"),
        "initializer": (5, "Tensor[]"),
        "input": (11, "Value[]"),
        "output": (12, "Value[]"),
        "value_info": (13, "Value[]"),
    },
    "Entry": {"key": (1, "text"), "value": (2, "text")},
    "Node": {"name": (3, "text")},
    "Tensor": {"name": (8, "text")},
    "Value": {"name": (1, "text")},
}


class Description(msgspec.Struct):
    """What `mrcnn.load` needs besides the network.

    Attributes:
        config: the settings, as a checkpoint stores them.
        class_names: None if the checkpoint had none.
        free_limits: the limits that a crowded image may exceed, or None if the export gives matterport's results.
    """

    config: dict[str, object]
    class_names: list[str] | None
    provenance: Provenance | None
    free_limits: list[str] | None
    format: int = FORMAT_VERSION


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def rename(graph: "onnx.GraphProto", new_name: Callable[[str], str]) -> None:
    """Rename every value in `graph`, and in its loops and branches. An empty name means no value, and stays."""
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new_name(value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and new_name(name) for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g, new_name)


def _with_prefix(original: "onnx.GraphProto", prefix: str) -> "onnx.GraphProto":
    """Return a copy in which the nodes, and all values but the graph's inputs and outputs, have `prefix`."""
    graph, outer = copy.deepcopy(original), {value.name for value in (*original.input, *original.output)}
    rename(graph, lambda name: name if name in outer else prefix + name)
    for node in graph.node:
        node.name = prefix + node.name
    return graph


def joined(
    parts: Sequence["onnx.ModelProto"],
    constants: Mapping[str, np.ndarray],
    description: Description,
    names: Mapping[str, list[str]],
) -> "onnx.ModelProto":
    """Join the three `parts`, whose inputs and outputs match by name. `constants` are the network's other inputs."""
    import onnx

    prefixes = _MOLDING, _NETWORK, _PASTING
    graphs = [_with_prefix(part.graph, prefix) for part, prefix in zip(parts, prefixes, strict=True)]
    weights = [weight for graph in graphs for weight in graph.initializer]
    whole = onnx.helper.make_graph(
        [node for graph in graphs for node in graph.node],
        "mask_rcnn",
        graphs[0].input,
        graphs[2].output,
        [*weights, *(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())],
        value_info=[*graphs[1].input, *graphs[1].output],
    )
    opsets = {each.domain: each for part in parts for each in part.opset_import}.values()
    model = onnx.helper.make_model(
        whole, producer_name="mask-rcnn", ir_version=parts[1].ir_version, opset_imports=opsets
    )
    metadata = {key: json.dumps(values) for key, values in names.items()}
    onnx.helper.set_model_props(model, metadata | {_KEY: json.dumps(msgspec.to_builtins(description))})
    return model


def replace_network(whole: "onnx.ModelProto", network: "onnx.ModelProto") -> None:
    """Put `network`, which is a changed result of `read_export`, into the `whole` export in place of its own."""
    new, graph = _with_prefix(network.graph, _NETWORK), whole.graph
    molding, pasting = ([x for x in graph.node if x.name.startswith(prefix)] for prefix in (_MOLDING, _PASTING))
    weights = [x for x in graph.initializer if not x.name.startswith(_NETWORK)]
    for field, items in (("node", [*molding, *new.node, *pasting]), ("initializer", [*weights, *new.initializer])):
        graph.ClearField(field)
        getattr(graph, field).extend(items)


def _outline_of_model() -> "onnx.ModelProto":
    """Return an empty ModelProto that knows only _FIELDS. Protobuf keeps the bytes of all other fields as they are."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file, field_type = descriptor_pb2.FileDescriptorProto(name="outline"), descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, type=field_type.TYPE_STRING)
            if kind != "text":
                field.type, field.type_name = field_type.TYPE_MESSAGE, kind.removesuffix("[]")
            field.label = field_type.LABEL_REPEATED if kind.endswith("[]") else field_type.LABEL_OPTIONAL
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return cast("onnx.ModelProto", message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))())


def read_export(path: Path) -> tuple["onnx.ModelProto", Description]:
    """Return the network of an exported file, with its thresholds as inputs, and its description.

    The network can be serialised, but only its names can be read.
    """
    if (kind := sniff(path)) in ("empty", "page", "lfs"):
        raise ValueError(f"Expected an ONNX file, but {path} is {describe(kind)}")
    with needing("onnxruntime", f"Opening {path}"):
        from google.protobuf.message import DecodeError  # ONNX Runtime brings protobuf.
    model = _outline_of_model()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        raise ValueError(f"{path} is damaged or cut off, or is not ONNX. Copy it or export it again.") from None
    description = _description_of(model, path)
    graph, boundary = model.graph, list(model.graph.value_info)
    for items in (graph.node, graph.initializer):
        for index in reversed(range(len(items))):
            if not items[index].name.startswith(_NETWORK):
                del items[index]
    for field, prefix in (("input", INPUT), ("output", OUTPUT)):
        graph.ClearField(field)
        getattr(graph, field).extend(value for value in boundary if value.name.startswith(prefix))
    graph.ClearField("value_info")
    return model, description


def _description_of(model: "onnx.ModelProto", path: Path) -> Description:
    stored = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if stored is None:
        raise ValueError(
            f"{path} holds no settings, so it is another program's or an earlier release's, or it is cut off. "
            "Write it again with `mrcnn export`."
        )
    try:
        values = json.loads(stored)
        if values["format"] <= FORMAT_VERSION:
            return msgspec.convert(values, Description)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"The settings in {path} are damaged: {error}. Export it again.") from None
    raise ValueError(
        f"{path} has format {values['format']}, and this version reads {FORMAT_VERSION}. Upgrade mask-rcnn."
    )
