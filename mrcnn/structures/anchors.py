"""The anchor boxes of the region proposal network. All are (y1, x1, y2, x2) in pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mrcnn.config import SIZE_MULTIPLE, Config
from mrcnn.conventions import conventions_of
from mrcnn.structures.boxes import norm_boxes

# A Pair is (vertical, horizontal), as an array or as a tensor.
Pair = TypeVar("Pair", bound=np.ndarray)


def _positive(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values, np.float64).ravel()
    if not (array.size and (array > 0).all()):
        raise ValueError(
            f"Anchor {name}: expected one or more positive numbers, received {values!r}. "
            f"Check RPN_ANCHOR_{name.upper()}."
        )
    return array


def generate_anchors(
    scales: ArrayLike, ratios: ArrayLike, shape: Sequence[int] | np.ndarray, feature_stride: float, anchor_stride: int
) -> np.ndarray:
    """Return the pixel anchors of one feature map, float64 [A, 4], ordered by row, column, ratio and then scale.

    Args:
        scales: square roots of the anchors' areas, in pixels.
        ratios: widths over heights.
        shape: (rows, columns) of the feature map.
        feature_stride: image pixels per cell of the map.
        anchor_stride: cells from one anchor position to the next.
    """
    if anchor_stride < 1:
        raise ValueError(f"anchor_stride: expected 1 or more, received {anchor_stride}. Check RPN_ANCHOR_STRIDE.")
    sides, stretch = _positive(scales, "scales"), np.sqrt(_positive(ratios, "ratios"))[:, None]
    half_heights, half_widths = (sides / stretch).ravel() / 2, (sides * stretch).ravel() / 2
    ys = np.arange(0, shape[0], anchor_stride)[:, None, None] * feature_stride
    xs = np.arange(0, shape[1], anchor_stride)[None, :, None] * feature_stride
    edges = np.broadcast_arrays(ys - half_heights, xs - half_widths, ys + half_heights, xs + half_widths)
    return np.stack(edges, axis=-1).reshape(-1, 4)


def generate_pyramid_anchors(
    scales: Sequence[Any] | np.ndarray,
    ratios: ArrayLike,
    feature_shapes: Sequence[Any] | np.ndarray,
    feature_strides: Sequence[float] | np.ndarray,
    anchor_stride: int,
) -> np.ndarray:
    """Return the pixel anchors of a feature pyramid, float64 [A, 4], level by level.

    Level i uses scales[i], feature_shapes[i], feature_strides[i] and every ratio. Levels past the last scale get none.
    """
    _check_levels(len(scales), min(len(feature_shapes), len(feature_strides)))
    return np.vstack(
        [
            generate_anchors(scale, ratios, shape, stride, anchor_stride)
            for scale, shape, stride in zip(scales, feature_shapes, feature_strides, strict=False)
        ]
    )


def _check_levels(scales: int, levels: int) -> None:
    if not 1 <= scales <= levels:
        raise ValueError(
            f"Anchor scales: expected 1 to {levels}, one per pyramid level, received {scales}. "
            "Give RPN_ANCHOR_SCALES at most as many entries as BACKBONE_STRIDES."
        )


def compute_backbone_shapes(config: Config, image_shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return [levels, (rows, columns)]: the size of each feature map for an image of (height, width, ...) pixels."""
    custom: Any = config.COMPUTE_BACKBONE_SHAPE
    if callable(config.BACKBONE) and custom is not None:
        return np.asarray(custom(image_shape))
    return np.ceil(np.divide(image_shape[:2], np.reshape(config.BACKBONE_STRIDES, (-1, 1)))).astype(int)


def anchor_grids(config: Config, image_shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the layout of `image_anchors`: [levels that have anchors, (rows, columns, anchors in a cell)]."""
    per_cell = [np.size(scale) * np.size(config.RPN_ANCHOR_RATIOS) for scale in config.RPN_ANCHOR_SCALES]
    cells = -(-compute_backbone_shapes(config, image_shape)[: len(per_cell)] // config.RPN_ANCHOR_STRIDE)
    return np.column_stack([cells, per_cell])


@dataclass(frozen=True)
class AnchorLayout:
    """The positions of matterport's anchors. `anchor_layout` chooses the layout that a config asks for."""

    scales: tuple[tuple[float, ...], ...]  # by level
    ratios: tuple[float, ...]
    strides: tuple[int, ...]
    anchor_stride: int
    # Whether a cell's anchors move when the image is padded further.
    moves_with_size: ClassVar[bool] = False

    def around_origin(self, level: int) -> np.ndarray:
        """Return the anchors of one cell, float64 [per cell, 4], centred on (0, 0)."""
        return generate_anchors(self.scales[level], self.ratios, (1, 1), 1, self.anchor_stride)

    def step(self, level: int, image_size: Pair, cells: Pair) -> Pair | tuple[int, int]:
        """Return the pixels (down, across) from one cell to the next, on a map of `cells` (rows, columns)."""
        return self.strides[level], self.strides[level]


class WholePixelLayout(AnchorLayout):
    """torchvision's anchors, whose corners and steps are whole pixels.

    The step is image size
    """

    moves_with_size = True

    def around_origin(self, level: int) -> np.ndarray:
        return np.rint(super().around_origin(level))

    def step(self, level: int, image_size: Pair, cells: Pair) -> Pair:
        return image_size // cells


def anchor_layout(config: Config) -> AnchorLayout:
    return (WholePixelLayout if conventions_of(config).whole_pixel_anchors else AnchorLayout)(
        tuple(tuple(np.ravel(scale).tolist()) for scale in config.RPN_ANCHOR_SCALES),
        tuple(np.ravel(config.RPN_ANCHOR_RATIOS).tolist()),
        tuple(config.BACKBONE_STRIDES),
        config.RPN_ANCHOR_STRIDE,
    )


def image_anchors(config: Config, image_shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the pixel anchors, float64 [A, 4], of a molded image of (height, width, ...) pixels.

    The array is shared between callers, so it is read-only.
    """
    shapes = tuple(map(tuple, compute_backbone_shapes(config, image_shape).tolist()))
    return _cached_anchors(anchor_layout(config), shapes, tuple(map(int, image_shape[:2])))


# The cache is bounded, because "pad64" gives many image sizes, and the anchors of a 1024 x 1024 image take 8 MB.
@lru_cache(maxsize=32)
def _cached_anchors(
    layout: AnchorLayout, shapes: tuple[tuple[int, ...], ...], image_size: tuple[int, ...]
) -> np.ndarray:
    _check_levels(len(layout.scales), min(len(shapes), len(layout.strides)))
    levels = []
    for level, shape in enumerate(shapes[: len(layout.scales)]):
        around, step = layout.around_origin(level), layout.step(level, np.array(image_size), np.array(shape[:2]))
        ys, xs = (np.arange(0, shape[axis], layout.anchor_stride) * step[axis] for axis in (0, 1))
        edges = np.empty((4, len(ys), len(xs), len(around)))
        edges[0::2] = ys[:, None, None] + around.T[0::2, None, None]
        edges[1::2] = xs[:, None] + around.T[1::2, None, None]
        levels.append(edges.reshape(4, -1))
    # The array is column-major, since matching reads one edge of all anchors at a time.
    anchors = np.hstack(levels).T
    anchors.flags.writeable = False
    return anchors


def best_anchor_overlaps(
    boxes: np.ndarray, scales: Sequence[Any], ratios: ArrayLike, feature_strides: Sequence[float], anchor_stride: int
) -> np.ndarray:
    """Return float [N]: the highest IoU of each pixel box with any anchor, on an unbounded grid of anchors.

    Of the anchors of one shape, the one whose centre is nearest overlaps most, so only that one is measured.
    """
    sides, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, 2:] + boxes[:, :2]) / 2
    best = np.zeros(len(boxes))
    for scale, feature_stride in zip(scales, feature_strides, strict=False):
        step = feature_stride * anchor_stride
        distances = np.abs((centres + step / 2) % step - step / 2)
        for anchor in 2 * generate_anchors(scale, ratios, (1, 1), 1, 1)[:, 2:]:
            shared = ((sides + anchor) / 2 - distances).clip(0, np.minimum(sides, anchor)).prod(1)
            best = np.maximum(best, shared / (sides.prod(1) + anchor.prod() - shared))
    return best


def normalised_anchors(config: Config, image_shape: Sequence[int]) -> np.ndarray:
    """Return the normalised anchors, float32 [A, 4], of a molded image of `image_shape` (height, width, ...)."""
    height, width = image_shape[:2]
    # The sides must divide by P5's stride. P6 only subsamples P5, so its size may be rounded up.
    if height % (SIZE_MULTIPLE // 2) or width % (SIZE_MULTIPLE // 2):
        raise ValueError(
            f"The network needs sides that are multiples of {SIZE_MULTIPLE // 2}, but the image is {height} x {width} "
            f"after IMAGE_RESIZE_MODE = {config.IMAGE_RESIZE_MODE!r}. Use 'pad64' or 'square'."
        )
    continuous = conventions_of(config).continuous_boxes
    return np.ascontiguousarray(norm_boxes(image_anchors(config, image_shape), (height, width), continuous=continuous))
