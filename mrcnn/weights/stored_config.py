"""A Config as the JSON values that a checkpoint carries, and back."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrcnn.config import SETTINGS, Config, check_settings
from mrcnn.conventions import as_conventions, conventions_of
from mrcnn.io.pixels.settings import PERCENTILES, scaling_of
from mrcnn.setting import Scope, brief
from mrcnn.weights.config_limits import check_shapes, check_tensor_sizes, check_value
from mrcnn.weights.inferred_config import describe_inference, infer_settings
from mrcnn.weights.stored import StoredWeights

_FUNCTION = "function"
# The usual means for 8 bits lie at or below mid-grey. A grey mean above this is more likely a deep camera's offset.
_BRIGHTEST_GREY_MEAN = 130


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if callable(value):
        return {_FUNCTION: getattr(value, "__name__", type(value).__name__)}
    return value if value is None or isinstance(value, str | int | float) else str(value)


def config_to_json(config: Config) -> dict[str, Any]:
    """Return the settings alone, since other attributes may hold paths or secrets. A function is stored by name."""
    settings = {name: getattr(config, name) for name in SETTINGS}
    return _plain(settings | {"CONVENTIONS": conventions_of(config).to_stored()})


def replaced_resizing(overrides: Mapping[str, object]) -> list[str]:
    """List the stored settings that would conflict with the resizing in `overrides`, and so have to be cleared."""
    if overrides.get("IMAGE_RESIZE_MODE", "fit") != "fit":
        return ["IMAGE_SCALE", "TRAIN_CROP_DIM"]
    return ["IMAGE_SCALE"] if overrides.keys() & {"IMAGE_MIN_DIM", "IMAGE_MIN_SCALE"} else []


def config_from_json(stored: dict[str, Any], overrides: dict[str, Any], source: str) -> Config:
    """Build a Config from the stored settings and `overrides`. Only stored settings are held to `config_limits`.

    Raises:
        ValueError: A setting cannot work, or is too large to be believed.
    """
    if lower_case := [name for name in overrides if not name.isupper()]:
        raise TypeError(f"Expected settings such as GPU_COUNT=2, received {lower_case[0]}=. Write it in capitals.")
    config, overruled = Config(), {*overrides, *replaced_resizing(overrides)}
    for name, setting in SETTINGS.items():
        if name not in stored or name in overruled or setting.scope is Scope.MACHINE:
            continue
        value = stored[name]
        # `print` stands for any function here, to ask whether the setting takes one.
        if not (isinstance(value, dict) and set(value) == {_FUNCTION} and setting.accepts(print)):
            check_value(name, value, source)
            setattr(config, name, value)
        elif name == "BACKBONE":
            raise ValueError(
                f"{source} was trained with the function {value[_FUNCTION]} as its backbone, and a checkpoint "
                f"holds no code. Pass it again: from_checkpoint(path, BACKBONE={value[_FUNCTION]})."
            )
    from_file = list(vars(config))
    vars(config).update(overrides)
    try:
        check_settings(config)
        scaling_of(config)
    except ValueError as error:
        raise ValueError(f"Cannot open {source} with these settings. {error}") from None
    check_tensor_sizes(config, overrides, source)
    for name in from_file:
        if SETTINGS[name].kind is np.ndarray:
            setattr(config, name, np.array(stored[name]))
    if "CONVENTIONS" in from_file:
        config.CONVENTIONS = as_conventions(config.CONVENTIONS)
    return config


def pixel_defaults(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings to change so that detection scales any image as the training images were scaled.

    `settings` are a checkpoint's, or `config.to_dict()`. For a model that was trained on 8-bit images, deeper images
    are reduced to 8 bits. For a model that was trained with percentiles, a frame of noise is not stretched.
    """
    scaling = settings.get("INTENSITY_SCALING")
    if scaling is None:
        return {"INTENSITY_SCALING": "bit_depth"} if _is_for_8_bits(settings) else {}
    if isinstance(scaling, str) and scaling == "percentiles":
        scaling = {"percentiles": list(PERCENTILES)}
    return {"INTENSITY_SCALING": {"keep_blank": True, **scaling}} if isinstance(scaling, Mapping) else {}


def _is_for_8_bits(settings: Mapping[str, object]) -> bool:
    """Whether a model without INTENSITY_SCALING saw 8-bit images. In older files, only MEAN_PIXEL tells that."""
    # Further channels, such as depth, often have a scale of their own.
    if settings.get("TRAINED_UNSCALED") or settings.get("IMAGE_CHANNEL_COUNT", 3) not in (1, 3):
        return False
    mean = np.asarray(settings.get("MEAN_PIXEL", Config.MEAN_PIXEL), float)
    return bool(1 < mean.max() <= (255 if np.ptp(mean) else _BRIGHTEST_GREY_MEAN))


def warn_of_other_scaling(stored: StoredWeights, config: Config) -> None:
    """Warn if the weights were trained on scaled pixels and `config` scales none. Nothing else would show that."""
    trained = (stored.config or {}).get("INTENSITY_SCALING")
    # "bit_depth" leaves 8-bit images as they are, and deeper images get a warning of their own.
    if config.INTENSITY_SCALING is None and trained not in (None, "bit_depth"):
        warnings.warn(
            f"{stored.source} was trained with INTENSITY_SCALING = {brief(trained)}, and this model has none. "
            "Set it in your Config, or open the file with MaskRCNN.from_checkpoint.",
            stacklevel=3,
        )


def config_of(stored: StoredWeights, overrides: dict[str, Any]) -> Config:
    """Return the file's config, changed by `overrides`. If the file has none, infer one and print what was assumed."""
    if stored.config is not None:
        config = config_from_json(stored.config, overrides, stored.source)
        check_shapes(config, overrides, stored)
        return config
    read = infer_settings(stored, overrides)
    config = config_from_json(read, overrides, stored.source)
    print(describe_inference(stored.source, read, overrides, config))
    return config
