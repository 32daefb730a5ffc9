"""Generated pictures of squares, circles and triangles, for trying the model without any data."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

import numpy as np

from mrcnn.datasets.dataset import Dataset
from mrcnn.keypoint_layout import make_layout

_NAMES = ("square", "circle", "triangle")
_SMALLEST_SIZE = 32
_NOISE = 6  # grey levels either way
_DARK = 90  # backgrounds stay below this level in every channel, and shapes above it
_CONTRAST = 90  # least distance between any two RGB colours of a picture
_MOST_HIDDEN = 0.15  # of a shape's area
_TRIES = 24


class _Shape(NamedTuple):
    class_id: int
    window: tuple[slice, slice]
    visible: np.ndarray  # bool, the size of the window


class Shapes(Dataset):
    """A prepared dataset of one `size` x `size` picture per seed, with 1 to 4 bright shapes on a dark, noisy
    background.

    A picture depends only on its seed and size. Shapes have radii from size / 10 to size / 4.5 and lie wholly in the
    picture. Up to 15% of a shape can be hidden by others; its mask is the visible part.
    """

    def __init__(self, seeds: Iterable[int], size: int = 128) -> None:
        super().__init__()
        if not isinstance(size, Integral) or size < _SMALLEST_SIZE:
            raise ValueError(f"Shapes needs a whole-number size of {_SMALLEST_SIZE} pixels or more; received {size!r}.")
        if not isinstance(seeds, Iterable):
            raise TypeError(f"Shapes needs one seed per picture; received {seeds!r}. Pass range({seeds!r}).")
        for class_id, name in enumerate(_NAMES, 1):
            self.add_class("shapes", class_id, name)
        for seed in seeds:
            if not isinstance(seed, Integral) or seed < 0:
                raise ValueError(f"Shapes needs seeds that are whole numbers from 0 up; received {seed!r}.")
            self.add_image("shapes", int(seed), None, height=int(size), width=int(size))
        self.prepare()

    def load_image(self, image_id: int) -> np.ndarray:
        """Return uint8 RGB [size, size, 3]."""
        rng, size = self._start(image_id)
        shapes = _arrange(rng, size)
        background, *colours = _distinct_colours(rng, 1 + len(shapes))
        image = np.tile(background, (size, size, 1))
        for shape, colour in zip(shapes, colours, strict=True):
            image[shape.window][shape.visible] = colour
        image += rng.integers(0, 2 * _NOISE + 1, image.shape, np.uint8)
        return image

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks bool [size, size, N] and class ids int32 [N]."""
        rng, size = self._start(image_id)
        shapes = _arrange(rng, size)
        masks = np.zeros((len(shapes), size, size), bool)
        for mask, shape in zip(masks, shapes, strict=True):
            mask[shape.window] = shape.visible
        return masks.transpose(1, 2, 0), np.array([shape.class_id for shape in shapes], np.int32)

    def _start(self, image_id: int) -> tuple[np.random.Generator, int]:
        info = self.image_info[image_id]
        return np.random.default_rng(info["id"]), info["height"]


class ShapeCorners(Shapes):
    """Shapes with keypoints: a square's four corners, and a triangle's lower two and its tip. A circle has none."""

    keypoint_layout = make_layout(
        5,
        ("top_left", "top_right", "bottom_right", "bottom_left", "tip"),
        skeleton=((0, 1), (1, 2), (2, 3), (3, 0), (2, 4), (3, 4)),
    )

    def load_keypoints(self, image_id: int) -> np.ndarray:
        """Return float32 [N, 5, (x, y, visibility)]."""
        shapes = _arrange(*self._start(image_id))
        points = np.zeros((len(shapes), 5, 3), np.float32)
        for own, shape in zip(points, shapes, strict=True):
            places = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0.5, 0)]) * (len(shape.visible) - 1)
            for index in {"square": (0, 1, 2, 3), "triangle": (2, 3, 4)}.get(_NAMES[shape.class_id - 1], ()):
                x, y = places[index]
                own[index] = shape.window[1].start + x, shape.window[0].start + y, 1 + shape.visible[int(y), int(x)]
        return points


def _arrange(rng: np.random.Generator, size: int) -> list[_Shape]:
    """Place each shape behind the earlier shapes, so that their visible parts never change."""
    wanted = rng.integers(1, 5)
    # A shape keeps its class between tries; otherwise the slim triangles would be the commonest.
    class_ids = rng.integers(1, len(_NAMES) + 1, wanted).tolist()
    free = np.ones((size, size), bool)
    shapes: list[_Shape] = []
    for scale, down, across in rng.random((_TRIES, 3)).tolist():
        side = round(2 * size * (1 / 10 + scale * (1 / 4.5 - 1 / 10)))
        top, left = int(down * (size - side + 1)), int(across * (size - side + 1))
        window = slice(top, top + side), slice(left, left + side)
        class_id = class_ids[len(shapes)]
        whole = _stencil(_NAMES[class_id - 1], side)
        visible = whole & free[window]
        if np.count_nonzero(visible) >= (1 - _MOST_HIDDEN) * np.count_nonzero(whole):
            free[window] &= ~whole
            shapes.append(_Shape(class_id, window, visible))
            if len(shapes) == wanted:
                break
    return shapes


def _stencil(name: str, side: int) -> np.ndarray:
    """Return bool [side, side] that the shape fills from edge to edge."""
    if name == "square":
        return np.ones((side, side), bool)
    offsets = np.abs(np.arange(side) - (side - 1) / 2)
    half_widths = np.sqrt(side**2 / 4 - offsets**2) if name == "circle" else np.arange(1, side + 1) / 2
    return offsets <= half_widths[:, None]


def _distinct_colours(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return uint8 [count, 3]: a dark background, then bright colours, leaving room above for the noise."""
    while True:
        colours = np.vstack([rng.integers(0, _DARK, 3), rng.integers(_DARK, 256 - 2 * _NOISE, (count - 1, 3))])
        too_close = np.square(colours[:, None] - colours).sum(2) < _CONTRAST**2
        if np.count_nonzero(too_close) == count:  # each colour is close to itself
            return colours.astype(np.uint8)
