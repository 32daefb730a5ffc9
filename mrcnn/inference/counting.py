"""What the models of `mrcnn.load` do beyond matterport's `detect`, so that their counts can be believed.

They pass the limits that the user did not set, return each object once, and let it touch a border that cuts it.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import tensorflow as tf

from mrcnn.config import Config
from mrcnn.network.crowds import ANCHORS, PROPOSALS, SLOTS, Outputs, Room, predict_crowded, predict_within_limits
from mrcnn.network.ops.detections import repeats
from mrcnn.network.ops.tensors import per_image
from mrcnn.network.rcnn import RCNN

LIMITS = (SLOTS, PROPOSALS, ANCHORS)
REPEATS = "is a repeat"
# Detectron's rules for AP keep every class of an ROI from this score.
_AP_MIN_SCORE = 0.05
# Under them unsure detections fill the slots as a matter of course, so room is made only from this score.
_AP_ROOM_SCORE = 0.25


class Rules(NamedTuple):
    """A Counting, as it applies to one config.

    Attributes:
        room: which limits are passed, and for which detections.
        tidy: whether repeats under another class are dropped, and objects are carried to the border.
    """

    room: Room
    tidy: bool

    def predict(self, network: RCNN, *inputs: tf.Tensor, crowded: bool) -> Outputs:
        """`predict_crowded` or `predict_within_limits`, and bool REPEATS [batch, slots] where any are dropped."""
        outputs = (predict_crowded if crowded else predict_within_limits)(network, self.room, *inputs)
        if self.tidy and network.config.NUM_CLASSES > 2:
            given = [outputs[name] for name in ("detections", "masks") if name in outputs]
            outputs[REPEATS] = per_image(repeats, given, tf.bool)
        return outputs


@dataclasses.dataclass(frozen=True)
class Counting:
    """The value of `MaskRCNN.counting` in a model from `mrcnn.load`.

    Attributes:
        chosen: the limits that the user did not set, with their values. One holds if it has another value by now.
        trained_side: the longest side of the training images in pixels, if it is known.
        for_ap: whether the detections are scored, and so stay as the network gives them.
        always_tidy: makes them those that a user gets all the same, for choosing the score from which to detect.
    """

    chosen: Mapping[str, int]
    trained_side: int | None = None
    for_ap: bool = False
    always_tidy: bool = False

    @classmethod
    def of(cls, config: Config, given: Collection[str], trained_side: int | None = None) -> "Counting":
        """`given` has the names of the settings that the user set."""
        return cls({name: getattr(config, name) for name in LIMITS if name not in given}, trained_side)

    def for_scoring(self, given: Collection[str]) -> "Counting":
        """For a copy of the model that is scored, with the settings named in `given` set by the user."""
        return Counting({name: x for name, x in self.chosen.items() if name not in given}, self.trained_side, True)

    def rules(self, config: Config) -> Rules:
        free = frozenset(name for name, value in self.chosen.items() if getattr(config, name) == value)
        score = config.DETECTION_MIN_CONFIDENCE or 0
        for_ap = self.for_ap or (config.DETECTION_CLASSES == "every" and score <= _AP_MIN_SCORE)
        return Rules(Room(free, max(score, _AP_ROOM_SCORE) if for_ap else score), tidy=self.always_tidy or not for_ap)


def held_limits(config: Config, counting: Counting | None) -> dict[str, int]:
    """The limits for which a model reports an image as capped."""
    free = counting.rules(config).room.free if counting else (ANCHORS, PROPOSALS)
    # If all are free, only a network that has not learned yet is capped, by its slots.
    return {name: getattr(config, name) for name in [x for x in LIMITS if x not in free] or [SLOTS]}
