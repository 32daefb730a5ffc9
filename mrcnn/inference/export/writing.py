"""Writing the exported graph as a SavedModel or as ONNX, whole or not at all."""

import copy
import importlib.util
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mrcnn.config import REFINING_NAMES, RESIZING_NAMES, Config
from mrcnn.inference.counting import LIMITS, Rules
from mrcnn.inference.export.graph import detect_in_graph
from mrcnn.inference.export.intensity import scale_in_graph
from mrcnn.io.outputs.folder import OutputFolder, check_file, output_file
from mrcnn.io.outputs.manifest import EXPORT
from mrcnn.io.pixels.settings import scaling_of
from mrcnn.loader.placement import tile_side
from mrcnn.network.model import NetworkModel
from mrcnn.network.variables import copy_weights, flat_variables
from mrcnn.setting import plain

ONNX_OPSET = 17
INPUT_TYPES = ("uint8", "uint16", "int16", "float32")
# The default input type for each INTENSITY_SCALING method. float32 holds all the other types exactly, "bit_depth" is
# for models of 8-bit data, and "type" has to see the data's own type.
_USUAL_INPUT_TYPES = {"percentiles": "float32", "range": "float32", "bit_depth": "uint8", "type": "uint16"}
_NAMES_FILE = "assets.extra/names.json"


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def export_config(built: Config, present: Config, in_training: bool) -> Config:
    """Return the settings that a model was `built` with, but for one CPU in float32, and resizing as in `present`."""
    config = copy.copy(built)
    vars(config).update(GPU_COUNT=1, IMAGES_PER_GPU=1, DEVICE="cpu", PRECISION="float32")
    for name in (*RESIZING_NAMES, *REFINING_NAMES):
        setattr(config, name, getattr(present, name))
    if in_training and config.IMAGE_RESIZE_MODE == "crop":
        config.IMAGE_RESIZE_MODE = "pad64"
    return config


def check_request(path: Path, config: Config, masks: Any, rules: Rules | None) -> None:
    """Refuse an export that cannot work, before the slow tracing begins."""
    if masks not in ("full", "small", None):
        raise ValueError(f'masks: expected "full", "small" or None, received {masks!r}.')
    if config.IMAGE_RESIZE_MODE in ("crop", "none"):
        raise ValueError(
            f"An export takes images of any size, which IMAGE_RESIZE_MODE {config.IMAGE_RESIZE_MODE!r} does not. "
            "Use 'pad64', with IMAGE_MIN_DIM = 0 if images are never to be enlarged."
        )
    if config.IMAGE_SCALE:
        cost = f", so its memory grows with the image. Cut those far above {tile_side(config)} pixels yourself."
        if not rules or rules.free != set(LIMITS):
            cost = (
                f", within the limits that are set for one tile. For images above {tile_side(config)} pixels, raise "
                f"{', '.join(x for x in LIMITS if not rules or x not in rules.free)}, or cut them yourself."
            )
        warnings.warn(
            f"An export cuts no tiles. It takes each image whole, at {config.IMAGE_SCALE:g} times its size{cost}",
            stacklevel=3,
        )
    if steps := [name for name in REFINING_NAMES if plain(getattr(config, name))]:
        warnings.warn(
            f"An export holds the network alone, so it gives what the model does without {' and '.join(steps)}. To "
            "score that, run mrcnn evaluate with --set OUTLINES=None --set DETECTION_EXTRA_SCALES=[].",
            stacklevel=3,
        )
    if is_onnx(path):
        if not importlib.util.find_spec("tf2onnx"):
            raise ImportError("Writing ONNX needs the [onnx] extra: pip install tf2onnx onnxruntime")
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Choose another name for the ONNX file.")
        check_file(path, EXPORT)
    elif path.suffix.lower() in (".h5", ".keras", ".pb", ".tflite"):
        raise ValueError(
            f"Cannot export to {path.suffix}. Give a name that ends in .onnx, or a folder for a SavedModel."
        )
    else:
        _saved_model_folder(path).check_whole()


def _saved_model_folder(path: Path) -> OutputFolder:
    return OutputFolder(path, EXPORT, "choose a new folder")


def input_type_for(config: Config, asked: str | None) -> str:
    """Return the type of the ONNX file's input, or of the SavedModel's default signature."""
    scaling = scaling_of(config)
    if asked is None:
        return _USUAL_INPUT_TYPES[scaling.method] if scaling else "uint8"
    if asked not in INPUT_TYPES:
        raise ValueError(f"input_type: expected one of {', '.join(INPUT_TYPES)}, received {asked!r}.")
    if scaling is None and asked != "uint8":
        raise ValueError(
            f"This model has no INTENSITY_SCALING, so its export takes uint8 and not {asked}. "
            "If it was trained on 8-bit images, set INTENSITY_SCALING to 'bit_depth'."
        )
    return asked


def write_export(
    path: Path,
    weights: NetworkModel,
    twin: NetworkModel,
    masks: str | None,
    names: Mapping[str, list[str]],
    input_type: str,
    rules: Rules | None,
) -> None:
    """Give `twin`, a new network with `export_config`'s settings, the `weights`, and export it.

    `names` has "class_names", and may have "keypoint_names".
    """
    copy_weights(weights, twin)
    network, variables = twin.network, list(flat_variables(twin).values())
    network.target = "portable"
    scaling, shape = scaling_of(network.config), [None, None, network.config.IMAGE_CHANNEL_COUNT]
    specs = {name: tf.TensorSpec(shape, name, "image") for name in INPUT_TYPES}
    # The network is traced and stored once, however many input types there are.
    detect = tf.function(lambda image: detect_in_graph(network, image, masks, rules), [specs["uint8"]], autograph=False)

    def scale_and_detect(image: tf.Tensor) -> dict[str, tf.Tensor]:
        return detect(scale_in_graph(image, scaling))

    if is_onnx(path):
        typed = tf.function(scale_and_detect, [specs[input_type]], autograph=False)
        _write_onnx(path, typed if scaling else detect, names)
    elif scaling:
        any_type = tf.function(scale_and_detect, autograph=False)
        signatures = {name: any_type.get_concrete_function(spec) for name, spec in specs.items()}
        any_type.get_concrete_function(tf.TensorSpec(shape, tf.float64, "image"))  # NumPy makes float64 by default.
        _write_saved_model(path, any_type, {"serving_default": signatures[input_type], **signatures}, variables, names)
    else:
        _write_saved_model(path, detect, {"serving_default": detect}, variables, names)


def _write_saved_model(
    path: Path,
    function: Callable[[tf.Tensor], dict[str, tf.Tensor]],
    signatures: Mapping[str, Callable[[tf.Tensor], dict[str, tf.Tensor]]],
    variables: Sequence[tf.Variable],
    names: Mapping[str, list[str]],
) -> None:
    module = tf.Module()
    module.weights, module.__call__ = list(variables), function
    listing = tf.function(lambda: {key: tf.constant(values) for key, values in names.items()}, [], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    with _saved_model_folder(path).replacing() as folder:
        tf.saved_model.save(module, str(folder), {**signatures, "names": listing}, options)
        (folder / _NAMES_FILE).parent.mkdir()
        (folder / _NAMES_FILE).write_text(json.dumps(names, indent=2) + "\n")


def _erfc_as_one_less_erf(graph: Any, node: Any, *_: Any) -> None:
    """Replace erfc(x), which TensorFlow's GELU uses and ONNX lacks, by 1 - erf(x)."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _write_onnx(path: Path, function: Any, names: Mapping[str, list[str]]) -> None:
    import onnx
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(
        function, function.input_signature, opset=ONNX_OPSET, custom_op_handlers={"Erfc": (_erfc_as_one_less_erf, [])}
    )
    onnx.helper.set_model_props(model, {key: json.dumps(values) for key, values in names.items()})
    try:  # The converter does not raise on failure. It only logs.
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"The model does not convert to ONNX: {error} Export it as a SavedModel instead.") from None
    with output_file(path, EXPORT) as scratch:
        scratch.write_bytes(model.SerializeToString())
