"""`mrcnn.detect`: from an image, a folder, a video or a dataset to a folder of tables and pictures."""

import contextlib
import functools
import itertools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from mrcnn import datasets
from mrcnn.arguments import FilePath, check_setting_names
from mrcnn.datasets.file_search import COCO_FILE, COUNTS_FILE, INCOMPLETE_FILE, is_export_of_results
from mrcnn.datasets.problems import some
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.datasets.writers.destination import check_destination
from mrcnn.detections import Detections
from mrcnn.inference import sources
from mrcnn.inference.detect import folder
from mrcnn.inference.detect.recording import Report, recording
from mrcnn.inference.detect.request import Detected, DetectOptions
from mrcnn.inference.limit import InstanceLimitWarning, describe_limits
from mrcnn.inference.loading import devices_for, load
from mrcnn.inference.model import HasModel, Model, as_model
from mrcnn.inference.sources import Frame
from mrcnn.inference.tracking.tracker import Tracker
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.io.signals import deferred_stop, stop_for
from mrcnn.io.threads import map_in_order
from mrcnn.loader.placement import tile_side
from mrcnn.structures.tiles import tile_boxes
from mrcnn.weights.sources import is_local

RUNS = Path("runs/detect")
Skip = Callable[[Frame, str], None]  # It takes a frame that cannot be used, and the cause.
Batch = list[tuple[Frame, np.ndarray]]


def detect(
    model: FilePath | Model | HasModel,
    source: FilePath,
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
    written and marked as incomplete, and the interruption is then raised.

    Args:
        model: a checkpoint, or a model that is loaded already. A loaded model takes no `min_score`, names or settings.
        source: an image, a TIFF stack, a folder, a video, or anything that `datasets.load` opens.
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
    request = DetectOptions(**{name: given[name] for name in DetectOptions.__annotations__})
    check_setting_names("detect", settings)
    if min_score is not None:
        settings["DETECTION_MIN_CONFIDENCE"] = min_score

    def warn(fault: str) -> None:
        warnings.warn(f"Skipped: {fault}", stacklevel=1)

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
    return load(checkpoint, class_names=class_names, **{**devices_for(checkpoint, source.count, settings), **settings})


def run_detection(
    request: DetectOptions,
    open_model: Callable[[sources.Source], Model],
    tell: Report,
    checkpoint: FilePath | None = None,
) -> Detected:
    """Do the work of `detect`. Bad input is refused before `open_model` is called. `tell` gets each fault at once."""
    with _pixel_limit(request.max_megapixels), contextlib.ExitStack() as stack:
        source = sources.open_source(Path(request.source), request.split, request.stack)
        tracker, name = _tracker_for(request, source), source.files[0].stem or "images"
        out = OutputFolder(request.out, "detect") if request.out else OutputFolder.new(RUNS, name, "detect")
        stack.enter_context(out.claimed())
        checkpoints = [Path(checkpoint)] if checkpoint and is_local(os.fspath(checkpoint)) else []
        also = [*request.optional_tables(source), *filter(None, [request.format])]
        inputs = [*source.files, *checkpoints]
        folder.check_room(out, inputs, also, pictures=request.pictures, frames=request.keeps_frames)
        if request.format:
            check_destination(out.path / request.format, [out.path / COCO_FILE])
        model = open_model(source)
        if request.overlap is not None and not request.tile:
            if not (side := tile_side(model.config)):
                raise ValueError("--overlap is that of tiles. Give their side too, as in --tile 1024.")
            tile_boxes((1, 1), side, request.overlap)

        run = Detected(out.path)
        try:
            _search_all(model, source, request, tracker, out, run, tell)
        finally:
            _warn_of_capped(run.capped, model)
        if request.format and run.stop_signal:
            run.notes.append(f"Nothing was written as {request.format}. `mrcnn dataset` writes what {COCO_FILE} has.")
        elif request.format:
            _export(out, run, request.format, request.stack, tell)
        elif not request.keeps_frames and (source.video or any(frame.path is None for frame in source.frames())):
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


def _tracker_for(request: DetectOptions, source: sources.Source) -> Tracker[Detections] | None:
    if not request.track:
        return None
    sources.check_ordered(source)
    return Tracker(request.track_gap, request.track_min_frames, source.video.rate if source.video else None)


def _search_all(
    model: Model,
    source: sources.Source,
    request: DetectOptions,
    tracker: Tracker[Detections] | None,
    out: OutputFolder,
    run: Detected,
    tell: Report,
) -> None:
    def report(fault: str) -> None:
        run.faults.append(fault)
        tell(fault)

    def skip(frame: Frame, fault: str) -> None:
        recorder.skipped.append(sources.Skipped(frame.name, frame.number, frame.time))
        report(fault)

    for fault in source.faults:
        report(fault)
    with (
        deferred_stop("Writing the results so far. Ctrl-C again stops at once, without them.") as stop,
        recording(out, run, source, request, model, tracker, report) as recorder,
        tqdm(total=source.count, unit=" images", mininterval=0.2 if sys.stderr.isatty() else 30) as progress,
        contextlib.ExitStack() as searches,
    ):
        done = -len(source.faults)
        batches, search = _read_batches(source.frames(), model, skip), functools.partial(_search, model, request)
        for results in searches.enter_context(contextlib.closing(map_in_order(search, batches, model.concurrency))):
            for frame, found in results:
                if isinstance(found, str):
                    skip(frame, found)
                else:
                    recorder.add(found)
                    done += 1
            progress.update(min(done + len(run.faults), source.count or sys.maxsize) - progress.n)
            if stop.number:
                run.interruption = f"It was stopped by {signal.Signals(stop.number).name}."
                break
        if source.video and not run.interruption and (shortfall := source.video.shortfall()):
            report(shortfall)
    run.stop_signal = stop.number


def _read_batches(frames: Iterator[Frame], model: Model, skip: Skip) -> Iterator[Batch]:
    """Yield the frames with their pixels. The next batch is read while the caller works on this one."""
    config, shared_file = model.config, threading.Lock()

    def read(frame: Frame) -> tuple[Frame, np.ndarray | str]:
        try:
            with contextlib.nullcontext() if frame.path else shared_file:
                if frame.plane:
                    frame.plane.check_guess(config.IMAGE_CHANNEL_COUNT)
                return frame, frame.load()
        except (OSError, ValueError) as error:
            return frame, str(error)

    def readable() -> Iterator[tuple[Frame, np.ndarray]]:
        for frame, pixels in map_in_order(read, frames, model.concurrency):
            if isinstance(pixels, str):
                skip(frame, pixels)
            else:
                yield frame, pixels

    # With several threads, each one's batch is for one device.
    loaded, size = readable(), max(config.IMAGES_PER_GPU if model.concurrency > 1 else config.BATCH_SIZE, 1)
    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(list, itertools.islice(loaded, size))
        while batch := ahead.result():
            ahead = reader.submit(list, itertools.islice(loaded, size))
            yield batch


def _search(model: Model, request: DetectOptions, batch: Batch) -> list[tuple[Frame, Detections | str]]:
    """Return each frame with its Detections, or with the cause if the model cannot take it."""
    of_one_image: tuple[type[Exception], ...] = (ValueError, *model.engine.memory_errors)
    try:
        results = model.find([pixels for _, pixels in batch], tile=request.tile, overlap=request.overlap)
    except of_one_image as error:
        if len(batch) > 1:
            return [result for one in batch for result in _search(model, request, [one])]
        cause = error if isinstance(error, ValueError) else "There is not enough memory for it. Try --tile."
        frame = batch[0][0]
        return [(frame, f"{frame.path or frame.name}: {cause}")]
    for (frame, _), found in zip(batch, results, strict=True):
        found.image_name, found.page, found.frame_time = frame.name, frame.number, frame.time
        if frame.plane:
            found.path, found.stack = str(frame.plane.path), frame.plane.stack
    return [(frame, found) for (frame, _), found in zip(batch, results, strict=True)]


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
