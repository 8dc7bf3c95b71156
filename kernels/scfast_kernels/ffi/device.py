"""The handler for CUDA kernels: it launches one on XLA's stream, and never waits.

A kernel takes a pointer for each operand and result, then the int64 values that follow its key,
blocks and threads in the plan.
"""

import hashlib
import threading
from functools import cache
from typing import Any

import numpy as np
from numba import types

from scfast_kernels.ffi import abi
from scfast_kernels.ffi.frame import PROCEED, admit, ask, buffer_at, error, kernel_in, plan_of
from scfast_kernels.ffi.native import call, define_symbol, record, symbol, words
from scfast_kernels.jit import Array, callback, loop

LAUNCH_SLOT = 0  # holds the address of cuLaunchKernel
_FAILED = np.frombuffer(b"a scfast CUDA kernel did not launch\0", np.uint8).copy()

# An open-addressing table of (key, CUfunction). Kernels are specialised by shape, so their number
# is not fixed. A key is a hash of the name, so a cached XLA program is valid in any process.
_TABLE_SIZE = 1 << 14
_TABLE = np.zeros((_TABLE_SIZE, 2), np.int64)
_TABLE_LOCK = threading.Lock()
define_symbol("scfast_cuda_kernels", _TABLE.ctypes.data)


@loop
def _find_entry(table: Array, key: int) -> int:
    """The offset in the flat `table` of the entry with this key, or of the first empty one."""
    slot = key % _TABLE_SIZE
    while table[2 * slot] != key and table[2 * slot] != 0:
        slot = (slot + 1) % _TABLE_SIZE
    return 2 * slot


def register_kernel(name: str, function: int) -> int:
    """Make a loaded kernel available to the handler, and return the key that selects it."""
    key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1
    with _TABLE_LOCK:
        _TABLE[_find_entry(_TABLE.ravel(), key) // 2] = key, function
    return key


@loop
def _launch(plan: Array, stream: int, values: Array, addresses: Array) -> Any:
    for i in range(values.size):
        addresses[i] = np.int64(values.ctypes.data) + 8 * i
    shape = (plan[1], 1, 1, plan[2], 1, 1)
    table = words(symbol("scfast_cuda_kernels"), 2 * _TABLE_SIZE)
    function = table[_find_entry(table, plan[0]) + 1]
    arguments = (function, *shape, 0, stream, addresses.ctypes.data, 0)
    return np.int32(call(kernel_in(LAUNCH_SLOT), arguments))


def _handle(address: int) -> Any:
    frame = record(address, abi.CALL_FRAME)
    answer = admit(frame, abi.COMMAND_BUFFER_COMPATIBLE)
    if answer != PROCEED:
        return answer
    request = np.zeros(1, abi.STREAM_GET)
    request[0].struct_size = request.itemsize
    request[0].ctx = frame.ctx
    failure = ask(record(frame.api, abi.API).XLA_FFI_Stream_Get, request)
    if failure:
        return failure
    plan = plan_of(frame)
    buffers = frame.args.size + frame.rets.size
    values = np.empty(buffers + plan.size - 3, np.int64)
    for i in range(values.size):
        values[i] = buffer_at(frame, i).data if i < buffers else plan[3 + i - buffers]
    if _launch(plan, request[0].stream, values, np.empty_like(values)):
        return error(frame, abi.INTERNAL, _FAILED)
    return 0


@cache
def _callback() -> Any:
    return callback(types.int64(types.int64), _handle)


def handler() -> int:
    """The address of the XLA handler that serves every CUDA kernel."""
    return int(_callback().address)
