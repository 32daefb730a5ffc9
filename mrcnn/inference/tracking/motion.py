"""Following boxes from frame to frame, with Stone Soup's Kalman filter and global nearest-neighbour assignment.

A state is (x, its speed, y, its speed, log width, log height), and time is counted in frames of a video of 30 frames a
second. Noise is in proportion to each object's size, so the same settings serve a cell of 10 pixels and a bus of
1,000.
"""

import datetime
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree
from stonesoup.dataassociator.neighbour import GNNWith2DAssignment
from stonesoup.models.measurement.linear import LinearGaussian
from stonesoup.models.transition.linear import CombinedLinearGaussianTransitionModel, ConstantVelocity, RandomWalk
from stonesoup.predictor.kalman import KalmanPredictor
from stonesoup.types.detection import Detection, MissedDetection
from stonesoup.types.hypothesis import SingleDistanceHypothesis
from stonesoup.types.multihypothesis import MultipleHypothesis
from stonesoup.types.state import GaussianState
from stonesoup.updater.kalman import KalmanUpdater

from mrcnn.structures.boxes import compute_overlaps
from mrcnn.structures.patches import Patches

Key = TypeVar("Key", bound=Hashable)
_MEASURED = [0, 2, 4, 5]
_CANDIDATES = 6
# Of the smaller mask. The boxes of neighbours overlap, but their masks hardly do.
_MOST_SHARED = 0.25
_START = datetime.datetime(2000, 1, 1)


@dataclass(frozen=True)
class MotionSettings:
    """The first five are standard deviations in shares of an object's size. benchmarks/tracking.py tunes them."""

    position: float = 0.225  # of a detected box's centre
    size: float = 0.27  # of its sides
    acceleration: float = 0.01  # in a frame
    growth: float = 0.03  # in a frame
    first_speed: float = 0.3  # of an object that has just appeared
    other_class: float = 2.0  # the cost of a detection whose class is not the track's
    missed: float = 20.0  # the cost of leaving a track without a detection; costs are -2 log likelihood ratios
    same_object: float = 0.144  # the IoU with a tracked box above which a detection may be its double


class _Assignment(GNNWith2DAssignment):
    """Its `hypothesiser` is a dict of the hypotheses, since each track has a filter of its own."""

    def generate_hypotheses(self, tracks: Sequence[Key], *_: object) -> dict[Key, MultipleHypothesis]:
        return {track: self.hypothesiser[track] for track in tracks}


class _Motion(CombinedLinearGaussianTransitionModel):
    """Remembers its matrices, which take longer to assemble than the rest of a prediction."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        matrix, covar = functools.lru_cache(64)(super().matrix), functools.lru_cache(64)(super().covar)
        self.matrix = lambda time_interval, **_: matrix(time_interval=time_interval)
        self.covar = lambda time_interval, **_: covar(time_interval=time_interval)


@functools.lru_cache(256)
def _filter(settings: MotionSettings, octaves: float) -> tuple[KalmanPredictor, KalmanUpdater]:
    """For objects of 2 ** `octaves` pixels."""
    moving = ConstantVelocity((settings.acceleration * 2**octaves) ** 2)
    growing = RandomWalk(settings.growth**2)
    noise = np.diag(np.repeat([settings.position * 2**octaves, settings.size], 2) ** 2)
    return (
        KalmanPredictor(_Motion([moving, moving, growing, growing])),
        KalmanUpdater(LinearGaussian(6, _MEASURED, noise)),
    )


def _measurements(boxes: np.ndarray) -> np.ndarray:
    """[..., (x, y, log width, log height)] from pixel boxes."""
    near, far = boxes[..., 1::-1].astype(float), boxes[..., :1:-1].astype(float)
    return np.concatenate([(near + far) / 2, np.log(np.maximum(far - near, 1))], -1)


def _share_pixels(masks: Patches, *rows: int) -> bool:
    boxes, pieces = masks.boxes[list(rows)], [masks.pieces[row] for row in rows]
    corner = boxes[:, :2].max(0)
    height, width = (boxes[:, 2:].min(0) - corner).clip(0)
    one, other = (x[top:, left:][:height, :width] for x, (top, left) in zip(pieces, corner - boxes[:, :2], strict=True))
    return bool(np.count_nonzero(one & other) >= _MOST_SHARED * min(map(np.count_nonzero, pieces)))


def _timestamp(step: float) -> datetime.datetime:
    return _START + datetime.timedelta(seconds=step)


class Follower(Generic[Key]):
    """The motion of each object that is being followed."""

    settings = MotionSettings()

    def __init__(self) -> None:
        self._states: dict[Key, GaussianState] = {}

    def followed(self) -> list[Key]:
        return list(self._states)

    def forget(self, key: Key) -> None:
        self._states.pop(key, None)

    def start(self, key: Key, step: float, box: np.ndarray) -> None:
        x, y, *sides = _measurements(box)
        place, speed = np.exp(np.mean(sides)) * np.array([self.settings.position, self.settings.first_speed])
        spread = np.array([place, speed, place, speed, self.settings.size, self.settings.size])
        self._states[key] = GaussianState([x, 0, y, 0, *sides], np.diag(spread**2), _timestamp(step))

    def newcomers(self, boxes: np.ndarray, owners: Sequence[Key | None], masks: Patches | None) -> list[int]:
        """The rows without an owner, less those that are a second detection of an object, as under another class."""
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
        """Return each box's object, or None, and move those objects on. Forget those that have left the frame.

        Each of `rounds` has objects with their class ids, and chooses among the boxes that earlier rounds left.
        """
        now, measured = _timestamp(step), _measurements(boxes)
        detections = [
            Detection(values, now, metadata={"row": row, "class_id": class_id})
            for row, (values, class_id) in enumerate(zip(measured, class_ids.tolist(), strict=True))
        ]
        owners: list[Key | None] = [None] * len(boxes)
        for classes in rounds:
            free = [row for row, owner in enumerate(owners) if owner is None]
            tree, open_to = KDTree(measured[free, :2]), [detections[row] for row in free]
            hypotheses = {key: self._hypotheses(key, class_id, now, tree, open_to) for key, class_id in classes.items()}
            for key, chosen in _assign(hypotheses, now).items():
                if chosen:
                    owners[chosen.measurement.metadata["row"]] = key
                    updated = self._filter_of(key)[1].update(chosen)
                    # A plain state, since an update refers to all those before it.
                    self._states[key] = GaussianState(updated.state_vector, updated.covar, now)
                else:
                    x, _, y = np.ravel(chosen.prediction.state_vector)[:3]
                    if not (0 <= x <= size[1] and 0 <= y <= size[0]):
                        self.forget(key)
        return owners

    def _filter_of(self, key: Key) -> tuple[KalmanPredictor, KalmanUpdater]:
        octaves = np.ravel(self._states[key].state_vector)[4:].mean() / np.log(2)
        return _filter(self.settings, round(4 * octaves) / 4)

    def _hypotheses(
        self, key: Key, class_id: int, now: datetime.datetime, tree: KDTree, detections: Sequence[Detection]
    ) -> MultipleHypothesis:
        predictor, updater = self._filter_of(key)
        predicted = predictor.predict(self._states[key], now)
        expected = updater.predict_measurement(predicted)
        mean, covariance = np.ravel(expected.state_vector), np.asarray(expected.covar)
        # Without this, an object that was lost long ago would fit anything.
        vagueness = np.log(np.linalg.det(covariance) / np.linalg.det(updater.measurement_model.covar()))
        found = [SingleDistanceHypothesis(predicted, MissedDetection(timestamp=now), self.settings.missed)]
        for index in tree.query(mean[:2], _CANDIDATES)[1]:
            if index < len(detections):
                error = np.ravel(detections[index].state_vector) - mean
                cost = error @ np.linalg.solve(covariance, error) + vagueness
                cost += self.settings.other_class * (detections[index].metadata["class_id"] != class_id)
                if cost < self.settings.missed:
                    found.append(SingleDistanceHypothesis(predicted, detections[index], cost, expected))
        return MultipleHypothesis(found)


def _assign(
    hypotheses: Mapping[Key, MultipleHypothesis], now: datetime.datetime
) -> dict[Key, SingleDistanceHypothesis]:
    """The best assignment of all, from those of small groups, since the solver's time is quadratic.

    Each object starts as a group of its own. Groups that choose the same detection are joined, and choose again.
    """
    rivals, assignment = DisjointSet(hypotheses), _Assignment(hypotheses)
    chosen, undecided = dict[Key, SingleDistanceHypothesis](), set(hypotheses)
    while undecided:
        groups, claimants = dict[Key, list[Key]](), dict[Detection, Key]()
        for key in hypotheses:
            if rivals[key] in undecided:
                groups.setdefault(rivals[key], []).append(key)
        for group in groups.values():
            wanted = dict.fromkeys(each.measurement for key in group for each in hypotheses[key] if each)
            chosen |= assignment.associate(group, wanted, now)
        claims = ((key, each.measurement) for key, each in chosen.items() if each)
        joined = [key for key, detection in claims if rivals.merge(key, claimants.setdefault(detection, key))]
        undecided = {rivals[key] for key in joined}
    return chosen
