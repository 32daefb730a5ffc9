"""Stacking examples into the arrays that the network takes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.dataset import DatasetError
from mrcnn.loader.example import Example
from mrcnn.loader.placement import resizer_for
from mrcnn.structures.anchors import anchor_grids, anchor_layout, image_anchors
from mrcnn.structures.boxes import apply_box_deltas, box_refinement
from mrcnn.structures.image_meta import META_COLUMNS


def stack_padded(arrays: Sequence[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    """Stack arrays of different lengths as [len(arrays), rows, ...], each padded with zeros."""
    stacked: np.ndarray = np.zeros((len(arrays), rows, *arrays[0].shape[1:]), dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[: len(array)] = array
    return stacked


def check_same_size(examples: Sequence[Example]) -> None:
    for example in examples[1:]:
        if example.image.shape != examples[0].image.shape:
            raise DatasetError(
                f"Images {examples[0].image_id} and {example.image_id} share a batch, but are "
                f"{examples[0].image.shape} and {example.image.shape} after resizing. "
                "Use IMAGE_RESIZE_MODE 'fit', 'square' or 'crop', or one image a batch."
            )


def padded_to(example: Example, size: tuple[int, int], config: Config) -> Example:
    """Return `example` padded below and to the right to `size`, with its anchors renumbered for that size.

    The arguments are not changed, so several threads may call this at once.
    """
    height, width, channels = old_shape = example.image.shape
    if (height, width) == size:
        return example
    image, meta, masks = (
        resizer_for(config).blank_canvas((*size, channels), example.image.dtype),
        example.meta.copy(),
        example.gt_masks,
    )
    image[:height, :width], meta[META_COLUMNS["image_shape"]] = example.image, image.shape
    if not config.USE_MINI_MASK:
        masks = np.pad(masks, [(0, 0), (0, size[0] - height), (0, size[1] - width)])

    old, new = anchor_grids(config, old_shape), anchor_grids(config, size)
    old_starts, new_starts = (np.cumsum([0, *grids.prod(1)]) for grids in (old, new))
    level = np.searchsorted(old_starts, example.anchor_ids, "right") - 1
    row, place = np.divmod(example.anchor_ids - old_starts[level], old[level, 1:].prod(1))
    ids = (new_starts[level] + row * new[level, 1:].prod(1) + place).astype(np.int32)
    deltas = example.anchor_deltas
    if anchor_layout(config).moves_with_size:
        deltas, positive, scale = deltas.copy(), example.anchor_labels > 0, config.RPN_BBOX_STD_DEV
        before, after = image_anchors(config, old_shape)[example.anchor_ids], image_anchors(config, size)[ids]
        if (moved := positive & (before != after).any(1)).any():
            boxes = apply_box_deltas(before[moved], deltas[moved] * scale)
            deltas[moved] = box_refinement(after[moved], boxes) / scale
    return dataclasses.replace(example, image=image, meta=meta, gt_masks=masks, anchor_ids=ids, anchor_deltas=deltas)


def collate(examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Stack the examples' fields along a batch axis. Objects are padded with zeros, to the most that one image has."""
    objects = max(1, *(len(example.gt_class_ids) for example in examples))
    points = [example.gt_keypoints for example in examples if example.gt_keypoints is not None]
    labels = {name: [example.labels[name] for example in examples] for name in examples[0].labels}
    return ({"gt_keypoints": stack_padded(points, objects, np.float32)} if points else {}) | {
        **{f"gt_{name}": stack_padded(rows, objects, rows[0].dtype.type) for name, rows in labels.items()},
        "images": np.stack([example.image for example in examples]),
        "metas": np.array([example.meta for example in examples], np.float32),
        "gt_class_ids": stack_padded([example.gt_class_ids for example in examples], objects, np.int32),
        "gt_boxes": stack_padded([example.gt_boxes for example in examples], objects, np.float32),
        "gt_masks": stack_padded([example.gt_masks for example in examples], objects, bool),
        "anchor_ids": np.stack([example.anchor_ids for example in examples]),
        "anchor_labels": np.stack([example.anchor_labels for example in examples]),
        "anchor_deltas": np.array([example.anchor_deltas for example in examples], np.float32),
        "rois": np.array([example.rois for example in examples], np.float32),
        "seeds": np.stack([example.seed for example in examples]),
    }
