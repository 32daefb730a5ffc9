"""What the models of `mrcnn.load` do beyond matterport's `detect`, so that their counts can be believed.

They exceed the limits that the user did not set, return each object once, and extend it to a border that cuts it.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mrcnn.config import Config

LIMITS = ("DETECTION_MAX_INSTANCES", "POST_NMS_ROIS_INFERENCE", "PRE_NMS_LIMIT")
# Detectron's rules for AP keep every class of an ROI from this score.
_AP_MIN_SCORE = 0.05
# Under those rules unsure detections always fill the slots, so a limit is exceeded only from this score.
_AP_ROOM_SCORE = 0.25


class Rules(NamedTuple):
    """What a Counting asks of a network with a given config.

    Attributes:
        free: the names of the LIMITS that a crowded image may exceed.
        min_score: the lowest score of a detection for which a limit is exceeded.
        tidy: whether an object's repeats under other classes are dropped, and cut objects are extended to the border.
    """

    free: frozenset[str]
    min_score: float
    tidy: bool


@dataclasses.dataclass(frozen=True)
class Counting:
    """How a model counts. A model without a Counting gives matterport's results.

    Attributes:
        unset: the limits that the user did not set, with their values. A limit whose value has changed since holds.
        trained_side: the longest side of the training images in pixels, if it is known.
        for_ap: whether the detections are going to be scored, and so stay as the network gives them.
        always_tidy: tidy the scored detections all the same, as choosing a score threshold for users needs.
    """

    unset: Mapping[str, int]
    trained_side: int | None = None
    for_ap: bool = False
    always_tidy: bool = False

    @classmethod
    def of(cls, config: Config, given: Collection[str], trained_side: int | None = None) -> "Counting":
        """`given` has the names of the settings that the user set."""
        return cls({name: getattr(config, name) for name in LIMITS if name not in given}, trained_side)

    def for_scoring(self, given: Collection[str], tidy: bool = False) -> "Counting":
        """Return the Counting of a copy that is scored. `given` names the settings that the user set for that copy."""
        unset = {name: value for name, value in self.unset.items() if name not in given}
        return Counting(unset, self.trained_side, for_ap=True, always_tidy=tidy)

    def rules(self, config: Config) -> Rules:
        free = frozenset(name for name, value in self.unset.items() if getattr(config, name) == value)
        score = config.DETECTION_MIN_CONFIDENCE or 0
        for_ap = self.for_ap or (config.DETECTION_CLASSES == "every" and score <= _AP_MIN_SCORE)
        return Rules(free, max(score, _AP_ROOM_SCORE) if for_ap else score, tidy=self.always_tidy or not for_ap)
