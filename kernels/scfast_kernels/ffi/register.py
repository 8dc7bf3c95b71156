"""Register a handler straight with XLA's C API, for a framework that offers no way to."""

import ctypes

import numpy as np

from scfast_kernels.ffi import abi

_LEAST_MINOR = 4  # a bundle of handlers was shorter before
_EXECUTE = 3  # its place in a bundle of handlers


def register_handler(api_address: int, name: str, platform: str, handler: int) -> None:
    api = np.frombuffer(ctypes.string_at(api_address, abi.API.itemsize), abi.API)[0]
    major, minor = api["api_version"]["major_version"], api["api_version"]["minor_version"]
    if api["struct_size"] < abi.size(abi.API) or major != abi.API_MAJOR or minor < _LEAST_MINOR:
        raise RuntimeError(f"scfast does not know version {major}.{minor} of XLA's FFI.")
    request = np.zeros(1, abi.HANDLER_REGISTER)
    request["struct_size"] = abi.size(abi.HANDLER_REGISTER)
    texts = {"name": name, "platform": platform}
    buffers = {field: ctypes.create_string_buffer(text.encode()) for field, text in texts.items()}
    for field, buffer in buffers.items():
        request[field] = ctypes.addressof(buffer), len(buffer.value)
    request["bundle"][0, _EXECUTE] = handler
    register = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    if register(int(api["XLA_FFI_Handler_Register"]))(request.ctypes.data):
        raise RuntimeError(f"XLA refused the handler {name} for {platform}.")
