import numpy as np
import pytest

from mrcnn.structures.matching import compute_ap, compute_ap_range, compute_matches, compute_recall


def strips(spans, class_ids, scores=None, width=100):
    """Instances one pixel high, each from a start column to a stop column."""
    masks = np.zeros((1, width, len(spans)), bool)
    for index, (start, stop) in enumerate(spans):
        masks[0, start:stop, index] = True
    boxes = np.array([[0, start, stop > start, stop] for start, stop in spans]).reshape(-1, 4)
    return (boxes, class_ids, masks) if scores is None else (boxes, class_ids, scores, masks)


TRUTH = strips([(0, 10), (20, 30), (40, 50)], [1, 1, 2])
# By falling score: a hit of IoU 1, its duplicate, the wrong class, a hit of IoU 0.625.
FOUND = strips([(20, 36), (0, 10), (40, 50), (0, 9)], [1, 1, 1, 1], [0.6, 0.9, 0.7, 0.8])


def test_matches_by_hand():
    gt_match, pred_match, overlaps = compute_matches(*TRUTH, *FOUND)
    assert (gt_match.tolist(), pred_match.tolist()) == ([0, 3, -1], [0, -1, -1, 1])
    np.testing.assert_allclose(overlaps, [[1, 0, 0], [0.9, 0, 0], [0, 0, 1], [0, 0.625, 0]])


@pytest.mark.parametrize("name", ["iou_threshold", "score_threshold"])
def test_both_thresholds_are_inclusive_limits_on_iou(name):
    assert compute_matches(*TRUTH, *FOUND, **{name: 0.625})[0].tolist() == [0, 3, -1]
    assert compute_matches(*TRUTH, *FOUND, **{name: 0.63})[0].tolist() == [0, -1, -1]


def test_a_prediction_falls_back_to_the_best_free_object():
    truth, found = strips([(0, 8), (0, 10), (0, 9)], [1] * 3), strips([(0, 10)] * 2, [1, 1], [0.9, 0.8])
    assert compute_matches(*truth, *found)[1].tolist() == [1, 2]


def test_ap_by_hand():
    ap, precisions, recalls, _ = compute_ap(*TRUTH, *FOUND)
    assert ap == pytest.approx(1 / 3 + 0.5 / 3)
    assert precisions.tolist() == [1, 1, 0.5, 0.5, 0.5, 0]
    np.testing.assert_allclose(recalls, [0, 1 / 3, 1 / 3, 1 / 3, 2 / 3, 1])


def test_ap_range_by_hand(capsys):
    assert compute_ap_range(*TRUTH, *FOUND, verbose=0) == pytest.approx((3 / 2 + 7 / 3) / 10)
    assert capsys.readouterr().out == ""
    compute_ap_range(*TRUTH, *FOUND, iou_thresholds=np.array([0.5, 0.75]))
    assert capsys.readouterr().out == "AP @0.50:\t 0.500\nAP @0.75:\t 0.333\nAP @0.50-0.75:\t 0.417\n"


def test_padding_anywhere_does_not_shift_the_other_instances():
    truth = strips([(0, 0), (0, 10), (20, 30), (0, 0)], [0, 1, 2, 0])
    found = strips([(20, 30), (0, 0), (0, 10)], [2, 0, 1], [0.5, 0.9, 0.7])
    assert compute_matches(*truth, *found)[0].tolist() == [0, 1]


def test_600_instances():
    spans, class_ids = [(2 * i, 2 * i + 2) for i in range(600)], [1] * 600
    found = strips(spans, class_ids, np.random.default_rng(0).random(600), width=1200)
    assert compute_ap_range(*strips(spans, class_ids, width=1200), *found, verbose=0) == pytest.approx(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("truth", [TRUTH, strips([], [])])
def test_an_empty_side_scores_zero(truth):
    nothing = strips([], [], [], width=28)
    assert compute_ap(*truth, *nothing)[0] == compute_ap(*strips([], []), *FOUND)[0] == 0
    assert compute_recall(nothing[0], truth[0], 0.5)[0] == compute_recall(truth[0], [], 0.5)[0] == 0


def test_recall_counts_an_object_once():
    recall, hits = compute_recall(FOUND[0], TRUTH[0], 0.7)
    assert (recall, hits.tolist()) == (2 / 3, [1, 2, 3])


def test_a_short_array_is_named():
    with pytest.raises(ValueError, match=r"gt_class_ids: .*3 gt_boxes, received 2"):
        compute_ap(TRUTH[0], [1, 1], TRUTH[2], *FOUND)
