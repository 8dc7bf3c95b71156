"""A strip: eight SIMD registers of float32, handled as one value.

numba vectorises a loop, but cannot keep a row of sums in registers from one loop to the next.
Eight registers are enough to hide the latency of a fused multiply-add.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

from scfast_kernels.cpu.emit import FLOAT, INT, fma, llvm, operation, pick, pointer_to, splat
from scfast_kernels.jit import Array, loop

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
WIDTH = 8 * LANES
STRIP_BYTES = 4 * WIDTH

_VECTOR = ir.VectorType(FLOAT, WIDTH)
Strip = Any


class _StripType(types.Type):  # type: ignore[misc]
    pass


_STRIP = _StripType("strip")
register_model(_StripType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _at(builder: Any, address: Any, vector: Any = _VECTOR) -> Any:
    return pointer_to(builder, address, vector)


def _mask(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(INT, WIDTH)(list(range(WIDTH)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, INT), WIDTH))


def _emit_load_part(builder: Any, address: Any, count: Any) -> Any:
    arguments = _at(builder, address), INT(4), _mask(builder, count), _VECTOR(None)
    return llvm(builder, f"llvm.masked.load.v{WIDTH}f32.p0", _VECTOR, *arguments)


def _emit_store_part(builder: Any, address: Any, count: Any, strip: Any) -> None:
    whole = cgutils.alloca_once_value(builder, strip)  # AMD's masked stores are far slower
    cgutils.raw_memcpy(builder, _at(builder, address), whole, count, 4)


def _emit_dots(builder: Any, target: Any, strip: Any, *addresses: Any) -> None:
    """Add the strip's dot products with four others to the four floats at `target`."""

    def register(vector: Any, i: int) -> Any:
        return pick(builder, vector, vector, range(i * LANES, (i + 1) * LANES))

    def fold(a: Any, b: Any, first: list[int], second: list[int]) -> Any:
        """Add two shuffles, each within groups of four lanes; 4 to 7 stand for lanes of b."""
        lanes = [
            [group + i % 4 + LANES * (i // 4) for group in range(0, LANES, 4) for i in pattern]
            for pattern in (first, second)
        ]
        return builder.fadd(*(pick(builder, a, b, each) for each in lanes))

    sums = []
    for address in addresses:
        other = builder.load(_at(builder, address), align=4)
        total = builder.fmul(register(strip, 0), register(other, 0))
        for i in range(1, 8):
            total = fma(builder, register(strip, i), register(other, i), total)
        sums.append(total)
    front, back = (fold(sums[i], sums[i + 1], [0, 4, 1, 5], [2, 6, 3, 7]) for i in (0, 2))
    groups = fold(front, back, [0, 1, 4, 5], [2, 3, 6, 7])
    place = _at(builder, target, ir.VectorType(FLOAT, 4))
    total = builder.load(place, align=4)
    for group in range(0, LANES, 4):
        total = builder.fadd(total, pick(builder, groups, groups, range(group, group + 4)))
    builder.store(total, place, align=4)


def _emit_prefetch(builder: Any, address: Any) -> None:
    read_into_l2 = INT(0), INT(2), INT(1)
    llvm(builder, "llvm.prefetch.p0", ir.VoidType(), _at(builder, address), *read_into_l2)


_WORD = types.int64
load = operation(_STRIP(_WORD), lambda b, at: b.load(_at(b, at), align=4))
store = operation(types.void(_WORD, _STRIP), lambda b, at, x: b.store(x, _at(b, at), align=4))
_load_part = operation(_STRIP(_WORD, _WORD), _emit_load_part)
_store_part = operation(types.void(_WORD, _WORD, _STRIP), _emit_store_part)
filled = operation(_STRIP(types.float32), lambda b, x: splat(b, x, WIDTH))
add_scaled = operation(
    _STRIP(_STRIP, types.float32, _STRIP),
    lambda b, total, a, x: fma(b, splat(b, a, WIDTH), x, total),
)
add_four_dots = operation(types.void(_WORD, _STRIP, *[_WORD] * 4), _emit_dots)
prefetch_line = operation(types.void(_WORD), _emit_prefetch)


@loop
def address(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@loop
def read(at: int, count: int) -> Strip:
    """`count` floats or a whole strip, whichever is less, and zeros after them."""
    return load(at) if count >= WIDTH else _load_part(at, count)


@loop
def write(at: int, count: int, strip: Strip) -> None:
    if count >= WIDTH:
        store(at, strip)
    else:
        _store_part(at, count, strip)


@loop
def prefetch(at: int, n_bytes: int) -> None:
    for offset in range(0, n_bytes, 64):
        prefetch_line(at + offset)
