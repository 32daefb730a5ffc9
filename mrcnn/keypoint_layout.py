"""The meaning of a set of keypoints: their names, mirror pairs, skeleton and OKS sigmas."""

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Pairs = tuple[tuple[int, int], ...]

DEFAULT_SIGMA = 0.05
_SIDE_WORD = re.compile("left|right", re.IGNORECASE)
_FIELDS = ("names", "flip_pairs", "skeleton", "sigmas")
_LIMBS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")


@dataclass(frozen=True)
class KeypointLayout:
    """The description of `count` keypoints, which are numbered from 0. A field that is not known is None."""

    count: int
    names: tuple[str, ...] | None = None
    flip_pairs: Pairs | None = None
    skeleton: Pairs | None = None
    sigmas: tuple[float, ...] | None = None

    def as_settings(self) -> dict[str, Any]:
        return {"NUM_KEYPOINTS": self.count, **{f"KEYPOINT_{name.upper()}": getattr(self, name) for name in _FIELDS}}

    def mirror_order(self) -> list[int]:
        """Return, for each point, the index of the point whose place it takes in a mirror image."""
        if self.flip_pairs is None and self.count > 1:
            raise ValueError(
                "The augmentation mirrors images, and it is not known which keypoints then change places. Set "
                "KEYPOINT_FLIP_PAIRS, to () if none do, or give KEYPOINT_NAMES with 'left' and 'right' in them."
            )
        partners = {a: b for pair in self.flip_pairs or () for a, b in (pair, pair[::-1])}
        return [partners.get(index, index) for index in range(self.count)]

    def oks_sigmas(self) -> tuple[float, ...]:
        return self.sigmas or (DEFAULT_SIGMA,) * self.count


COCO_PERSON = KeypointLayout(
    17,
    ("nose", *(f"{side}_{part}" for part in _LIMBS for side in ("left", "right"))),
    tuple((left, left + 1) for left in range(1, 17, 2)),
    (
        *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8)),
        *((7, 9), (8, 10), (1, 2), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
    ),
    (0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in "lr")),
)


def make_layout(
    count: int, names: Any = None, flip_pairs: Any = None, skeleton: Any = None, sigmas: Any = None
) -> KeypointLayout:
    """Check the arguments, and fill in those that follow from the names. Pairs may hold names or indices.

    Raises:
        ValueError: an argument is wrong. The message starts with the name of its setting.
    """
    if names is not None and not (_is_list(names, count) and len({x for x in names if isinstance(x, str)}) == count):
        raise ValueError(f"KEYPOINT_NAMES is {names!r}. Give {count} different names, one for each of NUM_KEYPOINTS.")
    if sigmas is not None and not (
        _is_list(sigmas, count) and all(isinstance(x, numbers.Real) and 0 < float(x) < math.inf for x in sigmas)
    ):
        raise ValueError(f"KEYPOINT_SIGMAS is {sigmas!r}. Give {count} numbers above 0, one for each keypoint.")
    names = None if names is None else tuple(map(str, names))
    flips = _numbered("KEYPOINT_FLIP_PAIRS", flip_pairs, count, names)
    bones = _numbered("KEYPOINT_SKELETON", skeleton, count, names)
    if flips and len({point for pair in flips for point in pair}) < 2 * len(flips):
        raise ValueError(f"KEYPOINT_FLIP_PAIRS is {flip_pairs!r}. Put each keypoint in one pair at most.")
    flips = pairs_by_side(names or ()) if flips is None else flips
    bones = COCO_PERSON.skeleton if bones is None and names == COCO_PERSON.names else bones
    sigmas = _sigmas_by_name(names or ()) if sigmas is None else tuple(map(float, sigmas))
    return KeypointLayout(count, names, flips, bones, sigmas)


def layout_of(config: Any, dataset: Any = None) -> KeypointLayout | None:
    """Return the config's layout, or None if it has no keypoints. Unset fields come from the dataset's layout."""
    if not config.NUM_KEYPOINTS:
        return None
    fields = {name: getattr(config, f"KEYPOINT_{name.upper()}") for name in _FIELDS}
    if (own := getattr(dataset, "keypoint_layout", None)) and own.count == config.NUM_KEYPOINTS:
        fields = {name: getattr(own, name) if value is None else value for name, value in fields.items()}
    try:
        return make_layout(config.NUM_KEYPOINTS, **fields)
    except ValueError as error:
        raise ValueError(f"Config.{error}") from None


def check_keypoint_order(of_data: Sequence[str] | None, of_model: Sequence[str] | None) -> None:
    """Raise if the data and the model have the same keypoint names in a different order.

    Different names pass, since they may be another spelling of the same points.
    """
    if of_data is not None and of_model is not None and set(of_data) == set(of_model) and [*of_data] != [*of_model]:
        raise ValueError(
            f"The data has its keypoints in the order {list(of_data)}, and KEYPOINT_NAMES is {list(of_model)}. "
            "Reorder them in load_keypoints."
        )


def _is_list(value: Any, length: int | None = None) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and length in (None, len(value))


def _numbered(setting: str, pairs: Any, count: int, names: Sequence[str] | None) -> Pairs | None:
    if pairs is None:
        return None
    numbers_by: dict[Any, int] = {index: index for index in range(count)}
    numbers_by |= {name: index for index, name in enumerate(names or ())}
    for pair in pairs if _is_list(pairs) else [pairs]:
        if not (_is_list(pair, 2) and all(not _is_list(x) and x in numbers_by for x in pair)):
            raise ValueError(f"{setting} holds {pair!r}. Give pairs of numbers from 0 to {count - 1}, or of names.")
    return tuple((numbers_by[a], numbers_by[b]) for a, b in pairs)


def pairs_by_side(names: Sequence[str]) -> Pairs | None:
    """Pair the names that differ only by "left" and "right", or by "l" and "r".

    Returns None if there are no pairs, or if a name with "left" or "right" has no partner.
    """
    folded, pairs = [name.casefold() for name in names], []
    for index, name in enumerate(folded):
        # The letter "l" counts at either end of a name, or between separators.
        for side in re.finditer(r"left|^l|l$|(?<![a-z])l(?![a-z])", name):
            partner = name[: side.start()] + ("right" if side[0] == "left" else "r") + name[side.end() :]
            if partner in folded:
                pairs.append((index, folded.index(partner)))
                break
    paired = [index for pair in pairs for index in pair]
    lonely = any(_SIDE_WORD.search(name) for index, name in enumerate(names) if index not in paired)
    return tuple(pairs) if pairs and not lonely and len(set(paired)) == len(paired) else None


def _sigmas_by_name(names: Sequence[str]) -> tuple[float, ...] | None:
    """Return COCO's sigmas if all 17 of its names are present, with DEFAULT_SIGMA for any others. Else return None."""
    known = dict(zip(COCO_PERSON.names or (), COCO_PERSON.oks_sigmas(), strict=True))
    spelt = [re.sub(r"\W", "_", name.casefold()) for name in names]
    return tuple(known.get(name, DEFAULT_SIGMA) for name in spelt) if set(known) <= set(spelt) else None
