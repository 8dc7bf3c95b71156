import ctypes
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from scfast_kernels.ffi import abi, host
from scfast_kernels.ffi.register import register_handler

STRUCTS = {
    "Api_Version": abi.VERSION,
    "Metadata": abi.METADATA,
    "Buffer": abi.BUFFER,
    "Array": abi.ARRAY,
    "CallFrame": abi.CALL_FRAME,
    "Api": abi.API,
    "Error_Create_Args": abi.ERROR_CREATE,
    "Stream_Get_Args": abi.STREAM_GET,
    "ThreadPool_Schedule_Args": abi.SCHEDULE,
    "ThreadPool_NumThreads_Args": abi.NUM_THREADS,
    "Handler_Register_Args": abi.HANDLER_REGISTER,
}


def offsets(struct, prefix="", base=0):
    for name, (kind, offset) in struct.fields.items():
        if kind.fields:
            yield from offsets(kind, f"{prefix}{name}.", base + offset)
        elif not name.startswith("_"):
            yield prefix + name, base + offset


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.parametrize("package", ["tensorflow", "jaxlib"])
def test_structs_match_the_header_that_each_framework_ships(package, tmp_path):
    root = Path(find_spec(package).origin).parent / "include"
    lines = [f'#include "{next(root.rglob("ffi/api/c_api.h"))}"']
    lines += [
        f"static_assert(offsetof(XLA_FFI_{name}, {field}) == {offset});"
        for name, struct in STRUCTS.items()
        for field, offset in offsets(struct)
        if package == "tensorflow" or struct is not abi.HANDLER_REGISTER  # JAX registers for us
    ]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    command = ["c++", "-std=c++17", "-fsyntax-only", "check.cc"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def future_api():
    api = np.zeros(1, abi.API)
    api["struct_size"] = abi.size(abi.API)
    api["api_version"]["major_version"] = abi.API_MAJOR + 1
    return api


def test_registration_refuses_another_major_version():
    api = future_api()
    with pytest.raises(RuntimeError, match=r"version 1\.0"):
        register_handler(api.ctypes.data, "name", "Host", host.handler())


def test_the_handler_answers_another_major_version_with_an_error():
    function, messages = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64), []

    @function
    def create(request):
        fields = np.frombuffer(
            ctypes.string_at(request, abi.ERROR_CREATE.itemsize), abi.ERROR_CREATE
        )
        messages.append(ctypes.string_at(int(fields["message"][0])))
        return 77

    api, frame = future_api(), np.zeros(1, abi.CALL_FRAME)
    api["XLA_FFI_Error_Create"] = ctypes.cast(create, ctypes.c_void_p).value
    frame["struct_size"], frame["api"] = abi.size(abi.CALL_FRAME), api.ctypes.data
    assert function(host.handler())(frame.ctypes.data) == 77
    assert messages == [b"scfast does not know this version of XLA's FFI"]
