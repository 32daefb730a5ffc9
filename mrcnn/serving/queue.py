"""A bounded number of requests, which take turns at the model."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import HTTPException
from starlette.requests import ClientDisconnect

from mrcnn.serving.heap import trim_heap
from mrcnn.serving.limits import Limits

Result = TypeVar("Result")
# Trimming the heap after each request would make every request fetch its memory anew.
_REQUESTS_PER_TRIM = 10


class Queue:
    """The requests that wait for the model. Only one event loop may use a Queue.

    A request takes its place only once its upload is whole, so uploads that stall keep nobody out. Until then only
    its bytes count. All requests together may hold as many bytes as a full queue of the largest uploads would.

    Attributes:
        length: the number of requests that are uploading, waiting or running.
    """

    def __init__(self, limits: Limits) -> None:
        self.places, self.length, self._taken = limits.max_queue, 0, 0
        self._free_bytes = limits.max_queue * limits.max_megabytes * 1e6
        # There is one thread, so that one image is decoded at a time and its memory is reused.
        self._worker = ThreadPoolExecutor(1, "mrcnn-model")
        self._latest_seconds, self._finished = 0.0, itertools.count(1)

    @contextlib.contextmanager
    def admission(self) -> Iterator[Callable[[int], None]]:
        """Count a request from its first byte to its answer. Yields a function that reserves memory for its upload."""
        reserved = 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > self._free_bytes:
                raise self._full()
            reserved, self._free_bytes = reserved + size, self._free_bytes - size

        if self._taken >= self.places:
            raise self._full()
        self.length += 1
        try:
            yield reserve
        finally:
            self.length, self._free_bytes = self.length - 1, self._free_bytes + reserved
            if next(self._finished) % _REQUESTS_PER_TRIM == 0:
                self._worker.submit(trim_heap)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        if self._taken >= self.places:
            raise self._full()
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    def _full(self) -> HTTPException:
        seconds = max(math.ceil(self._latest_seconds), 1)
        message = f"The queue is full, with {self.length} request(s). Try again in {seconds} s."
        return HTTPException(503, message, {"Retry-After": str(seconds)})

    async def run(self, job: Callable[[], Result], client_left: Awaitable[object]) -> Result:
        """Run `job` in the model's thread and return its result. The job is dropped if the client leaves first."""
        future = self._worker.submit(self._timed, job)
        result, left = asyncio.wrap_future(future), asyncio.ensure_future(client_left)
        try:
            either: list[asyncio.Future] = [result, left]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if future.cancel():
                raise ClientDisconnect
            return await result
        finally:
            left.cancel()
            future.cancel()

    def _timed(self, job: Callable[[], Result]) -> Result:
        started = time.monotonic()
        result = job()
        self._latest_seconds = time.monotonic() - started
        return result
