"""NumPy arrays or CuPy arrays: which library serves them, and moves between the two."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from scfast_kernels.jit import Array


def on_gpu(array: Array) -> bool:
    """True of CuPy's arrays and sparse matrices. CuPy is never imported just to ask."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(
        array.data if hasattr(array, "nnz") else array, cupy.ndarray
    )


def namespace(array: Array) -> Any:
    return sys.modules["cupy"] if on_gpu(array) else np


def sparse_namespace(array: Array) -> Any:
    return import_module("cupyx.scipy.sparse" if on_gpu(array) else "scipy.sparse")


def to_host(array: Array) -> Array:
    return array.get() if on_gpu(array) else array


def read_scalars(*scalars: Array) -> list[float]:
    """Copy 0-d arrays to the host with one synchronisation. Integers are exact up to 2^53."""
    values = namespace(scalars[0]).empty(len(scalars))
    for index, scalar in enumerate(scalars):
        values[index] = scalar
    return list(values.tolist())


def beside(array: Array, other: Array) -> Array:
    """The array or CSR matrix, where `other` lives."""
    if not on_gpu(other):
        return to_host(array)
    if hasattr(array, "indptr"):
        return sparse_namespace(other).csr_matrix(array)
    return namespace(other).asarray(array)
