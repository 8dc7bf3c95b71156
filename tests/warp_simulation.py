"""Plain equivalents, on numba's simulator, of the warp instructions that it lacks.

The simulator interprets kernels with a Python thread for each CUDA thread, and checks every index.
"""

import sys
import threading
from types import SimpleNamespace

import numpy as np
from numba.cuda.simulator.kernel import _get_kernel_context

from cupy_standin import inner
from scfast_kernels.cuda import spreading, toolkit

_TIMEOUT_SECONDS = 60


def _get_block_value(key, default):
    return vars(threading.current_thread()._manager).setdefault(key, default)


def _allocate_shared(shape, dtype, alignment=None):
    caller = sys._getframe(1)
    return _get_block_value(f"{caller.f_code} {caller.f_lasti}", np.empty(shape, dtype))


class SimulatedCuda:
    """Replaces a module's `cuda`, which the simulator swaps unsafely in nested calls."""

    shared = SimpleNamespace(array=_allocate_shared)

    def __init__(self, warp_size):
        self._warp_size = warp_size

    def __getattr__(self, name):
        return getattr(_get_kernel_context(), name)

    def _gather(self, value, size):
        """Return the values of the `size` threads of this thread's group, and its rank."""
        group, rank = divmod(self.threadIdx.x, size)
        initial = threading.Barrier(size, timeout=_TIMEOUT_SECONDS), [None] * size
        barrier, values = _get_block_value(f"group {group} of {size}", initial)
        values[rank] = value
        barrier.wait()
        result = list(values)
        barrier.wait()
        return result, rank

    def shfl_sync(self, _mask, value, lane):
        return self._gather(value, self._warp_size)[0][lane]

    def shfl_xor_sync(self, _mask, value, lane_mask):
        values, lane = self._gather(value, self._warp_size)
        return values[lane ^ lane_mask]

    def ballot_sync(self, _mask, predicate):
        values = self._gather(predicate, self._warp_size)[0]
        return sum(bool(value) << lane for lane, value in enumerate(values))

    def any_sync(self, mask, predicate):
        return self.ballot_sync(mask, predicate) != 0

    def syncwarp(self, _mask):
        self._gather(None, self._warp_size)

    def syncthreads_or(self, predicate):
        return any(self._gather(predicate, self.blockDim.x)[0])

    def syncthreads(self):
        self.syncthreads_or(False)

    def ffs(self, value):
        return (int(value) & -int(value)).bit_length()

    def popc(self, value):
        return int(value).bit_count()


def install(modules, warp_size):
    """Run the kernels of `modules` with warps of `warp_size` threads."""
    for module in modules:
        replacements = {
            "cuda": SimulatedCuda(warp_size),
            "WARP_SIZE": warp_size,
            "BLOCK_SIZE": warp_size**2,
        }
        vars(module).update({key: replacements[key] for key in vars(module).keys() & replacements})


def launch_grid(kernel, block_count, launch_bounds, arguments, is_cooperative=False):
    assert block_count == 1 or not is_cooperative, "the simulator runs one block at a time"
    # Of a portable kernel, only the threads that have items start.
    block_size = arguments[1] if launch_bounds == spreading.THREADS else launch_bounds[0]
    simulated = toolkit.cuda.jit(kernel)
    toolkit.cuda.jit(lambda: simulated(*inner(arguments)))[block_count, block_size]()
