"""The worker processes that make examples. If a worker dies or stalls, the error names its image."""

import contextlib
import gc
import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import cloudpickle
import cv2
import loky
import loky.backend
import loky.backend.resource_tracker

from mrcnn.config import Config
from mrcnn.datasets.dataset import DatasetError, describe_image
from mrcnn.io.signals import ignore_stop_signals, stop_signals_blocked
from mrcnn.loader.contract import UnreadableImageError
from mrcnn.loader.example import Example, ExampleSource, NoObjects

Outcome = Example | NoObjects | UnreadableImageError
# A task is the source's index in the pool, the sample index and the image id.
_Task = tuple[int, int, int]
MOST_WORKERS = 32
# A spawned worker imports the user's modules, TensorFlow often among them, before its first image.
START_SECONDS = 300


class LoaderError(RuntimeError):
    """Making an example failed, or its process died or stalled."""


def worker_count(config: Config, images_per_step: int) -> int:
    """Return DATA_WORKERS or, by default, one worker for each usable core, up to what a step can use."""
    if config.DATA_WORKERS is not None:
        return config.DATA_WORKERS
    return min(loky.cpu_count(), 2 * images_per_step + 2, MOST_WORKERS)


def _name(source: ExampleSource, image_id: int) -> str:
    return f"{describe_image(source.dataset, image_id)} of the {source.role} set"


def _outcome(source: ExampleSource, sample_index: int, image_id: int) -> Outcome:
    try:
        return source.example(sample_index, image_id)
    except UnreadableImageError as error:
        return error
    except DatasetError:
        raise
    except Exception as error:
        raise LoaderError(f"Loading {_name(source, image_id)} failed:\n{traceback.format_exc()}") from error


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _serve(connection: Any, sources: Any, parent: int) -> None:
    # A forked process inherits its parent's garbage, whose finalisers may wait for threads that only the parent has.
    gc.freeze()
    # Ctrl-C and schedulers signal the whole process group, and the trainer needs its data until it has saved.
    ignore_stop_signals()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    cv2.setNumThreads(0)
    if isinstance(sources, bytes):
        sources = cloudpickle.loads(sources)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send("ready")
        while True:
            index, sample_index, image_id = connection.recv()
            try:
                reply: Any = _outcome(sources[index], sample_index, image_id)
            except (DatasetError, LoaderError) as error:
                reply = error
            connection.send(reply)


class _Worker:
    def __init__(self, context: Any, sources: Any) -> None:
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, sources, os.getpid()), daemon=True)
        with stop_signals_blocked():
            self.process.start()
        far_end.close()
        self.ready = self.timed_out = False
        self.deadline = math.inf
        self.failure: LoaderError | None = None

    def kill(self) -> None:
        if self.process.exitcode is None:
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def kill_if_late(self) -> None:
        # A read that is stuck in the middle of a message cannot time out, so the process is killed to end it.
        if time.monotonic() > self.deadline:
            self.timed_out = True
            self.kill()

    def _receive(self, seconds: float) -> Any:
        self.deadline = time.monotonic() + seconds
        try:
            return self.connection.recv()
        finally:
            self.deadline = math.inf

    def _why_lost(self, name: str, seconds: float) -> LoaderError:
        self.process.join(5)
        if self.timed_out:
            return LoaderError(
                f"A loader process spent over DATA_TIMEOUT = {seconds:g} s on {name}. Raise the setting if that is "
                "normal. If the dataset holds locks or runs TensorFlow, set DATA_START_METHOD = 'spawn'."
            )
        return LoaderError(
            f"A loader process died with exit code {self.process.exitcode} while loading {name}. Code -9 usually "
            "means too little memory: lower DATA_WORKERS. Set DATA_WORKERS = 0 to debug in the main process."
        )

    def make(self, task: _Task, source: ExampleSource, seconds: float) -> Outcome:
        try:
            self.ready = self.ready or bool(self._receive(max(seconds, START_SECONDS)))
            self.connection.send(task)
            reply = self._receive(seconds)
        except (EOFError, OSError):
            # Later images meet the same dead process, and are not to blame.
            self.failure = self.failure or self._why_lost(_name(source, task[2]), seconds)
            raise self.failure from None
        if isinstance(reply, DatasetError | LoaderError):
            raise reply
        return reply


class WorkerPool:
    """Makes the samples of `sources` in `count` processes. With no processes, each sample is made when submitted."""

    def __init__(self, sources: Sequence[ExampleSource], count: int, config: Config) -> None:
        self.sources, self.count, self.seconds = list(sources), count, config.DATA_TIMEOUT
        self._workers: list[_Worker] = []
        self._tasks: queue.SimpleQueue[tuple[Future[Outcome], _Task] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()
        if not count:
            return
        method = config.DATA_START_METHOD or ("fork" if sys.platform == "linux" else "spawn")
        # Unlike multiprocessing's spawn, loky's does not run the user's script again in each process.
        context = multiprocessing.get_context("fork") if method == "fork" else loky.backend.get_context("loky")
        payload = self.sources if method == "fork" else _pickled(self.sources)
        if method != "fork" and os.name == "posix":
            # Starting these trackers unblocks SIGTERM, which could then kill the first worker while it starts.
            with stop_signals_blocked():
                loky.backend.resource_tracker.ensure_running()
                multiprocessing.resource_tracker.ensure_running()
        self._workers = [_Worker(context, payload) for _ in range(count)]
        # A thread for each process keeps reading its pipe while the main thread is inside a training step.
        self._threads = [
            threading.Thread(target=self._feed, args=(worker,), name="mrcnn-loader", daemon=True)
            for worker in self._workers
        ]
        self._threads.append(threading.Thread(target=self._watch, name="mrcnn-loader-watchdog", daemon=True))
        for thread in self._threads:
            thread.start()

    def submit(self, source: ExampleSource, sample_index: int, image_id: int | None = None) -> "Future[Outcome]":
        """Start making `source.example(sample_index, image_id)`."""
        if self._closed.is_set():
            raise LoaderError("The loader's processes have been closed. Make a new WorkerPool.")
        image_id = source.image_id(sample_index) if image_id is None else image_id
        future: Future[Outcome] = Future()
        if self.count:
            self._tasks.put((future, (self.sources.index(source), sample_index, image_id)))
            return future
        try:
            future.set_result(_outcome(source, sample_index, image_id))
        except (DatasetError, LoaderError) as error:
            future.set_exception(error)
        return future

    def _feed(self, worker: _Worker) -> None:
        for future, task in iter(self._tasks.get, None):
            if self._closed.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(worker.make(task, self.sources[task[0]], self.seconds))
                except Exception as error:
                    future.set_exception(error)

    def _watch(self) -> None:
        while not self._closed.wait(min(self.seconds / 4, 1)):
            for worker in self._workers:
                worker.kill_if_late()

    def close(self) -> None:
        self._closed.set()
        for worker in self._workers:
            worker.kill()
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()
        for worker in self._workers:
            worker.process.join()
            worker.connection.close()


def _pickled(sources: Sequence[ExampleSource]) -> bytes:
    try:
        return cloudpickle.dumps(sources)
    except Exception as error:
        raise LoaderError(
            f"The dataset, config or augmentation cannot be sent to a loader process: {error}. Open files and "
            "connections inside load_image and load_mask, or set DATA_WORKERS = 0."
        ) from error
