"""The sm_80 instructions of the neighbour search: a float16 matrix product and asynchronous copies.

The Python body of each is its equivalent on numba's simulator.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from scfast_kernels.cuda.cooperative import FULL_MASK
from scfast_kernels.cuda.intrinsics import OVERLOAD_OPTIONS, WARP_SIZE, ptx_instruction
from scfast_kernels.cuda.toolkit import cuda
from scfast_kernels.jit import Array, Float, Int

_WORDS = types.UniTuple(types.uint32, 6)
_SUMS = types.UniTuple(types.float32, 4)
_PRODUCT = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_COPY = (
    "{ .reg .u64 shared, global; cvta.to.shared.u64 shared, $0; cvta.to.global.u64 global, $1; "
    "cp.async.cg.shared.global [shared], [global], 16; }"
)


def _call_ptx(builder: Any, result: Any, template: str, constraints: str, values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    instruction = ir.InlineAsm(function_type, template, constraints, side_effect=True)
    return builder.call(instruction, values, attrs=["convergent"])


def multiply_accumulate(words: tuple[Int, ...], sums: tuple[Float, ...]) -> tuple[Float, ...]:
    """A (16, 16) @ B (16, 8) + C, from 4 `words` of A, 2 of B and 4 `sums` of C in every lane.

    A word is two float16 values. Lane 4g + t has, of C and the result, columns 2t and 2t + 1 of
    row g and then of row g + 8. Words 0 and 2 of A are of row g, words 1 and 3 of row g + 8, and
    both words of B are of column g. Words 0 and 1 of A meet word 0 of B, for each t.
    """

    def gather_halves(group: int) -> Array:
        values = [cuda.shfl_sync(FULL_MASK, words, 4 * group + lane) for lane in range(4)]
        return np.array(values, np.uint32)[..., None].view(np.float16).astype(np.float32)

    group, lane = divmod(cuda.threadIdx.x % WARP_SIZE, 4)
    rows = gather_halves(group)
    columns = [gather_halves(2 * lane + column)[:, 4:] for column in range(2)]
    products = [(rows[:, row:4:2] * column).sum() for row in range(2) for column in columns]
    return tuple(np.array(products) + np.array(sums, np.float32))


def _type_product(_typing_context: Any, _words: Any, _sums: Any) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = [builder.extract_value(arguments[0], index) for index in range(6)]
        values += [builder.extract_value(arguments[1], index) for index in range(4)]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        result_type = ir.LiteralStructType([ir.FloatType()] * 4)
        result = _call_ptx(builder, result_type, _PRODUCT, constraints, values)
        sums = [builder.extract_value(result, index) for index in range(4)]
        return context.make_tuple(builder, _SUMS, sums)

    return _SUMS(_WORDS, _SUMS), lower


def copy_async(destination: Array, destination_index: Int, source: Array, index: Int) -> None:
    """Start copying 4 aligned float32 values from global memory to shared memory."""
    for offset in range(4):
        destination[destination_index + offset] = source[index + offset]


def _type_copy(
    _typing_context: Any, destination: Any, _start: Any, source: Any, _index: Any
) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointers = [
            builder.gep(context.make_array(kind)(context, builder, array).data, [index])
            for kind, array, index in [(destination, *arguments[:2]), (source, *arguments[2:])]
        ]
        _call_ptx(builder, ir.VoidType(), _COPY, "l,l,~{memory}", pointers)
        return context.get_dummy_value()

    return types.void(destination, types.int64, source, types.int64), lower


_product = intrinsic(_type_product)
_copy = intrinsic(_type_copy)
overload(multiply_accumulate, **OVERLOAD_OPTIONS)(
    lambda words, sums: lambda words, sums: _product(words, sums)
)
overload(copy_async, **OVERLOAD_OPTIONS)(lambda a, i, b, j: lambda a, i, b, j: _copy(a, i, b, j))


@ptx_instruction("cp.async.wait_all;", types.void(), side_effect=True)
def wait_for_copies() -> None:
    """Wait for every `copy_async` of this thread."""


@ptx_instruction("shf.l.wrap.b32 $0, $2, $1, 1;", types.uint32(types.uint32, types.uint32))
def append_sign_bit(mask: Int, word: Int) -> Int:
    return np.uint32((int(mask) << 1 | int(word) >> 31) & 0xFFFFFFFF)
