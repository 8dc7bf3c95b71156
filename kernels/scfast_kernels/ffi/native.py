"""What C has and numba lacks: raw addresses, calls through them, and atomic counters."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from scfast_kernels.jit import Array, loop

_WORD = ir.IntType(64)
Intrinsic = Callable[..., Any]


def _pointer(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


def _call(_typing: Any, function: Any, arguments: Any) -> Any:
    """Call a C function that takes and returns words; narrower integers travel as words too."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in values]
        prototype = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(args[0], prototype.as_pointer()), words)

    return types.int64(types.int64, arguments), emit


def _fetch_add(_typing: Any, address: Any, amount: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], _WORD.as_pointer())
        return builder.atomic_rmw("add", target, args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


def _symbol(_typing: Any, name: Any) -> Any:
    """The address of a symbol, found when the code is loaded, so that the code can be cached."""
    if not isinstance(name, types.StringLiteral):
        return None

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        prototype = ir.FunctionType(ir.VoidType(), [])
        target = cgutils.get_or_insert_function(builder.module, prototype, name.literal_value)
        return builder.ptrtoint(target, _WORD)

    return types.int64(name), emit


pointer: Intrinsic = intrinsic(_pointer)
call: Intrinsic = intrinsic(_call)
fetch_add: Intrinsic = intrinsic(_fetch_add)
symbol: Intrinsic = intrinsic(prefer_literal=True)(_symbol)
define_symbol: Callable[[str, int], None] = binding.add_symbol


@loop
def words(address: int, count: int) -> Array:
    return carray(pointer(address), count, np.int64)


@loop
def record(address: int, struct: Any) -> Any:
    return carray(pointer(address), 1, struct)[0]
