"""From a source's frames to their Detections, in order. `mrcnn.detect` and `Model.stream` both run this pipeline."""

import contextlib
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mrcnn.arguments import FilePath, check_counts
from mrcnn.config import Config
from mrcnn.detections import Detections
from mrcnn.inference import sources
from mrcnn.inference.engine import Engine
from mrcnn.inference.sources import Frame, Source
from mrcnn.inference.tracking.tracker import Moment, Track, Tracker
from mrcnn.io.stacks import check_stack_value
from mrcnn.io.threads import map_in_order, read_ahead
from mrcnn.loader.placement import tile_side
from mrcnn.structures.tiles import tile_boxes

Skip = Callable[[str, Frame | None], None]  # It takes a fault, and the frame if the fault concerns only one.
Batch = list[tuple[Frame, np.ndarray | str]]  # Each frame has its pixels, or the reason why it cannot be read.


class Finder(Protocol):
    """The members of a Model that the pipeline uses. Model imports this module, so it cannot be named here."""

    engine: Engine

    @property
    def config(self) -> Config: ...

    @property
    def concurrency(self) -> int: ...

    def find(self, images: Iterable[np.ndarray], *, tile: int | None, overlap: int | None) -> list[Detections]: ...

    def warn_if_capped(self, results: Sequence[Detections], *, tiled: bool, stacklevel: int) -> None: ...


@dataclass(kw_only=True)
class SearchOptions:
    """The arguments that `mrcnn.detect` and `Model.stream` share."""

    source: FilePath | int = field(repr=False)  # An address may hold a password.
    split: str | None
    stack: str | None
    tile: int | None
    overlap: int | None
    track: bool
    track_gap: int | None
    track_min_frames: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | int):
            kind = type(self.source).__name__
            raise TypeError(f"Expected a path, an address or a camera's number, received {kind}. Call the model on it.")
        check_counts(tile=self.tile, track_gap=self.track_gap, track_min_frames=self.track_min_frames)
        check_stack_value(self.stack)
        if self.tile:
            tile_boxes((1, 1), self.tile, self.overlap)
        if (self.track_gap or self.track_min_frames) and not self.track:
            raise ValueError("--track-gap and --track-min-frames are settings of tracking. Pass --track too.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Source]:
        with contextlib.closing(sources.open_source(self.source, self.split, self.stack)) as source:
            if self.track:
                sources.check_ordered(source)
            yield source

    def check_overlap(self, config: Config) -> None:
        """Refuse an overlap that does not suit the model's own tiles."""
        if self.overlap is not None and not self.tile:
            if not (side := tile_side(config)):
                raise ValueError("--overlap is that of tiles. Give their side too, as in --tile 1024.")
            tile_boxes((1, 1), side, self.overlap)

    def tracker_for(self, source: Source, on_end: Callable[[Track], None]) -> Tracker[Detections] | None:
        if not self.track:
            return None
        rate = source.video.rate if source.video else None
        return Tracker(self.track_gap, self.track_min_frames, rate, drops_frames=bool(source.live), on_end=on_end)


def stream(model: Finder, options: SearchOptions) -> Generator[Detections, None, None]:
    """Do the work of `Model.stream`."""
    options.check_overlap(model.config)
    with options.opened() as source:
        tracker, is_empty = options.tracker_for(source, lambda _: None), True
        with contextlib.closing(search(model, source, options, tracker, lambda x, _: warn_of_fault(x))) as results:
            for found in results:
                model.warn_if_capped([found], tiled=bool(options.tile or model.config.IMAGE_SCALE), stacklevel=2)
                is_empty = False
                yield found
        if is_empty:
            raise ValueError(f"No image of {source.name} could be used.")


def warn_of_fault(fault: str) -> None:
    warnings.warn(f"Skipped: {fault}", stacklevel=1)


def search(
    model: Finder,
    source: Source,
    options: SearchOptions,
    tracker: Tracker[Detections] | None,
    skip: Skip,
    stopped: Callable[[], bool] = lambda: False,
) -> Generator[Detections, None, None]:
    """Yield each frame's Detections, until the source ends or `stopped` returns True.

    The frames that the tracker holds back are yielded at the end, and also before an error is raised.
    """
    with contextlib.closing(_untracked(model, source, options, skip, stopped)) as results:
        if tracker is None:
            yield from results
            return
        try:
            for found in results:
                moment, size = Moment(found.page or 0, found.frame_time), found.image.shape
                objects = found.boxes, found.class_ids, found.scores, found.patches
                yield from _with_ids(tracker.add(found, moment, size, *objects))
        except Exception:
            yield from _with_ids(tracker.finish())
            raise
        yield from _with_ids(tracker.finish())


def _with_ids(settled: Iterable[tuple[Detections, np.ndarray]]) -> Iterator[Detections]:
    for found, track_ids in settled:
        found.track_ids = track_ids
        yield found


def _untracked(
    model: Finder, source: Source, options: SearchOptions, skip: Skip, stopped: Callable[[], bool]
) -> Generator[Detections, None, None]:
    for fault in source.faults:
        skip(fault, None)
    batches: Generator[Batch, None, None]
    if source.live:
        # A frame is taken only when the network is free, because a frame that waits in a queue grows old.
        frames = sources.named_frames(source.live.timed_frames(stopped), source.stem)
        batches, threads = ([(frame, frame.load())] for frame in frames), 1
    else:
        batches, threads = read_ahead(_read_batches(source, model)), model.concurrency
    searched = map_in_order(functools.partial(_search_batch, model, options), batches, threads)
    with contextlib.closing(batches), contextlib.closing(searched):
        for results in searched:
            for frame, found in results:
                if not isinstance(found, str):
                    yield found
                elif source.live:  # Every later frame would fail in the same way, without end.
                    raise ValueError(found)
                else:
                    skip(found, frame)
            if stopped():
                return
    if source.video and (shortfall := source.video.shortfall()):
        skip(shortfall, None)


def _read_batches(source: Source, model: Finder) -> Generator[Batch, None, None]:
    config, threads, shared_file = model.config, model.concurrency, threading.Lock()

    def read(frame: Frame) -> tuple[Frame, np.ndarray | str]:
        try:
            with contextlib.nullcontext() if frame.path else shared_file:
                if frame.plane:
                    frame.plane.check_guess(config.IMAGE_CHANNEL_COUNT)
                return frame, frame.load()
        except (OSError, ValueError) as error:
            return frame, str(error)

    # With several threads, each one's batch is for one device.
    size = max(config.IMAGES_PER_GPU if threads > 1 else config.BATCH_SIZE, 1)
    with (
        contextlib.closing(source.frames()) as frames,
        contextlib.closing(map_in_order(read, frames, threads)) as loaded,
    ):
        while batch := list(itertools.islice(loaded, size)):
            yield batch


def _search_batch(model: Finder, options: SearchOptions, batch: Batch) -> list[tuple[Frame, Detections | str]]:
    """Return each frame with its Detections, or with the cause if it cannot be read or the model cannot take it."""
    of_one_image: tuple[type[Exception], ...] = (ValueError, *model.engine.memory_errors)
    images = [pixels for _, pixels in batch if not isinstance(pixels, str)]
    try:
        results = iter(model.find(images, tile=options.tile, overlap=options.overlap) if images else ())
    except of_one_image as error:
        if len(batch) > 1:
            return [result for one in batch for result in _search_batch(model, options, [one])]
        cause = error if isinstance(error, ValueError) else "There is not enough memory for it. Try --tile."
        frame = batch[0][0]
        return [(frame, f"{frame.path or frame.name}: {cause}")]
    return [(frame, x if isinstance(x, str) else _labelled(next(results), frame)) for frame, x in batch]


def _labelled(found: Detections, frame: Frame) -> Detections:
    found.image_name, found.page, found.frame_time = frame.name, frame.number, frame.time
    if frame.plane:
        found.path, found.stack = str(frame.plane.path), frame.plane.stack
    return found
