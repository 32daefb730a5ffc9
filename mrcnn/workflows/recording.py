"""From searched frames to the folder of `mrcnn detect`: tracking, measuring, and keeping what an early end leaves."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mrcnn.datasets import predictions
from mrcnn.datasets.calibration import Calibration, PixelSize
from mrcnn.datasets.writers import uncertainty
from mrcnn.geometry.patches import Patches
from mrcnn.keypoint_layout import KeypointLayout
from mrcnn.media.growing_table import write_table
from mrcnn.media.outputs import PARTIAL_TABLES, mark_incomplete, writing_results
from mrcnn.media.planes import Plane
from mrcnn.media.sources import Skipped, Source, calibration_of
from mrcnn.media.tables import Extras, Writer, rounded_time
from mrcnn.outputs.folder import OutputFolder
from mrcnn.results.measurements import measure
from mrcnn.results.tracks import Moment, Track, Tracker
from mrcnn.workflows.detected import Detected
from mrcnn.workflows.searching import Report, Searched

_TRACK_COLUMNS = "track_id class_id class first_frame last_frame first_time last_time frames mean_score"
_OPTIONAL_TABLES = predictions.LABEL_NEXT_FILE, predictions.TRACKS_FILE, predictions.TRACK_COUNTS_FILE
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
        tracks = [predictions.TRACKS_FILE, predictions.TRACK_COUNTS_FILE] if self.tracker else []
        return [*([predictions.LABEL_NEXT_FILE] if self.ranking else []), *tracks]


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
        with out.writing(predictions.LABEL_NEXT_FILE) as path:
            uncertainty.write_ranking(path, uncertainty.ranked(recorder.scores))
    if run.interruption:
        total = source.count or "all the"
        mark_incomplete(out, f"They cover {run.images} of {total} images of {source.files[0]}. {run.interruption}")
    else:
        out.remove(predictions.INCOMPLETE_FILE)
    if failure:
        report(f"all after the first {run.images} image(s), whose results are in {out.path}, marked as incomplete.")
        raise failure


def _write_tracks(out: OutputFolder, run: Detected, tracks: Sequence[Track], names: Sequence[str]) -> None:
    def row(track: Track) -> list[object]:
        span = track.first.frame, track.last.frame, rounded_time(track.first.time), rounded_time(track.last.time)
        return [track.id, track.class_id, names[track.class_id], *span, track.frames, round(track.mean_score, 5)]

    write_table(out, predictions.TRACKS_FILE, _TRACK_COLUMNS.split(), map(row, tracks))
    counts = Counter(track.class_id for track in tracks)
    totals = [(class_id, name, counts[class_id]) for class_id, name in enumerate(names) if class_id]
    write_table(out, predictions.TRACK_COUNTS_FILE, ("class_id", "class", "count"), totals)
    run.tracked = dict.fromkeys(names[1:], 0)
    for _, name, count in totals:
        run.tracked[name] += count
