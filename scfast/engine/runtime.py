"""Where a model runs: back end, device, and fused kernels or their twins."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from scfast import proof
from scfast.devices import check_device
from scfast.engine import backend
from scfast.engine.workload import ALL_WORKLOADS, Workload
from scfast.errors import InputError, check_choice
from scfast.models.interface import Tensor
from scfast_kernels.cuda import driver

if TYPE_CHECKING:
    from scfast.engine.ops_plain import PlainOps

KERNELS = ("fused", "plain")
CUDA_EXTRAS = {"tensorflow": "cuda12", "jax": "cuda13, or jax-cuda12 for CUDA 12"}
_ANY_WORKLOAD = "any workload"  # recorded with the first pass


@dataclass(frozen=True)
class Runtime:
    backend: backend.Backend
    device: str
    kernels: str

    @property
    def operations(self) -> "PlainOps":
        # Imported late: all need Keras, and the CUDA ones need numba-cuda.
        if self.kernels == "plain":
            from scfast.engine.ops_plain import PlainOps

            return PlainOps()
        if self.device == "cuda":
            from scfast.engine.ops_cuda import CudaOps

            return CudaOps()
        from scfast.engine.ops_cpu import CpuOps

        return CpuOps()

    def put(self, array: Any) -> Tensor:
        return self.backend.put(array, self.device)

    def put_all(self, arrays: dict[str, Any]) -> dict[str, Tensor]:
        return {name: self.put(array) for name, array in arrays.items()}

    def compile(self, function: Callable[..., tuple[Any, Tensor]]) -> Callable[..., Any]:
        """The function returns something to stay on the device, and a tensor for the host."""
        compiled = self.backend.jit(function, self.device)

        def run(*arguments: Any) -> tuple[Any, Any]:
            resident, result = compiled(*arguments)
            return resident, np.asarray(result)

        return run

    def __str__(self) -> str:
        device = f"cuda ({self.backend.gpu_name()})" if self.device == "cuda" else "cpu"
        return f"{device}, {self.backend.NAME}, {self.kernels} kernels"


def _check_for_idle_gpu(backend_name: str, *, is_training: bool) -> None:
    """The backend sees no GPU. Report one that the driver sees, instead of leaving it idle."""
    if (gpu_name := driver.get_device_name()) is None:
        return
    has_plugin = backend.has_jax_cuda_plugin()
    if has_plugin and backend_name != "jax":
        hint = "JAX supports it: set KERAS_BACKEND=jax before importing Keras or TensorFlow"
        hint += ", and unset SCFAST_BACKEND" * bool(os.environ.get("SCFAST_BACKEND"))
    elif has_plugin:
        hint = "Run `scfast doctor` to find what is missing"
    else:
        hint = f"Install scfast with the extra {CUDA_EXTRAS[backend_name]}"
    message = (
        f"The backend {backend_name} cannot use this machine's GPU ({gpu_name}). {hint}. To use "
        'the CPU, pass --device cpu (device="cpu").'
    )
    if is_training and (has_plugin or find_spec("cupy")):  # scfast was installed for a GPU
        raise InputError(message)
    warnings.warn(message, stacklevel=1)


def _get_requested_kernels() -> str:
    kernels = os.environ.get("SCFAST_KERNELS") or "fused"
    check_choice("SCFAST_KERNELS", kernels, KERNELS)
    return kernels


def select_runtime(device: str, *, is_training: bool = False) -> Runtime:
    """Its CUDA kernels must not run until `verify_kernels` has returned it."""
    check_device(device)
    kernels = _get_requested_kernels()
    loaded = backend.load()
    if device != "cpu" and loaded.gpu_name() is not None:
        driver.select_ordinal(loaded.get_gpu_ordinal())
        return Runtime(loaded, "cuda", kernels)
    if device == "cuda":
        raise InputError(
            f"The device cuda was asked for, but {loaded.NAME} sees no GPU. Use the device "
            "cpu, or run `scfast doctor` to find what is missing."
        )
    if device == "auto":
        _check_for_idle_gpu(loaded.NAME, is_training=is_training)
    return Runtime(loaded, "cpu", kernels)


def verify_kernels(runtime: Runtime, workloads: tuple[Workload, ...]) -> Runtime:
    """`runtime`, with the reference operations if its CUDA kernels fail on these workloads."""
    uses_cuda_kernels = runtime.device == "cuda" and runtime.kernels == "fused"
    if uses_cuda_kernels and not _passes_selftest(workloads):
        return replace(runtime, kernels="plain")
    return runtime


def get_runtime(device: str = "auto", workloads: tuple[Workload, ...] = ALL_WORKLOADS) -> Runtime:
    return verify_kernels(select_runtime(device), workloads)


def _get_selftest() -> proof.Selftest:
    return proof.Selftest("scfast.engine.selftest", {"SCFAST_BACKEND": backend.choose()})


def start_first_selftest(workload: Workload) -> None:
    """With a cold cache, start the self-test at once, so that it overlaps the backend's start."""
    # A framework that the caller has imported may have been given another GPU than the first.
    if sys.modules.keys() & {"keras", *backend.NAMES} or _get_requested_kernels() != "fused":
        return
    selftest = _get_selftest()
    is_installed = find_spec("numba_cuda") and driver.get_device_name()
    if is_installed and not selftest.has_passed(_ANY_WORKLOAD):
        selftest.start([workload.to_json()])


def gpu_failure(
    workloads: Sequence[Workload] = ALL_WORKLOADS, *, again: bool = False
) -> str | None:
    """Why the workloads' kernels fail, or None. Unless `again`, a kernel is tested only once."""
    selftest = _get_selftest()
    cases = [workload.to_json() for workload in workloads]
    if not again and all(map(selftest.has_passed, cases)):
        return None
    from scfast.engine.selftest import discover_kernels

    try:
        kernel_keys = list(discover_kernels(workloads))
    except Exception as error:  # numba-cuda may be missing, or not match its dependencies
        return f"{type(error).__name__}: {error}"
    if again or not all(map(selftest.has_passed, kernel_keys)):
        selftest.start(cases, force=again)
        if failure := selftest.wait_for_failure(cases):
            return failure
    for case in (*kernel_keys, *cases, _ANY_WORKLOAD):
        selftest.record_pass(case)
    return None


@cache
def _passes_selftest(workloads: tuple[Workload, ...]) -> bool:
    if failure := gpu_failure(workloads):
        warnings.warn(
            f"The fused CUDA kernels did not run ({failure}), so their slower twins will.",
            stacklevel=1,
        )
    return not failure
