"""The one place that imports numba-cuda: it compiles a kernel, and keeps the machine code."""

import gc
import hashlib
import multiprocessing
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, cast

import numpy as np
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock

from scfast_kernels.cuda import driver
from scfast_kernels.jit import cache_folder, write_cache_file
from scfast_kernels.launch import n_threads

# numba-cuda 0.30 needs this alias, which NumPy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402

__all__ = [
    "KernelSource",
    "compile_in_parallel",
    "cuda",
    "device_function",
    "loaded",
    "machine_code",
    "ptx",
]

Body = Callable[..., None]
LaunchBounds = int | tuple[int, int]  # threads per block, and perhaps minimum resident blocks
_ENTRY = re.compile(r"\.entry (\w+)")


def device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """An inlined helper that uses thread indices, barriers or shuffles."""
    options = {} if config.ENABLE_CUDASIM else {"forceinline": True}
    return cast(Function, cuda.jit(device=True, **options)(function))


def ptx(
    body: Body, parameters: Sequence[Any], launch_bounds: LaunchBounds, capability: tuple[int, int]
) -> str:
    """Its entry has the body's name, which is what a profiler shows."""
    from unittest.mock import patch

    # For device functions, numba-cuda would create a context on GPU 0 to query its capability.
    device = SimpleNamespace(compute_capability=capability)
    signature = types.void(*parameters)
    with global_compiler_lock, patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        code = cuda.compile_ptx(body, signature, cc=capability, launch_bounds=launch_bounds)[0]
    (mangled,) = _ENTRY.findall(code)
    return str(code).replace(mangled, _entry(body))


def _entry(body: Body) -> str:
    return f"scfast_{body.__name__.lstrip('_')}"


def machine_code(code: str, capability: tuple[int, int]) -> bytes:
    """A driver would refuse the PTX of a toolkit that is newer than itself."""
    linker, text = import_module("cuda.bindings.nvjitlink"), code.encode() + b"\0"
    link = linker.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        linker.add_data(link, linker.InputType.PTX, text, len(text), "kernel")
        linker.complete(link)
        image = bytearray(linker.get_linked_cubin_size(link))
        linker.get_linked_cubin(link, image)
    finally:
        linker.destroy(link)
    return bytes(image)


def _describe_specialization(value: Any) -> Any:
    """A function's name and the values that it closes over, the same in every process."""
    function = getattr(value, "py_func", value)
    if not isinstance(function, FunctionType):
        return re.sub(r" at 0x\w+", "", repr(value))
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = [_describe_specialization(each) for each in closure if each is not value]
    return function.__module__, function.__qualname__, captured


@dataclass(frozen=True)
class KernelSource:
    """All that decides a kernel's machine code, but for the GPU."""

    body: Body
    parameters: Sequence[Any]
    launch_bounds: LaunchBounds

    @cached_property
    def cache_key(self) -> str:
        identity = _describe_specialization(self.body), self.parameters, self.launch_bounds
        return f"{_entry(self.body)}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"

    def get_cache_path(self, capability: tuple[int, int]) -> Path:
        return cache_folder() / "cuda" / "{}-sm_{}{}.cubin".format(self.cache_key, *capability)

    def compile_to_cache(self, capability: tuple[int, int]) -> bytes:
        image = machine_code(
            ptx(self.body, self.parameters, self.launch_bounds, capability), capability
        )
        write_cache_file(self.get_cache_path(capability), image)
        return image


def loaded(body: Body, parameters: Sequence[Any], launch_bounds: LaunchBounds) -> int:
    """The driver's handle. A kernel is compiled once for each set of types and kind of GPU."""
    source = KernelSource(body, parameters, launch_bounds)
    capability = driver.capability()
    # The file may be missing, or be from a newer CUDA than the driver.
    with suppress(OSError, RuntimeError):
        return driver.load(source.get_cache_path(capability).read_bytes(), _entry(body))
    return driver.load(source.compile_to_cache(capability), _entry(body))


def compile_in_parallel(sources: Iterable[KernelSource]) -> None:
    """Fill the cache, with a forked process for each missing kernel and at most one for each core.

    numba compiles under the GIL, and a specialized body cannot be pickled. A process that fails
    leaves its kernel to `loaded`, which then reports the error.
    """
    capability = driver.capability()

    def compile_source(source: KernelSource) -> None:
        gc.freeze()  # a finalizer of the parent's objects would call CUDA
        source.compile_to_cache(capability)

    running: dict[Any, Any] = {}
    for source in sources:
        if source.get_cache_path(capability).exists():
            continue
        if len(running) >= n_threads():
            running.pop(wait(running)[0]).join()
        process = multiprocessing.get_context("fork").Process(target=compile_source, args=[source])
        process.start()
        running[process.sentinel] = process
    for process in running.values():
        process.join()
