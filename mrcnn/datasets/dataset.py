"""The base class of every dataset, and the functions that check a dataset and match its classes to a model's."""

from __future__ import annotations

import copy
import logging
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mrcnn.io.images import read_image
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.structures.patches import Patches

_logger = logging.getLogger(__name__)

_SET_BY_INIT = {"class_info", "image_info", "source_class_ids", "_image_ids"}
_SET_BY_PREPARE = {
    "class_from_source_map",
    "class_ids",
    "class_names",
    "image_from_source_map",
    "num_classes",
    "num_images",
    "sources",
}
_PREPARE_FIRST = "Call dataset.prepare() after the last add_class() and add_image()."
_LONGEST_LABEL = 80


class _UnpreparedSources(dict[str, list[int]]):
    """`source_class_ids` before prepare(): an empty dict whose KeyError says why it is empty."""

    def __missing__(self, source: str) -> list[int]:
        raise KeyError(f"source_class_ids has no {source!r}: the dataset is not prepared. {_PREPARE_FIRST}")


class Dataset:
    """A list of images, a list of classes, and the means to load each image's pixels and masks.

    Subclass it, register the contents with `add_class` and `add_image`, write `load_mask`, then call `prepare`.

    One dataset can mix several *sources*, each numbering its classes and images as it likes. `prepare` gives
    them all *internal* ids, which are positions in `class_info` and `image_info`. Class 0 is the background.

    Attributes that `prepare` sets:
        num_classes, num_images: the counts, the background included.
        class_ids, image_ids: int [count], the internal ids.
        class_names: one name per class, cut at its first comma.
        class_from_source_map, image_from_source_map: internal ids by "source.id".
        sources: the sources that have classes, starting with the background's "".
        source_class_ids: each source's internal class ids, starting with 0.

    A dataset with keypoints also writes `load_keypoints`, and may describe them in `keypoint_layout`.
    """

    keypoint_layout: KeypointLayout | None = None

    def __init__(self, class_map: Any = None) -> None:
        """Start with no images and the background class. `class_map` is accepted and has no effect."""
        self.class_info: list[dict[str, Any]] = [{"source": "", "id": 0, "name": "BG"}]
        self.image_info: list[dict[str, Any]] = []
        self.source_class_ids: dict[str, list[int]] = _UnpreparedSources()
        self._image_ids: Any = []

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any misspelt attribute.

        def __getattr__(self, name: str) -> Any:
            owner = type(self).__name__
            if name in _SET_BY_PREPARE:
                raise AttributeError(f"{owner} has no {name} yet: it is not prepared. {_PREPARE_FIRST}")
            if name in _SET_BY_INIT:
                raise AttributeError(f"{owner} has no {name}: start {owner}.__init__ with super().__init__().")
            # Repeating the lookup keeps the message of an AttributeError that came from inside a property.
            return object.__getattribute__(self, name)

    @property
    def image_ids(self) -> np.ndarray:
        """The internal image ids, int [num_images]."""
        never_set = isinstance(self._image_ids, list) and not self._image_ids
        if never_set and self.image_info and not hasattr(self, "num_images"):
            raise AttributeError(f"{type(self).__name__} has no image_ids yet: it is not prepared. {_PREPARE_FIRST}")
        return self._image_ids

    @image_ids.setter
    def image_ids(self, ids: np.ndarray) -> None:
        self._image_ids = ids

    def add_class(self, source: str, class_id: Any, class_name: str) -> None:
        """Register a class under the id that its source gives it. A repeated (source, class_id) is ignored."""
        if "." in source:
            raise ValueError(
                f'Expected a source name without dots, as classes are looked up by "source.id"; received {source!r}. '
                f"Use {source.replace('.', '_')!r}."
            )
        if not any((known["source"], known["id"]) == (source, class_id) for known in self.class_info):
            self.class_info.append({"source": source, "id": class_id, "name": class_name})

    def add_image(self, source: str, image_id: Any, path: Any, **kwargs: Any) -> None:
        """Register an image under the id that its source gives it. Further keywords are kept in `image_info`."""
        self.image_info.append({"id": image_id, "source": source, "path": path, **kwargs})

    def prepare(self, class_map: Any = None) -> None:
        """Number the classes and images. Call it again after adding more. `class_map` has no effect."""
        if class_map is not None:
            warnings.warn("class_map has no effect: merge classes by giving them one id in load_mask.", stacklevel=2)
        classes, images = self.class_info, self.image_info
        self.num_classes, self.num_images = len(classes), len(images)
        self.class_ids, self._image_ids = np.arange(len(classes)), np.arange(len(images))
        self.class_names = [str(entry["name"]).partition(",")[0] for entry in classes]
        self.class_from_source_map = _by_source_key(classes, self.class_ids)
        self.image_from_source_map = _by_source_key(images, self.image_ids)
        self.source_class_ids = {entry["source"]: [0] for entry in classes}
        for position, entry in enumerate(classes[1:], 1):
            self.source_class_ids[entry["source"]].append(position)
        self.sources = list(self.source_class_ids)

    def map_source_class_id(self, source_class_id: str) -> int:
        """Return the internal id of the class written as "source.id", such as "coco.18"."""
        known = self.class_from_source_map
        if source_class_id not in known:
            raise KeyError(
                f'No class {source_class_id!r}: expected "source.id", such as {next(reversed(known))!r}. '
                "Register it with add_class(), then call prepare()."
            )
        return known[source_class_id]

    def get_source_class_id(self, class_id: int, source: str) -> Any:
        """Return the id that `source` gives to the class with this internal id."""
        entry = self.class_info[class_id]
        if entry["source"] != source:
            raise ValueError(
                f"Class {class_id} ({entry['name']}) belongs to the source {entry['source']!r}, not {source!r}. "
                f"Pass one of the ids in source_class_ids[{source!r}] other than 0."
            )
        return entry["id"]

    def image_reference(self, image_id: int) -> Any:
        """Return whatever helps a person to find this image. The base class returns an empty string."""
        return ""

    def source_image_link(self, image_id: int) -> Any:
        """Return where the image is: the path given to `add_image`, unless a subclass has a URL to offer."""
        return self.image_info[image_id]["path"]

    def load_image(self, image_id: int) -> np.ndarray:
        """Return the pixels as RGB [H, W, 3], read by `read_image` from the image's path."""
        path = self.image_info[image_id]["path"]
        if path is None:
            raise ValueError(
                f"Cannot load {describe_image(self, image_id)}: its path is None. "
                f"Give add_image() a path, or write {type(self).__name__}.load_image."
            )
        return read_image(path)

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the image's N instances. A subclass writes either this method or `load_boxes`, which gives rectangles.

        Returns:
            masks: bool [H, W, N], as high and as wide as the image.
            class_ids: int32 [N], internal ids. A negative id marks a crowd of that class.
        """
        if overrides(self, "load_boxes"):
            boxes, class_ids = self.load_boxes(image_id)
            return Patches.from_boxes(self.load_image(image_id).shape, boxes).dense(), np.asarray(class_ids, np.int32)
        _logger.warning(
            "%s has no load_mask for %s, so it has no objects. Write one that returns masks [H, W, N] and ids [N].",
            type(self).__name__,
            describe_image(self, image_id),
        )
        return np.zeros((0, 0, 0), bool), np.zeros(0, np.int32)

    def load_boxes(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes [N, (y1, x1, y2, x2)] in pixels, which may pass the border, and class ids [N].

        A dataset without masks writes this method in place of `load_mask`. `mrcnn.train` then outlines the boxes.
        """
        masks, class_ids = self.load_mask(image_id)
        return Patches.from_dense(np.asarray(masks)).boxes, class_ids

    def load_keypoints(self, image_id: int) -> np.ndarray:
        """Return [N, K, (x, y, visibility)] in pixels, in the order of `load_mask`, or nothing if none is labelled.

        Visibility is 0 for unlabelled, 1 for labelled and hidden, and 2 for visible.
        """
        return np.zeros((0, 0, 3), np.float32)


class Subset(Dataset):
    """Some images of a user's Dataset, whose methods may depend on their own image ids."""

    def __init__(self, whole: Dataset, image_ids: Sequence[int]) -> None:
        super().__init__()
        self.whole, self.whole_ids = whole, list(image_ids)
        self.class_info, self.image_info = list(whole.class_info), [whole.image_info[x] for x in image_ids]
        self.prepare()
        self.class_names, self.keypoint_layout = whole.class_names, whole.keypoint_layout

    def __getattr__(self, name: str) -> Callable[[int], np.ndarray]:
        """Forward the `load_...` methods that give a custom head's labels."""
        if not name.startswith("load_"):
            raise AttributeError(name)
        load = getattr(self.whole, name)
        return lambda image_id: load(self.whole_ids[image_id])

    def image_reference(self, image_id: int) -> str:
        return self.whole.image_reference(self.whole_ids[image_id])

    def load_image(self, image_id: int) -> np.ndarray:
        return self.whole.load_image(self.whole_ids[image_id])

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        return self.whole.load_mask(self.whole_ids[image_id])


def with_images(dataset: Dataset, image_info: list[dict[str, Any]]) -> Dataset:
    """Return a prepared copy of `dataset` that holds only these images."""
    result = copy.copy(dataset)
    result.class_info, result.image_info = list(dataset.class_info), image_info
    result.prepare()
    return result


def overrides(dataset: Any, method: str) -> bool:
    """Return whether `dataset` has its own version of a method of Dataset."""
    base = getattr(Dataset, method)
    return getattr(getattr(dataset, method, base), "__func__", getattr(dataset, method, base)) is not base


def _by_source_key(entries: list[dict[str, Any]], ids: np.ndarray) -> dict[str, int]:
    keys = (f"{entry['source']}.{entry['id']}" for entry in entries)
    # The lengths may differ, since a subclass may narrow image_ids.
    return dict(zip(keys, ids, strict=False))


def describe_image(dataset: Any, image_id: Any) -> str:
    """Name an image in a message, as in "image 7 (photos/a.jpg)". Never raises, whatever the dataset holds."""
    label = "image"
    try:
        label = f"image {_shorten(image_id)}"
        info = dataset.image_info[image_id]
        path = info.get("path")
        if isinstance(path, str | bytes) or hasattr(path, "__fspath__"):
            return f"{label} ({_shorten(path)})" if path else label
        return f"{label} ({_shorten(info['source'])} {_shorten(info['id'])})"
    except Exception:  # This function runs while another error is being reported, and must not hide that error.
        return label


def _shorten(value: Any) -> str:
    """Return `value` as one short line. The end is kept, since that is where a path has its file name."""
    text = " ".join(str(value).splitlines())
    return text if len(text) <= _LONGEST_LABEL else "..." + text[3 - _LONGEST_LABEL :]


class KeypointError(ValueError):
    """A dataset's keypoints are not [N, K, (x, y, visibility)] in COCO's convention, or do not match its masks."""


def checked_points(points: np.ndarray) -> np.ndarray:
    """Return `points` [..., 3] if they follow COCO's convention.

    Otherwise raise a ValueError whose text lacks its subject, as in "has a keypoint of ...". The caller adds that.
    """
    if (odd := (points[..., 2] != 0) & (points[..., 2] != 1) & (points[..., 2] != 2)).any():
        raise ValueError(f"has a keypoint of visibility {points[odd][0, 2]:g}, which should be 0, 1 or 2")
    if not np.isfinite(points[points[..., 2] > 0]).all():
        raise ValueError("has a labelled keypoint that is not finite")
    return points


def _as_numbers(given: Any) -> np.ndarray:
    try:
        return np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"is a {type(given).__name__} that makes no array of numbers") from None


def read_keypoints(dataset: Any, image_id: int, instances: int, count: int | None) -> np.ndarray:
    """Return an image's keypoints as float32 [instances, count, 3]. Some may lie outside the image.

    If `count` is None, any number of keypoints is accepted.
    """
    given = dataset.load_keypoints(image_id)
    try:
        points = _as_numbers([] if given is None else given)
        if not points.size:
            return np.zeros((instances, count or 0, 3), np.float32)
        if points.ndim != 3 or points.shape != (instances, count or points.shape[1], 3):
            raise ValueError(f"has the shape {points.shape}")
        return np.where(checked_points(points)[..., 2:] > 0, points, np.float32(0))
    except ValueError as error:
        raise KeypointError(
            f"For {describe_image(dataset, image_id)}, the result of load_keypoints {error}. It must be "
            f"[{instances}, {count or 'K'}, (x, y, visibility)], with a row for each instance of load_mask."
        ) from None


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[int, int]:
    """Map the id of each class in `names` to the id of the same class in `known`, for the classes that both have.

    Both lists start with the background, whatever it is called. A name that repeats is matched in order. Letter case is
    ignored where that leaves only one choice.
    """
    free = defaultdict[str, deque[int]](deque)
    for class_id, name in enumerate(known[1:], 1):
        free[name].append(class_id)
    matches = {0: 0}
    for class_id, name in enumerate(names[1:], 1):
        if free[name]:
            matches[class_id] = free[name].popleft()
    ours, theirs = (Counter(name.casefold() for name in each[1:]) for each in (names, known))
    known_ids = {name.casefold(): class_id for class_id, name in enumerate(known[1:], 1)}
    for class_id, name in enumerate(names[1:], 1):
        if ours[name.casefold()] == theirs[name.casefold()] == 1:
            matches[class_id] = known_ids[name.casefold()]
    return matches


def known_first(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return `names` sorted so that the classes in `known` come first, in the order of `known`."""
    matches = match_classes(names, known)
    return [names[i] for i in sorted(range(len(names)), key=lambda i: matches.get(i, len(known)))]


class DatasetError(ValueError):
    """A dataset breaks the contract, or holds nothing to train on."""


def check_prepared(dataset: Any, role: str) -> None:
    if not hasattr(dataset, "load_mask"):
        raise DatasetError(f"Expected a utils.Dataset as the {role} set, received {type(dataset).__name__}.")
    if not hasattr(dataset, "num_classes"):
        raise DatasetError(f"The {role} set is not prepared. Call dataset.prepare() after adding classes and images.")
    if len(dataset.image_ids) == 0:
        raise DatasetError(f"The {role} set has no images. Check its path, and call add_image() before prepare().")
