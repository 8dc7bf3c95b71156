"""PTX instructions as functions. The Python body of each is its equivalent on numba's simulator.

This module does not import numba-cuda, so arithmetic that the CPU shares can use it.
"""

import threading
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from scfast_kernels.jit import Array, Float, Int

WARP_SIZE = 32
_REGISTER_CONSTRAINTS = {
    types.float32: "f",
    types.int32: "r",
    types.uint32: "r",
    types.int64: "l",
    types.uint64: "l",
}
OVERLOAD_OPTIONS: dict[str, Any] = {
    "strict": False,
    "jit_options": {"forceinline": True, "_nrt": False},
}


def _targets_cuda(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def _overload_with_intrinsic[Function: Callable[..., Any]](
    function: Function, signature: Any, generate: Callable[..., Any]
) -> Function:
    """Make compiled calls to `function` run `generate(context, builder, arguments)`."""

    def type_call(_typing_context: Any, _arguments: Any) -> Any:
        def lower(context: Any, builder: Any, call_signature: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, builder.extract_value(packed[0], index), given, expected)
                for index, (given, expected) in enumerate(
                    zip(call_signature.args[0], signature.args, strict=True)
                )
            ]
            return generate(context, builder, values)

        return signature.return_type(_arguments), lower

    call = intrinsic(type_call)
    overload(function, **OVERLOAD_OPTIONS)(lambda *arguments: lambda *arguments: call(arguments))
    return function


def ptx_instruction[Function: Callable[..., Any]](
    template: str, signature: Any, *, side_effect: bool = False
) -> Callable[[Function], Function]:
    """Compile calls to the decorated function as inline PTX.

    In `template`, $0 is the result, if there is one, and the arguments follow it. `side_effect`
    keeps the instruction where it stands, as warp-wide instructions require. On a CPU the result
    is undefined, so shared code must guard the call with `is_cuda_target`.
    """

    def generate(context: Any, builder: Any, values: list[Any]) -> Any:
        is_void = signature.return_type == types.void
        result_type = ir.VoidType() if is_void else context.get_value_type(signature.return_type)
        if not _targets_cuda(builder):
            return context.get_constant_undef(signature.return_type)
        constraints = [] if is_void else [f"={_REGISTER_CONSTRAINTS[signature.return_type]}"]
        constraints += [_REGISTER_CONSTRAINTS.get(kind, "l") for kind in signature.args]
        function_type = ir.FunctionType(result_type, [value.type for value in values])
        result = builder.asm(function_type, template, ",".join(constraints), values, side_effect)
        return context.get_dummy_value() if is_void else result

    return lambda function: _overload_with_intrinsic(function, signature, generate)


def is_cuda_target() -> bool:
    """Whether the caller is compiled for CUDA, or is running on the simulator."""
    return bool(numba.config.ENABLE_CUDASIM)


_overload_with_intrinsic(
    is_cuda_target,
    types.boolean(),
    lambda context, builder, _: context.get_constant(types.boolean, _targets_cuda(builder)),
)


@ptx_instruction("ex2.approx.ftz.f32 $0, $1;", types.float32(types.float32))
def approximate_exp2(x: Float) -> Float:
    """2^x, within 2 units in the last place."""
    return np.exp2(np.float32(x))


@ptx_instruction("lg2.approx.ftz.f32 $0, $1;", types.float32(types.float32))
def approximate_log2(x: Float) -> Float:
    """log2(x), within 2^-22: absolute for x from 1/2 to 2, and relative elsewhere."""
    return np.log2(np.float32(x))


@ptx_instruction("rcp.approx.ftz.f32 $0, $1;", types.float32(types.float32))
def approximate_reciprocal(x: Float) -> Float:
    """1 / x, within 1 unit in the last place."""
    return np.float32(1) / np.float32(x)


@ptx_instruction("mov.b32 $0, $1;", types.float32(types.uint32))
def bits_to_float(bits: Int) -> Float:
    """The float32 with this bit pattern. A kernel's scalar parameters are all integers."""
    return np.uint32(bits).view(np.float32)


@ptx_instruction(
    "{ .reg .u64 address; mad.lo.u64 address, $1, 4, $0; prefetch.global.L2 [address]; }",
    types.void(types.CPointer(types.float32), types.int64),
    side_effect=True,
)
def prefetch_to_l2(pointer: Array, index: Int) -> None:
    """Start loading the 32-byte sector that holds the float32 `pointer[index]`."""
    _ = pointer[index]


def _exchange_in_simulated_warp(value: Any, lane_mask: int) -> Any:
    """The simulator has a Python thread for each CUDA thread, and a manager for each block."""
    thread = cast(Any, threading.current_thread())
    warp, lane = divmod(thread.threadIdx.x, WARP_SIZE)
    initial = threading.Barrier(WARP_SIZE, timeout=60), [None] * WARP_SIZE
    barrier, values = vars(thread._manager).setdefault(f"warp {warp}", initial)
    values[lane] = value
    barrier.wait()
    result = values[lane ^ lane_mask]
    barrier.wait()
    return result


@ptx_instruction(
    "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
    types.float32(types.float32, types.int32),
    side_effect=True,
)
def shuffle_xor(value: Float, lane_mask: Int) -> Float:
    """The float32 `value` of lane `lane ^ lane_mask`. Every lane of the warp must call it."""
    return _exchange_in_simulated_warp(value, lane_mask)
