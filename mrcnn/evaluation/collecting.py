"""Running a detector over a dataset, under class ids that the two have in common."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.annotated import has_keypoints
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.true_masks import true_mask_share
from mrcnn.detections import Detections
from mrcnn.evaluation.records import Detect, Observe, Records, distinct, gather
from mrcnn.keypoint_layout import KeypointLayout, check_keypoint_order

# The kinds of Problem for which a reader leaves out a whole image, and what each says about that image.
_LEFT_OUT = {
    "missing": "{} is missing",
    "unreadable": "{}",
    "malformed": "{}",
    "size_mismatch": "{}",
    "whole_stack": "{} is a stack, and its labels name no plane",
}


class Collected(NamedTuple):
    """The labels and the detections of a dataset, and how they can be compared.

    Attributes:
        class_names: the dataset's, then any that only the model has.
        with_masks: whether both the model and the labels have masks. Objects are then matched by those, and there is
            a mask AP.
        layout: the keypoints' layout, or None if no keypoints are scored.
        model_has_masks: whether the model gives masks.
        left_out: a sentence for each image that the dataset's reader could not take.
    """

    records: Records
    class_names: list[str]
    with_masks: bool
    layout: KeypointLayout | None
    model_has_masks: bool
    left_out: Sequence[str] = ()


def collect(
    dataset: Dataset,
    detect: Detect,
    class_names: Sequence[str] | None = None,
    keypoint_layout: KeypointLayout | None = None,
    observe: Observe | None = None,
) -> Collected:
    """Run `detect` on every image, and keep the labels and the detections. The arguments are those of `score`."""
    return collect_each(dataset, [detect], class_names, keypoint_layout, observe)[0]


def collect_each(
    dataset: Dataset,
    detectors: Sequence[Detect],
    class_names: Sequence[str] | None,
    keypoint_layout: KeypointLayout | None,
    observe: Observe | None,
) -> list[Collected]:
    """Do what `collect` does for several ways of running one model. `observe` gets the last one's results."""
    names, class_map = _common_classes(list(dataset.class_names), class_names)
    layout, with_masks = keypoint_layout if has_keypoints(dataset) else None, True
    if layout and (own := getattr(dataset, "keypoint_layout", None)):
        check_keypoint_order(own.names, layout.names)
        if own.count != layout.count:
            warnings.warn(
                f"Keypoints are not scored: the model has {layout.count}, the data {own.count}.", stacklevel=2
            )
            layout = None

    def note_masks(found: Detections) -> None:
        nonlocal with_masks
        with_masks = found.patches is not None
        if observe:
            observe(found)

    gathered = gather(dataset, detectors, class_map, layout.count if layout else 0, strict=False, observe=note_masks)
    records = gathered[0]
    if faults := [f"image {each['name']}: {each['fault']}" for each in records.images if "fault" in each]:
        message = f"{len(faults)} image(s) cannot be scored, so their objects count as missed: {some(faults, 3)}"
        warnings.warn(message, stacklevel=2)
    if unknown := sorted({each["category_id"] for each in records.objects} - set(class_map.tolist())):
        listed = some([names[class_id] for class_id in unknown])
        warnings.warn(f"The model does not know these classes of the data, so they score 0: {listed}.", stacklevel=2)
    lost = (each for each in getattr(dataset, "problems", ()) if each.kind in _LEFT_OUT)
    left_out = [f"{each.source}: {_LEFT_OUT[each.kind].format(each.detail.rstrip('.'))}." for each in lost]
    by_masks = with_masks and true_mask_share(dataset) > 0
    return [Collected(each, distinct(names), by_masks, layout, with_masks, left_out) for each in gathered]


def _common_classes(of_data: list[str], of_model: Sequence[str] | None) -> tuple[list[str], np.ndarray]:
    """Return the class names of the data and the model together, and the index of each model class among them."""
    if of_model is None or list(of_model[1:]) == of_data[1:]:
        return of_data, np.arange(len(of_data))
    # A lone class is often named after its folder.
    if len(of_model) == len(of_data) == 2:
        warnings.warn(f"The model's one class, {of_model[1]}, is taken for the data's {of_data[1]}.", stacklevel=3)
        return of_data, np.arange(2)
    if not set(of_model[1:]) & set(of_data[1:]):
        raise ValueError(
            f"The model's classes ({some(of_model[1:])}) and the data's ({some(of_data[1:]) or 'none'}) have no name "
            "in common. Evaluate on data that is labelled as the training data was."
        )
    names = of_data + [name for name in of_model[1:] if name not in of_data[1:]]
    return names, np.array([0, *(names.index(name, 1) for name in of_model[1:])])
