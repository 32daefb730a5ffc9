"""Carrying a model's per-class outputs over to another list of classes."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mrcnn.datasets.dataset import match_classes
from mrcnn.weights.matching import abbreviate
from mrcnn.weights.stored import StoredWeights, by_layer

# Together, the new classes start with this share of the background's probability.
NEW_CLASS_PRIOR = 0.01
# A layer whose name has this ending feeds a softmax over the classes.
_CLASSIFIER = "class_logits"
_NAMES_SHOWN = 12

Arrays = Mapping[str, np.ndarray]


def carry_over_classes(
    stored: StoredWeights, class_names: Sequence[str], class_count: int, initial: Mapping[str, Arrays]
) -> tuple[StoredWeights, list[str]]:
    """Rearrange the outputs of `stored`, which is left as it is, for a model of `class_names`.

    Args:
        class_count: the model's NUM_CLASSES, which may exceed the number of names.
        initial: the model's initial weights in its per-class layers, as layer -> role -> array. New classes keep them.

    Returns:
        The weights, and the names of the per-class layers that cannot be carried over and are to be excluded.
    """
    layers = {name: arrays for group in stored.groups.values() for name, arrays in by_layer(group).items()}
    shared = [name for name in initial if name in layers]
    stored_count = np.size(layers["mrcnn_class_logits"].get("bias", ()))
    if stored.class_names == list(class_names) and stored_count == class_count:
        return stored, []
    matches = match_classes(class_names[:class_count], (stored.class_names or [])[:stored_count])
    if len(matches) == 1:
        return stored, shared
    restarted = [
        name for name in shared if not _same_but_for_classes(layers[name], stored_count, initial[name], class_count)
    ]
    carried: dict[str, np.ndarray] = {}
    for name in (name for name in shared if name not in restarted):
        arrays = {role: _rearranged(layers[name][role], x, matches, class_count) for role, x in initial[name].items()}
        if name.endswith(_CLASSIFIER) and "bias" in arrays and len(arrays["bias"]) == class_count:
            _split_background(arrays, [class_id for class_id in range(class_count) if class_id not in matches])
        carried |= {f"{name}/{role}": array for role, array in arrays.items()}
    groups = {name: {key: carried.get(key, x) for key, x in group.items()} for name, group in stored.groups.items()}
    return dataclasses.replace(stored, groups=groups, class_names=list(class_names)), restarted


def _same_but_for_classes(stored: Arrays, stored_count: int, initial: Arrays, class_count: int) -> bool:
    """Whether both are a dense or convolutional layer with the same number of outputs for each class."""
    if stored.keys() != initial.keys() or set(initial) - {"bias"} != {"kernel"}:
        return False
    each = initial["kernel"].shape[-1] // class_count
    return all(
        (stored[role].shape, x.shape) == ((*x.shape[:-1], each * stored_count), (*x.shape[:-1], each * class_count))
        for role, x in initial.items()
    )


def _rearranged(stored: np.ndarray, initial: np.ndarray, matches: Mapping[int, int], class_count: int) -> np.ndarray:
    """Copy `initial` [..., classes * outputs per class], and fill in the matched classes from `stored`."""
    result = initial.reshape(*initial.shape[:-1], class_count, -1).copy()
    by_class = stored.reshape(*stored.shape[:-1], -1, result.shape[-1])
    result[..., list(matches), :] = by_class[..., list(matches.values()), :]
    return result.reshape(initial.shape)


def _split_background(classifier: Arrays, new_ids: Collection[int]) -> None:
    """Make the new classes copies of the background that share its probability. Other classes keep theirs."""
    if new_ids:
        kernel, bias = classifier["kernel"], classifier["bias"]
        kernel[..., list(new_ids)] = kernel[..., :1]
        bias[list(new_ids)] = bias[0] + math.log(NEW_CLASS_PRIOR / len(new_ids))
        bias[0] += math.log(1 - NEW_CLASS_PRIOR)


def describe_classes(stored: StoredWeights, class_names: Sequence[str]) -> str:
    """Tell the user what `carry_over_classes` does to each class."""
    if not (known := stored.class_names):
        return (
            f"{stored.source} has no class names, so the outputs of all classes start afresh. To keep some, open it "
            "with mrcnn.load(path, class_names=[...]), save it with .mask_rcnn.keras_model.save_weights(new_path), "
            "and start from that."
        )
    matches = match_classes(class_names, known)
    if len(matches) == 1:
        return (
            f"The data has none of the classes of {stored.source} ({abbreviate(known[1:], _NAMES_SHOWN)}), so the "
            "outputs of all classes start afresh."
        )

    def described(class_id: int) -> str:
        name, earlier = class_names[class_id], matches.get(class_id, class_id)
        changes = [str(earlier)] if earlier != class_id else []
        if class_id in matches and known[earlier] != name:
            changes.append(known[earlier])
        return f"{class_id} {name}" + (f" (was {' '.join(changes)})" if changes else "")

    ids, kept = range(1, len(class_names)), set(matches.values())
    lists = {
        "kept, with their weights": [described(class_id) for class_id in ids if class_id in matches],
        "new": [described(class_id) for class_id in ids if class_id not in matches],
        "dropped, as the data lacks them": [name for class_id, name in enumerate(known) if class_id not in kept],
    }
    lines = [f"  {label} ({len(x)}): {abbreviate(x, _NAMES_SHOWN)}" for label, x in lists.items() if x]
    return "\n".join([f"Classes, matched by name with those of {stored.source}:", *lines])
