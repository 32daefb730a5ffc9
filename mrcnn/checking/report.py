"""The result of checking a dataset."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from mrcnn import markup
from mrcnn.checking.anchors import AnchorFit
from mrcnn.datasets.problems import KINDS, Problem, grouped


@dataclass
class Counts:
    images: int = 0
    most_in_one_image: int = 0
    classes: Counter[str] = field(default_factory=Counter)  # instances by class name, crowds included
    crowds_by_class: Counter[str] = field(default_factory=Counter)
    keypoints: int = 0  # labelled ones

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
    """`print` gives it as text. `unusable` has, for each split, the ids of the images that training cannot load."""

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
        """The lines below the table."""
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
