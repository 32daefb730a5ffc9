"""Holding back Ctrl-C and SIGTERM until the work so far is saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


class StopRequest:
    """`number` is the signal that has arrived, or 0."""

    def __init__(self, message: str) -> None:
        self.number, self._message = 0, message

    def note(self, number: int, _frame: Any) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        # Not print, whose lock the interrupted code may hold.
        os.write(2, f"\n{self._message}\n".encode())


@contextlib.contextmanager
def deferred_stop(message: str) -> Iterator[StopRequest]:
    """Note the signals instead of acting on them. Only the main thread can; an ignored signal stays ignored."""
    request = StopRequest(message)
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, request.note) for number in numbers if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_for(number: int) -> BaseException:
    """The exception that ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
