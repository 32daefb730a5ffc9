"""Pairing stored weights with a model's by name, checking all of them first, and reporting on each layer."""

import difflib
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mrcnn.config import changed_parts
from mrcnn.conventions import MATTERPORT, Conventions, as_conventions
from mrcnn.weights.foreign.resnet_designs import RESNET_DESIGNS
from mrcnn.weights.keras_names import nested_renaming
from mrcnn.weights.stored import (
    HEAD_LAYERS,
    MATTERPORT_RESNETS,
    OUTPUTS_PER_CLASS,
    StoredWeights,
    by_layer,
    is_backbone_layer,
)

Shape = tuple[int, ...]

# These layers of matterport's model have no weights, but appear in the `exclude` lists that tutorials pass round.
_WEIGHTLESS = {"mrcnn_bbox", "mrcnn_class", "rpn_class_logits", "rpn_class", "rpn_bbox", "anchors"}


def abbreviate(names: Sequence[str], limit: int = 6) -> str:
    """Join names with commas; of more than `limit`, keep the first few and the last."""
    if len(names) <= limit:
        return ", ".join(names)
    return ", ".join([*names[: limit - 2], f"... {len(names) - limit + 1} more ...", names[-1]])


@dataclass
class LoadReport:
    """Layer names, by what happened to them.

    Attributes:
        loaded: Given values from the file.
        excluded: Named by `exclude`, themselves or through their group.
        skipped: In the file and not in the model.
        left_random: In the model and not loaded, the excluded among them. They keep the values that they had.
        adapted: Loaded after fitting an RGB kernel to the model's input channels. Also in `loaded`.
        source: The path or hub name.
        dropped: The keys of a foreign file that have no place in the model, such as a classifier's.
    """

    loaded: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    left_random: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)
    source: str = ""
    dropped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        origin = f" from {self.source}" if self.source else ""
        lines = [f"Loaded {len(self.loaded)} of {len(self.loaded) + len(self.left_random)} layers{origin}"]
        for label, names in [
            ("adapted to the input channels", self.adapted),
            ("excluded", self.excluded),
            ("skipped, not in the model", self.skipped),
            ("keys dropped", self.dropped),
            ("left random", self.left_random),
        ]:
            if names:
                lines.append(f"  {label} ({len(names)}): {abbreviate(names)}")
        return "\n".join(lines)


@dataclass(eq=False)
class _FileLayer:
    name: str
    group: str
    arrays: dict[str, np.ndarray]


@dataclass
class _ModelLayer:
    name: str
    group: str
    shapes: dict[str, Shape]


def match_weights(
    stored: StoredWeights,
    wanted: dict[str, dict[str, Shape]],
    exclude: Sequence[str] | str | None,
    backbone: str | None,
    conventions: Conventions = MATTERPORT,
) -> tuple[dict[str, np.ndarray], LoadReport]:
    """Choose the stored array for each of a model's weights.

    Args:
        stored: What the file holds.
        wanted: The model's weights, as group -> key -> shape.
        exclude: Names of layers or groups to leave alone.
        backbone: The model's BACKBONE, or None for a callable.
        conventions: The model's CONVENTIONS.

    Returns:
        key -> array in the wanted shape, for the weights to assign, and the report.

    Raises:
        ValueError: Nothing matches, the backbone is another, or a layer is incomplete, misshapen or not finite.
    """
    excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
    in_model = _model_layers(wanted)
    in_file = _file_layers(stored, wanted)
    _warn_of_unknown_names(excluded, stored, in_file, in_model)

    offered = [layer for layer in in_file if layer.name not in excluded and layer.group not in excluded]
    open_layers = [layer for layer in in_model if layer.name not in excluded and layer.group not in excluded]
    _check_backbone(stored, offered, in_model, backbone)
    _check_conventions(stored, offered, conventions)
    pairs = _pair(stored.source, offered, open_layers)
    if not pairs:
        raise ValueError(_nothing_matches(stored, in_file, in_model, excluded))

    report = LoadReport(source=stored.source, loaded=[target.name for _, target in pairs], dropped=stored.dropped)
    first_convolutions = _first_convolutions(in_file, in_model)
    for layer, target in pairs:
        _check_complete(stored.source, layer, target, excluded)
        if layer.name in first_convolutions and _needs_other_channels(layer, target):
            layer.arrays["kernel"] = adapt_channels(layer.arrays["kernel"], target.shapes["kernel"][2])
            report.adapted.append(layer.name)
    _check_shapes(stored.source, pairs, excluded)
    _check_finite(stored.source, [layer for layer, _ in pairs])

    model_names = [layer.name for layer in in_model]
    passed_over = [layer.name for layer in offered if layer.name not in model_names]
    report.skipped = list(dict.fromkeys(passed_over))
    report.left_random = [name for name in model_names if name not in report.loaded]
    every_layer: list[_ModelLayer | _FileLayer] = [*in_model, *in_file]
    named = [layer.name for layer in every_layer if layer.name in excluded or layer.group in excluded]
    report.excluded = [name for name in dict.fromkeys(named) if name not in report.loaded]
    return {f"{layer.name}/{role}": layer.arrays[role] for layer, target in pairs for role in target.shapes}, report


def adapt_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Turn an RGB kernel [h, w, 3, out] into [h, w, channels, out], with the same response to a grey image.

    Extra channels start at the mean of the three, not at zero, so that they count even while the layer is frozen.
    """
    adapted = np.repeat(kernel.mean(axis=2, keepdims=True), channels, axis=2)
    if channels > 3:
        adapted[:, :, :3] = kernel
    return adapted * (3 / channels)


def _model_layers(wanted: dict[str, dict[str, Shape]]) -> list[_ModelLayer]:
    layers: dict[str, _ModelLayer] = {}
    for group, weights in wanted.items():
        for name, shapes in by_layer(weights).items():
            if name in layers:
                raise ValueError(
                    f"The model has a layer named {name} in both {layers[name].group} and {group}; loading by name "
                    "needs each name once. Rename one of them."
                )
            layers[name] = _ModelLayer(name, group, {role: tuple(shape) for role, shape in shapes.items()})
    return list(layers.values())


def _file_layers(stored: StoredWeights, wanted: dict[str, dict[str, Shape]]) -> list[_FileLayer]:
    """List the file's layers under the names that the model has for them."""
    found = []
    for group, weights in stored.groups.items():
        layers = by_layer(weights)
        names = nested_renaming(layers, by_layer(wanted.get(group, {})))
        found += [_FileLayer(names[name], group, arrays) for name, arrays in layers.items()]
    return found


def _pair(source: str, offered: list[_FileLayer], targets: list[_ModelLayer]) -> list[tuple[_FileLayer, _ModelLayer]]:
    """Pair layers of one name. Their groups may differ: a backbone can be flat in one model and nested in another."""
    pairs = []
    for target in targets:
        same_name = [layer for layer in offered if layer.name == target.name]
        candidates = [layer for layer in same_name if layer.group == target.group] or same_name
        if len(candidates) > 1:
            raise ValueError(
                f"{source} has a layer named {target.name} in each of {abbreviate([c.group for c in candidates])}; "
                "expected one. Name the groups that you do not want in exclude=[...]."
            )
        pairs += [(layer, target) for layer in candidates]
    return pairs


def _first_convolutions(in_file: list[_FileLayer], in_model: list[_ModelLayer]) -> list[str]:
    """Name the first convolution of the file and of the model: either may list its layers in another order."""
    of_file = [layer.name for layer in in_file if np.ndim(layer.arrays.get("kernel", 0)) == 4]
    of_model = [layer.name for layer in in_model if len(layer.shapes.get("kernel", ())) == 4]
    return of_file[:1] + of_model[:1]


def _needs_other_channels(layer: _FileLayer, target: _ModelLayer) -> bool:
    shape = target.shapes["kernel"]
    return len(shape) == 4 and shape[2] != 3 and layer.arrays["kernel"].shape == (shape[0], shape[1], 3, shape[3])


def _exclude_line(excluded: list[str], more: list[str]) -> str:
    return f"exclude={json.dumps([*excluded, *more], ensure_ascii=False)}"


def _warn_of_unknown_names(
    excluded: list[str], stored: StoredWeights, in_file: list[_FileLayer], in_model: list[_ModelLayer]
) -> None:
    known = {*stored.groups, *(layer.name for layer in in_file)}
    known.update(name for layer in in_model for name in (layer.name, layer.group))
    for name in excluded:
        if not isinstance(name, str):
            raise TypeError(f"Expected layer names in exclude, got {name!r}. For a layer, pass layer.name.")
        if name not in known and name not in _WEIGHTLESS:
            hint = "".join(f' The nearest name is "{near}".' for near in difflib.get_close_matches(name, known, 1, 0))
            warnings.warn(
                f'exclude names "{name}", but neither the model nor {stored.source} has weights under that name, '
                f"so it excludes nothing.{hint}",
                stacklevel=4,  # This points at the caller of MaskRCNN.load_weights.
            )


def _check_backbone(
    stored: StoredWeights, offered: list[_FileLayer], in_model: list[_ModelLayer], backbone: str | None
) -> None:
    """Refuse a file for another backbone. Only its heads would load, and that would look like success."""
    needed = stored.backbone
    # A callable may be any network, and matterport's ResNets load into each other and into networks like them.
    in_part = needed in MATTERPORT_RESNETS and backbone in (*MATTERPORT_RESNETS, "tiny", None)
    if needed is None or needed == backbone or in_part or (backbone is None and needed not in RESNET_DESIGNS):
        return
    brought = {layer.name for layer in offered if is_backbone_layer(layer.name, needed)}
    # With the backbone excluded only the heads are wanted; and a callable may wrap the built-in network.
    if not brought or (backbone is None and any(layer.name in brought for layer in in_model)):
        return
    actual = f'"{backbone}"' if backbone else "a callable without those layers"
    raise ValueError(
        f"{stored.source} holds weights for {needed}, but the model's BACKBONE is {actual}, another network. "
        f'Set BACKBONE = "{needed}" in the config and build the model again.'
    )


def _check_conventions(stored: StoredWeights, offered: list[_FileLayer], conventions: Conventions) -> None:
    """Refuse heads that were trained under other conventions. They would load, and then give wrong boxes."""
    settings = stored.config or {}
    needed = as_conventions(settings.get("CONVENTIONS", MATTERPORT))
    if needed != conventions and any(re.fullmatch(HEAD_LAYERS, layer.name) for layer in offered):
        names = ("RPN_HEAD_WIDTH", "IMAGE_RESIZE_MODE", "PRE_NMS_LIMIT", "DETECTION_CLASSES", *changed_parts(settings))
        also = "".join(f", {name} = {settings[name]!r}" for name in names if name in settings)
        raise ValueError(
            f"{stored.source} was trained with the conventions {needed}, and the model has {conventions}. Open it with "
            f"MaskRCNN.from_checkpoint, or set CONVENTIONS = {needed}{also} in the config and build the model again."
        )


def _nothing_matches(
    stored: StoredWeights, in_file: list[_FileLayer], in_model: list[_ModelLayer], excluded: list[str]
) -> str:
    file_names, model_names = [layer.name for layer in in_file], [layer.name for layer in in_model]
    if excluded and set(file_names) & set(model_names):
        fix = "Every layer that they share is excluded: shorten exclude."
    elif stored.backbone:
        fix = f'Set BACKBONE = "{stored.backbone}" to use these weights.'
    else:
        fix = "Check that the file is for this model, and that a callable backbone names its layers."
    return (
        f"Nothing would be loaded from {stored.source}: no layer matches. The file has "
        f"[{abbreviate(file_names)}]; the model has [{abbreviate(model_names)}]. {fix}"
    )


def _check_complete(source: str, layer: _FileLayer, target: _ModelLayer, excluded: list[str]) -> None:
    if layer.arrays.keys() != target.shapes.keys():
        raise ValueError(
            f"Layer {layer.name} has the weights [{', '.join(target.shapes)}] in the model, but "
            f"[{', '.join(layer.arrays)}] in {source}; a layer loads whole or not at all. Build it as it was when "
            f"the file was saved, or leave it out with {_exclude_line(excluded, [layer.name])}."
        )


def _check_shapes(source: str, pairs: list[tuple[_FileLayer, _ModelLayer]], excluded: list[str]) -> None:
    misfits: list[str] = []
    details: list[str] = []
    class_counts = None
    for layer, target in pairs:
        wrong = [role for role, shape in target.shapes.items() if layer.arrays[role].shape != shape]
        if not wrong:
            continue
        misfits.append(layer.name)
        found, expected = layer.arrays[wrong[0]].shape, target.shapes[wrong[0]]
        per_class = OUTPUTS_PER_CLASS.get(layer.name)
        other_classes = per_class is not None and len(found) == len(expected) > 0 and found[-1] != expected[-1]
        if per_class and other_classes:
            class_counts = found[-1] // per_class, expected[-1] // per_class
        if not other_classes or found[:-1] != expected[:-1]:
            details.append(f"  {layer.name}/{wrong[0]}: {expected} in the model, {found} in the file")
    if not misfits:
        return
    lines = []
    if class_counts:
        lines.append(
            f"{source} was trained for {class_counts[0]} classes, but the model has NUM_CLASSES = {class_counts[1]} "
            f"(both count the background). To detect with these weights, set NUM_CLASSES = {class_counts[0]}."
        )
    if details:
        lines += [f"Shapes in {source} differ from the model's:", *details[:8]]
        lines += [f"  and {len(details) - 8} more layers"] if len(details) > 8 else []
        lines.append("To use these layers, build the model with the config that the file was trained with.")
    lines.append("To train the layers that differ afresh, pass this to load_weights:")
    raise ValueError("\n".join([*lines, f"    {_exclude_line(excluded, misfits)}"]))


def _check_finite(source: str, layers: list[_FileLayer]) -> None:
    broken = [
        f"{layer.name}/{role}"
        for layer in layers
        for role, array in layer.arrays.items()
        if not np.isfinite(array).all()
    ]
    if broken:
        raise ValueError(
            f"Expected finite weights, but {source} has NaN or infinity in {abbreviate(broken)}. The run that wrote "
            "it had probably diverged: use an earlier checkpoint, and a lower learning rate."
        )
