"""Copies of a model for scoring: under the rules for AP, and as users run it. TensorFlow is imported when needed."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from mrcnn.arguments import FilePath
from mrcnn.config import BUILT_IN_NAMES, REFINING_NAMES, SIZE_NAMES, Config, validate
from mrcnn.inference.loading import counting_for, detection_defaults, load
from mrcnn.inference.model import Model, as_model
from mrcnn.inference.onnx_engine import OnnxEngine
from mrcnn.inference.onnx_file import is_onnx, read_export
from mrcnn.loader.placement import tile_side
from mrcnn.weights.sources import settings_in
from mrcnn.weights.stored_config import config_to_json, pixel_defaults, replaced_resizing

# AP needs the unsure detections too. These are Detectron's and torchvision's rules.
SCORING = {"DETECTION_MIN_CONFIDENCE": 0.05, "DETECTION_CLASSES": "every"}
# These settings act on the images before the network or on its results, so one network serves all their values.
_AROUND_THE_NETWORK = {*SIZE_NAMES, *REFINING_NAMES}
# A model is scored after every epoch, so its latest copy is kept, with what that copy was built for.
_copies = weakref.WeakKeyDictionary[object, tuple[object, Model]]()


def scoring_model(source: object, settings: Mapping[str, object]) -> Model:
    """Return a Model with the present weights of `source`, whose settings are changed by SCORING and then `settings`.

    The result never warns of limits. A later call for the same source and settings reuses the result's network, and
    only copies the weights into it again.

    Args:
        source: a checkpoint's path, a Model, a MaskRCNN in either mode, or a NetworkModel that is being trained. It is
            left as it is. A NetworkModel is scored as its checkpoint would be.
        settings: any of Config's. With a path, they may also hold `class_names` for `load`.
    """
    if isinstance(source, str | os.PathLike):
        model = load(source, **{**SCORING, **settings})  # type: ignore[arg-type]
        model.counting = counting_for(model).for_scoring(settings)
        return model
    if isinstance(source, Model) and isinstance(engine := source.engine, OnnxEngine):
        model = source.with_config(config := _scoring_config(source, settings))
        validate(config)
        model.engine = engine.with_settings(config, settings)
        model.counting = counting_for(source).for_scoring(settings)
        return model

    from mrcnn.inference.tensorflow_engine import weights_of
    from mrcnn.network.variables import copy_weights

    original = _as_model(source)
    config, weights = _scoring_config(original, settings), weights_of(original.engine)
    validate(config)
    wanted = type(source), {name: x for name, x in config_to_json(config).items() if name not in _AROUND_THE_NETWORK}
    if weights not in _copies or _copies[weights][0] != wanted:
        _copies[weights] = wanted, original.rebuilt(config)
    model = _copies[weights][1].with_config(config)
    copy_weights(weights, weights_of(model.engine))
    weights_of(model.engine).provenance = weights.provenance
    model.known_names, model.checkpoint = original.known_names, original.checkpoint
    model.counting = counting_for(original).for_scoring(settings)
    return model


def threshold_of(source: object, settings: Mapping[str, object]) -> tuple[float, str]:
    """Return the lowest score that users get from `source` with these `settings`, and its DETECTION_CLASSES.

    A model that keeps every score has no threshold of its own, and gets 0.5.
    """
    own = _stored_settings(source) if isinstance(source, str | os.PathLike) else as_model(source).config.to_dict()
    min_score, classes = ({**own, **settings}.get(name, getattr(Config, name)) for name in SCORING)
    return float(str(min_score or 0)) or 0.5, str(classes)


def _stored_settings(checkpoint: FilePath) -> Mapping[str, object]:
    """Return the settings in a checkpoint or an export. A file of matterport's code has none."""
    path = os.path.expanduser(checkpoint)
    return read_export(Path(path))[1].config if is_onnx(Path(path)) else settings_in(path)


def as_detect_runs(scorer: Model, min_score: float, classes: str, *, exact: bool = True) -> Model:
    """Return a model on the network of `scorer` whose detections from `min_score` are those of `mrcnn.detect`.

    It also returns the less sure detections that `scorer` does, so that other thresholds can be judged. But joining
    tiles, merging sizes and SAM all depend on the threshold itself. A model with one of those steps therefore returns
    nothing below `min_score`, unless it need not be `exact`.

    Args:
        scorer: what `scoring_model` returns.
        classes: the DETECTION_CLASSES with which users run the model.
    """
    config = copy.copy(scorer.config)
    has_steps = tile_side(config) or len(config.DETECTION_EXTRA_SCALES) or config.OUTLINES
    floor = min_score if has_steps and exact else min(config.DETECTION_MIN_CONFIDENCE or 0, min_score)
    vars(config).update(DETECTION_MIN_CONFIDENCE=floor, DETECTION_CLASSES=classes)
    model = scorer.with_config(config)
    model.engine = scorer.engine.with_threshold(config)
    model.counting = dataclasses.replace(counting_for(scorer), imitated_score=min_score)
    return model


def _as_model(source: object) -> Model:
    """Like `as_model`, but a NetworkModel also becomes a Model, with the settings that its checkpoint would give."""
    from mrcnn.inference.tensorflow_engine import TensorFlowEngine
    from mrcnn.network.model import NetworkModel

    if not isinstance(source, NetworkModel):
        return as_model(source)
    config = copy.copy(source.settings)
    vars(config).update({name: getattr(source.network.config, name) for name in BUILT_IN_NAMES}, IMAGES_PER_GPU=1)
    model = Model.around(TensorFlowEngine(source), config)
    model.known_names, model.given_settings, model.in_training = list(source.class_names or ()) or None, (), True
    return model


def _scoring_config(model: Model, settings: Mapping[str, object]) -> Config:
    config = copy.copy(model.config)
    if model.given_settings is not None and "INTENSITY_SCALING" not in model.given_settings:
        vars(config).update(pixel_defaults(config.to_dict()))
    if model.in_training:
        vars(config).pop("BATCH_SIZE", None)
        vars(config).update(detection_defaults(config.to_dict()), GPU_COUNT=min(config.GPU_COUNT, 1))
    vars(config).update({**dict.fromkeys(replaced_resizing(settings)), **SCORING, **settings})
    return config
