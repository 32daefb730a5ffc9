"""Writing each image's Detections into the folder of `mrcnn detect`, so that an early end keeps them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mrcnn.datasets import file_search
from mrcnn.datasets.writers import uncertainty
from mrcnn.detections import Detections
from mrcnn.inference.detect.folder import PARTIAL_TABLES, mark_incomplete, picture_writer
from mrcnn.inference.detect.request import Detected, DetectOptions
from mrcnn.inference.detect.tables import Writer, coco_writer, counts_writer, csv_writer, rounded_time
from mrcnn.inference.model import Model
from mrcnn.inference.sources import Skipped, Source
from mrcnn.inference.tracking.tracker import Moment, Track, Tracker
from mrcnn.io.calibration import as_pixel_size
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.tables import write_table
from mrcnn.keypoint_layout import layout_of

Report = Callable[[str], None]
_TRACK_COLUMNS = "track_id class_id class first_frame last_frame first_time last_time frames mean_score"
_OPTIONAL_TABLES = file_search.LABEL_NEXT_FILE, file_search.TRACKS_FILE, file_search.TRACK_COUNTS_FILE
_RUNNING = (
    f"The run is still going, or was killed. Its rows so far are in {' and '.join(PARTIAL_TABLES)}. "
    "Any other table here is from an earlier run."
)


class Recorder:
    """Takes the Detections in their order, gives them to the tracker and the writers, and keeps `run` up to date.

    Attributes:
        skipped: the images that could not be used, which the caller adds.
        scores: each image's name and scores, by which the images are ranked for labelling. A video gets no ranking.
    """

    def __init__(self, run: Detected, out: OutputFolder, source: Source, tracker: Tracker[Detections] | None) -> None:
        self._run, self._out, self._tracker, self._ranks = run, out, tracker, source.video is None
        self.writers: list[Writer] = []
        self.skipped: list[Skipped] = list(source.skipped)
        self.scores: list[tuple[str, list[float]]] = []

    def add(self, found: Detections) -> None:
        if self._tracker is None:
            return self._write(found)
        moment, objects = Moment(found.page or 0, found.frame_time), (found.boxes, found.class_ids, found.scores)
        self._write_tracked(self._tracker.add(found, moment, found.image.shape, *objects, found.patches))

    def finish(self) -> None:
        """Write the frames that the tracker still holds back."""
        if self._tracker:
            self._write_tracked(self._tracker.finish())

    def _write_tracked(self, settled: Iterable[tuple[Detections, np.ndarray]]) -> None:
        for found, track_ids in settled:
            found.track_ids = track_ids
            self._write(found)

    def _write(self, found: Detections) -> None:
        if not self._run.images:
            mark_incomplete(self._out, _RUNNING)
        for write in self.writers:
            write(found)
        self._run.images += 1
        self._run.objects += len(found)
        if found.capped:
            self._run.capped.append(str(found.image_name))
        if self._ranks:
            self.scores.append((str(found.image_name), [round(score, 5) for score in found.scores.tolist()]))


@contextlib.contextmanager
def recording(
    out: OutputFolder,
    run: Detected,
    source: Source,
    request: DetectOptions,
    model: Model,
    tracker: Tracker[Detections] | None,
    report: Report,
) -> Iterator[Recorder]:
    """Write the folder when the block ends. It is marked as incomplete after an error, or with `run.interruption`."""
    recorder, info, failure = Recorder(run, out, source, tracker), dict[str, object](), None
    names, tables = model.class_names, request.optional_tables(source)
    pixel_size = None if request.pixel_size is None else as_pixel_size(request.pixel_size)
    measure = request.measure or bool(pixel_size)
    wanted = {"pictures": request.pictures, "frames": request.keeps_frames}
    with (
        csv_writer(out, numbered=source.numbered, measure=measure, pixel_size=pixel_size) as write_csv,
        counts_writer(out, names, source.numbered, recorder.skipped) as write_counts,
        coco_writer(out, names, layout_of(model.config), info) as write_coco,
        picture_writer(out, source, report, model.concurrency, **wanted) as write_pictures,
    ):
        # The CSV comes first because it measures. If that fails, no table has a part of the image.
        recorder.writers = [write_csv, write_coco, write_counts, write_pictures]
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
        for name in set(_OPTIONAL_TABLES) - set(tables):
            out.remove(name)
    if tracker:
        _write_tracks(out, run, tracker.tracks, names)
    if file_search.LABEL_NEXT_FILE in tables:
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
