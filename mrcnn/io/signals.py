"""Holding back Ctrl-C, SIGTERM and a scheduler's warning until the work so far is saved."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

# Schedulers send these ahead of a job's time limit. Windows has neither.
_WARNINGS = tuple(getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name))
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_WARNINGS)


class StopRequest:
    """Records a stop signal. `number` is the signal that has arrived, or 0."""

    def __init__(self, message: str) -> None:
        self.number, self._message = 0, message

    def note(self, number: int, _frame: Any) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        # print is avoided, since the interrupted code may hold its lock.
        os.write(2, f"\n{self._message}\n".encode())


def _would_stop(number: int) -> bool:
    handler = signal.getsignal(number)
    if number not in _WARNINGS:
        return handler not in (signal.SIG_IGN, None)
    if isinstance(getattr(handler, "__self__", None), StopRequest):
        return True
    # getsignal does not see a handler that C code installed, as faulthandler.register does.
    installed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return handler == signal.SIG_DFL and not installed(number)


@contextlib.contextmanager
def deferred_stop(message: str) -> Iterator[StopRequest]:
    """Record the stop signals instead of acting on them. Outside the main thread, this has no effect.

    An ignored signal stays ignored, and SIGUSR1 and SIGUSR2 stay with any handler that the program gave them.
    """
    request = StopRequest(message)
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = list(filter(_would_stop, _STOP_SIGNALS))
    previous = {number: signal.signal(number, request.note) for number in numbers if in_main_thread}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_for(number: int) -> BaseException:
    """Return the exception that ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals. A child process inherits that, and so survives until it calls `ignore_stop_signals`."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def ignore_stop_signals() -> None:
    """Ignore the stop signals in a helper process, since its parent decides when it ends."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
