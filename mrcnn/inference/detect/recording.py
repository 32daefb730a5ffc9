"""From searched frames to the folder of `mrcnn detect`: tracking, measuring, and keeping what an early end leaves.

What `mrcnn.detect` returns.

Running a model over a source's frames, in batches, past the frames that it cannot take.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mrcnn.config import Config
from mrcnn.datasets import file_search
from mrcnn.datasets.file_search import INCOMPLETE_FILE
from mrcnn.datasets.writers import uncertainty
from mrcnn.inference.detect.folder import PARTIAL_TABLES, mark_incomplete, writing_results
from mrcnn.inference.detect.tables import Extras, Writer, rounded_time
from mrcnn.inference.sources import Frame, Skipped, Source, calibration_of
from mrcnn.inference.tracking.tracker import Moment, Track, Tracker
from mrcnn.io.calibration import Calibration, PixelSize
from mrcnn.io.images import Plane
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import write_table
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.measuring import measure
from mrcnn.structures.patches import Patches

if TYPE_CHECKING:
    from mrcnn.datasets.writers.export import Written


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


if TYPE_CHECKING:
    from mrcnn.inference.detector import Detections
    from mrcnn.matterport.mask_rcnn import MaskRCNN

Report = Callable[[str], None]
Skip = Callable[[Frame, str], None]  # takes a frame that cannot be used, and the cause
Batch = list[tuple[Frame, np.ndarray]]


class Searched(NamedTuple):
    frame: Frame
    pixels: np.ndarray
    found: "Detections"  # its masks are Patches, or None
    capped: bool


def batches(frames: Iterator[Frame], config: Config, skip: Skip) -> Iterator[Batch]:
    """Frames with their pixels. The next batch is read while this one is worked on."""

    def readable() -> Iterator[tuple[Frame, np.ndarray]]:
        for frame in frames:
            try:
                if frame.plane:
                    frame.plane.check_guess(config.IMAGE_CHANNEL_COUNT)
                yield frame, frame.load()
            except (OSError, ValueError) as error:
                skip(frame, str(error))

    loaded, size = readable(), max(config.BATCH_SIZE, 1)
    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(list, itertools.islice(loaded, size))
        while batch := ahead.result():
            ahead = reader.submit(list, itertools.islice(loaded, size))
            yield batch


def search(model: "MaskRCNN", batch: Batch, skip: Skip, tile: int | None, overlap: int | None) -> list[Searched]:
    """Each frame that the model can take."""
    from tensorflow import errors

    from mrcnn.inference.limit import for_each_image, recording_capped

    try:
        with recording_capped(warn=False) as capped:
            results = model.detect([pixels for _, pixels in batch], masks="patches", tile=tile, overlap=overlap)
    except (ValueError, MemoryError, errors.ResourceExhaustedError) as error:
        if len(batch) > 1:
            return [each for one in batch for each in search(model, [one], skip, tile, overlap)]
        cause = error if isinstance(error, ValueError) else "There is not enough memory for it. Try --tile."
        frame = batch[0][0]
        skip(frame, f"{frame.path or frame.name}: {cause}")
        return []
    each = zip(batch, results, for_each_image(capped, len(batch)), strict=True)
    return [Searched(frame, pixels, found, is_capped) for (frame, pixels), found, is_capped in each]


_TRACK_COLUMNS = "track_id class_id class first_frame last_frame first_time last_time frames mean_score"
_OPTIONAL_TABLES = file_search.LABEL_NEXT_FILE, file_search.TRACKS_FILE, file_search.TRACK_COUNTS_FILE
_RUNNING = (
    f"The run is still going, or was killed. Its rows so far are in {' and '.join(PARTIAL_TABLES)}. "
    "Any other table here is from an earlier run."
)


@dataclass
class Wanted:
    """What a run writes, besides what every run does."""

    pictures: bool
    frames: bool
    measurements: bool
    pixel_size: PixelSize | None
    tracker: Tracker[Searched] | None
    ranking: bool

    @property
    def tables(self) -> list[str]:
        tracks = [file_search.TRACKS_FILE, file_search.TRACK_COUNTS_FILE] if self.tracker else []
        return [*([file_search.LABEL_NEXT_FILE] if self.ranking else []), *tracks]


class Recorder:
    """Takes the frames in order, and keeps `run` up to date. Those that could not be used are added to `skipped`."""

    def __init__(self, run: Detected, wanted: Wanted, write: Writer, out: OutputFolder, skipped: list[Skipped]) -> None:
        self._run, self._wanted, self._write, self._out, self.skipped = run, wanted, write, out, skipped
        self._calibration = functools.lru_cache(1)(lambda path, stack: calibration_of(Plane(path, stack=stack)))
        self.scores: list[tuple[str, list[float]]] = []

    def add(self, searched: Searched) -> None:
        if (tracker := self._wanted.tracker) is None:
            return self._record([(searched, None)])
        frame, pixels, found, _ = searched
        moment = Moment(frame.number or 0, frame.time)
        outputs = (found[key] for key in ("rois", "class_ids", "scores", "masks"))
        self._record(tracker.add(searched, moment, pixels.shape, *outputs))

    def finish(self) -> None:
        if self._wanted.tracker:
            self._record(self._wanted.tracker.finish())

    def _record(self, settled: Iterable[tuple[Searched, np.ndarray | None]]) -> None:
        for searched, track_ids in settled:
            frame, pixels, found, capped = searched
            extras = Extras(capped, track_ids, self._measure(searched) if self._wanted.measurements else {})
            if not self._run.images:
                mark_incomplete(self._out, _RUNNING)
            self._write(frame, pixels, found, extras)
            self._run.images += 1
            self._run.objects += len(found["scores"])
            if capped:
                self._run.capped.append(frame.name)
            if self._wanted.ranking:
                self.scores.append((frame.name, [round(score, 5) for score in found["scores"].tolist()]))

    def _measure(self, searched: Searched) -> dict[str, np.ndarray]:
        (frame, pixels, found, _), plane = searched, searched.frame.plane
        stated = self._calibration(str(plane.path), plane.stack) if plane else Calibration()
        masks = found["masks"] or Patches.from_boxes(pixels.shape, found["rois"])
        return measure(masks, stated.own_channels(pixels), self._wanted.pixel_size or stated.pixel_size(frame.number))


@contextlib.contextmanager
def recording(
    out: OutputFolder,
    run: Detected,
    source: Source,
    wanted: Wanted,
    names: Sequence[str],
    layout: KeypointLayout | None,
    report: Report,
) -> Iterator[Recorder]:
    """Write the folder when the block ends. It is marked as incomplete after an error, or with `run.interruption`."""
    info, skipped, failure = dict[str, object](), list(source.skipped), None
    kinds = {"pictures": wanted.pictures, "frames": wanted.frames}
    with writing_results(out, source, names, layout, report, info=info, skipped=skipped, **kinds) as write:
        recorder = Recorder(run, wanted, write, out, skipped)
        try:
            try:
                yield recorder
            finally:
                recorder.finish()
        except Exception as error:
            if not run.images:
                raise
            failure, run.interruption = error, f"It ended in an error: {type(error).__name__}: {error}"
        if not run.images:
            raise ValueError(f"No image of {source.files[0]} could be used, so nothing was written.")
        info["complete"] = not run.interruption
        for name in set(_OPTIONAL_TABLES) - set(wanted.tables):
            out.remove(name)
    if wanted.tracker:
        _write_tracks(out, run, wanted.tracker.tracks, names)
    if wanted.ranking:
        with out.writing(file_search.LABEL_NEXT_FILE) as path:
            uncertainty.write_ranking(path, uncertainty.ranked(recorder.scores))
    if run.interruption:
        total = source.count or "all the"
        mark_incomplete(out, f"They cover {run.images} of {total} images of {source.files[0]}. {run.interruption}")
    else:
        out.remove(file_search.INCOMPLETE_FILE)
    if failure:
        report(f"all after the first {run.images} image(s), whose results are in {out.path}, marked as incomplete.")
        raise failure


def _write_tracks(out: OutputFolder, run: Detected, tracks: Sequence[Track], names: Sequence[str]) -> None:
    def row(track: Track) -> list[object]:
        span = track.first.frame, track.last.frame, rounded_time(track.first.time), rounded_time(track.last.time)
        return [track.id, track.class_id, names[track.class_id], *span, track.frames, round(track.mean_score, 5)]

    write_table(out, file_search.TRACKS_FILE, _TRACK_COLUMNS.split(), map(row, tracks))
    counts = Counter(track.class_id for track in tracks)
    totals = [(class_id, name, counts[class_id]) for class_id, name in enumerate(names) if class_id]
    write_table(out, file_search.TRACK_COUNTS_FILE, ("class_id", "class", "count"), totals)
    run.tracked = dict.fromkeys(names[1:], 0)
    for _, name, count in totals:
        run.tracked[name] += count
