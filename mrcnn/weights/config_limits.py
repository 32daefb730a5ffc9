"""Checking that a config from a file is plausible, before any memory is spent on it."""

import math
from collections.abc import Collection
from typing import NamedTuple

from mrcnn.config import SETTINGS, SIZE_MULTIPLE, Config
from mrcnn.conventions import conventions_of
from mrcnn.setting import MAX_NESTING, brief, numbers_in
from mrcnn.weights.head_depths import depth_conflicts, replaced_parts
from mrcnn.weights.inferred_config import ANCHORS_PER_CELL, MASK_DOUBLINGS, sizes_in
from mrcnn.weights.stored import StoredWeights

# One setting may have this many items at all depths. Each character of a text counts as an item.
MAX_ITEMS = 1_000_000
MAX_IMAGE_SIDE = 32_768
MAX_ROI_SAMPLES = 64
# This is 32 GiB in float32, and training holds many such tensors and their gradients.
MAX_TENSOR_VALUES = 2**33


def _refusal(source: str, cause: str, names: Collection[str]) -> ValueError:
    return ValueError(
        f"{source} stores a config that cannot be right: {cause}. The file is damaged or was edited. Get it again, "
        f"or give {', '.join(names)} yourself: as arguments of from_checkpoint, or with --set."
    )


def check_value(name: str, value: object, source: str) -> None:
    """Raise a ValueError unless the JSON `value` is one that the setting takes, and within its limits."""
    if expected := _expected_instead(name, value):
        raise _refusal(source, f"{name} is {brief(value)}; expected {expected}", [name])


def _expected_instead(name: str, value: object) -> str | None:
    """Describe what the setting takes, or return None if `value` is acceptable."""
    # The value is walked level by level, so that neither a long nor a deep value costs much.
    level, items = [value], 0
    for _ in range(MAX_NESTING + 1):
        items += sum(len(item) for item in level if isinstance(item, str | list | dict))
        if items > MAX_ITEMS:
            return f"at most {MAX_ITEMS:,} items and characters"
        lists = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)]
        level = [item for each in lists for item in each]
    if level:
        return f"at most {MAX_NESTING} levels of nesting"
    setting = SETTINGS[name]
    if setting.longest and isinstance(value, list) and len(value) > setting.longest:
        return f"at most {setting.longest:,} items"
    # Words are left to `check_settings`, which knows their other spellings.
    if not (setting.choices and isinstance(value, str)) and not setting.accepts(value):
        return setting.expected()
    for number in numbers_in(value):
        if number != number or (isinstance(number, int) and number.bit_length() > 512):
            return "numbers, not NaN, of an ordinary size"
        if setting.limit and abs(number) > setting.limit:
            return f"at most {setting.limit:,}"
    return None


class _Factor(NamedTuple):
    """One factor of a tensor's size, and the settings that determine it."""

    size: float
    settings: tuple[str, ...]


def _image_side(config: Config) -> _Factor:
    """Return the side of a small image once it is resized. A setting that the mode caps or ignores is not limited."""
    mode, enlarged = config.IMAGE_RESIZE_MODE, (config.IMAGE_MIN_SCALE or 0) * SIZE_MULTIPLE
    side = _Factor(enlarged, ("IMAGE_MIN_SCALE",))
    side = max(side, _Factor(config.IMAGE_MIN_DIM or 0, ("IMAGE_MIN_DIM",)))
    longest = _Factor(config.IMAGE_MAX_DIM or 0, ("IMAGE_MAX_DIM",))
    if mode == "square" or (mode == "fit" and conventions_of(config).pytorch_resizing and not config.IMAGE_MIN_DIM):
        return longest
    if mode == "fit" and config.IMAGE_SCALE:  # The network sees one tile at a time.
        return longest
    return _Factor(0, ()) if mode == "none" else min(side, longest) if mode == "fit" else side


def check_tensor_sizes(config: Config, given: Collection[str], source: str) -> None:
    """Raise a ValueError if stored settings together make a tensor too large. Those `given` by the user are trusted."""

    def of(name: str, power: int = 1, times: float = 1) -> _Factor:
        return _Factor((getattr(config, name) or 0) ** power * times, (name,))

    def refuse_above(limit: int, what: str, *factors: _Factor) -> None:
        size = math.prod(factor.size for factor in factors)
        names = [name for factor in factors for name in factor.settings]
        if size > limit and not set(names) <= set(given):
            values = ", ".join(f"{name}={brief(getattr(config, name))}" for name in names)
            raise _refusal(source, f"{values} would make {what} above the limit of {limit:,}", names)

    side, samples = _image_side(config), conventions_of(config).roi_samples
    refuse_above(MAX_IMAGE_SIDE, "an image's side", side)
    refuse_above(MAX_ROI_SAMPLES, "roi_samples", _Factor(samples, ("CONVENTIONS",)))
    pixels = side._replace(size=side.size**2)
    cells = side._replace(size=(side.size / min(config.BACKBONE_STRIDES)) ** 2)
    batch, depth, detections = of("IMAGES_PER_GPU"), of("TOP_DOWN_PYRAMID_SIZE"), of("DETECTION_MAX_INSTANCES")
    ratios = _Factor(4 * len(config.RPN_ANCHOR_RATIOS), ("RPN_ANCHOR_RATIOS",))
    box_crop = of("POOL_SIZE", 2, max(samples, 1) ** 2)
    tensors = {
        "a batch of images": [batch, pixels, of("IMAGE_CHANNEL_COUNT")],
        "the pyramid": [batch, cells, depth],
        "the RPN's features": [cells, of("RPN_HEAD_WIDTH")],
        "the anchors": [cells, ratios],
        "the proposals' crops": [of("POST_NMS_ROIS_INFERENCE"), box_crop, depth],
        "the training crops": [batch, of("TRAIN_ROIS_PER_IMAGE"), box_crop, depth],
        "the boxes of all classes": [of("POST_NMS_ROIS_INFERENCE"), of("NUM_CLASSES", times=4)],
    }
    if config.USE_MASKS:
        mask = _Factor(math.prod(config.MASK_SHAPE), ("MASK_SHAPE",))
        tensors["the masks' features"] = [detections, mask, of("MASK_HEAD_WIDTH")]
    if config.NUM_KEYPOINTS:
        tensors["the heatmaps"] = [detections, of("KEYPOINT_POOL_SIZE", 2, 16), of("NUM_KEYPOINTS")]
    for what, factors in tensors.items():
        refuse_above(MAX_TENSOR_VALUES, f"the number of values in {what}", *factors)


def check_shapes(config: Config, given: Collection[str], stored: StoredWeights) -> None:
    """Raise a ValueError if a size that `config` took from the file disagrees with the file's weights."""
    from_file = stored.config or {}
    for setting, cause in depth_conflicts(stored):
        if setting not in given:
            raise _refusal(stored.source, cause, [setting])
    own_parts = {*replaced_parts(vars(config)), *replaced_parts(from_file)}
    sizes = sizes_in(stored, from_file.get("BACKBONE"), own_parts)
    wanted = {
        "NECK": ["TOP_DOWN_PYRAMID_SIZE"],
        "RPN_HEAD": ["RPN_HEAD_WIDTH", "RPN_ANCHOR_RATIOS"],
        "BOX_STAGE": ["NUM_CLASSES", "POOL_SIZE", "FPN_CLASSIF_FC_LAYERS_SIZE"],
    }
    if config.USE_MASKS and "USE_MASKS" not in given:
        wanted["MASK_HEAD"] = ["MASK_HEAD_WIDTH"] if "MASK_POOL_SIZE" in given else ["MASK_HEAD_WIDTH", "MASK_SHAPE"]
    if config.NUM_KEYPOINTS and "NUM_KEYPOINTS" not in given:
        wanted["KEYPOINT_HEAD"] = ["NUM_KEYPOINTS", "KEYPOINT_HEAD_WIDTH", "KEYPOINT_HEAD_DEPTH"]
    names = [name for part, each in wanted.items() if part not in own_parts for name in each]
    for name in [*names, "IMAGE_CHANNEL_COUNT"] if "IMAGE_CHANNEL_COUNT" in sizes else names:
        unit, size = name, getattr(config, name)
        if name == "RPN_ANCHOR_RATIOS":
            unit, size = ANCHORS_PER_CELL, len(size)
        elif name == "MASK_SHAPE":
            unit, size = MASK_DOUBLINGS, math.log2(size[0] / config.MASK_POOL_SIZE)
        if name not in given and sizes.get(unit) != size:
            found = "no layer for it" if unit not in sizes else sizes[unit] if unit == name else f"{sizes[unit]} {unit}"
            cause = f"{name} is {brief(getattr(config, name))}, but its weights have {found}"
            raise _refusal(stored.source, cause, [name])
