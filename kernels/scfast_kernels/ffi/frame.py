"""Read the frame that XLA hands to a handler.

Every call carries one attribute, its *plan*: an int64 array that starts with the kernel's slot
in `KERNELS` and its number of tasks (on CUDA, with its key and its number of blocks).
"""

import zlib
from typing import Any

import numpy as np

from scfast_kernels.ffi import abi
from scfast_kernels.ffi.native import call, define_symbol, record, symbol, words
from scfast_kernels.jit import Array, loop

KERNELS = np.zeros(1 << 12, np.int64)  # by slot: a C function's address
define_symbol("scfast_kernels", KERNELS.ctypes.data)
_NAMES: dict[int, str] = {}

_FRAME_SIZE, _API_SIZE, _BUFFER_SIZE, _ERROR_SIZE, _METADATA_SIZE = (
    abi.size(struct)
    for struct in (abi.CALL_FRAME, abi.API, abi.BUFFER, abi.ERROR_CREATE, abi.METADATA)
)
_MISMATCH = np.frombuffer(b"scfast does not know this version of XLA's FFI\0", np.uint8).copy()
PROCEED = -1


def slots() -> dict[str, int]:
    return {name: slot for slot, name in _NAMES.items()}


def install(name: str, address: int) -> int:
    """Give a kernel its slot, the same in every process so that cached programs stay right."""
    slot = 1 + zlib.crc32(name.encode()) % (KERNELS.size - 1)  # 0 is for the CUDA launcher
    if _NAMES.setdefault(slot, name) != name:
        raise RuntimeError(f"Kernels {name} and {_NAMES[slot]} share a slot; rename one.")
    KERNELS[slot] = address
    return slot


@loop
def plan_of(frame: Any) -> Array:
    attribute = record(words(frame.attrs.attrs, 1)[0], abi.ARRAY)
    return words(attribute.data, attribute.size)


@loop
def kernel_in(slot: int) -> Any:
    return words(symbol("scfast_kernels"), slot + 1)[slot]


@loop
def buffer_at(frame: Any, index: int) -> Any:
    """Operands come first, then results."""
    operands = frame.args.size
    if index < operands:
        return record(words(frame.args.args, operands)[index], abi.BUFFER)
    return record(words(frame.rets.rets, frame.rets.size)[index - operands], abi.BUFFER)


@loop
def error(frame: Any, code: int, message: Array) -> Any:
    request = np.zeros(1, abi.ERROR_CREATE)
    request[0].struct_size = _ERROR_SIZE
    request[0].message = message.ctypes.data
    request[0].errc = code
    return ask(record(frame.api, abi.API).XLA_FFI_Error_Create, request)


@loop
def ask(function: int, request: Array) -> Any:
    # Taking the address here keeps the array alive for the length of the call.
    return call(function, (request.ctypes.data,))


@loop
def admit(frame: Any, traits: int) -> Any:
    """PROCEED for a call to run; else the handler's answer, which is 0 or an error."""
    if frame.extension_start:
        extension = record(frame.extension_start, abi.EXTENSION)
        if extension.type == abi.METADATA_EXTENSION:
            metadata = record(extension.metadata, abi.METADATA)
            if metadata.struct_size >= _METADATA_SIZE:  # else XLA sees no version, and refuses
                metadata.api_version.major_version = abi.API_MAJOR
                metadata.api_version.minor_version = abi.API_MINOR
                metadata.traits = traits
            return 0
    api = record(frame.api, abi.API)
    known = (
        frame.struct_size >= _FRAME_SIZE
        and api.struct_size >= _API_SIZE
        and api.api_version.major_version == abi.API_MAJOR
        and api.api_version.minor_version >= abi.API_MINOR
        and frame.attrs.size == 1
        and buffer_at(frame, 0).struct_size >= _BUFFER_SIZE
    )
    return PROCEED if known else error(frame, abi.FAILED_PRECONDITION, _MISMATCH)
