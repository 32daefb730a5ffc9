"""Working on several images at once, with the results in their order."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def _submitted(
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """An error in reading `items` becomes the last future, so that the results before it are not lost."""
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed = Future[Result]()
        failed.set_exception(error)
        yield failed


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Do what `map` does, with up to `threads` calls under way. With 1, they run on the caller's thread.

    `items` is read on the caller's thread, and no further ahead than the threads need, so memory stays bounded.
    """
    if threads == 1:
        yield from map(function, items)
        return
    running = deque[Future[Result]]()
    with ThreadPoolExecutor(threads, "mrcnn-detect") as pool:
        for future in _submitted(pool, function, items):
            running.append(future)
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield `items`. Another thread makes the next item while the caller works on this one."""

    def take() -> list[Item]:
        return list(itertools.islice(items, 1))

    with contextlib.closing(items), ThreadPoolExecutor(1, "mrcnn-read") as reader:
        ahead = reader.submit(take)
        while taken := ahead.result():
            ahead = reader.submit(take)
            yield taken.pop()


@contextlib.contextmanager
def write_behind(write: Callable[[Item], None], backlog: int) -> Iterator[Callable[[Item], None]]:
    """Yield a function that hands an item to `write` on another thread, and waits while over `backlog` are unwritten.

    Items are written in order, and all are written when the block ends. After an error in `write`, no later item is
    written, and the error is raised by a later call or at the end of the block.
    """
    unwritten, has_failed = deque[Future[None]](), threading.Event()

    def write_unless_failed(item: Item) -> None:
        try:
            if not has_failed.is_set():
                write(item)
        except BaseException:
            has_failed.set()
            raise

    def wait_for_all_but(count: int) -> None:
        while len(unwritten) > count:
            unwritten.popleft().result()

    def hand_over(item: Item) -> None:
        unwritten.append(writer.submit(write_unless_failed, item))
        wait_for_all_but(backlog)

    with ThreadPoolExecutor(1, "mrcnn-write") as writer:
        try:
            yield hand_over
        finally:
            wait_for_all_but(0)
