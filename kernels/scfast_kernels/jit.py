"""How kernels are compiled, and where the compiled code is kept."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, cast

import numba
from numba.extending import register_jitable

Array = Any  # a NumPy array, or its numba or CUDA counterpart
Float = Any  # one float32
Int = Any  # one integer, of whatever width

# The kinds of buffer that a kernel inside XLA can declare.
INDEX, VECTOR = numba.uint32[::1], numba.float32[::1]
MATRIX, STACK = numba.float32[:, ::1], numba.float32[:, :, ::1]
SIZES, PLACES = numba.uint32[:, ::1], numba.uint8[:, :, ::1]


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SCFAST_CACHE") or Path(home) / "scfast")


@cache
def cache_folder() -> Path:
    """A folder for this exact kernel source.

    numba notices a change only in a function's own file, so it would keep serving a kernel whose
    helpers have changed.
    """
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return cache_root() / hashlib.sha256(source).hexdigest()[:16]


@cache
def can_cache() -> bool:
    """numba would raise an error, or write beside the source."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    if not (writable := os.access(cache_folder(), os.W_OK)):
        warnings.warn(
            f"{cache_root()} cannot be written, so every run compiles its kernels again. Name "
            "another folder in SCFAST_CACHE.",
            stacklevel=1,
        )
    return writable


def write_cache_file(path: Path, content: bytes) -> None:
    """Write `path` atomically, or not at all if the cache is not writable."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        os.replace(file.name, path)


@contextmanager
def _our_cache() -> Iterator[None]:
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
    try:
        yield
    finally:
        numba.config.CACHE_DIR = before


def scalar[Function: Callable[..., Any]](function: Function) -> Function:
    """Arithmetic for both targets: inlined so that its loop vectorises, and never reordered."""
    options = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
    return cast(Function, register_jitable(**options)(function))


def loop[Function: Callable[..., Any]](function: Function) -> Function:
    """A CPU helper whose sums may be reordered into SIMD lanes. NaN still propagates.

    It is always inlined. A call would reach one compilation of it in the process that built the
    kernel, and another, with other rounding, in a process that loads the kernel from the cache.
    """
    options = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}
    return cast(Function, register_jitable(**options, forceinline=True)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper for both targets that takes arrays. It allocates nothing."""
    options = {"error_model": "numpy", "forceinline": True, "_nrt": False}
    return cast(Function, register_jitable(**options)(function))


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """A CPU kernel that Python calls."""
    with _our_cache():
        jit = numba.njit(cache=can_cache(), nogil=True, error_model="numpy", **options)
        return cast(Function, jit(function))


def callback(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function for C to call at `.address`, which lasts as long as the result."""
    with _our_cache():
        return numba.cfunc(signature, cache=can_cache(), error_model="numpy")(function)
