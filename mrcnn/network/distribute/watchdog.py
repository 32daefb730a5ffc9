"""Ending a job whose machines wait for one that has stalled."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from typing import TypeVar

Result = TypeVar("Result")
# The program has this long to handle the error. The process then ends, since TensorFlow's wait cannot be cancelled.
GRACE_SECONDS = 10
RESTART_ADVICE = "Restart all machines: load_weights(find_last()) and train() resume the run."


class ClusterError(RuntimeError):
    """The cluster is described wrongly, its machines disagree, or one of them is lost."""


class Watchdog:
    """One thread, which ends the process if an activity that it watches takes over `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.activity = "the start of training"
        self._deadline, self._depth = math.inf, 0
        self._alarm: futures.Future[None] = futures.Future()
        threading.Thread(target=self._watch, name="mrcnn-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._depth += 1
        self.note(self.activity)
        try:
            yield
        finally:
            self._depth -= 1
            self.note(self.activity)

    def note(self, activity: str, extra_seconds: float = 0) -> None:
        """Start the clock again, for `activity`."""
        self.activity = activity
        self._deadline = time.monotonic() + self.seconds + extra_seconds if self._depth else math.inf

    def result(self, future: "futures.Future[Result]") -> Result:
        """Wait for `future`, and raise ClusterError if the time runs out first."""
        futures.wait([future, self._alarm], return_when=futures.FIRST_COMPLETED)  # type: ignore[arg-type]
        if self._alarm.done():
            self._alarm.result()
        return future.result()

    def _watch(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(min(self.seconds / 10, 1))
        error = ClusterError(
            f"Another machine died, or did not answer within CLUSTER_TIMEOUT = {self.seconds:g} s, or this one is "
            f"stuck: the job stalled at {self.activity}. A machine that stalls in a callback or in its loader stops "
            f"all others, so read each one's log, and raise the setting if the wait is normal. {RESTART_ADVICE}"
        )
        self._alarm.set_exception(error)
        time.sleep(GRACE_SECONDS)
        # The stalled thread may hold the lock that print needs.
        os.write(2, f"ClusterError: {error}\n".encode())
        os._exit(1)
