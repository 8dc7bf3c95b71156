"""The structs of `xla/ffi/api/c_api.h` that the bridge uses, as NumPy records."""

import numpy as np

# The version that the handlers declare, and the oldest that they accept.
API_MAJOR, API_MINOR = 0, 3
METADATA_EXTENSION = 1
COMMAND_BUFFER_COMPATIBLE = 1  # the handler may be captured in a CUDA graph
FAILED_PRECONDITION, INTERNAL = 9, 13

_WORD, _INT = np.int64, np.int32  # a pointer or size; an int or enum


def _struct(**fields: object) -> np.dtype[np.void]:
    header = {"struct_size": _WORD} | ({} if "type" in fields else {"extension_start": _WORD})
    return np.dtype(list((header | fields).items()), align=True)


VERSION = _struct(major_version=_INT, minor_version=_INT)
EXTENSION = _struct(type=_INT, next=_WORD, metadata=_WORD)
METADATA = np.dtype(
    [("struct_size", _WORD), ("api_version", VERSION), ("traits", _INT)], align=True
)
BUFFER = _struct(dtype=_INT, data=_WORD, rank=_WORD, dims=_WORD)
ARRAY = np.dtype([("dtype", _INT), ("size", _WORD), ("data", _WORD)], align=True)
CALL_FRAME = _struct(
    api=_WORD,
    ctx=_WORD,
    stage=_INT,
    args=_struct(size=_WORD, types=_WORD, args=_WORD),
    rets=_struct(size=_WORD, types=_WORD, rets=_WORD),
    attrs=_struct(size=_WORD, types=_WORD, names=_WORD, attrs=_WORD),
)
API = _struct(
    api_version=VERSION,
    internal_api=_WORD,
    XLA_FFI_Error_Create=_WORD,
    _errors=(_WORD, 2),
    XLA_FFI_Handler_Register=_WORD,
    XLA_FFI_Stream_Get=_WORD,
    _state_and_memory=(_WORD, 6),
    XLA_FFI_ThreadPool_Schedule=_WORD,
    XLA_FFI_ThreadPool_NumThreads=_WORD,
)
ERROR_CREATE = _struct(message=_WORD, errc=_INT)
STREAM_GET = _struct(ctx=_WORD, stream=_WORD)
SCHEDULE = _struct(ctx=_WORD, task=_WORD, data=_WORD)
NUM_THREADS = _struct(ctx=_WORD, num_threads=_WORD)
HANDLER_REGISTER = _struct(
    name=(_WORD, 2),  # address and length
    platform=(_WORD, 2),
    bundle=(_WORD, 5),  # instantiate, prepare, initialize, execute, record
    traits=_INT,
)


def size(struct: np.dtype[np.void]) -> int:
    """XLA's idea of a struct's size: up to the end of its last field, with no padding."""
    assert struct.fields is not None
    return max(field[1] + field[0].itemsize for field in struct.fields.values())
