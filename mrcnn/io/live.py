"""Reading a camera or a network stream without falling behind it."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from mrcnn.io import live_feeds
from mrcnn.io.live_feeds import Arrival, Feed
from mrcnn.io.video import FrameClock

_POLL_SECONDS = 0.1
# A thread that waits for a silent source cannot be woken. `close` leaves it after this long, and it ends by itself.
_CLOSING_SECONDS = 5


class LiveReader:
    """Opens `feed`, and decodes every frame on a thread of its own until `close`. Only the newest frame is kept.

    Attributes:
        rate: the number of frames a second that the source states.
        dropped: how many frames were passed over between those that `timed_frames` has yielded.
    """

    def __init__(self, feed: Feed) -> None:
        self.name, self.stem, self.rate, self.dropped = feed.name, feed.stem, 0.0, 0
        self._changed = threading.Condition()
        self._newest: tuple[int, float, Arrival] | None = None
        self._failure: Exception | None = None
        self._has_ended = self._is_closing = False
        self._thread = threading.Thread(target=self._receive, args=[feed], name="mrcnn-live", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            # The feed's own timeout usually comes first. It does not cover looking up a host's name, or a driver.
            if not self._wait_for(lambda: bool(self.rate), live_feeds.TIMEOUT_SECONDS + 1):
                raise TimeoutError(f"Cannot open {self.name}: it does not answer. Check the camera and its connection.")
            if self._failure and not self.rate:
                raise self._failure
        except BaseException:
            self.close()
            raise

    def timed_frames(self, stopped: Callable[[], bool] = lambda: False) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield the newest frame's (number, seconds, pixels), until the source ends or `stopped` returns True.

        Numbers and times count from the first frame that is yielded, and a dropped frame leaves a gap in both.
        A source that stalls or breaks raises OSError.
        """
        first: tuple[int, float] | None = None
        yielded = 0
        while self._wait_for(lambda: bool(self._newest) or stopped(), live_feeds.TIMEOUT_SECONDS):
            if stopped():
                return
            with self._changed:
                newest, self._newest = self._newest, None
            if newest is None:
                if self._failure:
                    raise self._failure
                return
            number, seconds, arrival = newest
            first = first or (number, seconds)
            self.dropped, yielded = number - first[0] - yielded, yielded + 1
            yield number - first[0], seconds - first[1], arrival.pixels()
        raise live_feeds.stall_error(self.name)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._is_closing = True
        self._thread.join(_CLOSING_SECONDS)

    def _wait_for(self, is_ready: Callable[[], bool], seconds: float) -> bool:
        """Return False if `seconds` pass before `is_ready` or the source's end. A signal cannot notify, so poll."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self._changed.wait_for(lambda: is_ready() or self._has_ended, _POLL_SECONDS):
                if time.monotonic() > deadline:
                    return False
        return True

    def _receive(self, feed: Feed) -> None:
        try:
            with feed.connect() as (rate, arrivals):
                self.rate, clock, number = rate, FrameClock(rate), 0
                for arrival in arrivals:
                    if self._is_closing:
                        break
                    if arrival:
                        with self._changed:
                            self._newest = number, clock.time_of(arrival.seconds, may_be_damaged=True), arrival
                            self._changed.notify()
                        number += 1
        except Exception as error:
            self._failure = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()
