"""Working on several images at once, with the results in their order."""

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
