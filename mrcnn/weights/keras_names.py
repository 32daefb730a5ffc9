"""Converting the weight names that each version of Keras wrote into "<layer>/<role>" keys."""

import re
from collections.abc import Collection, Sequence

# These are in the order of matterport's rpn_model.
RPN_LAYERS = ("rpn_conv_shared", "rpn_class_raw", "rpn_bbox_pred")

_ROLES = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")
# Keras 1's "running_std" holds the variance, in spite of its name.
_KERAS1_ROLES = {
    "W": "kernel",
    "b": "bias",
    "gamma": "gamma",
    "beta": "beta",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",
}
_KERAS1_NAME = re.compile(rf"(.+)_({'|'.join(_KERAS1_ROLES)})(?:_\d+)?")


def keys_for(group: str, weight_names: Sequence[str]) -> list[str]:
    """Return the key of each weight name in one group of a file that Keras wrote."""
    parts = [_scope_and_role(name) for name in weight_names]
    scopes = {scope for scope, _ in parts}
    return [f"{_layer(group, scope, alone=len(scopes) == 1)}/{role}" for scope, role in parts]


def nested_renaming(in_file: Collection[str], in_model: Collection[str]) -> dict[str, str]:
    """Map the layers of a group in a file to their names in the model's group of the same name.

    A nested `block_1` may be a layer of that name, or `block` with the counter that Keras adds in a second model. Such
    a model has a counter on every layer, so the whole group is read in the one way that matches the most layers.
    """
    if len(in_file) == len(in_model) == 1:
        return dict(zip(in_file, in_model, strict=True))
    names = list(in_file)
    readings = [
        names,
        [name.rpartition("/")[2] for name in names],  # An enclosing model's name comes first.
        [name.partition("/")[0] for name in names],  # A wrapper's name comes before the wrapped layer's.
    ]
    readings += [
        [_without_suffix(name) for name in reading]
        for reading in readings
        if all(_without_suffix(name) != name for name in reading)
    ]
    distinct = [reading for reading in readings if len(set(reading)) == len(names)]
    best = max(distinct, key=lambda reading: sum(name in in_model for name in reading))
    return dict(zip(names, best, strict=True))


def _without_suffix(name: str) -> str:
    """Drop the counter that TensorFlow 1 appends to a name already in its graph."""
    return re.sub(r"_\d+$", "", name)


def _scope_and_role(weight_name: str) -> tuple[str, str]:
    scope, _, role = re.sub(r":\d+$", "", weight_name).rpartition("/")
    if not scope and (old := _KERAS1_NAME.fullmatch(role)):
        return old[1], _KERAS1_ROLES[old[2]]
    return scope, _without_suffix(role) if _without_suffix(role) in _ROLES else role


def _layer(group: str, scope: str, alone: bool) -> str:
    """Name the layer behind a scope; `alone` says that the group holds no other scope."""
    path = scope.split("/")
    # Any step of the path may be the layer: a model's name can come before it, and a wrapped layer's after it.
    if not scope or (alone and any(group in (step, _without_suffix(step)) for step in [scope, *path])):
        return group
    if group == "rpn_model" and _without_suffix(path[-1]) in RPN_LAYERS:
        return _without_suffix(path[-1])
    return scope.removeprefix(f"{group}/")
