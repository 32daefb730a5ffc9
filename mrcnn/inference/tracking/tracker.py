"""Lasting ids for the objects of a video or a time series, and the count of each object once."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mrcnn.inference.tracking.motion import MotionModel
from mrcnn.structures.patches import Patches

# By default an object may go undetected for this many seconds, and for at least this many frames.
_GAP_SECONDS, _SHORTEST_GAP = 1.0, 3
# The motion model was tuned at this frame rate, at which this many frames confirm an object.
_USUAL_RATE, MIN_FRAMES = 30.0, 5
_FEWEST_FRAMES = 2
# The defaults stop growing at this frame rate, since the frames that confirm an object are held in memory.
_HIGHEST_RATE = 240.0
# Where frames are dropped, the rate is measured over this many of the latest frames.
_RATE_FRAMES = 30
Item = TypeVar("Item")


class Moment(NamedTuple):
    """A frame's number from 0, and its time in seconds, if that is known."""

    frame: int
    time: float | None = None


@dataclass(eq=False)
class Track:
    """One object, through the frames.

    Attributes:
        first_box: the box (y1, x1, y2, x2) of its first detection.
        first_place, last_place: the frame numbers of `first` and `last`, not counting dropped frames.
        id: objects are numbered from 1 as they are confirmed. An unconfirmed object has 0.
        frames: how many frames it was detected in.
        scores: the sum of its detections' scores, by their class id.
    """

    first: Moment
    last: Moment
    first_box: np.ndarray
    first_place: int
    last_place: int
    id: int = 0
    frames: int = 0
    scores: Counter[int] = field(default_factory=Counter)

    @property
    def class_id(self) -> int:
        """The class whose detections have the highest total score."""
        return self.scores.most_common(1)[0][0]

    @property
    def mean_score(self) -> float:
        return sum(self.scores.values()) / self.frames


def _relative_rate(rate: float | None) -> float:
    """Return rate / 30, the number of frames that last as long as one frame at the usual rate."""
    return min(rate or _USUAL_RATE, _HIGHEST_RATE) / _USUAL_RATE


class _Pace:
    """The rate and the motion model's clock, for a source whose frames are searched only as time allows."""

    def __init__(self) -> None:
        self._intervals = deque[float](maxlen=_RATE_FRAMES)
        self._time: float | None = None
        self._step = 0.0

    def advance(self, time: float) -> tuple[float | None, float]:
        """Return the searched frames a second, or None if there are fewer than 1, and the step at `time`."""
        earlier, self._time = self._time, time
        if earlier is None or time <= earlier:
            return None, self._step
        self._intervals.append(time - earlier)
        # The longest interval is left out, because the network's first run takes far longer than the others.
        usual = sorted(self._intervals)[:-1] or self._intervals
        measured = len(usual) / sum(usual)
        rate = measured if measured >= 1 else None
        self._step += (time - earlier) * measured / math.sqrt(_relative_rate(rate))
        return rate, self._step


class Tracker(Generic[Item]):
    """Takes each frame's detections in order, and hands the frames back with an id for each detection.

    An object is confirmed once it has been detected in `min_frames` frames in a row. Frames are held back for that
    long, so that the object has its id in all of them. Detections that are never confirmed have the id 0.

    The defaults are times, so that a scene gets the same count at any frame rate. In a series without times, or
    with over a second between frames, `gap` defaults to 30 frames and `min_frames` to 5.

    Args:
        gap: for how many frames an object may go undetected and keep its id. By default it is one second, and at
            least three frames.
        min_frames: how many frames confirm an object. The default is a sixth of a second, from 2 to 40 frames, or
            all of a shorter series. By default five frames also confirm an object that has moved by its own size.
        rate: the mean number of frames a second. If it is given, motion goes by the frames' times, not their numbers.
        drops_frames: whether gaps in the frames' numbers are frames that nobody searched. No object counts as missed
            in those frames, and the defaults follow the rate of the frames that were searched.
        on_end: takes each confirmed object once it is gone. The object then leaves `tracks`, so memory stays flat.

    Attributes:
        tracks: the confirmed objects so far.
    """

    def __init__(
        self,
        gap: int | None = None,
        min_frames: int | None = None,
        rate: float | None = None,
        *,
        drops_frames: bool = False,
        on_end: Callable[[Track], None] | None = None,
    ) -> None:
        self.tracks: list[Track] = []
        self._motion, self._gap, self._min_frames, self._rate = MotionModel[Track](), gap, min_frames, rate
        self._held: deque[tuple[Item, list[Track | None]]] = deque()
        self._first: tuple[Moment, np.ndarray] | None = None  # This is the first frame and its (height, width).
        self._pace, self._on_end = _Pace() if drops_frames else None, on_end
        self._frames_seen = self._last_id = 0

    def add(
        self,
        item: Item,
        moment: Moment,
        size: Sequence[int],
        boxes: np.ndarray,
        class_ids: np.ndarray,
        scores: np.ndarray,
        masks: Patches | None = None,
    ) -> Iterator[tuple[Item, np.ndarray]]:
        """Add a frame, and return (item, ids int [N]) for each frame whose ids are now final.

        `boxes` are [N, (y1, x1, y2, x2)] in pixels, the most confident first, in a frame of `size` (height, width).
        `masks` tell close neighbours from two detections of one object.
        """
        motion, self._frames_seen = self._motion, self._frames_seen + 1
        first, first_size = self._first = self._first or (moment, np.array(size[:2]))
        # A video may change its size, so motion is followed in the pixels of its first frame.
        boxes = boxes * np.tile(first_size / size[:2], 2)
        rate, step = self._pace.advance(moment.time or 0) if self._pace else self._rate_and_step(first, moment)
        place = self._frames_seen if self._pace else moment.frame
        for track in motion.live_tracks():
            if self._is_lost(track, place - track.last_place - 1, moment, rate):
                motion.forget(track)
        confirmed = {track: track.class_id for track in motion.live_tracks() if track.id}
        tentative = {track: track.class_id for track in motion.live_tracks() if not track.id}
        owners = motion.match([confirmed, tentative], step, first_size.tolist(), boxes, class_ids)
        for row in motion.new_objects(boxes, owners, masks):
            owners[row] = track = Track(moment, moment, boxes[row], place, place)
            motion.start(track, step, boxes[row])

        needed = self._min_frames or max(math.ceil(round(MIN_FRAMES * _relative_rate(rate), 1)), _FEWEST_FRAMES)
        for owner, box, class_id, score in zip(owners, boxes, class_ids.tolist(), scores.tolist(), strict=True):
            if owner:
                owner.last, owner.last_place, owner.frames = moment, place, owner.frames + 1
                owner.scores[class_id] += score
                if not owner.id and self._is_confirmed(owner, box, needed):
                    self._confirm(owner)
        self._held.append((item, owners))
        self._hand_over_ended()
        return self._release(needed - 1)

    def finish(self) -> Iterator[tuple[Item, np.ndarray]]:
        """Return (item, ids) for each frame that is still held back."""
        for track in () if self._min_frames else self._motion.live_tracks():
            if not track.id and track.frames == self._frames_seen:  # The series is too short to confirm anything.
                self._confirm(track)
        return self._release(0)

    def _hand_over_ended(self) -> None:
        if self._on_end:
            live = set(self._motion.live_tracks())
            for track in self.tracks:
                if track not in live:
                    self._on_end(track)
            self.tracks = [track for track in self.tracks if track in live]

    def _rate_and_step(self, first: Moment, now: Moment) -> tuple[float | None, float]:
        """Return `_video_rate`, and the time on the motion model's clock."""
        rate = self._video_rate(first, now)
        step = now.frame if now.time is None or not self._rate else now.time * self._rate
        # High frame rates are used for quicker objects, so the motion between frames shrinks only by sqrt(rate / 30).
        return rate, step / math.sqrt(_relative_rate(self._rate and rate))

    def _video_rate(self, first: Moment, now: Moment) -> float | None:
        """Return the frames a second, or None for a time lapse or a series without times."""
        if first.time is None or now.time is None:
            return None
        rate = self._rate or ((now.frame - first.frame) / (now.time - first.time) if now.time > first.time else 0)
        return rate if round(rate, 2) >= 1 else None

    def _is_lost(self, track: Track, missed: int, now: Moment, rate: float | None) -> bool:
        if not track.id:
            # An unconfirmed track survives only a miss that is shorter than 1/30 s.
            return missed > (0 if self._min_frames else max(round(_relative_rate(rate)) - 1, 0))
        if self._gap is not None:
            return missed > self._gap
        if rate is None or now.time is None or track.last.time is None:
            return missed > _GAP_SECONDS * _USUAL_RATE
        # The half frame allows for timestamps that are rounded.
        return missed > _SHORTEST_GAP and now.time - track.last.time > _GAP_SECONDS + 1.5 / rate

    def _is_confirmed(self, track: Track, box: np.ndarray, needed: int) -> bool:
        if self._min_frames:
            return track.frames >= needed
        if track.last_place - track.first_place + 1 >= needed and track.frames >= min(needed, MIN_FRAMES):
            return True
        # High frame rates are used for objects that pass quickly, and a false detection does not move.
        shift = (box - track.first_box).reshape(2, 2).mean(0)
        return track.frames >= MIN_FRAMES and bool((abs(shift) >= box[2:] - box[:2]).any())

    def _confirm(self, track: Track) -> None:
        self.tracks.append(track)
        track.id = self._last_id = self._last_id + 1

    def _release(self, keep: int) -> Iterator[tuple[Item, np.ndarray]]:
        while len(self._held) > keep:
            item, owners = self._held.popleft()
            yield item, np.array([owner.id if owner else 0 for owner in owners], int)
