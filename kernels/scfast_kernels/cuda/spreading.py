"""Launch a CUDA kernel or a portable body on CuPy arrays.

numba's own launcher checks and wraps each array, which takes longer than a small kernel.
Here the arguments go straight to the driver, laid out as numba's kernels take them.
"""

import struct
import sys
import threading
from functools import cache, update_wrapper
from typing import Any

import numba
import numpy as np

from scfast_kernels.cuda import driver, toolkit
from scfast_kernels.cuda.toolkit import Body, LaunchBounds, cuda

THREADS = 128
_FORMATS = {float: "d", np.float64: "d", np.float32: "f4x"}  # every other value is an integer


@cache
def spread(body: Body, with_scratch: bool) -> Body:
    """A kernel whose threads take turns at the items of a portable body."""
    share = cuda.jit(device=True)(body)

    def plain(n_items: int, threads: int, arguments: Any) -> None:
        thread = cuda.grid(1)
        if thread < threads:
            share((thread, n_items, threads), *arguments)

    def scratching(n_items: int, threads: int, arguments: Any, scratch: Any) -> None:
        thread = cuda.grid(1)
        if thread < threads:
            share((thread, n_items, threads), *(arguments + (scratch[thread],)))  # noqa: RUF005

    kernel: Any = update_wrapper(scratching if with_scratch else plain, body, updated=())
    del kernel.__wrapped__  # it takes the body's name, but not its signature
    return kernel  # type: ignore[no-any-return]


def flatten(arguments: tuple[Any, ...], values: list[Any], kinds: list[Any]) -> None:
    """Add the kernel's parameters to `values`, and to `kinds` all that decides their types."""
    for each in arguments:
        if isinstance(each, tuple):
            kinds.append((type(each), len(each)))
            flatten(each, values, kinds)
        elif isinstance(each, int | float | np.generic):
            kinds.append(type(each))
            values.append(each)
        else:
            kinds.append((each.dtype, each.ndim, each.flags.c_contiguous))
            values += 0, 0, each.size, each.itemsize, each.data.ptr, *each.shape, *each.strides


def type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([*map(type_of, value)], type(value))
    if isinstance(value, int | float | np.generic):
        return numba.typeof(value)
    layout = "C" if value.flags.c_contiguous else "A"
    return numba.types.Array(numba.from_dtype(value.dtype), value.ndim, layout)


class _Compiled:
    """A kernel for one set of types, with a word for each of its parameters."""

    def __init__(
        self, kernel: Body, arguments: tuple[Any, ...], values: list[Any], bounds: LaunchBounds
    ) -> None:
        self._function = toolkit.loaded(kernel, [*map(type_of, arguments)], bounds)
        self._block_size = bounds if isinstance(bounds, int) else bounds[0]
        self._layout = struct.Struct("".join(_FORMATS.get(type(value), "q") for value in values))
        self._words, self._lock = np.empty(len(values), np.int64), threading.Lock()
        self._addresses = self._words.ctypes.data + 8 * np.arange(len(values))
        self._parameters = self._addresses.ctypes.data

    def __call__(self, block_count: int, values: list[Any], is_cooperative: bool) -> None:
        runtime = sys.modules["cupy"].cuda
        stream = runtime.get_current_stream().ptr
        with self._lock:  # the driver has copied the words when it returns
            self._layout.pack_into(self._words.data, 0, *values)
            if is_cooperative:
                shape = block_count, 1, 1, self._block_size, 1, 1
                runtime.driver.launchCooperativeKernel(
                    self._function, *shape, 0, stream, self._parameters
                )
            else:
                driver.launch(
                    self._function, block_count, self._block_size, stream, self._parameters
                )


_compiled: dict[tuple[Any, ...], _Compiled] = {}


def launch_grid(
    kernel: Body,
    block_count: int,
    launch_bounds: LaunchBounds,
    arguments: tuple[Any, ...],
    is_cooperative: bool = False,
) -> None:
    """With `is_cooperative`, the driver guarantees that all blocks are resident at once."""
    values: list[Any] = []
    kinds: list[Any] = [kernel, launch_bounds]
    flatten(arguments, values, kinds)
    if (compiled := _compiled.get(key := tuple(kinds))) is None:
        compiled = _compiled[key] = _Compiled(kernel, arguments, values, launch_bounds)
    compiled(block_count, values, is_cooperative)


def launch(body: Body, n_items: int, threads: int, arguments: Any, scratch: Any) -> None:
    given = (int(n_items), int(threads), arguments, *(() if scratch is None else (scratch,)))
    launch_grid(spread(body, scratch is not None), -(-threads // THREADS), THREADS, given)
