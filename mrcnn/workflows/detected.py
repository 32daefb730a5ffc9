"""What `mrcnn.detect` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mrcnn.datasets.predictions import INCOMPLETE_FILE

if TYPE_CHECKING:
    from mrcnn.datasets.writers.written import Written


@dataclass
class Detected:
    """A run of `detect`, whose tables and pictures are in `folder`. Print it for a summary.

    Attributes:
        images, objects: how many were searched, and how many were found in all of them.
        tracked: with `track`, the number of distinct objects of each class, by its name.
        capped: the images that reached a limit that you set, and may hold more objects.
        faults: what was skipped, and why.
        export: with `format`, what was written for the labelling tool.
        notes: advice about these results.
        interruption: what ended the run early, if anything did.
        stop_signal: the number of the signal that did, or 0.
    """

    folder: Path
    images: int = 0
    objects: int = 0
    tracked: dict[str, int] | None = None
    capped: list[str] = field(default_factory=list, repr=False)
    faults: list[str] = field(default_factory=list, repr=False)
    export: "Written | None" = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    interruption: str | None = field(default=None, repr=False)
    stop_signal: int = field(default=0, repr=False)

    def __str__(self) -> str:
        problems = f", with {len(self.faults)} problem(s) above" if self.faults else ""
        lines = [f"{self.objects} object(s) in {self.images} image(s){problems}. Results: {self.folder}"]
        if self.tracked is not None:
            by_class = ", ".join(f"{count} {name}" for name, count in self.tracked.items() if count)
            lines.append(f"Tracked {sum(self.tracked.values())} distinct object(s){by_class and ': '}{by_class}.")
        if self.interruption:
            lines.append(f"The results are incomplete, as {INCOMPLETE_FILE} says. {self.interruption}")
        return "\n".join([*lines, *self.notes, *([str(self.export)] if self.export else [])])
