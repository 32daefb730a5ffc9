"""Writing each image's Detections into the folder of `mrcnn detect`, so that an early end keeps them."""

import contextlib
from collections.abc import Callable, Iterator

from mrcnn.datasets import file_search
from mrcnn.datasets.writers import uncertainty
from mrcnn.detections import Detections
from mrcnn.inference.detect.folder import PARTIAL_TABLES, mark_incomplete, picture_writer
from mrcnn.inference.detect.request import Detected, DetectOptions
from mrcnn.inference.detect.tables import Writer, coco_writer, counts_writer, csv_writer
from mrcnn.inference.detect.tracks import TrackTables
from mrcnn.inference.model import Model
from mrcnn.inference.sources import Skipped, Source
from mrcnn.io.calibration import as_pixel_size
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.keypoint_layout import layout_of

Report = Callable[[str], None]
_OPTIONAL_TABLES = file_search.LABEL_NEXT_FILE, file_search.TRACKS_FILE, file_search.TRACK_COUNTS_FILE
_RUNNING = (
    f"The run is still going, or was killed. Its rows so far are in {' and '.join(PARTIAL_TABLES)}. "
    "Any other table here is from an earlier run."
)


class Recorder:
    """Takes the Detections in their order, gives them to the writers, and keeps `run` up to date.

    Attributes:
        skipped: the images that could not be used, which the caller adds.
        scores: each image's name and scores, by which the images are ranked for labelling. A video gets no ranking.
    """

    def __init__(self, run: Detected, out: OutputFolder, source: Source) -> None:
        self._run, self._out, self._ranks = run, out, source.rate is None
        self.writers: list[Writer] = []
        self.skipped: list[Skipped] = list(source.skipped)
        self.scores: list[tuple[str, list[float]]] = []

    def add(self, found: Detections) -> None:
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
    tracks: TrackTables,
    report: Report,
) -> Iterator[Recorder]:
    """Write the folder when the block ends. It is marked as incomplete after an error, or with `run.interruption`."""
    recorder, info, failure = Recorder(run, out, source), dict[str, object](), None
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
            yield recorder
        except Exception as error:
            if not run.images:
                raise
            failure, run.interruption = error, f"It ended in an error: {type(error).__name__}: {error}"
        if not run.images:
            raise ValueError(f"No image of {source.name} could be used, so nothing was written.")
        info["complete"] = not run.interruption
        for name in set(_OPTIONAL_TABLES) - set(tables):
            out.remove(name)
    if request.track:
        run.tracked = tracks.write(names)
    if file_search.LABEL_NEXT_FILE in tables:
        with out.writing(file_search.LABEL_NEXT_FILE) as path:
            uncertainty.write_ranking(path, uncertainty.ranked(recorder.scores))
    if run.interruption:
        total = source.count or "all the"
        mark_incomplete(out, f"They cover {run.images} of {total} images of {source.name}. {run.interruption}")
    else:
        out.remove(file_search.INCOMPLETE_FILE)
    if failure:
        report(f"all after the first {run.images} image(s), whose results are in {out.path}, marked as incomplete.")
        raise failure
