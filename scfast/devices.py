"""Where graphs and scores are computed: on NumPy arrays, or on CuPy's."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from scfast import proof
from scfast.errors import InputError, check_choice
from scfast.memory import Budget
from scfast_kernels.cuda import driver
from scfast_kernels.jit import Array
from scfast_kernels.launch import n_threads

DEVICES = ("auto", "cpu", "cuda")
# A number is that of the dimensions, by which the neighbor search selects its kernel.
SELFTEST_CASES = (
    *("knn:10", "knn:100", "connectivities", "leiden", "louvain"),
    *("umap", "lisi", "ari", "separation"),
)
_SELFTEST = proof.Selftest("scfast.metrics.selftest")
_BYTES_PER_SELFTEST = 4 * 10**9  # of the budget; a process takes about a third of that
_required_cases = ContextVar[tuple[str, ...]]("required_cases", default=SELFTEST_CASES)


def check_device(device: str) -> None:
    check_choice("device", device, DEVICES)


def import_cupy() -> Any:
    """CuPy, with the backend's GPU current. Each new thread would otherwise start on GPU 0."""
    cupy = import_module("cupy")
    if ordinal := driver.get_ordinal():
        cupy.cuda.Device(ordinal).use()
    return cupy


def gpu_name() -> Any:
    """Of the GPU that CuPy sees, if any."""
    try:
        return import_cupy().cuda.runtime.getDeviceProperties(driver.get_ordinal())["name"]
    except (ImportError, RuntimeError):
        return None


def _start_selftest(max_memory: object = None, *, force: bool = False) -> None:
    process_count = Budget.choose(max_memory).room // _BYTES_PER_SELFTEST
    process_count = max(min(process_count, n_threads() // 2), 1)
    _SELFTEST.start(_required_cases.get(), process_count, force=force)


def has_cupy_and_gpu() -> bool:
    """It imports nothing and creates no CUDA context."""
    return bool(find_spec("cupy") and driver.get_device_name())


@contextmanager
def run_selftest_in_background(cases: Sequence[str], max_memory: object) -> Iterator[None]:
    """Start cases such as `SELFTEST_CASES`. Inside the context, the GPU is used once they pass."""
    token = _required_cases.set(tuple(cases))
    try:
        _start_selftest(max_memory)
        yield
    finally:
        _required_cases.reset(token)


def gpu_failure(*, again: bool = False) -> str | None:
    if gpu_name() is None:
        return "CuPy is not installed, or sees no GPU"
    if again or not all(map(_SELFTEST.has_passed, _required_cases.get())):
        _start_selftest(force=again)
    return _SELFTEST.wait_for_failure(_required_cases.get())


@cache
def _usable(expected: bool, _cases: tuple[str, ...]) -> bool:
    failure = gpu_failure()
    if failure and (expected or gpu_name() is not None):
        warnings.warn(f"Graphs and scores will use the CPU, not the GPU: {failure}.", stacklevel=1)
    return not failure


def marker(device: str) -> Array:
    """An empty array on the device, to put others `beside`."""
    check_device(device)
    if device == "cuda" and (failure := gpu_failure()):
        raise InputError(
            f"The device cuda was asked for, but {failure}. Use the device cpu, or run "
            "`scfast doctor` to find what is missing."
        )
    on_gpu = device == "cuda" or (device == "auto" and _usable(False, _required_cases.get()))
    return (import_cupy() if on_gpu else np).empty(0)


def free_gpu_memory() -> int:
    """Without CuPy to ask, it is what any GPU would have."""
    return 1 << 32 if gpu_name() is None else int(import_cupy().cuda.runtime.memGetInfo()[0])


def after_training_on(device: str) -> str:
    """A run that trained on a GPU is not lost for want of CuPy."""
    return "cuda" if device == "cuda" and _usable(True, _required_cases.get()) else "cpu"
