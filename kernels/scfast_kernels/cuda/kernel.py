"""Turn a function of pointers into a kernel that XLA can launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import types

from scfast_kernels.cuda import driver, toolkit
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.ffi import device
from scfast_kernels.ffi.frame import KERNELS

WARP_COUNT = 8  # of a block, by default
THREAD_COUNT = WARP_COUNT * WARP_SIZE


@dataclass(frozen=True)
class CudaKernel:
    """`body(*operands, *results, *sizes)` sees each buffer as a flat pointer.

    `buffer_types` has the array type of each operand and result. A `UniTuple` of an array type
    stands for that many buffers, which the body gets as one tuple of pointers.
    """

    body: toolkit.Body
    buffer_types: tuple[Any, ...]
    threads: int  # of a block
    size_types: tuple[Any, ...] | None = None  # an int64 for each remaining parameter by default
    min_resident_blocks: int = 1  # on a multiprocessor; it limits the registers of a thread

    @property
    def launch_bounds(self) -> Any:
        return self.threads, self.min_resident_blocks

    @property
    def name(self) -> str:
        return f"scfast_cuda_{self.body.__name__}"

    @property
    def handler(self) -> int:
        return device.handler()

    @property
    def buffers(self) -> list[Any]:
        """The type of each of XLA's buffers."""
        groups = (
            kind if isinstance(kind, types.UniTuple) else [kind] for kind in self.buffer_types
        )
        return [kind for group in groups for kind in group]

    @property
    def parameters(self) -> list[Any]:
        size_count = self.body.__code__.co_argcount - len(self.buffer_types)
        size_types = self.size_types or [types.int64] * size_count
        return [*map(_to_pointer_type, self.buffer_types), *size_types]

    @cached_property
    def _function(self) -> int:
        KERNELS[device.LAUNCH_SLOT] = driver.launcher_address()
        return toolkit.loaded(self.body, self.parameters, self.launch_bounds)

    def plan(self, blocks: int, *sizes: int) -> list[int]:
        return [device.register_kernel(self.name, self._function), blocks, self.threads, *sizes]


def _to_pointer_type(kind: Any) -> Any:
    if isinstance(kind, types.UniTuple):
        return types.UniTuple(_to_pointer_type(kind.dtype), kind.count)
    return types.CPointer(kind.dtype)


def cuda_kernel(
    *buffer_types: Any,
    threads: int = THREAD_COUNT,
    size_types: tuple[Any, ...] | None = None,
    min_resident_blocks: int = 1,
    variant: tuple[int, ...] = (),
) -> Callable[[toolkit.Body], CudaKernel]:
    """`variant` lists the constants that a closure was built for. They become part of its name."""

    def decorate(body: toolkit.Body) -> CudaKernel:
        body.__name__ = "_".join([body.__name__, *(str(int(value)) for value in variant)])
        return CudaKernel(body, buffer_types, threads, size_types, min_resident_blocks)

    return decorate


def float_to_bits(value: float) -> int:
    """A float32 as one of a kernel's sizes. `intrinsics.bits_to_float` is the inverse."""
    return int(np.float32(value).view(np.uint32))
