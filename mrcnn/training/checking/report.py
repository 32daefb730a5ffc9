"""The result of checking a dataset: its counts, its problems, and how well the anchors suit its objects."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets.problems import KINDS, Problem, grouped
from mrcnn.io import markup
from mrcnn.structures.anchors import best_anchor_overlaps

# Below this IoU with every object, the RPN takes an anchor for background.
MATCHING_IOU = 0.3
_SMALLEST_SCALES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


class AnchorFit(NamedTuple):
    size: int  # IMAGE_MAX_DIM
    objects: int
    scales: list[Any]
    unmatched: int  # the objects that no anchor overlaps by MATCHING_IOU
    suggested_scales: list[Any]
    unmatched_with_suggested: int
    image_scale: float | None = None  # IMAGE_SCALE, which takes the place of `size`

    def __str__(self) -> str:
        scales, suggested = (",".join(map(str, each)) for each in (self.scales, self.suggested_scales))
        size = f"{self.image_scale:g} times the images' size" if self.image_scale else f"{self.size} pixels"
        text = f"At {size}, anchors of {scales} cannot match {self.unmatched} of {self.objects} objects."
        if self.suggested_scales == self.scales:
            return text + (" Other scales do no better: try a larger size." if self.unmatched else "")
        return f"{text} RPN_ANCHOR_SCALES={suggested} would leave {self.unmatched_with_suggested}."


def fit_anchors(boxes: np.ndarray, config: Config) -> AnchorFit:
    """Match anchors to `boxes` [N, 4], in pixels at the training size, and suggest scales that double by level."""

    def misfit(scales: Sequence[Any]) -> tuple[int, float]:
        grid = config.RPN_ANCHOR_RATIOS, config.BACKBONE_STRIDES, config.RPN_ANCHOR_STRIDE
        overlaps = best_anchor_overlaps(boxes, scales, *grid)
        return int((overlaps < MATCHING_IOU).sum()), -float(overlaps.sum())

    current = [np.asarray(scale).tolist() for scale in config.RPN_ANCHOR_SCALES]
    candidates = [[smallest * 2**level for level in range(len(current))] for smallest in _SMALLEST_SCALES]
    unmatched = misfit(current)[0]
    (fewest, _), best = min((misfit(scales), scales) for scales in candidates)
    suggestion = (best, fewest) if fewest < unmatched else (current, unmatched)
    return AnchorFit(config.IMAGE_MAX_DIM, len(boxes), current, unmatched, *suggestion, config.IMAGE_SCALE)


@dataclass
class Counts:
    images: int = 0
    most_in_one_image: int = 0
    classes: Counter[str] = field(default_factory=Counter)  # instances by class name, crowds included
    crowds_by_class: Counter[str] = field(default_factory=Counter)
    keypoints: int = 0  # the labelled points

    @property
    def crowds(self) -> int:
        return self.crowds_by_class.total()

    @property
    def instances(self) -> int:
        return self.classes.total()

    def to_dict(self) -> dict[str, Any]:
        names = ("images", "instances", "crowds", "most_in_one_image")
        points = {"keypoints": self.keypoints} if self.keypoints else {}
        return {name: getattr(self, name) for name in names} | points | {"classes": dict(self.classes)}


@dataclass
class Report:
    """A check's result, which `print` shows. `unusable` has the ids of each split's images that cannot be loaded."""

    total: Counts
    splits: dict[str, Counts]
    problems: list[Problem]
    anchors: AnchorFit
    unusable: dict[str, list[int]]

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.total.to_dict(),
            "splits": {name: counts.to_dict() for name, counts in self.splits.items()},
            "anchors": self.anchors._asdict(),
            "errors": len(self.errors),
            "problems": [problem.to_dict() for problem in self.problems],
        }

    def _rows(self) -> list[tuple[Any, ...]]:
        columns = {**self.splits, "total": self.total} if len(self.splits) > 1 else self.splits
        rows: list[tuple[Any, ...]] = [("", *columns)]
        counted = ("images", *(["keypoints"] if self.total.keypoints else []), "instances", "crowds")
        rows += [(name, *(getattr(x, name) for x in columns.values())) for name in counted]
        used = [name for name, count in self.total.classes.items() if count]
        return rows + [(f"  {name}", *(x.classes[name] for x in columns.values())) for name in used]

    def _remarks(self) -> list[str]:
        """Return the lines below the table."""
        unused = sum(not count for count in self.total.classes.values())
        lines = [f"  and {unused} class(es) without instances"] if unused else []
        lines += ["", str(self.anchors)] if self.anchors.objects else []
        for (kind, source), cases in grouped(self.problems).items():
            lines += ["", f"{KINDS[kind].severity}: {source}: {KINDS[kind].text}."]
            lines += [f"  {case.detail}" for case in cases]
        return [*lines, "", f"{self._verdict()}."]

    def _verdict(self) -> str:
        counts = Counter(problem.severity for problem in self.problems)
        return f"{counts['error']} error(s), {counts['warning']} warning(s)"

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}" + "".join(f"{value:>9}" for value in values) for name, *values in rows]
        return "\n".join([*lines, *self._remarks()])

    def __repr__(self) -> str:
        return f"<Report: {self.total.images} images, {self.total.instances} instances, {self._verdict()}>"

    def _repr_html_(self) -> str:
        return markup.table(self._rows()) + markup.lines(self._remarks())
