"""Kinds of error, their costs, doubtful labels and the best threshold."""

import json

import pytest

from mrcnn.evaluation.threshold import best_f1
from tests.evaluation.rectangles import Rectangles, random_images, slot

CAT, DOG = 1, 2


@pytest.mark.parametrize("with_masks", [True, False])
def test_each_kind_is_listed_with_its_box_and_its_label(with_masks):
    labels = [(slot(number), CAT) for number in range(5)] + [(slot(5), -CAT)]
    right, on_the_crowd, too_unsure = (slot(0), CAT, 0.99), (slot(5, 4), CAT, 0.9), (slot(9), CAT, 0.4)
    wrong = [(slot(0, 16), CAT, 0.9), (slot(1), DOG, 0.8), (slot(2, 6), CAT, 0.7), (slot(8), DOG, 0.6)]
    found = [right, on_the_crowd, too_unsure, *wrong, (slot(3), CAT, 0.2)]
    errors = Rectangles([([], []), (labels, found)], with_masks=with_masks).evaluated().errors
    assert {(x.image, x.image_id) for x in errors} == {("1.png", 1)}
    assert sorted((x[1:10] for x in errors), key=lambda row: row[3:5]) == [
        ("duplicate", "cat", 0.9, 0, 0, 16, 20, "cat", 0.8),
        ("background", "dog", 0.6, 0, 25, 20, 45, None, None),
        ("wrong class", "dog", 0.8, 25, 0, 45, 20, "cat", 1),
        ("poor outline", "cat", 0.7, 50, 0, 56, 20, "cat", 0.3),
        ("missed", "cat", 0.2, 75, 0, 95, 20, "cat", 1),
        ("missed", "cat", None, 100, 0, 120, 20, "cat", None),
    ]


# Two labels. By score: a right detection, the fault, and then perhaps a second right one.
# Precision 1 up to a recall of a half covers 51 of COCO's 101 points, and the other 50 have 2/3 or nothing.
@pytest.mark.parametrize(
    ("kind", "others", "cost"),
    [
        ("missed", [], 50 / 101),
        ("background", [(slot(5), CAT, 0.8), (slot(1), CAT, 0.7)], 50 / 101 / 3),
        ("duplicate", [(slot(0), CAT, 0.8), (slot(1), CAT, 0.7)], 50 / 101 / 3),
        ("wrong class", [(slot(1), DOG, 0.8)], 50 / 101),
        ("poor outline", [(slot(1, 6), CAT, 0.8), (slot(1, 5), CAT, 0.95)], 1 - 51 / 101 / 2),
    ],
)
def test_a_lone_kind_costs_all_the_lost_ap(kind, others, cost):
    result = Rectangles([([(slot(0), CAT), (slot(1), CAT)], [(slot(0), CAT, 0.9), *others])]).evaluated()
    assert result.error_costs == pytest.approx(dict.fromkeys(result.error_costs, 0) | {kind: cost})
    assert result.mask["AP50"] == pytest.approx(1 - cost)
    assert json.loads(json.dumps(result.to_dict()))["error_costs"][kind] == pytest.approx(cost)


def test_the_commonest_mistakes_are_the_counted_errors():
    labels = [(slot(0), CAT), (slot(1), CAT), (slot(2), CAT), (slot(3), DOG)]
    found_as_both = [(slot(x), *guess) for x in (0, 1) for guess in ((CAT, 0.9), (DOG, 0.6))]
    others = [(slot(0, 16), CAT, 0.8), (slot(2, 6), CAT, 0.7), (slot(9), DOG, 0.7)]
    result = Rectangles([(labels, [*found_as_both, *others])]).evaluated()
    rows = result.tables()["The commonest mistakes:"][1:]
    assert rows == [
        ["wrong class", "cat", "dog", 2],
        ["missed", "dog", "(nothing)", 1],
        ["background", "(nothing)", "dog", 1],
        ["poor outline", "cat", "cat", 1],
        ["duplicate", "cat", "cat", 1],
    ]
    assert {row[0]: row[-1] for row in rows} == result.error_counts


def test_the_doubt_on_a_label_that_nothing_touches_is_the_same_at_every_threshold():
    data = Rectangles([([(slot(x), CAT) for x in range(20)], [(slot(x), CAT, 0.6) for x in range(19)])])
    doubts = [[(x.x1, x.y1, x.suspicion) for x in data.evaluated(min_score=t).label_errors] for t in (0.1, 0.5, 0.9)]
    assert doubts == [[(75, 50, 0.475)]] * 3


def test_a_model_that_finds_nothing_loses_all_to_misses_and_has_no_threshold():
    result = Rectangles([([(slot(0), CAT)], [])]).evaluated()
    assert (result.error_costs["missed"], result.best_f1, result.label_errors) == (1, None, [])
    without_labels = Rectangles([([], [(slot(0), CAT, 0.9)])]).evaluated()
    assert (without_labels.error_costs, without_labels.best_f1) == ({}, None)


def test_doubtful_labels_are_ranked_and_the_models_own_slips_are_not_among_them():
    sound = ([(slot(x), CAT) for x in range(20)], [(slot(x), CAT, 0.9) for x in range(20)])
    labels = [(slot(0), CAT), (slot(1), CAT), (slot(2), CAT), (slot(3), CAT), (slot(4), DOG)]
    part_of_one = [(slot(2), CAT, 0.99), (slot(2, 1), CAT, 0.98)]
    two_as_one = ((0, 50, 20, 95), CAT, 0.5)
    wavering = [(slot(3), DOG, 0.6), (slot(3), CAT, 0.55)]
    found = [(slot(0), DOG, 0.8), (slot(8), CAT, 0.95), (slot(9), DOG, 0.7), *part_of_one, *wavering, two_as_one]
    doubtful = Rectangles([sound, sound, (labels, found)]).evaluated().label_errors
    # The missed dog is not listed, since the model is not known to find dogs.
    assert [(x.label_error, x.x1, x.y1) for x in doubtful] == [
        ("no label", 0, 25),
        ("other class", 0, 0),
        ("no label", 25, 25),
        ("no object", 25, 0),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_beats_the_best_one_by_the_confusion_matrix(seed):
    data = Rectangles(random_images(seed, count=4), "abc")

    def at(threshold):
        result = data.evaluated(min_score=threshold)
        f1 = 2 * result.confusion.trace() / (result.confusion[1:].sum() + result.confusion[:, 1:].sum())
        return f1, result.precision, result.recall

    best, scores = data.evaluated().best_f1, [score for _, found in data.images for _, _, score in found]
    assert best[1:] == pytest.approx(at(best.threshold))
    assert best.f1 == pytest.approx(max(at(score)[0] for score in scores))


def test_the_threshold_lies_midway_between_scores_and_never_parts_equal_ones():
    assert best_f1([(1, 0.9, True), (1, 0.8, True), (1, 0.4, False)], 2).threshold == 0.6
    assert best_f1([(1, 0.95, True)], 1, floor=0.05).threshold == 0.5
    assert best_f1([(1, 0.9, True), (1, 0.9, False), (1, 0.1, False)], 1)[:2] == (0.5, pytest.approx(2 / 3))
    assert 0.70001 < best_f1([(1, 0.70002, True), (1, 0.70001, False)], 1).threshold < 0.70002
