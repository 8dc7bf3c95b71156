"""Choose and load TensorFlow or JAX. Nothing may import Keras before `load` has run."""

import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast

from scfast.errors import InputError, listing
from scfast.models.interface import Tensor, Weights

NAMES = ("tensorflow", "jax")
Shape = tuple[int, ...]
Buffer = tuple[Shape, str]  # and its dtype


class Backend(Protocol):
    """All that differs between the two. Devices are "cpu" and "cuda"."""

    NAME: str

    def gpu_name(self) -> str | None:
        """The first GPU that this back end can use."""

    def get_gpu_ordinal(self) -> int:
        """That GPU's index among those that CUDA makes visible."""

    def use_device(self, device: str) -> AbstractContextManager[Any]:
        """Run this thread's eager operations on `device`."""

    def disable_tf32(self) -> AbstractContextManager[None]:
        """Compile matrix products in float32, on every thread of this process."""

    def put(self, array: Any, device: str) -> Tensor: ...

    def adopt(self, array: Any) -> Tensor:
        """A tensor in the memory of a CuPy array, or of a NumPy array aligned to 64 bytes."""

    def wait_until_ready(self, tensor: Tensor) -> None:
        """Block until `tensor` is computed, so that its operands may be freed."""

    def export(self, tensor: Tensor) -> Any:
        """Something that `cupy.from_dlpack` takes, with no copy."""

    def jit(self, function: Callable[..., Any], device: str) -> Callable[..., Any]:
        """Compile with XLA. Arguments are nests of tensors or NumPy arrays."""

    def trace(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Trace `function` without compiling it. Returns NumPy zeros shaped like its results."""

    def loop(self, steps: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
        """`state = body(i, state)` for each i under `steps`, inside the compiled program."""

    def gradient(
        self, function: Callable[[Weights], tuple[Tensor, Any]], weights: Weights
    ) -> tuple[Weights, Any]:
        """The gradient of the function's first result, and its second result."""

    def with_gradient(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` returns one tensor, and a map from its cotangent to a tuple of gradients."""

    def register(self, name: str, handler: int, device: str) -> None: ...

    def ffi_call(
        self,
        name: str,
        device: str,
        plan: Sequence[int],
        operands: Sequence[Tensor],
        results: Sequence[Buffer],
        aliases: Mapping[int, int],
    ) -> Sequence[Tensor]:
        """Call a registered handler. `aliases` maps operands to results."""


def has_jax_cuda_plugin() -> bool:
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def choose(preferred: str = "") -> str:
    asked = os.environ.get("SCFAST_BACKEND", "").lower()
    if asked and asked not in NAMES:
        raise InputError(f"SCFAST_BACKEND must be one of {listing(NAMES)}, not {asked!r}.")
    if "keras" in sys.modules:
        loaded = str(sys.modules["keras"].backend.backend())
        if loaded not in NAMES or asked not in ("", loaded):
            raise InputError(
                f"Keras is already running on {loaded} in this process and cannot change, but "
                f"scfast needs {asked or ' or '.join(NAMES)}. Set KERAS_BACKEND before importing "
                "Keras or TensorFlow."
            )
        return loaded
    name = (
        asked
        or preferred
        or ("jax" if has_jax_cuda_plugin() or not find_spec("tensorflow") else "tensorflow")
    )
    if not find_spec(name):
        raise InputError(f"The back end {name} is not installed. Run: pip install {name}")
    return name


@cache
def load(preferred: str = "") -> Backend:
    name = choose(preferred)
    # Both frameworks read these when they start; the user's own values win.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it ignores the log level
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["KERAS_BACKEND"] = name
    collecting = gc.isenabled()
    gc.disable()  # the import makes a million objects and no garbage
    try:
        import_module("keras")
    finally:
        if collecting:
            gc.enable()
    return cast(Backend, import_module(f"scfast.engine.backend_{name}"))
