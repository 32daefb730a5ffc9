"""95% intervals, which say how far a score could move if it were measured on other images of the same kind.

Images are resampled by giving each a weight, so nothing is matched again. Related images, such as the frames of a clip,
form a *group* and share their weight. benchmarks/intervals.py measures how often the intervals hold the truth.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import TypedDict

import numpy as np

# The lower and the upper end.
Interval = list[float]

FEWEST_GROUPS = 10
_TAIL = 0.025
# The jackknife leaves out one block of groups at a time, and more blocks than this would add only time.
_MOST_BLOCKS = 50
_DRAWS, _DRAWS_AT_ONCE = 2000, 100
# With n groups, the imagined one lies _BEYOND / n standard deviations beyond the most extreme one that was seen.
_BEYOND = 30


class CountIntervals(TypedDict):
    mean_error: Interval | None
    bias: Interval | None


class Intervals(TypedDict):
    """The intervals of an Evaluation. One is None if too few images give its score.

    Attributes:
        AP, AP50: by kind, such as "mask".
        counts: by class name.
        total_count: of the objects of all classes together.
    """

    AP: dict[str, Interval | None]
    AP50: dict[str, Interval | None]
    counts: dict[str, CountIntervals]
    total_count: CountIntervals


def jackknife_weights(groups: Sequence[int]) -> np.ndarray:
    """Return bool [1 + blocks, images]. The first row keeps every image, and each other row leaves out one block."""
    distinct, places = np.unique(groups, return_inverse=True)
    blocks = np.random.default_rng(0).permutation(len(distinct))[places] % _MOST_BLOCKS
    return blocks != np.arange(-1, blocks.max() + 1)[:, None]


def ap_intervals(aps: Sequence[float], resampled: np.ndarray, objects: int) -> list[Interval | None]:
    """Return the intervals of AP and AP50 on `objects`. `resampled` [2, rows] has both by `jackknife_weights`."""
    # An object is one trial for AP50. AP judges it at ten IoUs, which agree so often that they count as two.
    return [_ap_interval(ap, row, objects, each) for ap, row, each in zip(aps, resampled, (2, 1), strict=True)]


def _ap_interval(ap: float, resampled: np.ndarray, objects: int, trials_each: int) -> Interval | None:
    """Return the interval of one AP, or None if leaving out one block leaves no object.

    It is Wilson's interval for a share of n trials, with the n at which such a share has the jackknife's variance. So
    it stays between 0 and 1, and has a width even for a perfect score. AP tends to be too high on few images, and the
    interval is therefore extended by that bias. The jackknife takes a bias to fall as 1 / images, and so finds only
    half of one that falls as 1 / sqrt(images).
    """
    if np.isnan(resampled).any():
        return None
    bias, variance, t = _jackknife(resampled)
    trials = min(ap * (1 - ap) / variance, objects * trials_each) if variance and 0 < ap < 1 else objects
    ends, spread = [], t**2 / trials
    for share in (ap, min(max(ap - 2 * bias, 0), 1)):
        half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        ends += [(share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1)]
    return [max(min(*ends, ap), 0.0), min(max(*ends, ap), 1.0)]


def difference_interval(difference: float, resampled: np.ndarray) -> Interval | None:
    """Return the interval of the `difference` between two APs. `resampled` is that difference by the same weights."""
    if np.isnan(resampled).any():
        return None
    _, variance, t = _jackknife(resampled)
    return [max(difference - t * math.sqrt(variance), -1.0), min(difference + t * math.sqrt(variance), 1.0)]


def mean_intervals(values: np.ndarray, groups: Sequence[int], lowest: float = -math.inf) -> list[Interval | None]:
    """Return an interval for the mean of each column of `values` [images, columns], which are whole numbers or NaN.

    It comes from a Bayesian bootstrap. A few images seldom include the rare one with a large error, so each end of the
    interval gets one more, imagined group, which lies beyond all that were seen. No value can be under `lowest`.
    """
    distinct, places = np.unique(groups, return_inverse=True)
    totals, sizes = np.zeros((2, len(distinct), values.shape[1]))
    np.add.at(totals, places, np.nan_to_num(values))
    np.add.at(sizes, places, ~np.isnan(values))
    intervals: list[Interval | None] = [None] * values.shape[1]
    columns = np.flatnonzero(np.count_nonzero(sizes, 0) >= FEWEST_GROUPS)
    totals, sizes = totals[:, columns], sizes[:, columns]
    means = totals / np.where(sizes, sizes, np.nan)
    seen = np.count_nonzero(sizes, 0)
    usual_size, spread = sizes.sum(0) / seen, np.nanstd(means, 0)
    # The imagined group is off by one object at least, and differs by one from groups that are all alike.
    beyond = np.where(spread, _BEYOND / seen * spread, 1)
    low = np.maximum(np.minimum(np.nanmin(means, 0) - beyond, -1), lowest)
    high = np.maximum(np.nanmax(means, 0) + beyond, 1)

    rng, drawn = np.random.default_rng(0), []
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        weights = rng.standard_exponential((_DRAWS_AT_ONCE, len(distinct)))
        imagined = rng.standard_exponential((_DRAWS_AT_ONCE, 1)) * usual_size
        drawn.append((weights @ totals + imagined * np.array([low, high])[:, None]) / (weights @ sizes + imagined))
    for column, (lower, upper) in zip(columns, np.concatenate(drawn, 1).transpose(2, 0, 1), strict=True):
        intervals[column] = [float(np.quantile(lower, _TAIL)), float(np.quantile(upper, 1 - _TAIL))]
    return intervals


def _jackknife(resampled: np.ndarray) -> tuple[float, float, float]:
    """Return a score's bias and variance, and the multiple of its standard error that leaves _TAIL on each side."""
    whole, parts = resampled[0], resampled[1:]
    count, spread = len(parts), parts.var()
    # A variance that rests on a few blocks is less sure, so it gets fewer degrees of freedom, by Satterthwaite's rule.
    kurtosis = max(((parts - parts.mean()) ** 4).mean() / spread**2 - 3, 0) if spread else 0
    degrees = 2 / (2 / (count - 1) + kurtosis / count)
    return float((count - 1) * (parts.mean() - whole)), float((count - 1) * spread), student_quantile(degrees)


def student_quantile(degrees: float) -> float:
    """Return the 97.5% point of Student's t by Fisher's series, as an installation for exports has no SciPy."""
    z = NormalDist().inv_cdf(1 - _TAIL)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / degrees**power for power, term in enumerate(terms))
