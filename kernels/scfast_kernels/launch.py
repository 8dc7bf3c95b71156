"""Run a kernel over its items where its arrays live: on the CPU's threads, or on a GPU.

A body is `body(span, *arguments)`, and loops over `range(*span)`. It allocates nothing. No item's
result may depend on which thread takes it or when, so threads share sums only as integers.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numba

from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.jit import Array, compiled

Span = tuple[int, int, int]
Body = Callable[..., None]

_LEAST_SHARED_NS = 400_000  # waking a thread takes about a quarter of this
_LONGEST_SPAN_NS = 20_000_000  # so that threads end together, and Ctrl-C answers
GPU_THREADS = 1 << 18  # about as many as a large GPU keeps in flight
_GPU_SCRATCH_BYTES = 1 << 30


def n_threads() -> int:
    """The cores that this process may use, unless NUMBA_NUM_THREADS says otherwise."""
    return int(numba.config.NUMBA_NUM_THREADS)


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(max(n_threads() - 1, 1), "scfast")


def workspace(like: Array, n_items: int, size: int, dtype: Any) -> Array:
    """Zeroed scratch: a row of at least `size` for each thread that a kernel may use."""
    xp, padded = namespace(like), -(-size // 32) * 32  # no cache line has two writers
    if not on_gpu(like):
        return xp.zeros((n_threads(), padded + 32), dtype)
    fit = _GPU_SCRATCH_BYTES // (padded * xp.dtype(dtype).itemsize)
    return xp.zeros((max(min(n_items, GPU_THREADS, fit), 1), padded), dtype)


def import_kernels(name: str, like: Array) -> Any:
    """The module `cuda.<name>` or `cpu.<name>`, for the device of `like`."""
    return import_module(f"scfast_kernels.{'cuda' if on_gpu(like) else 'cpu'}.{name}")


def _first_array(arguments: tuple[Any, ...]) -> Array:
    return _first_array(arguments[0]) if isinstance(arguments[0], tuple) else arguments[0]


class Kernel:
    """`gpu_body` replaces the body on a GPU, where the CPU's is written for SIMD."""

    def __init__(self, body: Body, gpu_body: Body | None = None) -> None:
        self.body, self.gpu_body = body, gpu_body or body

    @cached_property
    def _native(self) -> Body:
        return compiled(self.body, _nrt=False)

    def __call__(
        self, n_items: int, *arguments: Any, cost: float = 0, scratch: Array = None
    ) -> None:
        """`cost` is the rough nanoseconds of an item on one core; cheap work takes one thread.

        With `scratch`, from `workspace`, the body gets its thread's row as a last argument.
        """
        if not n_items:
            return
        if on_gpu(_first_array(arguments)):
            from scfast_kernels.cuda.spreading import launch

            threads = min(n_items, GPU_THREADS if scratch is None else len(scratch))
            launch(self.gpu_body, n_items, threads, arguments, scratch)
        elif cost * n_items > _LEAST_SHARED_NS:
            self._share(n_items, arguments, cost, scratch)
        elif scratch is None:
            self._native((0, n_items, 1), *arguments)
        else:
            self._native((0, n_items, 1), *arguments, scratch[0])

    def _share(self, n_items: int, arguments: Any, cost: float, scratch: Array) -> None:
        threads = n_threads()
        span_ns = min(max(cost * n_items / threads / 8, _LEAST_SHARED_NS / 4), _LONGEST_SPAN_NS)
        step = max(int(span_ns / cost), 1)
        native, starts = self._native, iter(range(0, n_items, step))

        def work(thread: int) -> None:
            own = () if scratch is None else (scratch[thread],)
            for start in starts:
                native((start, min(start + step, n_items), 1), *arguments, *own)

        others = range(1, min(threads, -(-n_items // step)))
        helpers = [_pool(os.getpid()).submit(work, thread) for thread in others]
        try:
            work(0)
        finally:
            list(starts)  # after an error or Ctrl-C, leave the helpers nothing to take
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
