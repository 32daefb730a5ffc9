"""`mrcnn.load`: from a checkpoint to a Model. TensorFlow is imported by the first call that needs it."""

import gc
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loky

from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.config import Config
from mrcnn.inference.counting import LIMITS, Counting
from mrcnn.inference.model import Model
from mrcnn.inference.onnx_engine import OnnxEngine, check_open
from mrcnn.inference.onnx_file import Description, is_onnx, read_export
from mrcnn.inference.provenance import settings_given_to_run
from mrcnn.startup import start_tensorflow
from mrcnn.weights.inferred_config import with_background
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored_config import config_from_json, config_of, pixel_defaults

if TYPE_CHECKING:
    import onnx

# A further GPU takes seconds to start, and has to be fed by cores that read, resize and paste its images.
_IMAGES_FOR_A_GPU, _CORES_FOR_A_GPU = 200, 2
# The networks that `load` has built and that Python has not freed yet.
_networks = weakref.WeakSet[object]()


def load(checkpoint: FilePath, *, class_names: Sequence[str] | None = None, **settings: Any) -> Model:
    """Open a trained model for detection.

    The model makes room for a crowded image, unless DETECTION_MAX_INSTANCES, POST_NMS_ROIS_INFERENCE or PRE_NMS_LIMIT
    is set here or was given to `mrcnn.train`. It returns an object under one class only.

    Args:
        checkpoint: a .h5 file, such as `run.best`, or the name of a published detector. "coco" is one for COCO's 80
            classes, and is downloaded once. A file from matterport's code stores no settings, so they are inferred
            from the shapes of its weights, and what was assumed is printed. An exported .onnx file runs without
            TensorFlow, and takes only the settings of resizing, of the score threshold and of the slow steps.
        class_names: the names of the classes, with or without the background first, for a file that has none.
        settings: any of Config's, in capitals, such as DETECTION_MIN_CONFIDENCE=0.5, GPU_COUNT=2 or DEVICE="cpu".
            A BACKBONE that is a function has to be passed again, and custom parts have to be registered first.
    """
    check_setting_names("load", settings)
    if is_onnx(Path(path := os.path.expanduser(checkpoint))):
        network, description = read_export(Path(path))
        if class_names is not None:
            description.class_names = with_background(class_names, int(str(description.config["NUM_CLASSES"])), path)
        return model_of_export(network, description, path, settings)
    start_tensorflow()
    from mrcnn.inference.tensorflow_engine import TensorFlowEngine

    # Keras models are full of reference cycles. Python would let several dropped ones pile up before it freed them.
    if _networks:
        gc.collect()
    stored = open_weights(path)
    config = config_of(stored, {"IMAGES_PER_GPU": 1, **detection_defaults(stored.config or {}), **settings})
    if class_names is not None:
        stored.class_names = with_background(class_names, config.NUM_CLASSES, stored.source)
    engine = TensorFlowEngine.build(config)
    _networks.add(engine.network)
    engine.weights.assign(stored, None)
    if "INTENSITY_SCALING" not in settings:
        vars(config).update(pixel_defaults(config.to_dict()))

    model = Model.around(engine, config)
    model.known_names = list(engine.weights.class_names or ()) or None
    model.checkpoint, model.given_settings = path, tuple(settings)
    model.counting = counting_for(model)
    return model


def model_of_export(
    network: "onnx.ModelProto", description: Description, source: str, settings: Mapping[str, object]
) -> Model:
    """Return the Model of an export, with `settings` in place of its own."""
    config = config_from_json(description.config, dict(settings), source)
    check_open(config, settings, description, source)
    model = Model.around(OnnxEngine(network, description, config, source), config)
    free, provenance = description.free_limits, description.provenance
    fixed = [name for name in LIMITS if name not in (free or ())]
    model.known_names, model.checkpoint, model.given_settings = description.class_names, source, (*settings, *fixed)
    if free is not None:
        model.counting = Counting.of(config, fixed, provenance.longest_side if provenance else None)
    return model


def gpus_for(device: object) -> int:
    """Return the number of GPUs that a model could run on. `device` is the DEVICE setting, if one was given."""
    start_tensorflow()
    from mrcnn.network.distribute.devices import count_gpus

    return 0 if "cpu" in str(device or Config().DEVICE).lower() else count_gpus()


def gpus_to_use(images: int | None, available: int) -> int:
    """Return how many of the `available` GPUs to take for a number of `images`, which may be unknown."""
    by_images = available if images is None else images // _IMAGES_FOR_A_GPU
    return max(min(available, by_images, loky.cpu_count() // _CORES_FOR_A_GPU), 1)


def devices_for(checkpoint: FilePath, images: int | None, settings: Mapping[str, object]) -> dict[str, object]:
    """Return the GPU_COUNT with which a job on `images` loads `checkpoint`. An export takes no GPU."""
    return {} if is_onnx(Path(checkpoint)) else {"GPU_COUNT": gpus_to_use(images, gpus_for(settings.get("DEVICE")))}


def detection_defaults(trained: Mapping[str, object]) -> dict[str, object]:
    """Return the settings that detection changes, given the settings that a model was `trained` with."""
    # Training on random crops keeps the image's scale, and so does "pad64".
    uncropped = {"IMAGE_RESIZE_MODE": "pad64"} if trained.get("IMAGE_RESIZE_MODE") == "crop" else {}
    return {"PRECISION": "float32", **uncropped}


def counting_for(model: Model) -> Counting:
    """Return the model's own Counting, or else a Counting that frees each limit that the user did not set."""
    if model.counting:
        return model.counting
    config, provenance = model.config, model.engine.provenance
    if model.given_settings is None:
        given = [name for name in LIMITS if getattr(config, name) != getattr(Config, name)]
    elif provenance:
        given = [*model.given_settings, *provenance.given_settings]
    else:
        given = [*model.given_settings, *settings_given_to_run(model.checkpoint, config)]
    return Counting.of(config, given, provenance.longest_side if provenance else None)
