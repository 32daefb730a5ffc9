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
AP_ROOM_SCORE = 0.25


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
        imitated_score: the threshold of the user's detection that a scored model imitates. The model then makes room
            and tidies as that detection does, although it also returns less sure detections.
    """

    unset: Mapping[str, int]
    trained_side: int | None = None
    for_ap: bool = False
    imitated_score: float | None = None

    @classmethod
    def of(cls, config: Config, given: Collection[str], trained_side: int | None = None) -> "Counting":
        """`given` has the names of the settings that the user set."""
        return cls({name: getattr(config, name) for name in LIMITS if name not in given}, trained_side)

    def for_scoring(self, given: Collection[str]) -> "Counting":
        """Return the Counting of a copy that is scored. `given` names the settings that the user set for that copy."""
        unset = {name: value for name, value in self.unset.items() if name not in given}
        return Counting(unset, self.trained_side, for_ap=True)

    def rules(self, config: Config) -> Rules:
        free = frozenset(name for name, value in self.unset.items() if getattr(config, name) == value)
        score, for_ap = config.DETECTION_MIN_CONFIDENCE or 0, self.for_ap
        if self.imitated_score is not None:
            score, for_ap = self.imitated_score, False
        for_ap = for_ap or (config.DETECTION_CLASSES == "every" and score <= _AP_MIN_SCORE)
        return Rules(free, max(score, AP_ROOM_SCORE) if for_ap else score, tidy=not for_ap)
