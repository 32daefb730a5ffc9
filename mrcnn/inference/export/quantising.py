"""Quantising an export's convolutions to 8 bits, with ranges that are measured on the user's own images."""

import contextlib
import copy
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from mrcnn.config import UNREFINED
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.loading import Paths
from mrcnn.datasets.splits.stored import RunSplit, spread
from mrcnn.evaluation.scoring import score
from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import Prediction
from mrcnn.inference.model import Model
from mrcnn.inference.molding import Molded
from mrcnn.inference.onnx_engine import OnnxEngine, model_of
from mrcnn.inference.onnx_file import Description
from mrcnn.inference.scoring_model import scoring_model
from mrcnn.io.markup import text_table

if TYPE_CHECKING:
    import onnx

Data: TypeAlias = Dataset | Paths
_MEASURED_IMAGES, _MEASURED_TILES, _SCORED_IMAGES, _TIMED_IMAGES = 32, 4, 200, 20
# Convolutions with fewer filters are output layers, which take little time and whose rounding would move the boxes.
_FEWEST_FILTERS = 16
# These work on 8 bits too, which spares the convolutions around them a conversion.
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "Add", "MaxPool", "Resize")
_WARNINGS, _ERRORS = 2, 3  # These are levels of ONNX Runtime's log, of which the first is its default.
_SOURCE = "the export"


class Images(NamedTuple):
    """The images on which ranges are measured, and the others on which the result is scored."""

    measured: Dataset
    scored: Dataset


def images_for_int8(data: Data) -> Images:
    """Divide `data` as `mrcnn train` does."""
    split = RunSplit(data, None)
    splits = split.keep_to(split.names(has_begun=False))[0]
    return Images(spread(splits["train"], _MEASURED_IMAGES), spread(splits["val"], _SCORED_IMAGES))


def quantised(network: "onnx.ModelProto", description: Description, images: Images) -> "onnx.ModelProto":
    """Return `network` with 8-bit convolutions, and print its AP and its time before and after."""
    before = model_of(network, description, _SOURCE, UNREFINED)
    scores = _scores(before, images.scored)
    result = _with_8_bits(network, _network_inputs(scoring_model(before, {}), images.measured))
    after = model_of(result, description, _SOURCE, UNREFINED)
    rows = zip(("float32", "int8"), (scores, _scores(after, images.scored)), strict=True)
    times = _milliseconds([before, after], spread(images.scored, _TIMED_IMAGES))
    table = [[name, *own.values(), round(taken)] for (name, own), taken in zip(rows, times, strict=True)]
    measured, scored = (each.num_images for each in images)
    print(f"Quantised on {measured} training image(s), and scored on {scored} validation image(s):")
    print(text_table([["", *scores, "ms an image"], *table]))
    return result


def _scores(model: Model, images: Dataset) -> dict[str, float | None]:
    model = scoring_model(model, {})
    result = score(model, images, class_names=model.known_names, config=model.config, analyse=False)
    return {f"{kind} AP": getattr(result, kind)["AP"] for kind in result.kinds}


def _milliseconds(models: Sequence[Model], images: Dataset) -> list[float]:
    """Return each model's median time on one image. They take turns, so that other work slows them alike."""
    times: list[list[float]] = [[] for _ in models]
    for pixels in map(images.load_image, images.image_ids):
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            model.find([pixels])
            own.append(1000 * (time.perf_counter() - started))
    return list(map(median, times))


def _network_inputs(model: Model, images: Dataset) -> Iterator[dict[str, np.ndarray]]:
    """Yield what `model` gives its network for each of `images`, or for a few tiles of each."""
    engine, given = model.engine, list[dict[str, np.ndarray]]()
    assert isinstance(engine, OnnxEngine)

    def run(batch: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        given.extend(engine.inputs_for(molded, rules) for molded in batch)
        return [Prediction(np.zeros((1, 6), np.float32), None, {}, False)] * len(batch)

    model.engine = copy.copy(engine)
    vars(model.engine)["run"] = run
    for pixels in map(images.load_image, images.image_ids):
        model.find([pixels])
        yield from given[:: -(-len(given) // _MEASURED_TILES)]
        given.clear()


def _with_8_bits(original: "onnx.ModelProto", inputs: Iterator[dict[str, np.ndarray]]) -> "onnx.ModelProto":
    import onnx
    from onnxruntime import quantization

    network = copy.deepcopy(original)
    nodes = _prepare(network.graph)
    with tempfile.TemporaryDirectory() as folder, _only_errors_logged():
        quantization.quantize_static(
            network,
            path := Path(folder, "network.onnx"),
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=nodes,
            per_channel=True,
            # The weights get 7 bits, since a processor without VNNI would overflow with 8.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(path)


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Hide the quantiser's notes on its own working copies of the graph, which a user can do nothing about."""
    import onnxruntime

    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(_ERRORS)
    try:
        yield
    finally:
        logging.disable(level)
        onnxruntime.set_default_logger_severity(_WARNINGS)


def _prepare(graph: "onnx.GraphProto") -> list[str]:
    """Return the names of the nodes to quantise, and give each convolution among them weights of its own.

    The loops that search a crowded image stay in float32, and go on reading the original weights.
    """
    weights, nodes, results = {weight.name: weight for weight in graph.initializer}, list[str](), set[str]()
    for node in graph.node:
        if node.op_type == "Conv" and set(node.input[1:]) <= weights.keys():
            if weights[node.input[1]].dims[0] < _FEWEST_FILTERS:
                continue
            for place, name in list(enumerate(node.input))[1:]:
                graph.initializer.append(weights[name])
                graph.initializer[-1].name = node.input[place] = f"{node.name}/weight {place}"
        else:
            maps = node.input if node.op_type == "Add" else node.input[:1]
            if node.op_type not in _BETWEEN_CONVOLUTIONS or not results.issuperset(maps):
                continue
        nodes.append(node.name)
        results.update(node.output)
    return nodes
