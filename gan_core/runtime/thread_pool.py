"""A thread pool for file processing, with ordered results and bounded memory use."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

WORKER_COUNT = min(os.cpu_count() or 1, 16)


def submit_in_order[T, R](
    function: Callable[[T], R], items: Iterable[T]
) -> Iterator[tuple[T, Future[R]]]:
    """Call `function` on each of `items` in `WORKER_COUNT` threads.

    `items` is consumed lazily, at most `4 * WORKER_COUNT` items ahead of the caller.

    Yields:
        Each item with the future of its result, in the order of `items`. Closing the iterator
        cancels the calls that have not started.
    """
    pending: collections.deque[tuple[T, Future[R]]] = collections.deque()
    pool = ThreadPoolExecutor(WORKER_COUNT)
    try:
        for item in items:
            pending.append((item, pool.submit(function, item)))
            if len(pending) > 4 * WORKER_COUNT:
                yield pending.popleft()
        yield from pending
    finally:
        # An abandoned iterator is closed by the garbage collector, where a wait can deadlock.
        pool.shutdown(wait=False, cancel_futures=True)
