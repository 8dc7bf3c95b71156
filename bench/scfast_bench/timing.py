"""Time warm functions. A peer runs in another process, so that it can be cut off."""

import math
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import Any, NamedTuple

_BUDGETS = 30, 4  # the seconds spent so far under which a second run starts, and a third


class Timed(NamedTuple):
    seconds: float
    result: Any


def best_of(function: Callable[..., Any], *arguments: Any) -> Timed:
    """The fastest of up to three runs. A first run may still compile for its size of input."""
    times: list[float] = []
    for budget in (math.inf, *_BUDGETS):
        if sum(times) >= budget:
            break
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return Timed(min(times), result)


class PeerProcess:
    def __init__(self, cutoff: float) -> None:
        self.cutoff, self._warm = cutoff, set[object]()
        self._pool: Pool | None = None

    def time(
        self, function: Callable[..., Any], arguments: Any, warm_up: Any, key: object
    ) -> Timed | None:
        """None if it was cut off. It first runs on `warm_up`, once for each `key`."""
        pool = self._pool = self._pool or multiprocessing.get_context("spawn").Pool(1)
        if (function, key) not in self._warm:
            pool.apply(function, warm_up)
            self._warm.add((function, key))
        try:
            return pool.apply_async(best_of, (function, *arguments)).get(self.cutoff)
        except multiprocessing.TimeoutError:
            self.close()
            return None

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()
        self._pool, self._warm = None, set()
