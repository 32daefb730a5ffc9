"""Which images a model is least sure of, and so gains most from having labelled."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from mrcnn.io.files import atomic_path
from mrcnn.io.markup import csv_text


def doubt(scores: Sequence[float]) -> float:
    """Return how many of the model's decisions on an image are expected to be wrong.

    That is sum(min(s, 1 - s)) over the scores s of its detections.
    A mean would let sure objects hide a doubtful one, and the lowest score is at the threshold in any crowded image.
    Scores under the threshold are not stored, so an image with no detection counts as 0.5.
    """
    return float(sum(max(min(score, 1 - score), 0) for score in scores)) if len(scores) else 0.5


class ImageUncertainty(NamedTuple):
    """An image, its `doubt`, and the number of its detections."""

    image: str
    doubt: float
    objects: int
    lowest_score: float | None

    def __str__(self) -> str:
        found = f"{self.objects} object(s), lowest score {self.lowest_score:.2f}" if self.objects else "nothing found"
        return f"{self.image}: doubt {self.doubt:.2f}, {found}"


def ranked(images: Iterable[tuple[str, Sequence[float]]]) -> list[ImageUncertainty]:
    """Rank images, given as (name, scores), with the least sure first."""
    rows = [ImageUncertainty(name, doubt(scores), len(scores), min(scores, default=None)) for name, scores in images]
    return sorted(rows, key=lambda row: -row.doubt)


def write_ranking(path: Path, ranking: Iterable[ImageUncertainty]) -> None:
    with (
        atomic_path(path) as scratch,
        open(scratch, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(ImageUncertainty._fields)
        table.writerows((csv_text(x.image), round(x.doubt, 4), x.objects, x.lowest_score) for x in ranking)
