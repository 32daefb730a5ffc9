"""The 95% intervals: against known answers, and by how often they hold the truth of generated data."""

import runpy

import numpy as np
import pytest
from scipy import stats

from mrcnn.evaluation.coco import CocoScores
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.comparison import Comparison
from mrcnn.evaluation.intervals import ap_intervals, mean_intervals, student_quantile
from mrcnn.evaluation.matching import match_images
from tests.evaluation.rectangles import Rectangles, random_images, slot
from tests.support import ROOT


def unrelated(images):
    """Numbered images that look alike would be taken for a video."""
    return Rectangles(images, "abc", names=["x" * (number + 1) for number in range(len(images))])


def test_the_intervals_hold_the_truth_about_95_times_in_100():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/intervals.py"))
    setting = benchmark["Setting"](classes=2, objects=4, spread=0.5, skill=1.5, unevenness=1, jitter=0.07, false=0.5)
    (shares,) = benchmark["coverage"](setting, [20], trials=150, images=400)
    # Of 150 intervals that are right 95 times in 100, fewer than 134 hold the truth once in 700 seeds.
    assert shares.min() >= 134 / 150
    assert shares.mean() < 0.985


def test_a_weight_counts_an_image_that_many_times():
    def scores(images):
        data = unrelated(images)
        return CocoScores(match_images(collect(data, data.detect).records, "mask"), 4, "mask")

    images = random_images(3, 20)
    images[1][0].append((np.array([10, 10, 90, 120]), -1))
    weights = np.arange(20) % 3
    weighted = scores(images).weighted_ap(weights[None])[:, 0]
    repeated = scores([image for image, weight in zip(images, weights, strict=True) for _ in range(weight)])
    assert weighted == pytest.approx(repeated.weighted_ap(np.ones((1, weights.sum())))[:, 0])
    # COCO's 101 recalls give the area to within a step.
    assert weighted == pytest.approx([repeated.metrics()[name] for name in ("AP", "AP50")], abs=0.01)


def test_a_share_of_images_with_an_error_gets_about_the_exact_binomial_interval():
    for wrong in (0, 30):
        errors = (np.arange(200) < wrong)[:, None].astype(float)
        exact = stats.binomtest(wrong, 200).proportion_ci()
        assert mean_intervals(errors, range(200), lowest=0)[0] == pytest.approx([exact.low, exact.high], abs=0.005)


def test_a_perfect_score_on_few_objects_is_still_in_doubt():
    low, high = ap_intervals((1, 1), np.ones((2, 11)), objects=20)[1]
    assert (low, high) == pytest.approx((20 / (20 + stats.t.ppf(0.975, 9) ** 2), 1), abs=1e-3)
    assert student_quantile(4) == pytest.approx(stats.t.ppf(0.975, 4), abs=0.01)


def test_an_evaluation_has_its_intervals_and_they_narrow_with_more_images():
    few, many = (unrelated(random_images(0, count)).evaluated() for count in (10, 80))
    for result in (few, many):
        intervals = result.to_dict()["intervals"]
        assert intervals["AP50"]["mask"][0] < result.mask["AP50"] < intervals["AP50"]["mask"][1]
        assert intervals["counts"]["a"]["bias"][0] < result.counts["a"]["bias"] < intervals["counts"]["a"]["bias"][1]
        assert "too few" not in str(result)
    assert np.ptp(many.intervals["AP"]["box"]) < np.ptp(few.intervals["AP"]["box"]) / 2
    assert few.intervals == unrelated(random_images(0, 10)).evaluated().intervals


def test_too_few_images_are_said_in_words_and_a_clip_counts_as_one():
    few = unrelated(random_images(0, 9)).evaluated()
    clip = Rectangles(random_images(0, 700), "abc", names=[f"frame_{x:03}.png" for x in range(700)]).evaluated()
    assert (few.to_dict()["intervals"], clip.intervals) == (None, None)
    assert "9 images are too few to say how far to trust the scores" in str(few)
    assert "--folds" in str(few)
    assert "The 700 images are frames, planes or copies in 1 group(s)" in str(clip)


def test_a_small_steady_gain_is_clear_although_the_models_own_intervals_overlap():
    def finding(extra):
        labels = [(slot(x), 1) for x in range(30)]
        return unrelated([(labels, [(*x, 0.9) for x in labels[: 2 * n + extra]]) for n in range(14)]).evaluated()

    before, after = finding(0), finding(2)
    assert after.intervals["AP"]["mask"][0] < before.mask["AP"]
    result = Comparison({"before": before, "after": after, "again": before})
    assert [(x.score, x.is_clear) for x in result.differences if x.model == "after"] == [
        ("box AP", True),
        ("mask AP", True),
        ("count error", True),
    ]
    assert "In count error, after is better than before by 2.000, which is more than noise." in str(result)
    assert "The difference in mask AP between again and before may be noise." in str(result)
