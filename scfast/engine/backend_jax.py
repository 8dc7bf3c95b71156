"""The JAX back end; `backend.Backend` describes each function."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np

from scfast.engine.backend import Buffer
from scfast.engine.program_cache import load_or_compile
from scfast.models.interface import Tensor, Weights

NAME = "jax"
# Tuning by trial would take seconds for each program, and round differently from run to run.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# A CPU executable is tied to its host's instruction set, and hosts may share a cache.
CACHED_DEVICES = {"cuda"}


def _first(device: str) -> Any:
    return jax.local_devices(backend=device)[0]


def gpu_name() -> str | None:
    try:
        return str(_first("cuda").device_kind)
    except RuntimeError:
        return None


def get_gpu_ordinal() -> int:
    return int(_first("cuda").local_hardware_id)


def use_device(device: str) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = jax.default_device(_first(device))
    return context


@contextmanager
def disable_tf32() -> Iterator[None]:
    previous = jax.config.values["jax_default_matmul_precision"]
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        yield
    finally:
        jax.config.update("jax_default_matmul_precision", previous)


def put(array: Any, device: str) -> Tensor:
    return jax.device_put(array, _first(device))


def adopt(array: Any) -> Tensor:
    return jax.dlpack.from_dlpack(array)


def wait_until_ready(tensor: Tensor) -> None:
    tensor.block_until_ready()


def export(tensor: Tensor) -> Any:
    return tensor.block_until_ready()  # its operands may be CuPy's, and are about to be freed


def compiler_options(device: str) -> dict[str, Any]:
    return GPU_OPTIONS if device == "cuda" else {}


def jit(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    options = compiler_options(device)
    jitted = jax.jit(function, compiler_options=options)
    executables: dict[tuple[Any, ...], Any] = {}

    def run(*arguments: Any) -> Any:
        with use_device(device), jax.enable_x64(False):
            if device not in CACHED_DEVICES:
                return jitted(*arguments)
            leaves, tree = jax.tree.flatten(arguments)
            key = tree, *map(jax.typeof, leaves)
            if (executable := executables.get(key)) is None:
                executable = load_or_compile(jitted.lower(*arguments), _first(device), options)
                executables[key] = executable
            return executable(*arguments)

    return run


def trace(function: Callable[..., Any], *arguments: Any) -> Any:
    with jax.enable_x64(False):
        results = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda result: np.zeros(result.shape, result.dtype), results)


def loop(steps: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    return jax.lax.fori_loop(0, steps, body, state)


def gradient(
    function: Callable[[Weights], tuple[Tensor, Any]], weights: Weights
) -> tuple[Weights, Any]:
    gradients, extras = jax.grad(function, has_aux=True)(weights)
    return gradients, extras


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped: Callable[..., Any] = jax.custom_gradient(function)
    return wrapped


def register(name: str, handler: int, device: str) -> None:
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler))
    jax.ffi.register_ffi_target(name, capsule, platform="CUDA" if device == "cuda" else "cpu")


def ffi_call(
    name: str,
    _device: str,
    plan: Sequence[int],
    operands: Sequence[Tensor],
    results: Sequence[Buffer],
    aliases: Mapping[int, int],
) -> Sequence[Tensor]:
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]
    call = jax.ffi.ffi_call(name, shapes, input_output_aliases=dict(aliases))
    return call(*operands, plan=np.array(plan, np.int64))
