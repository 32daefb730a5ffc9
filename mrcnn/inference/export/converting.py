"""Converting the three parts of an export from TensorFlow to ONNX."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import thresholds
from mrcnn.inference.export.graph import Tensors, drops_repeats, molded_inputs, unmolded
from mrcnn.inference.export.intensity import scale_in_graph
from mrcnn.inference.export.simplifying import simplify
from mrcnn.inference.onnx_file import INPUT, OUTPUT, rename
from mrcnn.inference.tensorflow_engine import predict
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.network.rcnn import RCNN

if TYPE_CHECKING:
    import onnx
    import tf2onnx

ONNX_OPSET = 17
Specs = Mapping[str, tf.TensorSpec]


def converted_parts(network: RCNN, rules: Rules | None, masks: str | None, input_type: str) -> list["onnx.ModelProto"]:
    """Return the graphs for molding, the network and pasting, with the names by which `joined` connects them."""
    config = network.config

    def molding(tensors: Tensors) -> Tensors:
        return _prefixed(INPUT, molded_inputs(scale_in_graph(tensors["image"], scaling_of(config)), config))

    def searching(tensors: Tensors) -> Tensors:
        outputs = predict(network, rules, _with_prefix(INPUT, tensors), crowded=True)
        if masks is None and not drops_repeats(config, rules):
            outputs.pop("masks", None)
        return _prefixed(OUTPUT, outputs)

    def pasting(tensors: Tensors) -> Tensors:
        return unmolded(config, rules, masks, _with_prefix(INPUT, tensors), _with_prefix(OUTPUT, tensors))

    first, inputs = converted(molding, {"image": tf.TensorSpec([None, None, config.IMAGE_CHANNEL_COUNT], input_type)})
    scalars = {INPUT + name: tf.TensorSpec([], value.dtype) for name, value in thresholds(config, rules).items()}
    second, outputs = converted(searching, {**inputs, **scalars})
    return [first, second, converted(pasting, {**inputs, **outputs})[0]]


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _erfc_as_one_less_erf(graph: "tf2onnx.graph.Graph", node: "tf2onnx.graph.Node", *_: object) -> None:
    """Replace erfc(x), which TensorFlow's GELU uses and ONNX lacks, by 1 - erf(x)."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def converted(function: Callable[[Tensors], Tensors], specs: Specs) -> tuple["onnx.ModelProto", Specs]:
    """Return `function` in ONNX, with the keys of its argument and its result as names, and its result's specs."""
    import onnx
    import tf2onnx

    # TensorFlow allows few characters in a name, so the graph is converted under numbers.
    numbered = [tf.TensorSpec(x.shape, x.dtype, f"input_{number}") for number, x in enumerate(specs.values())]
    results: dict[str, tf.TensorSpec] = {}

    def by_number(*tensors: tf.Tensor) -> Tensors:
        outputs = dict(sorted(function(dict(zip(specs, tensors, strict=True))).items()))
        results.update({name: tf.TensorSpec(x.shape, x.dtype) for name, x in outputs.items()})
        return {f"output_{number:03}": tensor for number, tensor in enumerate(outputs.values())}

    traced, handlers = tf.function(by_number, numbered, autograph=False), {"Erfc": (_erfc_as_one_less_erf, list[str]())}
    model, _ = tf2onnx.convert.from_function(traced, numbered, opset=ONNX_OPSET, custom_op_handlers=handlers)
    names = {spec.name: name for spec, name in zip(numbered, specs, strict=True)}
    names |= {f"output_{number:03}": name for number, name in enumerate(results)}
    rename(model.graph, lambda name: names.get(name, name))
    simplify(model.graph)
    try:  # The converter does not raise on failure. It only logs.
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"The model does not convert to ONNX: {error} Export it as a SavedModel instead.") from None
    return model, results
