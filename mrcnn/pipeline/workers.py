"""Processes that make examples. One that dies or stalls raises an error naming its image."""

import contextlib
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import cv2
import loky
import loky.backend

from mrcnn.config import Config
from mrcnn.datasets.dataset import describe_image
from mrcnn.pipeline.contract import DatasetError, UnreadableImageError
from mrcnn.pipeline.example import Example, ExampleSource, NoObjects

Outcome = Example | NoObjects | UnreadableImageError
MOST_WORKERS = 32
# A spawned worker imports the user's modules, TensorFlow often among them, before its first image.
START_SECONDS = 300


class LoaderError(RuntimeError):
    """Making an example failed, or its process died or stalled."""


def worker_count(config: Config, images_per_step: int) -> int:
    """DATA_WORKERS, or by default one for each core that this process may use, as far as a step can use them."""
    if config.DATA_WORKERS is not None:
        return config.DATA_WORKERS
    return min(loky.cpu_count(), 2 * images_per_step + 2, MOST_WORKERS)


def _outcome(source: ExampleSource, draw: int) -> Outcome:
    try:
        return source.example(draw)
    except UnreadableImageError as error:
        return error
    except DatasetError:
        raise
    except Exception as error:
        name = describe_image(source.dataset, source.image_id(draw))
        raise LoaderError(f"Loading {name} of the {source.role} set failed:\n{traceback.format_exc()}") from error


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _serve(connection: Any, sources: Any, parent: int) -> None:
    # Ctrl-C and schedulers signal the whole process group, and the trainer needs its data until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    cv2.setNumThreads(0)
    if isinstance(sources, bytes):
        sources = cloudpickle.loads(sources)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send("ready")
        while True:
            index, draw = connection.recv()
            try:
                reply: Any = _outcome(sources[index], draw)
            except (DatasetError, LoaderError) as error:
                reply = error
            connection.send(reply)


class _Worker:
    def __init__(self, context: Any, sources: Any) -> None:
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, sources, os.getpid()), daemon=True)
        self.process.start()
        far_end.close()
        self.ready = self.timed_out = False
        self.failure: LoaderError | None = None

    def kill(self) -> None:
        if self.process.exitcode is None:
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _give_up(self) -> None:
        self.timed_out = True
        self.kill()

    def _receive(self, seconds: float) -> Any:
        # Killing the process ends a read that polling could not: one stuck in the middle of a message.
        watchdog = threading.Timer(seconds, self._give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            return self.connection.recv()
        finally:
            watchdog.cancel()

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

    def make(self, task: tuple[int, int], name: str, seconds: float) -> Outcome:
        try:
            self.ready = self.ready or bool(self._receive(max(seconds, START_SECONDS)))
            self.connection.send(task)
            reply = self._receive(seconds)
        except (EOFError, OSError):
            # Later images meet the same dead process, and are not to blame.
            self.failure = self.failure or self._why_lost(name, seconds)
            raise self.failure from None
        if isinstance(reply, DatasetError | LoaderError):
            raise reply
        return reply


class WorkerPool:
    """Makes the draws of `sources` in `count` processes; with none, each is made when it is submitted."""

    def __init__(self, sources: Sequence[ExampleSource], count: int, config: Config) -> None:
        self.sources, self.count, self.seconds = list(sources), count, config.DATA_TIMEOUT
        self._workers: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        # A thread for each process keeps reading its pipe while the main thread is inside a training step.
        self._threads = ThreadPoolExecutor(max(count, 1), "mrcnn-loader")
        if not count:
            return
        method = config.DATA_START_METHOD or ("fork" if sys.platform == "linux" else "spawn")
        # Unlike multiprocessing's spawn, loky's does not run the user's script again in each process.
        context = multiprocessing.get_context("fork") if method == "fork" else loky.backend.get_context("loky")
        payload = self.sources if method == "fork" else _pickled(self.sources)
        for _ in range(count):
            self._workers.append(_Worker(context, payload))
            self._idle.put(self._workers[-1])

    def submit(self, source: ExampleSource, draw: int) -> "Future[Outcome]":
        if not self.count:
            done: Future[Outcome] = Future()
            done.set_result(_outcome(source, draw))
            return done
        name = f"{describe_image(source.dataset, source.image_id(draw))} of the {source.role} set"
        return self._threads.submit(self._make, (self.sources.index(source), draw), name)

    def _make(self, task: tuple[int, int], name: str) -> Outcome:
        worker = self._idle.get()
        try:
            return worker.make(task, name, self.seconds)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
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
