"""What `mrcnn.detect` is asked to do, and the summary that it returns."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mrcnn.arguments import FilePath, check_counts
from mrcnn.compatibility import needing
from mrcnn.datasets.file_search import INCOMPLETE_FILE, LABEL_NEXT_FILE, TRACK_COUNTS_FILE, TRACKS_FILE
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.inference.sources import Source
from mrcnn.inference.streaming import SearchOptions
from mrcnn.io.calibration import PixelSize, as_pixel_size

if TYPE_CHECKING:
    from mrcnn.datasets.writers.export import Written


@dataclass(kw_only=True)
class DetectOptions(SearchOptions):
    """The arguments of `detect` that do not concern the model."""

    out: FilePath | None
    max_megapixels: int | None
    pictures: bool
    save_frames: bool
    format: str | None
    measure: bool
    pixel_size: str | float | tuple[float, float] | PixelSize | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(max_megapixels=self.max_megapixels)
        if self.format not in (None, *WRITTEN_FORMATS):
            raise ValueError(f"format: expected one of {', '.join(WRITTEN_FORMATS)}, received {self.format!r}.")
        if self.format == "labels":  # They are read back once they are written, which would be too late to fail.
            with needing("scikit-image", "Writing label images"):
                importlib.import_module("skimage")
        if self.pixel_size is not None:
            as_pixel_size(self.pixel_size)

    @property
    def keeps_frames(self) -> bool:
        """Whether the images that have no file are saved. An export for a labelling tool needs them."""
        return self.save_frames or bool(self.format)

    def optional_tables(self, source: Source) -> list[str]:
        """Return the tables that this run writes, besides those that every run writes."""
        tracks = [TRACKS_FILE, TRACK_COUNTS_FILE] if self.track else []
        return [*([] if source.rate else [LABEL_NEXT_FILE]), *tracks]


@dataclass
class Detected:
    """A run of `detect`, whose tables and pictures are in `folder`. Print it for a summary.

    Attributes:
        images, objects: the number of images that were searched, and of objects in all of them.
        tracked: with `track`, the number of distinct objects of each class, by its name.
        capped: the images that reached a limit that you set, and may hold more objects.
        faults: what was skipped, and why.
        export: with `format`, what was written for the labelling tool.
        notes: advice about these results.
        interruption: what ended the run early, if anything did.
        stop_signal: the number of the signal that ended the run, or 0.
        dropped: the number of a live source's frames that were passed over in order to keep up.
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
    dropped: int = field(default=0, repr=False)

    def __str__(self) -> str:
        problems = f", with {len(self.faults)} problem(s) above" if self.faults else ""
        lines = [f"{self.objects} object(s) in {self.images} image(s){problems}. Results: {self.folder}"]
        if self.dropped:
            lines.append(f"Dropped {self.dropped} of {self.dropped + self.images} frames to keep up with the source.")
        if self.tracked is not None:
            by_class = ", ".join(f"{count} {name}" for name, count in self.tracked.items() if count)
            lines.append(f"Tracked {sum(self.tracked.values())} distinct object(s){by_class and ': '}{by_class}.")
        if self.interruption:
            lines.append(f"The results are incomplete, as {INCOMPLETE_FILE} says. {self.interruption}")
        return "\n".join([*lines, *self.notes, *([str(self.export)] if self.export else [])])
