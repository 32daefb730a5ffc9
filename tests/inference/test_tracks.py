import numpy as np
import pytest

from mrcnn.inference.tracking.tracker import Moment, Tracker
from mrcnn.structures.patches import Patches


def follow(centres, side=20, size=(400, 400), times=None, classes=None, **options):
    """`centres` has the (x, y) of each frame's boxes. Returns each frame's ids, and the tracks."""
    tracker, settled = Tracker(**options), []
    for frame, places in enumerate(centres):
        boxes = np.tile(np.reshape(places, (-1, 2))[:, ::-1], 2) + np.array([-1, -1, 1, 1]) * side / 2
        class_ids = np.array(classes[frame] if classes else [1] * len(boxes), int)
        moment = Moment(frame, times and times[frame])
        settled += tracker.add(frame, moment, size, boxes.round().astype(int), class_ids, np.full(len(boxes), 0.9))
    settled += tracker.finish()
    assert [frame for frame, _ in settled] == list(range(len(centres)))
    return [ids.tolist() for _, ids in settled], tracker.tracks


@pytest.mark.parametrize("scale", [0.5, 1, 40])
def test_two_that_meet_head_on_keep_their_ids_at_any_size(scale):
    centres = [np.array([(50 + 4 * n, 100), (210 - 4 * n, 102)]) * scale for n in range(40)]
    centres[18:23] = [each[:1] for each in centres[18:23]]
    ids, _ = follow(centres, 20 * scale, (400 * scale,) * 2)
    assert ids == [[1, 2]] * 18 + [[1]] * 5 + [[1, 2]] * 17


@pytest.mark.parametrize(("gap", "last_id"), [(8, 1), (7, 2)])
def test_an_id_lasts_for_the_gap_and_no_longer(gap, last_id):
    assert follow([[(50, 50)]] * 6 + [[]] * 8 + [[(50, 50)]] * 6, gap=gap)[0][-1] == [last_id]


def filmed(rate, seconds, place, with_rate=True, **options):
    """The tracks of one object that is at `place(time)`, give or take a pixel, or hidden where that is None."""
    times, rng = (np.arange(round(seconds * rate)) / rate).tolist(), np.random.default_rng(0)
    centres = [[] if (at := place(time)) is None else [at + rng.uniform(-1, 1, 2)] for time in times]
    return follow(centres, times=times, rate=rate if with_rate else None, **options)[1]


@pytest.mark.parametrize("rate", [5, 25, 120, 240])
@pytest.mark.parametrize(("hidden", "count"), [(0.9, 1), (1.5, 2)])
def test_the_default_gap_is_a_second_at_any_rate(rate, hidden, count):
    assert len(filmed(rate, 3.2, lambda t: None if 1 <= t < 1 + hidden else (50 + 30 * t, 90))) == count


def test_a_gap_that_is_given_is_in_frames_and_a_stacks_times_count_too():
    def place(time):
        return None if 0.5 <= time < 0.9 else (50, 50)

    assert [len(filmed(100, 1.2, place, gap=30)), len(filmed(100, 1.2, place, with_rate=False))] == [2, 1]


@pytest.mark.parametrize(("interval", "missed", "count"), [(1, 3, 1), (1, 6, 2), (600, 30, 1), (600, 31, 2)])
def test_slow_series_may_miss_some_frames(interval, missed, count):
    centres = [[(50, 50)]] * 6 + [[]] * missed + [[(50, 50)]] * 6
    assert len(follow(centres, times=[interval * n for n in range(len(centres))])[1]) == count


def test_what_counts_as_a_flicker_goes_by_time_and_by_travel():
    assert not filmed(120, 0.5, lambda t: (50, 50) if t < 0.08 else None)
    assert len(filmed(120, 0.5, lambda t: (20 + 1200 * t, 50) if t < 0.08 else None)) == 1
    assert len(filmed(120, 1, lambda t: (50, 50) if round(t * 120) % 9 else None)) == 1
    assert len(filmed(2, 5, lambda t: (50 + 30 * t, 50) if 1 <= t < 2.5 else None)) == 1


def test_a_quick_object_bounces_at_a_high_rate_and_a_slow_one_turns_at_a_low_rate():
    assert len(filmed(120, 1, lambda t: (50 + 300 * abs(t - 0.5), 50))) == 1
    assert len(filmed(2, 12, lambda t: (200 + 50 * np.cos(t / 2), 200 + 50 * np.sin(t / 2)))) == 1


def test_a_series_that_is_too_short_to_confirm_counts_what_is_in_all_of_it():
    assert follow([[(50, 50), (200, 200)], [(50, 50)], [(50, 50)]])[0] == [[1, 0], [1], [1]]


def test_an_object_keeps_its_id_when_the_video_changes_its_size():
    tracker = Tracker()
    for frame, scale in enumerate([1] * 6 + [3] * 6):
        box = np.array([[60, 60, 80, 80]]) * scale
        list(tracker.add(None, Moment(frame), (100 * scale,) * 2, box, np.ones(1, int), np.ones(1)))
    assert [track.frames for track in tracker.tracks] == [12]


def test_a_flicker_and_a_second_detection_of_an_object_are_not_counted():
    centres = [[(50, 50), (51, 50), *[(200, 200)] * (n % 5 > 0)] for n in range(20)]
    ids, tracks = follow(centres, classes=[[1, 2, 1][: len(each)] for each in centres])
    assert ({tuple(each) for each in ids}, len(tracks)) == ({(1, 0), (1, 0, 0)}, 1)


def test_rods_side_by_side_are_two_and_a_second_mask_on_one_is_not_a_third():
    rods = [np.eye(40, k=k, dtype=bool) for k in (0, 3, 0)]
    masks, tracker = Patches.from_dense(np.dstack(rods)), Tracker(min_frames=1)
    ((_, ids),) = tracker.add(None, Moment(0), (40, 40), masks.boxes, np.array([1, 1, 2]), np.ones(3), masks)
    assert ids.tolist() == [1, 2, 0]


def test_a_track_has_the_class_that_it_mostly_had():
    _, (track,) = follow([[(50, 50)]] * 9, classes=[[2], [2], [1], [1], [1], [1], [2], [1], [2]])
    assert (track.class_id, track.frames, track.first.frame, track.last.frame) == (1, 9, 0, 8)


def test_one_that_enters_where_another_left_is_new():
    leaving, entering = [[(x, 50)] for x in range(50, 0, -5)], [[(x, 50)] for x in range(5, 55, 5)]
    assert follow([*leaving, [], [], [], *entering])[0][-1] == [2]


def test_motion_follows_the_frames_times():
    steps = [*range(10), *range(25, 35)]
    ids, _ = follow([[(20 + 6 * n, 50)] for n in steps], times=[n / 30 for n in steps], rate=30)
    assert ids == [[1]] * 20


def test_touching_objects_keep_their_ids_when_all_move_towards_their_neighbours_places():
    # All but the first are nearer to their neighbour's box than to their own.
    row = np.array([(30 + 11 * n, 50) for n in range(6)])
    tracker = Tracker(min_frames=1)
    boxes = [np.tile(x[:, ::-1], 2) + np.array([-10, -10, 10, 10]) for x in (row, row + np.array([7, 0]))]
    masks = Patches.from_boxes((100, 200), np.tile(row[:, ::-1], 2) + np.array([0, 0, 1, 1]))
    for frame, each in enumerate(boxes):
        ((_, ids),) = tracker.add(frame, Moment(frame), (100, 200), each, np.ones(6, int), np.ones(6), masks)
        assert ids.tolist() == [1, 2, 3, 4, 5, 6]
