"""Quantising an export's convolutions to 8 bits, with ranges that are measured on the user's own images."""

import contextlib
import copy
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from mrcnn.arguments import FilePath
from mrcnn.compatibility import require_tensorflow
from mrcnn.config import UNREFINED
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.loading import Paths
from mrcnn.datasets.splits.stored import RunSplit, spread
from mrcnn.evaluation.scoring import score_ap
from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import Prediction
from mrcnn.inference.loading import load, model_of_export
from mrcnn.inference.model import Model
from mrcnn.inference.molding import Molded
from mrcnn.inference.onnx_engine import OnnxEngine
from mrcnn.inference.onnx_file import is_onnx, read_export, replace_network
from mrcnn.inference.provenance import trained_on, without_seen
from mrcnn.inference.scoring_model import scoring_model
from mrcnn.io.markup import text_table
from mrcnn.io.outputs.folder import check_file, output_file
from mrcnn.io.outputs.manifest import EXPORT

if TYPE_CHECKING:
    import onnx

_MEASURED_IMAGES, _MEASURED_TILES, _SCORED_IMAGES, _TIMED_IMAGES = 32, 4, 200, 20
# Convolutions with fewer filters are output layers, which take little time and whose rounding would move the boxes.
_FEWEST_FILTERS = 16
# These work on 8 bits too, which spares the convolutions around them a conversion.
_BETWEEN_CONVOLUTIONS = ("Relu", "Clip", "Add", "MaxPool", "Resize")
_WARNINGS, _ERRORS = 2, 3  # These are levels of ONNX Runtime's log, of which the first is its default.
_SOURCE = "the export"


def quantise(
    model: Model | FilePath,
    data: Dataset | Mapping[str, Dataset] | Paths,
    out: FilePath,
    *,
    masks: str | None = "full",
    input_type: str | None = None,
) -> None:
    """Write an ONNX file whose convolutions compute in 8 bits, and print its AP and its time before and after.

    Args:
        model: what `load` returns for a checkpoint, or the checkpoint itself.
        data: labelled images, as for `evaluate`, which are divided as by `train`. The ranges of the network's values
            are measured on up to 32 training images, and the AP on up to 200 validation images.
        out: the file to write, whose name ends in .onnx.
        masks, input_type: as for `Model.export`.
    """
    require_tensorflow()
    if not is_onnx(path := Path(out).expanduser()):
        raise ValueError(f"Only ONNX can be quantised, and {path} would be a SavedModel. End its name in .onnx.")
    check_file(path, EXPORT)
    split = RunSplit(data, None)
    splits = split.keep_to(split.names())[0]
    with tempfile.TemporaryDirectory() as folder:
        source = load(model, DEVICE="cpu") if isinstance(model, str | os.PathLike) else model
        source.export(in_float := Path(folder, path.name), masks=masks, input_type=input_type)
        import onnx

        whole, (outline, description) = onnx.load(in_float), read_export(in_float)
    unseen = without_seen(splits["val"], trained_on(description.provenance, None))[0]
    measured, scored = spread(splits["train"], _MEASURED_IMAGES), spread(unseen or splits["val"], _SCORED_IMAGES)
    network = onnx.load_model_from_string(outline.SerializeToString())
    before = model_of_export(network, description, _SOURCE, UNREFINED)
    scores = _scores(before, scored)
    network = _with_8_bits(network, _network_inputs(scoring_model(before, {}), measured))
    after = model_of_export(network, description, _SOURCE, UNREFINED)
    times = _milliseconds([before, after], spread(scored, _TIMED_IMAGES))
    rows = [["float32", *scores.values(), times[0]], ["int8", *_scores(after, scored).values(), times[1]]]
    seen = "" if unseen else ", on which the model was trained"
    print(f"Quantised on {measured.num_images} image(s), and scored on {scored.num_images} other(s){seen}:")
    print(text_table([["", *scores, "ms an image"], *rows]))
    replace_network(whole, network)
    with output_file(path, EXPORT) as scratch:
        scratch.write_bytes(whole.SerializeToString())


def _scores(model: Model, images: Dataset) -> dict[str, float | None]:
    model = scoring_model(model, {})
    result = score_ap(model, images, model.known_names)
    return {f"{kind} AP": getattr(result, kind)["AP"] for kind in result.kinds}


def _milliseconds(models: Sequence[Model], images: Dataset) -> list[int]:
    """Return each model's median time on one image. They take turns, so that other work slows them alike."""
    times: list[list[float]] = [[] for _ in models]
    for pixels in map(images.load_image, images.image_ids):
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            model.find([pixels])
            own.append(1000 * (time.perf_counter() - started))
    return [round(median(own)) for own in times]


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


def _with_8_bits(network: "onnx.ModelProto", inputs: Iterator[dict[str, np.ndarray]]) -> "onnx.ModelProto":
    import onnx
    from onnxruntime import quantization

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
