"""A strict stand-in for CuPy, on NumPy and SciPy.

Like CuPy, it refuses to mix with host arrays or to become one unasked. It also records the
largest transfer each way, and every operation for which CuPy 14 waits for the device.
"""

import operator
import sys
from collections import Counter
from types import ModuleType, SimpleNamespace

import numpy as np
from scipy import sparse

largest_transfer = [0]
largest_upload = [0]
synchronizations = Counter()  # by operation
multiprocessor_count = [2]

# Operations whose result's size, or whose check of the input, is read from the device.
_SYNCHRONIZATION_COUNTS = {
    "bincount": 2,
    **dict.fromkeys(["flatnonzero", "nonzero", "argwhere", "unique", "repeat", "item"], 1),
    **dict.fromkeys(["array_equal", "allclose", "median", "compress", "extract"], 1),
    **dict.fromkeys(["svd", "eigh", "inv", "cholesky", "vstack", "tocsr"], 1),
    **dict.fromkeys(["sum_duplicates", "eliminate_zeros"], 2),
}


def record_synchronizations(name, arguments):
    """Indexing with a mask reads the number of selected entries, as does any sparse indexing."""
    count = _SYNCHRONIZATION_COUNTS.get(name, 0)
    if name in ("getitem", "setitem"):
        indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        count = sum(isinstance(index, ndarray) and index.dtype == bool for index in indices)
        count += isinstance(arguments[0], csr_matrix)
    if name == "where":
        count = len(arguments) == 1
    if count:
        synchronizations[name] += count


def inner(value, host_allowed=False):
    if isinstance(value, ndarray | csr_matrix):
        return value.inner
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(inner(part, host_allowed) for part in value)
    if isinstance(value, slice):
        return slice(*inner((value.start, value.stop, value.step)))
    if not host_allowed and (isinstance(value, np.ndarray) or sparse.issparse(value)):
        raise TypeError("a host array reached the device")
    if isinstance(value, np.ndarray) or sparse.issparse(value):
        largest_upload[0] = max(largest_upload[0], value.size)
    return value


def outer(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    if sparse.issparse(value):
        return csr_matrix.around(value)
    return tuple(map(outer, value)) if isinstance(value, tuple) else value


def lifted(function, host_allowed=False):
    def call(*args, **options):
        record_synchronizations(getattr(function, "__name__", ""), args)
        options = {name: inner(value) for name, value in options.items()}
        return outer(function(*inner(args, host_allowed), **options))

    return call


class Wrapper:
    __array_ufunc__ = None
    __hash__ = None

    def __array__(self, *_, **__):
        raise TypeError("a device array was used on the host")

    def __getattr__(self, name):
        if name.startswith("_") or name == "ctypes":
            raise AttributeError(name)
        found = getattr(self.inner, name)
        if name in ("has_canonical_format", "has_sorted_indices"):
            synchronizations[name] += 1
        return lifted(found) if callable(found) else outer(found)

    def get(self):
        synchronizations["get"] += 1
        largest_transfer[0] = max(largest_transfer[0], self.inner.size)
        return self.inner.copy()

    def tolist(self):
        return self.get().tolist()


class ndarray(Wrapper):  # noqa: N801
    def __init__(self, array):
        self.inner = array

    @property
    def data(self):
        return SimpleNamespace(ptr=self.inner.ctypes.data)


class csr_matrix(Wrapper):  # noqa: N801
    def __init__(self, source, **options):
        if isinstance(source, tuple):  # it checks indptr, and the range of int64 indices
            wide_count = sum(getattr(part, "dtype", None) == np.int64 for part in source[1:])
            synchronizations["csr_matrix"] += 1 + wide_count
        self.inner = sparse.csr_matrix(inner(source, sparse.issparse(source)), **options)

    @classmethod
    def around(cls, matrix):
        made = cls.__new__(cls)
        made.inner = matrix
        return made


def _read_scalar(array, kind):
    synchronizations[kind.__name__] += 1
    return kind(array.inner)


def _operators():
    binary = "add sub mul truediv floordiv mod pow matmul and or rshift lshift"
    for name in binary.split():
        plain, in_place = (getattr(operator, f"__{i}{name}__") for i in ("", "i"))
        setattr(Wrapper, f"__{name}__", lifted(plain))
        setattr(Wrapper, f"__i{name}__", lifted(in_place))
        setattr(Wrapper, f"__r{name}__", lifted(lambda a, b, plain=plain: plain(b, a)))
    others = "lt le gt ge eq ne neg invert abs getitem setitem"
    for name in others.split():
        setattr(Wrapper, f"__{name}__", lifted(getattr(operator, f"__{name}__")))
    for kind in (int, float, bool):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: _read_scalar(self, kind))
    ndarray.__len__ = lambda self: len(self.inner)


class Library:
    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        call = lifted(getattr(self._library, name), host_allowed=name == "asarray")
        call.at = lambda *args: getattr(self._library, name).at(*inner(args))
        return call


def from_dlpack(exported):
    synchronizations["from_dlpack"] += 1  # a backend's export waits for the device
    return ndarray(np.from_dlpack(exported))


def install():
    _operators()
    cupy, matrices = ModuleType("cupy"), ModuleType("cupyx.scipy.sparse")
    cupy.__getattr__ = Library(np).__getattr__
    cupy.ndarray, cupy.linalg = ndarray, Library(np.linalg)
    cupy.from_dlpack = from_dlpack
    runtime = SimpleNamespace(
        getDeviceProperties=lambda _: {"name": b"stand-in"},
        getDevice=lambda: 0,
        deviceGetAttribute=lambda *_: multiprocessor_count[0],
    )
    stream = SimpleNamespace(ptr=0)
    cupy.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda: stream)
    matrices.csr_matrix, matrices.vstack = csr_matrix, lifted(sparse.vstack)
    sys.modules.update({"cupy": cupy, "cupyx.scipy.sparse": matrices})
    return cupy
