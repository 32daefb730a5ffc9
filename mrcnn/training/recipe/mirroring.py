"""Whether training may mirror the images. It may not if that turns one class into another, as with b and d."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.dataset import Dataset
from mrcnn.datasets.problems import some
from mrcnn.datasets.regions import at_full_size
from mrcnn.loader import contract

# Each word or sign turns into its partner in a mirror.
_OPPOSITES = (
    "left/right l/r lh/rh lt/rt lhs/rhs east/west port/starboard cw/ccw clockwise/counterclockwise "
    "clockwise/anticlockwise links/rechts gauche/droite gauche/droit izquierda/derecha izquierdo/derecho "
    "esquerda/direita sinistra/destra 左/右 b/d p/q (/) [/] {/} </> ←/→"
)
_PARTNERS = [tuple(pair.split("/")) for pair in _OPPOSITES.split()]
# These words say that a class has a side even if the data lacks its partner.
_SIDED_WORDS = {"left", "right", "clockwise", "counterclockwise", "anticlockwise"}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\s_-]")
_SIDE = re.compile("left|right")

_MOST_IMAGES, _MOST_OBJECTS_IN_AN_IMAGE = 64, 16
# A thumbnail has this many pixels a side.
_THUMBNAIL = 16
_FEWEST_OBJECTS = 5
# A class mirrors into another if this share of its objects look like their own class as they are, and this share look
# like the other class in a mirror.
_CLEAR_MAJORITY = 0.7
_ROUNDING = 0.02  # Rounding an outline to pixels gives thumbnails up to this mean squared difference.


def reason_not_to_mirror(dataset: Dataset, config: Config) -> str | None:
    """Return a clause that says which classes a left-right mirror would mix up, or None if there are none."""
    names = list(dataset.class_names)
    if sided := _sided_names(names[1:]):
        return f"the names of these classes depend on left and right: {some(sided)}"
    if pair := len(names) > 2 and _mirror_twins(dataset, config):
        return f"a mirrored {names[pair[0]]} looks like a {names[pair[1]]}"
    return None


def _sided_names(names: Sequence[str]) -> list[str]:
    words = {name: tuple(word.casefold() for word in _WORDS.findall(name)) for name in names}
    present = set(words.values())
    # A side may be part of a longer word, as in "lefteye" and "righteye".
    without_side = Counter(_SIDE.sub("/", name) for name in set(map("".join, present)))

    def has_partner(own: tuple[str, ...]) -> bool:
        # In a longer name, b, d, p and q more often number a series, as in "type b" and "type d".
        pairs = (pair for pair in _PARTNERS if set(pair) & set(own) and (len(own) == 1 or pair[0] not in ("b", "p")))
        swapped = (tuple({a: b, b: a}.get(word, word) for word in own) for a, b in pairs)
        return not present.isdisjoint(swapped) or without_side[_SIDE.sub("/", "".join(own))] > 1

    return [name for name, own in words.items() if _SIDED_WORDS & set(own) or has_partner(own)]


def _mirror_twins(dataset: Dataset, config: Config) -> tuple[int, int] | None:
    """Find the ids of two classes of which one looks like the other in a mirror, by nearest neighbours."""
    from scipy.spatial.distance import cdist  # SciPy is slow to import.

    if not (objects := list(_thumbnails(dataset, config))):
        return None
    class_ids, thumbnails = (np.array(column) for column in zip(*objects, strict=True))
    plain = thumbnails.reshape(len(objects), -1)

    def nearest(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each query, return the most similar other object's class, and its mean squared difference."""
        differences = cdist(queries.reshape(plain.shape), plain, "sqeuclidean") / _THUMBNAIL**2
        np.fill_diagonal(differences, np.inf)
        return class_ids[differences.argmin(1)], differences.min(1)

    (as_they_are, usual), (mirrored, differences) = nearest(thumbnails), nearest(thumbnails[..., ::-1])
    for class_id in np.flatnonzero(np.bincount(class_ids) >= _FEWEST_OBJECTS).tolist():
        own = class_ids == class_id
        other = int(np.bincount(mirrored[own]).argmax())
        shares = np.mean(as_they_are[own] == class_id), np.mean(mirrored[own] == other)
        # A mirrored object that is like nothing has a nearest neighbour too, but a distant one.
        is_close = np.median(differences[own]) <= 2 * np.median(usual[own]) + _ROUNDING
        if other != class_id and min(shares) >= _CLEAR_MAJORITY and is_close:
            return class_id, other
    return None


def _thumbnails(dataset: Dataset, config: Config) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a sample of objects: the class id, and float32 [2, side, side] of the mask and the pattern inside it."""
    for image_id in range(0, dataset.num_images, math.ceil(dataset.num_images / _MOST_IMAGES) or 1):
        # The check of the data has reported whatever is wrong with an image.
        with contextlib.suppress(OSError, ValueError):
            image = contract.read_image(dataset, config, image_id)
            masks, class_ids = contract.read_instances(dataset, config, image_id, image.shape)
            for index in np.flatnonzero(class_ids > 0)[:_MOST_OBJECTS_IN_AN_IMAGE]:
                ((top, left, piece),) = at_full_size(masks.select(np.array([index]))).placed()
                if piece.size:
                    crop = image[top : top + piece.shape[0], left : left + piece.shape[1]]
                    yield int(class_ids[index]), _thumbnail(piece, crop)


def _thumbnail(mask: np.ndarray, crop: np.ndarray) -> np.ndarray:
    grey = crop.mean(2, dtype=np.float32)
    # The 10 grey levels keep the noise on a plain object from counting as a pattern.
    pattern = (grey - grey[mask].mean()) / (2 * grey[mask].std() + 10) * mask
    planes = (mask.astype(np.float32), pattern)
    return np.array([cv2.resize(x, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA) for x in planes])
