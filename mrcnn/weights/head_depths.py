"""Checking the options that set the depth of the built-in RPN and box stage against a file's layers."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mrcnn.config import SETTINGS, changed_parts
from mrcnn.weights.matching import LoadReport, abbreviate
from mrcnn.weights.stored import StoredWeights, by_layer


class _Depth(NamedTuple):
    setting: str
    option: str
    layers: str  # This regular expression matches the layers that the option counts.
    always_there: str  # The part has this layer whatever its options are.


_DEPTHS = (
    _Depth("RPN_HEAD", "convolutions", r"rpn_conv(\d|_shared)", "rpn_conv_shared"),
    _Depth("BOX_STAGE", "convolutions", r"mrcnn_box_conv\d", "mrcnn_class_conv1"),
    _Depth("BOX_STAGE", "dense_layers", r"mrcnn_class_conv\d", "mrcnn_class_conv1"),
)


def _built_in_options(settings: Mapping[str, object], setting: str) -> Mapping[str, object]:
    choice = settings.get(setting)
    return choice if isinstance(choice, Mapping) and choice.get("name") == SETTINGS[setting].default else {}


def replaced_parts(settings: Mapping[str, object]) -> list[str]:
    """List the settings that replace a built-in part. Nothing can be inferred from such a part's layers."""
    return [name for name in changed_parts(settings) if not _built_in_options(settings, name)]


def depth_conflicts(stored: StoredWeights) -> Iterator[tuple[str, str]]:
    """Yield (setting, cause) for each option in a file's config that is not the number of its layers."""
    layers = [layer for group in stored.groups.values() for layer in by_layer(group)]
    for depth in _DEPTHS:
        count = sum(bool(re.fullmatch(depth.layers, layer)) for layer in layers)
        if _built_in_options(stored.config or {}, depth.setting).get(depth.option, count) != count:
            yield depth.setting, f"{depth.setting}'s {depth.option} is not the {count} that its weights have"


def warn_of_skipped_depth(stored: StoredWeights, report: LoadReport) -> None:
    """Warn if a head was loaded into a shallower head. All shapes fit, but the head then computes something else."""
    for depth in _DEPTHS:
        skipped = [layer for layer in report.skipped if re.fullmatch(depth.layers, layer)]
        if skipped and depth.always_there in report.loaded and depth.setting in (stored.config or {}):
            warnings.warn(
                f"{stored.source} has {abbreviate(skipped)}, which the model lacks, so the rest of that head is of no "
                f"use until it is trained again. Set {depth.setting} = {(stored.config or {})[depth.setting]!r}.",
                stacklevel=4,
            )
