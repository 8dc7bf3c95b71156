"""Integer operations that make parallel work repeatable: an atomic sum, and a hash."""

import threading
from typing import Any

from numba import types
from numba.extending import intrinsic, overload

from scfast_kernels.jit import Array, Int, inlined

_LOCK = threading.Lock()


def fetch_add(array: Array, index: Int, amount: Int) -> Int:
    """Add to one entry of a flat array, and return what it was. This form serves the simulator."""
    with _LOCK:
        before = array[index]
        array[index] = before + amount
    return before


def _atomic(_typing: Any, array: Any, _index: Any, _amount: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "monotonic")

    return array.dtype(array, types.int64, array.dtype), emit


_atomic_add = intrinsic(_atomic)
overload(fetch_add, strict=False, jit_options={"forceinline": True, "_nrt": False})(
    lambda array, index, amount: lambda array, index, amount: _atomic_add(array, index, amount)
)


@inlined
def mix(value: Int, key: Int) -> Int:
    """32 well-mixed bits. Every product fits a signed word, so Python gives the same."""
    x = (int(value) + int(key)) & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)
