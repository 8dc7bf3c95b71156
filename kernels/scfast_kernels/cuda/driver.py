"""The few calls to NVIDIA's driver that load and launch a compiled kernel."""

import ctypes
from functools import cache
from typing import Any

_MAJOR, _MINOR = 75, 76  # the attributes that hold a compute capability
_ordinal = 0


@cache
def _library() -> ctypes.CDLL:
    library, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    library.cuLaunchKernel.argtypes = [word, *[ctypes.c_uint] * 7, word, word, word]
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


def select_ordinal(ordinal: int) -> None:
    """Choose the visible GPU that this process uses. It is 0 until the backend has chosen."""
    global _ordinal
    _ordinal = ordinal


def get_ordinal() -> int:
    return _ordinal


@cache
def _get_device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def get_device_name() -> str | None:
    """Of the selected GPU, or None if there is no driver or no visible GPU."""
    name = ctypes.create_string_buffer(256)
    try:
        _call("cuDeviceGetName", name, len(name), _get_device(_ordinal))
    except (OSError, RuntimeError):
        return None
    return name.value.decode()


def capability() -> tuple[int, int]:
    """Of the selected GPU."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(major), _MAJOR, _get_device(_ordinal))
    _call("cuDeviceGetAttribute", ctypes.byref(minor), _MINOR, _get_device(_ordinal))
    return major.value, minor.value


def load(image: bytes, entry: str) -> int:
    """A kernel that belongs to no context, and so runs in that of its stream, or else thread."""
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuLibraryLoadData", ctypes.byref(library), image, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", ctypes.byref(kernel), library, entry.encode())
    return int(kernel.value or 0)


def launcher_address() -> int:
    return int(ctypes.cast(_library().cuLaunchKernel, ctypes.c_void_p).value or 0)


def launch(kernel: int, blocks: int, threads: int, stream: int, parameters: int) -> None:
    """`parameters` is the address of a list of their addresses."""
    _call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, None)
