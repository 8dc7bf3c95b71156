"""Turn a function of arrays into a kernel that XLA's threads can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from scfast_kernels.ffi import abi, host
from scfast_kernels.ffi.frame import buffer_at, install
from scfast_kernels.ffi.native import record, words
from scfast_kernels.jit import callback, loop

_DATA, _SIZE = -1, -2  # in place of an axis


@loop
def share(total: int, task: int, tasks: int) -> tuple[int, int]:
    """One task's range of `total` things."""
    return total * task // tasks, total * (task + 1) // tasks


def _describe(address: int, index: int, axis: int) -> Any:
    buffer = buffer_at(record(address, abi.CALL_FRAME), index)
    dims = words(buffer.dims, buffer.rank)
    if axis == _SIZE:
        size = 1
        for i in range(buffer.rank):
            size *= dims[i]
        return size
    return buffer.data if axis == _DATA else dims[axis]


def _unpacker(kinds: tuple[Any, ...]) -> Any:
    """An intrinsic that views the buffers of a frame as a tuple of arrays of these types.

    A vector may be given any shape: XLA would copy an array to reshape it for an update in place.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def describe(index: int, axis: int) -> Any:
            numbers = [cgutils.intp_t(index), cgutils.intp_t(axis)]
            prototype = types.int64(types.int64, types.int64, types.int64)
            return context.compile_internal(builder, _describe, prototype, [args[0], *numbers])

        arrays = []
        for index, kind in enumerate(kinds):
            array = context.make_array(kind)(context, builder)
            axes = range(kind.ndim) if kind.ndim > 1 else [_SIZE]
            shape = [describe(index, axis) for axis in axes]
            strides = [cgutils.intp_t(kind.dtype.bitwidth // 8)]
            for length in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], length))
            data = builder.inttoptr(describe(index, _DATA), array.data.type)
            populate_array(array, data, shape, strides, strides[-1], meminfo=None)
            arrays.append(array._getvalue())
        return context.make_tuple(builder, signature.return_type, arrays)

    return intrinsic(lambda _typing, address: (types.Tuple(kinds)(types.int64), emit))


_body: Any = None
_unpack: Any = None


def _entry(address: int, task: int, tasks: int) -> None:
    _body(task, tasks, *_unpack(address))


@dataclass(frozen=True)
class CpuKernel:
    """`body(task, tasks, *operands, *results)` does one task; tasks write disjoint memory."""

    body: Callable[..., None]
    buffers: tuple[Any, ...]

    @property
    def name(self) -> str:
        return f"scfast_cpu_{self.body.__name__}"

    @property
    def handler(self) -> int:
        return host.handler()

    @cached_property
    def _callback(self) -> Any:
        # A copy with globals of its own: numba cannot cache a closure over compiled functions.
        scope = {"__name__": __name__, "_body": loop(self.body), "_unpack": _unpacker(self.buffers)}
        entry = FunctionType(_entry.__code__, scope)
        entry.__qualname__ = self.name
        return callback(types.void(types.int64, types.int64, types.int64), entry)

    def plan(self, tasks: int) -> list[int]:
        return [install(self.name, self._callback.address), tasks]


def cpu_kernel(*buffers: Any) -> Callable[[Callable[..., None]], CpuKernel]:
    return lambda body: CpuKernel(body, buffers)
