"""Shape checks for the arrays that users pass to the geometry and evaluation functions."""

import numpy as np
from numpy.typing import ArrayLike


def as_boxes(boxes: ArrayLike, name: str) -> np.ndarray:
    """Return `boxes` as [N, 4], without copying. Further columns, such as a class id or a score, are left out."""
    array = np.asarray(boxes)
    if array.shape == (0,):
        return array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] < 4:
        raise ValueError(
            f"{name}: expected shape [N, 4], received {array.shape}. Pass one row per box; wrap a single box as [box]."
        )
    return array[:, :4]


def as_masks(masks: ArrayLike, name: str) -> np.ndarray:
    """Return `masks` as [height, width, N], without copying."""
    array = np.asarray(masks)
    if array.ndim != 3:
        raise ValueError(
            f"{name}: expected shape [height, width, instances], received {array.shape}. "
            "Stack masks on the last axis; pass a single mask as mask[..., None]."
        )
    return array


def require_same_count(**counts: int) -> None:
    """Raise unless the named arguments all describe the same number of instances."""
    if len(set(counts.values())) > 1:
        received = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(
            f"{' and '.join(counts)}: expected the same number of instances, received {received}. "
            "Filter them all with the same indices."
        )
