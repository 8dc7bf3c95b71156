"""Help with writing LLVM vector code as numba operations."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from scfast_kernels.ffi.native import Intrinsic

FLOAT, INT = ir.FloatType(), ir.IntType(32)


def pick(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(list(lanes)))


def splat(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT(0))
    return pick(builder, one, one, [0] * width)


def llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    prototype = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args)


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return llvm(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def pointer_to(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def operation(signature: Any, emit: Any) -> Intrinsic:
    """`emit(builder, *arguments)` writes the code."""

    def typer(_typing: Any, *_given: Any) -> Any:
        def lower(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, args[0]))
            return None if signature.return_type is types.void else result

        return signature.return_type(types.StarArgTuple.from_types(signature.args)), lower

    made: Intrinsic = intrinsic(typer)
    return made
