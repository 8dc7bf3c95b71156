"""Work ahead of a consumer, on threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

from scfast_kernels.launch import n_threads

_cancellation = ContextVar[threading.Event | None]("cancellation", default=None)


def count_affordable_threads(available_bytes: float, bytes_per_thread: int) -> int:
    """One thread, plus as many as `available_bytes` allows, up to one per core."""
    return min(1 + max(int(available_bytes // bytes_per_thread), 0), n_threads())


@contextmanager
def run_in_background[Result](function: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Call `function` on a thread. Leaving the context cancels it at its next item of `ahead`."""
    cancellation = threading.Event()
    context = copy_context()
    context.run(_cancellation.set, cancellation)
    with ThreadPoolExecutor(1, "scfast-background") as pool:
        try:
            yield pool.submit(context.run, function)
        finally:
            cancellation.set()


def ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], most: int
) -> Generator[Result]:
    """`map`, in order, with a result under way for each core, up to `most`. Errors are raised."""
    depth, waiting = min(n_threads(), most), deque[Future[Result]]()
    pool = ThreadPoolExecutor(depth, "scfast-read")
    cancellation = _cancellation.get()
    try:
        for item in items:
            if cancellation and cancellation.is_set():
                raise CancelledError
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
