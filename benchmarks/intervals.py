"""Measure how often the 95% intervals hold the truth, on generated boxes and simulated detectors.

The truth is the score on a large population. Each trial draws a few images, or clips, from that population.

    python benchmarks/intervals.py --trials 400
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrcnn.evaluation.coco import CocoScores
from mrcnn.evaluation.counts import ALL, count_errors, count_images
from mrcnn.evaluation.ground_truth import Record
from mrcnn.evaluation.intervals import ap_intervals, difference_interval, jackknife_weights, mean_intervals
from mrcnn.evaluation.matching import MatchedImage, match_images
from mrcnn.evaluation.records import Records
from mrcnn.io.markup import text_table

SCORES = ("AP", "AP50", "count error", "bias", "a class's error", "its bias", "AP difference", "error difference")
SIDE = 40


class Setting(NamedTuple):
    """A kind of data, and a detector of it.

    Attributes:
        objects: the mean number in an image. The logarithm of an image's own mean has the deviation `spread`.
        skill: the logit of the chance to find an object. It varies between images with the deviation `unevenness`.
        jitter: the deviation of a box's corners, as a share of its side.
        false: the mean number of false detections for each object.
        frames: the length of a clip, whose frames have the same number of objects and are equally hard.
    """

    classes: int
    objects: float
    spread: float
    skill: float
    unevenness: float
    jitter: float
    false: float
    frames: int = 1


# The method was chosen on these.
TUNING = {
    "Good, 3 objects": Setting(1, 3, 0.5, 3, 1, 0.04, 0.2),
    "Poor, 3 classes": Setting(3, 6, 0.5, 0.3, 1, 0.1, 1),
    "30 objects, uneven": Setting(1, 30, 0.8, 2, 1.5, 0.06, 0.3),
    "10 classes": Setting(10, 8, 0.6, 1.5, 1, 0.07, 0.6),
    "Nearly perfect": Setting(2, 4, 0.3, 5, 0.5, 0.02, 0.03),
    "Mostly empty images": Setting(1, 0.7, 1, 1.5, 1, 0.06, 0.5),
    "Some images fail": Setting(2, 12, 0.4, 4, 3, 0.05, 0.1),
    "Too many detections": Setting(1, 10, 1, 2.5, 0.7, 0.08, 2),
    "Clips of 4 frames": Setting(2, 5, 0.6, 1.5, 1.5, 0.06, 0.4, frames=4),
    "80 classes": Setting(80, 7, 0.7, 1, 1, 0.07, 0.8),
}
# These were first run once the method was fixed.
CHECKS = {
    "Very good, 5 classes": Setting(5, 5, 0.4, 4, 1, 0.03, 0.1),
    "Barely trained": Setting(1, 8, 0.7, -0.5, 1, 0.15, 2.5),
    "20 objects, 2 classes": Setting(2, 20, 0.6, 2.5, 2, 0.05, 0.2),
    "30 classes, clips of 2": Setting(30, 5, 0.5, 2, 1.2, 0.05, 0.5, frames=2),
}


class MatchedOnce(CocoScores):
    """Remembers each image's matches, as the trials draw the same images again and again."""

    def _match(self, image: MatchedImage) -> np.ndarray:
        if "matches" not in image.image:
            image.image["matches"] = super()._match(image)
        return np.asarray(image.image["matches"])


def population(setting: Setting, clips: int, rng: np.random.Generator) -> list[list[MatchedImage]]:
    """Return the same images as two detectors see them. The second is a little better."""
    images, labels, found = list[Record](), list[Record](), (list[Record](), list[Record]())
    shares = 1 / np.arange(1, setting.classes + 1)

    def record(class_id: int, place: int, shift: Sequence[float] | np.ndarray = (0, 0, 0, 0)) -> Record:
        box = [2.0 * SIDE * place + shift[0], shift[1], SIDE + shift[2], SIDE + shift[3]]
        return {"image_id": len(images), "category_id": class_id, "bbox": box, "area": SIDE**2, "iscrowd": 0}

    def class_ids(count: int) -> list[int]:
        return list(map(int, 1 + rng.choice(setting.classes, count, p=shares / shares.sum())))

    for _ in range(clips):
        mean = setting.objects * rng.lognormal(-(setting.spread**2) / 2, setting.spread)
        own, ease = class_ids(min(rng.poisson(mean), 100)), rng.normal()
        for _ in range(setting.frames):
            images.append({"id": len(images) + 1})
            labels += [record(class_id, place) for place, class_id in enumerate(own)]
            for gain, detections in zip((0, 0.4), found, strict=True):
                chance = 1 / (1 + np.exp(-(setting.skill + gain + setting.unevenness * ease)))
                deviation = SIDE * min(setting.jitter * np.exp(-0.25 * (ease + gain)), 0.2)
                for place in np.flatnonzero(rng.random(len(own)) < chance):
                    shift = rng.normal(0, deviation, 4)
                    detections.append(record(own[place], place, shift) | {"score": rng.beta(1 + 8 * chance, 1.2)})
                strays = class_ids(rng.poisson(setting.false * mean * np.exp(-0.4 * ease)))
                detections += [record(x, -1 - at) | {"score": rng.beta(1.3, 3)} for at, x in enumerate(strays)]
    return [match_images(Records(list(map(dict, images)), labels, each), "box") for each in found]


def measured(
    detectors: Sequence[Sequence[MatchedImage]], classes: int, groups: np.ndarray | None = None
) -> tuple[list[float], list[list[float] | None]]:
    """Return the value of each of SCORES and, with `groups`, its interval."""
    scores = [MatchedOnce(images, classes + 1, "box") for images in detectors]
    curves = [precision[..., precision[0, 0] >= 0] for precision in (each.curves()[0] for each in scores)]
    if not curves[0].size:
        return [], [None] * len(SCORES)
    first, second = (count_errors(count_images(x, classes + 1, 0.5), len(x), classes + 1) for x in detectors)
    errors, gain = first[:, [ALL, classes]], abs(second[:, [ALL]]) - abs(first[:, [ALL]])
    aps, better = (curves[0].mean(), curves[0][0].mean()), curves[1].mean() - curves[0].mean()
    (size, rare_size), (bias, rare_bias) = abs(errors).mean(0), errors.mean(0)
    values = [*aps, size, bias, rare_size, rare_bias, better, gain.mean()]
    if groups is None:
        return values, []
    resampled = [each.weighted_ap(jackknife_weights(groups.tolist())) for each in scores]
    sizes = mean_intervals(abs(errors), groups.tolist(), lowest=0)
    biases = mean_intervals(np.hstack([errors, gain]), groups.tolist())
    intervals = ap_intervals(aps, resampled[0], scores[0].objects)
    intervals += [sizes[0], biases[0], sizes[1], biases[1]]
    return values, [*intervals, difference_interval(better, resampled[1][0] - resampled[0][0]), biases[2]]


def coverage(setting: Setting, sizes: Sequence[int], trials: int, images: int, seed: int = 0) -> np.ndarray:
    """Return float [sizes, SCORES]: the share of the intervals that hold the truth of a population of `images`."""
    rng, frames = np.random.default_rng(seed), setting.frames
    detectors = population(setting, images // frames, rng)
    truth, held = measured(detectors, setting.classes)[0], np.full((len(sizes), trials, len(SCORES)), np.nan)
    for row, size in zip(held, sizes, strict=True):
        for trial in row:
            drawn = (rng.integers(images // frames, size=(size, 1)) * frames + np.arange(frames)).ravel()
            sample = [[each[index] for index in drawn] for each in detectors]
            intervals = measured(sample, setting.classes, np.arange(len(drawn)) // frames)[1]
            trial[:] = [ends[0] <= x <= ends[1] if ends else np.nan for x, ends in zip(truth, intervals, strict=True)]
    return np.asarray(np.nanmean(held, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 30, 100], help="numbers of images or clips")
    parser.add_argument("--population", type=int, default=3000)
    parser.add_argument("--only", choices=["tuning", "checks"])
    options = parser.parse_args()
    for name, setting in {"tuning": TUNING, "checks": CHECKS}.get(options.only, TUNING | CHECKS).items():
        shares = np.rint(100 * coverage(setting, options.sizes, options.trials, options.population)).astype(int)
        rows = [[size, *row] for size, row in zip(options.sizes, shares.tolist(), strict=True)]
        print(f"{name}\n{text_table([['images', *SCORES], *rows])}\n", flush=True)
