"""Matching detected boxes to tracks, with a Kalman filter for each track and a global nearest-neighbour assignment.

A state is (x, y, log width, log height, x speed, y speed), and its first four values are measured. Time is counted in
frames of a video of 30 frames a second. Noise is proportional to each object's size, so the same settings serve a cell
of 10 pixels and a bus of 1,000.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import lap
import numpy as np

from mrcnn.structures.boxes import compute_overlaps
from mrcnn.structures.neighbours import nearest
from mrcnn.structures.patches import Patches

Key = TypeVar("Key", bound=Hashable)
_POSITION, _SIZE, _SPEED = [0, 1], [2, 3], [4, 5]
# A track is compared with this many of the nearest detections.
_CANDIDATES = 6
# Two masks show one object if they share this much of the smaller mask. Neighbours' boxes overlap, but not their masks.
_DUPLICATE_MASK_SHARE = 0.25


@dataclass(frozen=True)
class MotionSettings:
    """The first five are standard deviations, as shares of an object's size. benchmarks/tracking.py tunes them all.

    Attributes:
        position, size: the error of a detected box's centre, and of its sides.
        acceleration, growth: the change of an object's speed, and of its sides, in one frame.
        first_speed: the speed of an object that has just appeared.
        other_class: the cost of matching a detection of another class. Costs are -2 log(likelihood ratio).
        missed: the cost of leaving a track without a detection.
        same_object: the IoU with a tracked box above which a detection may be a duplicate of that box.
    """

    position: float = 0.225
    size: float = 0.27
    acceleration: float = 0.01
    growth: float = 0.03
    first_speed: float = 0.3
    other_class: float = 2.0
    missed: float = 20.0
    same_object: float = 0.144


class _State(NamedTuple):
    """A track's mean [6] and covariance [6, 6] after its last detection, which was at the time `step`."""

    mean: np.ndarray
    covariance: np.ndarray
    step: float


class MotionModel(Generic[Key]):
    """The motion of every live track. A track's centre moves at a nearly constant speed, and its size drifts."""

    settings = MotionSettings()

    def __init__(self) -> None:
        self._states: dict[Key, _State] = {}

    def live_tracks(self) -> list[Key]:
        return list(self._states)

    def forget(self, key: Key) -> None:
        self._states.pop(key, None)

    def start(self, key: Key, step: float, box: np.ndarray) -> None:
        measured, settings = _measurements(box), self.settings
        side = np.exp(measured[_SIZE].mean())
        deviations = np.repeat([side * settings.position, settings.size, side * settings.first_speed], 2)
        self._states[key] = _State(np.append(measured, [0, 0]), np.diag(deviations**2), step)

    def new_objects(self, boxes: np.ndarray, owners: Sequence[Key | None], masks: Patches | None) -> list[int]:
        """Return the rows that have no track, except second detections of one object, as under another class."""
        taken, new = np.array([owner is not None for owner in owners], bool), []
        for row in np.flatnonzero(~taken).tolist():
            near = taken & (compute_overlaps(boxes[row : row + 1], boxes)[0] > self.settings.same_object)
            if not any(masks is None or _share_pixels(masks, row, other) for other in np.flatnonzero(near).tolist()):
                taken[row] = True
                new.append(row)
        return new

    def match(
        self,
        rounds: Sequence[Mapping[Key, int]],
        step: float,
        size: Sequence[int],
        boxes: np.ndarray,
        class_ids: np.ndarray,
    ) -> list[Key | None]:
        """Return each box's track, or None, and update those tracks. A track that has left the frame is forgotten.

        Each of `rounds` maps tracks to their class ids. Its tracks choose among the boxes that earlier rounds left.
        `size` is the frame's (height, width).
        """
        measured = _measurements(boxes)
        owners: list[Key | None] = [None] * len(boxes)
        for classes in filter(None, rounds):
            free = np.flatnonzero([owner is None for owner in owners])
            mean, covariance, noise = self._predict([self._states[key] for key in classes], step)
            candidates, costs = self._costs(mean, covariance, noise, measured[free])
            other_class = class_ids[free][candidates] != np.array(list(classes.values()))[:, None]
            chosen = _assign(candidates, costs + self.settings.other_class * other_class, self.settings.missed)
            gain = covariance[:, :, :4] @ np.linalg.inv(covariance[:, :4, :4] + noise)
            updated_covariance = covariance - gain @ covariance[:, :4]
            for index, key in enumerate(classes):
                if chosen[index] >= 0:
                    owners[row := free[chosen[index]]] = key
                    updated = mean[index] + gain[index] @ (measured[row] - mean[index, :4])
                    self._states[key] = _State(updated, updated_covariance[index].copy(), step)
                elif not (0 <= mean[index, 0] <= size[1] and 0 <= mean[index, 1] <= size[0]):
                    self.forget(key)
        return owners

    def _predict(self, states: Sequence[_State], step: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tracks' means [T, 6] and covariances [T, 6, 6] at `step`, and a detection's noise [T, 4, 4]."""
        mean, covariance, last_step = map(np.array, zip(*states, strict=True))
        settings, elapsed = self.settings, (step - last_step)[:, None]
        # The settings were tuned with sizes that are rounded to a quarter of an octave.
        side = 2 ** (np.round(4 * mean[:, _SIZE].mean(1, keepdims=True) / np.log(2)) / 4)
        transition = np.tile(np.eye(6), (len(states), 1, 1))
        transition[:, _POSITION, _SPEED] = elapsed

        drift, power, duration = np.zeros_like(covariance), (settings.acceleration * side) ** 2, abs(elapsed)
        drift[:, _POSITION, _POSITION] = power * duration**3 / 3
        drift[:, _POSITION, _SPEED] = drift[:, _SPEED, _POSITION] = power * duration**2 / 2
        drift[:, _SPEED, _SPEED] = power * duration
        drift[:, _SIZE, _SIZE] = settings.growth**2 * duration

        noise = np.zeros((len(states), 4, 4))
        noise[:, _POSITION, _POSITION], noise[:, _SIZE, _SIZE] = (settings.position * side) ** 2, settings.size**2
        mean = np.einsum("tij,tj->ti", transition, mean)
        return mean, transition @ covariance @ transition.swapaxes(1, 2) + drift, noise

    @staticmethod
    def _costs(
        mean: np.ndarray, covariance: np.ndarray, noise: np.ndarray, measured: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows [T, K] of the detections nearest to each track, and the costs [T, K] of matching them."""
        candidates = nearest(measured[:, _POSITION], mean[:, _POSITION], _CANDIDATES)[1]
        errors, spread = measured[candidates] - mean[:, None, :4], covariance[:, :4, :4] + noise
        distances = (errors @ np.linalg.inv(spread) * errors).sum(-1)
        # Without this term, a track that was lost long ago would fit any detection.
        uncertainty = np.log(np.linalg.det(spread) / np.linalg.det(noise))
        return candidates, distances + uncertainty[:, None]


def _assign(candidates: np.ndarray, costs: np.ndarray, missed: float) -> np.ndarray:
    """Give each track one of its `candidates` [T, K], or -1 at the cost `missed`, so that the total cost is least."""
    count, detections = len(candidates), candidates.max(initial=0) + 1
    tracks, places = np.nonzero(costs < missed)
    found, every_track, every_detection = candidates[tracks, places], np.arange(count), np.arange(detections)
    # The solver needs a square table. Each track gets a column that stands for no detection, and each detection a row
    # that stands for no track. Where a track takes a detection, their two stand-ins take each other.
    rows = np.concatenate([tracks, every_track, count + every_detection, count + found])
    columns = np.concatenate([found, detections + every_track, every_detection, detections + tracks])
    weights = np.concatenate([costs[tracks, places], np.full(count, missed), np.zeros(detections + len(found))])
    order, side = np.lexsort((columns, rows)), count + detections
    starts = np.searchsorted(rows[order], np.arange(side + 1))
    # It refuses a negative weight, which rounding could give.
    chosen = lap.lapmod(side, weights[order] + 1, starts, columns[order], return_cost=False)[0][:count]
    return np.where(chosen < detections, chosen, -1)


def _measurements(boxes: np.ndarray) -> np.ndarray:
    """Convert pixel boxes [..., (y1, x1, y2, x2)] to [..., (centre x, centre y, log width, log height)]."""
    near, far = boxes[..., 1::-1].astype(float), boxes[..., :1:-1].astype(float)
    return np.concatenate([(near + far) / 2, np.log(np.maximum(far - near, 1))], -1)


def _share_pixels(masks: Patches, *rows: int) -> bool:
    boxes, pieces = masks.boxes[list(rows)], [masks.pieces[row] for row in rows]
    corner = boxes[:, :2].max(0)
    height, width = (boxes[:, 2:].min(0) - corner).clip(0)
    one, other = (x[top:, left:][:height, :width] for x, (top, left) in zip(pieces, corner - boxes[:, :2], strict=True))
    return bool(np.count_nonzero(one & other) >= _DUPLICATE_MASK_SHARE * min(map(np.count_nonzero, pieces)))
