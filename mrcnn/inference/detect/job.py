"""`mrcnn.detect`: from an image, a folder, a video or a dataset to a folder of tables and pictures."""

import contextlib
import dataclasses
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.datasets.file_search import COCO_FILE, COUNTS_FILE, INCOMPLETE_FILE, is_export_of_results
from mrcnn.datasets.problems import some
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.datasets.writers.destination import check_destination
from mrcnn.inference import sources, streaming
from mrcnn.inference.detect import folder
from mrcnn.inference.detect.recording import Report, recording
from mrcnn.inference.detect.request import Detected, DetectOptions
from mrcnn.inference.detect.tracks import track_tables
from mrcnn.inference.limit import InstanceLimitWarning, describe_limits
from mrcnn.inference.loading import devices_for, load
from mrcnn.inference.model import HasModel, Model, as_model
from mrcnn.inference.sources import Frame
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.signals import deferred_stop, stop_for
from mrcnn.io.threads import write_behind
from mrcnn.weights.sources import is_local

RUNS = Path("runs/detect")


def detect(
    model: FilePath | Model | HasModel,
    source: FilePath | int,
    out: FilePath | None = None,
    *,
    min_score: float | None = None,
    split: str | None = None,
    stack: str | None = None,
    tile: int | None = None,
    overlap: int | None = None,
    max_megapixels: int | None = None,
    pictures: bool = True,
    save_frames: bool = False,
    format: str | None = None,
    measure: bool = False,
    pixel_size: str | float | tuple[float, float] | None = None,
    track: bool = False,
    track_gap: int | None = None,
    track_min_frames: int | None = None,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> Detected:
    """Find the objects in an image, a folder, a video or a dataset, and write tables and pictures, as `mrcnn detect`.

    An image that cannot be used is skipped with a warning. After Ctrl-C, SIGTERM or an error, the results so far are
    written and marked as incomplete, and the interruption is then raised. Ctrl-C is the normal end of a live source,
    so its results are then complete, and are returned.

    Args:
        model: a checkpoint, or a model that is loaded already. A loaded model takes no `min_score`, names or settings.
        source: an image, a TIFF stack, a folder, a video, a camera's number, an address such as rtsp://host/path, or
            anything that `datasets.load` opens. Frames of a camera or an address are dropped in order to keep up.
        out: the folder for the results. By default it is a new one in runs/detect.
        min_score: the lowest score that is kept. By default it is the checkpoint's.
        split: of a dataset, "train", "val" or "test".
        stack: what a TIFF's pages are, "channels" or "images", where the file does not say.
        tile: cut each image into squares with this many pixels a side.
        overlap: the fewest pixels that neighbouring tiles share.
        max_megapixels: the largest image that is read.
        pictures: whether to draw the objects.
        save_frames: also write the images that have no file, such as a video's frames.
        format: also write the detections for a labelling tool, as `datasets.write` does, in a subfolder of that name.
        measure: add each object's position, shape and intensities to detections.csv.
        pixel_size: measure, and in real units too: micrometres, (width, height), or text such as "2 mm".
        track: give the objects of a video or a time series lasting ids, and count each once.
        track_gap: for how many frames an object may go undetected and keep its id. By default it is one second.
        track_min_frames: in how many frames in a row an object has to be detected to count. By default it is
            a sixth of a second.
        class_names: as for `load`.
        settings: any of Config's, as for `load`.
    """
    given = locals()
    request = DetectOptions(**{x.name: given[x.name] for x in dataclasses.fields(DetectOptions)})
    check_setting_names("detect", settings)
    if min_score is not None:
        settings["DETECTION_MIN_CONFIDENCE"] = min_score

    warn = streaming.warn_of_fault
    if isinstance(model, str | os.PathLike):
        run = run_detection(request, lambda source: load_for(source, model, class_names, settings), warn, model)
    else:
        loaded = as_model(model)
        if settings or class_names:
            raise ValueError("The model is loaded already. Pass min_score, class names and settings to mrcnn.load.")
        run = run_detection(request, lambda _: loaded, warn)
    if run.stop_signal:
        raise stop_for(run.stop_signal)
    return run


def load_for(
    source: sources.Source, checkpoint: FilePath, class_names: Sequence[str] | None, settings: Mapping[str, Any]
) -> Model:
    """Load the model on as many GPUs as `source` can keep busy, unless the settings say otherwise."""
    if settings.get("IMAGE_RESIZE_MODE") == "crop":
        raise ValueError("IMAGE_RESIZE_MODE=crop looks at a random part of each image. Use pad64, or --tile.")
    devices = devices_for(checkpoint, 1 if source.live else source.count, settings)
    return load(checkpoint, class_names=class_names, **{**devices, **settings})


def run_detection(
    request: DetectOptions,
    open_model: Callable[[sources.Source], Model],
    tell: Report,
    checkpoint: FilePath | None = None,
) -> Detected:
    """Do the work of `detect`. Bad input is refused before `open_model` is called. `tell` gets each fault at once."""
    with _pixel_limit(request.max_megapixels), contextlib.ExitStack() as stack:
        source = stack.enter_context(request.opened())
        out = OutputFolder(request.out, "detect") if request.out else OutputFolder.new(RUNS, source.stem, "detect")
        stack.enter_context(out.claimed())
        checkpoints = [Path(checkpoint)] if checkpoint and is_local(os.fspath(checkpoint)) else []
        also = [*request.optional_tables(source), *filter(None, [request.format])]
        inputs = [*source.files, *checkpoints]
        folder.check_room(out, inputs, also, pictures=request.pictures, frames=request.keeps_frames)
        if request.format:
            check_destination(out.path / request.format, [out.path / COCO_FILE])
        model = open_model(source)
        request.check_overlap(model.config)

        run = Detected(out.path)
        try:
            _search_all(model, source, request, out, run, tell)
        finally:
            _warn_of_capped(run.capped, model)
        if request.format and run.stop_signal:
            run.notes.append(f"Nothing was written as {request.format}. `mrcnn dataset` writes what {COCO_FILE} has.")
        elif request.format:
            _export(out, run, request.format, request.stack, tell)
        elif not request.keeps_frames and (source.rate or any(frame.path is None for frame in source.frames())):
            run.notes.append("These images have no files. To open the JSON as a dataset, run again with --save-frames.")
        run.notes += [
            f"{out.path / name} is from an earlier run, so its objects and ids are not those of these tables."
            for name in WRITTEN_FORMATS
            if is_export_of_results(out.path, name) and not (run.export and name == request.format)
        ]
        return run


@contextlib.contextmanager
def _pixel_limit(megapixels: int | None) -> Iterator[None]:
    usual = Image.MAX_IMAGE_PIXELS
    if megapixels:
        Image.MAX_IMAGE_PIXELS = megapixels * 10**6 // 2  # Pillow refuses an image at twice this value.
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = usual


def _search_all(
    model: Model, source: sources.Source, request: DetectOptions, out: OutputFolder, run: Detected, tell: Report
) -> None:
    """Run the network on this thread, while one other thread reads the next images and another writes the last."""

    def report(fault: str) -> None:
        run.faults.append(fault)
        tell(fault)

    def skip(fault: str, frame: Frame | None) -> None:
        if frame:
            recorder.skipped.append(sources.Skipped(frame.name, frame.number, frame.time))
            advance()
        report(fault)

    def advance() -> None:
        progress.update(int(progress.n != source.count))  # A video may have more frames than its header says.

    with (
        deferred_stop("Writing the results so far. Ctrl-C again stops at once, without them.") as stop,
        track_tables(out, request, source) as tracks,
        recording(out, run, source, request, model, tracks, report) as recorder,
        write_behind(recorder.add, max(model.concurrency, model.config.BATCH_SIZE)) as write,
        tqdm(total=source.count, unit=" images", mininterval=0.2 if sys.stderr.isatty() else 30) as progress,
    ):
        results = streaming.search(model, source, request, tracks.tracker, skip, lambda: bool(stop.number))
        with contextlib.closing(results):
            for found in results:
                write(found)
                advance()
        if stop.number and not source.live:
            run.interruption = f"It was stopped by {signal.Signals(stop.number).name}."
        elif source.live and not stop.number:
            run.notes.append(f"{source.name} ended the stream.")
    run.dropped = source.live.dropped if source.live else 0
    run.stop_signal = 0 if source.live and stop.number == signal.SIGINT else stop.number


def _export(out: OutputFolder, run: Detected, format: str, stack: str | None, tell: Report) -> None:
    unwritten = f"The tables are whole, but {format}/ has not been written. Any that is here is an earlier run's."
    folder.mark_incomplete(out, unwritten)
    # The reader's warnings would be about the other photos in the source's folder, so they are turned off.
    found = datasets.load_splits(out.path / COCO_FILE, stack=stack, warn=False)
    run.export = datasets.write(found, out.path / format, format)
    out.remove(INCOMPLETE_FILE)
    if missing := run.images - len(run.export.files):
        run.faults.append(f"{missing} image(s) in the {format} export, as their files could not be read again.")
        tell(run.faults[-1])


def _warn_of_capped(names: Sequence[str], model: Model) -> None:
    if names:
        warnings.warn(
            f"{len(names)} image(s) reached {describe_limits(model.engine.config, model.rules)}, so their "
            f"counts may be too low: {some(names)}. {COUNTS_FILE} marks them as capped. A limit that you set holds. "
            "Leave it out, and a trained model from mrcnn.load makes room.",
            InstanceLimitWarning,
            stacklevel=4,
        )
