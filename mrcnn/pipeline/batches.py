"""Stacking examples into the arrays that the network takes."""

from collections.abc import Sequence

import numpy as np

from mrcnn.pipeline.contract import DatasetError
from mrcnn.pipeline.example import Example


def stack_padded(arrays: Sequence[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    """[len(arrays), rows, ...], each array followed by zeros."""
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
                "Use IMAGE_RESIZE_MODE 'square' or 'crop', or one image a batch."
            )


def collate(examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Example's fields with a batch axis. Objects are padded with zeros, to the most that one image has."""
    objects = max(1, *(len(example.gt_class_ids) for example in examples))
    return {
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
