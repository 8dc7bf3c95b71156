"""A query's squared distances to half a block of points, with the sums held in registers.

Loads, not arithmetic, limit a GPU here. So each one takes four points, which a warp shares.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from scfast_kernels.elementary import ZERO
from scfast_kernels.jit import Array, Float, Int, inlined, scalar
from scfast_kernels.portable.blocks import BLOCK

TILE = 32
Sums = tuple[Float, ...]
_NOTHING = (ZERO,) * TILE


def load_four(array: Array, at: Int) -> Sums:
    """Entries of a contiguous array, from a multiple of 4. This form serves the simulator."""
    return tuple(array.reshape(-1)[at : at + 4])


def _vector_load(_typing: Any, array: Any, _at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        vector = ir.VectorType(ir.FloatType(), 4).as_pointer()
        loaded = builder.load(builder.bitcast(first, vector), align=16)
        parts = [builder.extract_element(loaded, ir.IntType(32)(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(types.float32, 4)(array, types.int64), emit


_load = intrinsic(_vector_load)
overload(load_four, strict=False, jit_options={"forceinline": True, "_nrt": False})(
    lambda array, at: lambda array, at: _load(array, at)
)


@scalar
def add_square(total: Float, a: Float, b: Float) -> Float:
    return total + (a - b) * (a - b)


@inlined
def _add_four(sums: Sums, value: Float, points: Array, at: Int) -> Sums:
    a, b, c, d = load_four(points, at)
    first = add_square(sums[0], value, a), add_square(sums[1], value, b)
    return first + (add_square(sums[2], value, c), add_square(sums[3], value, d))  # noqa: RUF005


@inlined
def _add_sixteen(sums: Sums, value: Float, points: Array, at: Int) -> Sums:
    first = _add_four(sums[:4], value, points, at) + _add_four(sums[4:8], value, points, at + 4)
    third = _add_four(sums[8:12], value, points, at + 8)
    return first + third + _add_four(sums[12:], value, points, at + 12)


@inlined
def tile_squares(query: Array, points: Array, block: Int, lane: Int) -> Sums:
    sums, at = _NOTHING, block * len(query) * BLOCK + lane
    for j in range(len(query)):
        front = _add_sixteen(sums[:16], query[j], points, at)
        sums = front + _add_sixteen(sums[16:], query[j], points, at + 16)
        at += BLOCK
    return sums


@inlined
def any_within(squares: Sums, limit: Float) -> bool:
    found = False
    for square in squares:
        found |= square <= limit
    return found
