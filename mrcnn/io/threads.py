"""Working on several images at once, with the results in their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
