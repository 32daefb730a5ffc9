"""Keeping the devices busy: while one step runs, the next is queued and the batch after that is being copied."""

import contextlib
import dataclasses
import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from mrcnn.config import Config
from mrcnn.datasets.dataset import DatasetError
from mrcnn.loader.batches import collate, padded_to
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import Example
from mrcnn.loader.loader import Batch, Loader, StatusSpans
from mrcnn.loader.order import Cursor, Size
from mrcnn.loader.workers import LoaderError
from mrcnn.network.distribute.replicas import place_on
from mrcnn.training.shared_trace import Inputs
from mrcnn.training.step import CompiledStep, Signature, StepReport, TrainingStep

# Optimising a new graph and choosing its convolution algorithms take up to this many times as long as tracing it.
_FIRST_RUN_OVER_TRACING = 10


@dataclass(frozen=True)
class Upload:
    """The batches of one step, on their way to the devices."""

    shards: "list[list[Future[Inputs]]]"  # by batch and replica
    signature: Signature  # of one shard

    def result(self) -> list[list[Inputs]]:
        return [[shard.result() for shard in shards] for shards in self.shards]


class Uploader:
    """Pads, stacks and copies batches to the devices, on a thread for each device.

    `anchors` gives the normalised anchors [A, 4] of a canvas.
    """

    def __init__(self, devices: Sequence[str], config: Config, anchors: Callable[[Size], np.ndarray]) -> None:
        self.devices, self.config, self._anchors = devices, config, anchors
        self._threads = ThreadPoolExecutor(len(devices), "mrcnn-upload")
        self._placed_anchors = functools.lru_cache(32 * len(devices))(lambda on, size: place_on(on, anchors(size)))
        self._signatures: dict[bool, Signature] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def start(self, batches: Sequence[Batch]) -> Upload:
        floats, each = _has_floats(batches), len(batches[0].examples) // len(self.devices)
        shards = [
            [
                self._threads.submit(self._place, device, batch.examples[at : at + each], batch.canvas, floats)
                for device, at in zip(self.devices, range(0, len(batch.examples), each), strict=True)
            ]
            for batch in batches
        ]
        return Upload(shards, self.signature_of(batches))

    def signature_of(self, batches: Sequence[Batch]) -> Signature:
        floats, each = _has_floats(batches), len(batches[0].examples) // len(self.devices)
        if floats not in self._signatures:
            self._signatures[floats] = self._signature(batches[0].examples[:each], batches[0].canvas, floats)
        return self._signatures[floats]

    def _arrays(self, examples: Sequence[Example], canvas: Size, floats: bool) -> dict[str, np.ndarray]:
        padded = [padded_to(example, canvas, self.config) for example in examples]
        if floats:
            padded = [dataclasses.replace(x, image=x.image.astype(np.float32, copy=False)) for x in padded]
        return collate(padded)

    def _place(self, device: str, examples: Sequence[Example], canvas: Size, floats: bool) -> Inputs:
        arrays = self._arrays(examples, canvas, floats)
        return {**place_on(device, arrays), "anchors": self._placed_anchors(device, canvas)}

    def _signature(self, examples: Sequence[Example], canvas: Size, floats: bool) -> Signature:
        """Return the signature of a shard, in which the sizes that vary between batches are None."""
        arrays = {**self._arrays(examples, canvas, floats), "anchors": self._anchors(canvas)}
        open_axes = {name: [1] for name in arrays if name.startswith("gt_")}
        if self.config.IMAGE_RESIZE_MODE not in ("square", "crop"):
            open_axes.update(images=[1, 2], anchors=[0], gt_masks=[1] if self.config.USE_MINI_MASK else [1, 2, 3])
        return {
            name: tf.TensorSpec([None if i in open_axes.get(name, ()) else n for i, n in enumerate(x.shape)], x.dtype)
            for name, x in arrays.items()
        }


def _has_floats(batches: Sequence[Batch]) -> bool:
    """All replicas get images of one dtype, so that there are two signatures at most."""
    return any(example.image.dtype != np.uint8 for batch in batches for example in batch.examples)


class Control(NamedTuple):
    """What Python tells a step."""

    activity: str  # This names the step in the message if it stalls.
    rate: float
    momentum: float
    flags: Sequence[float]  # These come back in the report's message, summed over the machines.


class Timing(NamedTuple):
    """The times of one step, in seconds."""

    waited: float  # how long the devices were idle, waiting for the step's images
    stepping: float  # from its launch, or from the end of the step before, to its end
    finished: float  # its end, by time.monotonic


class StepResult(NamedTuple):
    """A finished training step or validation batch."""

    position: int  # its index in the epoch, or in the validation
    report: StepReport
    image_ids: list[int]  # this machine's images
    cursor: Cursor  # the loader's place after the step's batches
    timing: Timing


class _Fetched(NamedTuple):
    upload: Upload
    image_ids: list[int]
    cursor: Cursor
    waited: float


class _Running(NamedTuple):
    position: int
    outcome: "Future[tuple[StepReport, Timing]]"
    fetched: _Fetched
    ticket: StatusSpans
    activity: str
    extra_seconds: float


class Feed:
    """Runs `step` on threads of its own, so that the caller's thread never waits for a copy to or from a device.

    Args:
        queue_depth: how many steps are queued behind the one whose report the caller gets.
        prefetch: whether the next step's batches are fetched before that report is.
    """

    def __init__(self, step: TrainingStep, queue_depth: int, prefetch: bool) -> None:
        self.step, self.replicas, self.queue_depth, self.prefetch = step, step.replicas, queue_depth, prefetch
        self._uploader = Uploader(step.replicas.devices, step.config, step.network.pyramid.anchors)
        self._launcher, self._reader = ThreadPoolExecutor(1, "mrcnn-step"), ThreadPoolExecutor(1, "mrcnn-report")
        self._running: deque[_Running] = deque()
        self._finished_at = 0.0
        self._failed = False
        self._untraced_validation: Batch | None = None

    def trace_validation_early(self, batch: Batch) -> None:
        """Have the validation of batches like this one traced while TensorFlow optimises the first step's graph."""
        self._untraced_validation = batch

    def close(self) -> None:
        """Stop the threads without waiting, since a step may be stuck in an all-reduce with a lost machine."""
        self._uploader.close()
        for threads in (self._launcher, self._reader):
            threads.shutdown(wait=False, cancel_futures=True)

    def run(
        self,
        loader: Loader,
        indices: range,
        begin: Callable[[int], Control],
        finish: Callable[[StepResult], bool],
        record: Callable[[StepResult], None] | None = None,
    ) -> None:
        """Take a training step for each of `indices`; or without `record`, work out a batch's validation losses.

        Args:
            begin: is called before a step is queued.
            finish: gets each finished step, and returns True to stop queueing steps.
            record: gets each finished step before `finish`, and also the steps that were queued when an error came.
        """
        compile_step = self.step.training if record else self.step.validation
        batches = self.step.config.GRADIENT_ACCUMULATION_STEPS if record else 1
        upcoming: _Fetched | Exception | None = None
        try:
            for index in indices:
                control, fetched = begin(index), upcoming or self._fetch(loader, batches)
                if isinstance(fetched, Exception):
                    raise fetched
                self.replicas.note(control.activity, float("inf"))
                started = time.monotonic()
                compiled = compile_step(fetched.upload.signature)
                extra_seconds = _FIRST_RUN_OVER_TRACING * (time.monotonic() - started)
                self.replicas.note(control.activity, extra_seconds)
                ticket, status = loader.status()
                outcome = self._submit(compiled, fetched, control, status)
                self._running.append(_Running(index, outcome, fetched, ticket, control.activity, extra_seconds))
                if self._untraced_validation:
                    self.replicas.note(control.activity, float("inf"))
                    self.step.validation(self._uploader.signature_of([self._untraced_validation]))
                    self._untraced_validation = None
                upcoming = self._fetch(loader, batches) if self.prefetch and index != indices[-1] else None
                if len(self._running) > self.queue_depth and finish(self._collect(loader, record)):
                    break
            while self._running:
                finish(self._collect(loader, record))
            if upcoming:
                loader.seek(fetched.cursor)  # type: ignore[union-attr]
        finally:
            with contextlib.suppress(Exception):  # Only the first error is reported.
                while self._running:
                    self._collect(loader, record)

    def _fetch(self, loader: Loader, count: int) -> _Fetched | Exception:
        """Start uploading the next `count` batches. A fault in the data is returned, to raise when its step is due."""
        asked = time.monotonic()
        try:
            batches = [loader.next_batch() for _ in range(count)]
        except (DatasetError, LoaderError, UnreadableImageError) as error:
            return error
        idle = not self._running or self._running[-1].outcome.done()
        waited = time.monotonic() - max(asked, self._finished_at) if idle else 0.0
        image_ids = [example.image_id for batch in batches for example in batch.examples]
        return _Fetched(self._uploader.start(batches), image_ids, loader.cursor, waited)

    def _submit(
        self, compiled: CompiledStep, fetched: _Fetched, control: Control, status: np.ndarray
    ) -> "Future[tuple[StepReport, Timing]]":
        def launch() -> tuple[float, tf.Tensor]:
            if self._failed:  # The step behind a failed step must not be taken in its place.
                raise CancelledError
            self._failed = True
            batches = fetched.upload.result()
            self.step.set_control(control.rate, control.momentum, [*control.flags, *status.tolist()])
            launched = time.monotonic(), compiled(batches)
            self._failed = False
            return launched

        def read(launched: "Future[tuple[float, tf.Tensor]]") -> tuple[StepReport, Timing]:
            started, vector = launched.result()
            report, before = self.step.read_report(vector), self._finished_at
            self._finished_at = time.monotonic()
            return report, Timing(fetched.waited, self._finished_at - max(started, before), self._finished_at)

        return self._reader.submit(read, self._launcher.submit(launch))

    def _collect(self, loader: Loader, record: Callable[[StepResult], None] | None) -> StepResult:
        running = self._running[0]
        self.replicas.note(running.activity, running.extra_seconds)
        try:
            report, timing = self.replicas.result(running.outcome)
        except Exception:  # A Ctrl-C is not caught, and leaves the step in the queue, since it runs all the same.
            self._running.clear()
            raise
        self._running.popleft()
        self.replicas.note(running.activity)
        loader.merge_status(running.ticket, report.message[len(report.message) - loader.status_size :])
        result = StepResult(running.position, report, running.fetched.image_ids, running.fetched.cursor, timing)
        if record:
            record(result)
        return result


def step_once(
    step: TrainingStep, batches: Sequence[Sequence[Example]], rate: float | None = None, momentum: float = 0
) -> StepReport:
    """Take one step on examples of one size, and wait for it. Without a `rate`, only work out their losses."""
    with contextlib.closing(Uploader(step.replicas.devices, step.config, step.network.pyramid.anchors)) as uploader:
        upload = uploader.start([Batch(list(examples), examples[0].image.shape[:2]) for examples in batches])
        step.set_control(rate or 0, momentum)
        compiled = step.validation(upload.signature) if rate is None else step.training(upload.signature)
        return step.read_report(compiled(upload.result()))
