"""Check the arrays that `graph` and `metrics` are given, and leave them on their device."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scfast.errors import InputError
from scfast_kernels.arrays import beside, namespace, on_gpu, read_scalars
from scfast_kernels.groups import count_codes
from scfast_kernels.jit import Array

_MOST_CELLS = 2**31 - 1


class Points(NamedTuple):
    values: Array  # float32, in rows; perhaps shifted
    unit: float  # a distance of 1 among these is this among the given points


class Labels(NamedTuple):
    codes: Array  # int32 from 0; a missing label has the code len(names)
    names: list[str]
    sizes: Array  # of each label that is present
    n_missing: int


def as_matrix(x: Any, name: str = "The embedding") -> Array:
    """Finite floats, cells by dimensions."""
    if hasattr(x, "nnz"):
        raise InputError(f"{name} must be a dense array, such as a latent space or a PCA.")
    xp = namespace(x)
    if isinstance(x, pd.DataFrame) and all(dtype.kind in "iuf" for dtype in x.dtypes):
        x = x.to_numpy(float, na_value=np.nan)  # nullable columns would become objects
    x = xp.asarray(x)
    if x.ndim != 2 or not x.size or x.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be numbers, cells by dimensions; it has shape {x.shape} and dtype "
            f"{x.dtype}."
        )
    if len(x) > _MOST_CELLS:
        raise InputError(f"{name} has {len(x):,} cells; the limit is {_MOST_CELLS:,}.")
    x = xp.ascontiguousarray(x, np.float32 if x.dtype.itemsize <= 2 or x.dtype == "f" else float)
    if not xp.isfinite(x).all():
        count = int((~xp.isfinite(x).all(axis=1)).sum())
        raise InputError(f"{name} is NaN or infinite for {count:,} cells. Remove those cells.")
    return x


def centred(x: Array) -> Array:
    """About a median, which outliers cannot drag away from the rest."""
    return x - namespace(x).median(x[:: len(x) // 1000 + 1], axis=0).astype(x.dtype)


def as_points(x: Any) -> Points:
    """Float32 whose squared distances neither overflow nor vanish, nor lose digits to an offset."""
    x = as_matrix(x)
    x = x if x.dtype == np.float32 else centred(x)
    largest = max(map(abs, read_scalars(x.max(), x.min())))
    unit = 1.0
    if largest and not 1e-6 < largest < 1e12:
        unit = 2.0 ** round(np.log2(largest))
        x = x.astype(float) / unit
    return Points(x.astype(np.float32, copy=False), unit)


def _encode(values: Any) -> Labels:
    xp, values = namespace(values), values if hasattr(values, "dtype") else np.array(values, object)
    if values.ndim != 1:
        raise InputError(f"Labels are one value for each cell, not of shape {values.shape}.")
    if on_gpu(values) and values.dtype.kind in "iu":  # none is missing
        names, codes = xp.unique(values, return_inverse=True)
        codes = codes.astype(np.int32)
        return Labels(codes, [*map(str, names.tolist())], count_codes(codes, len(names)), 0)
    if on_gpu(values):
        known, codes = values == values, xp.full(len(values), -1)
        names, codes[known] = xp.unique(values[known], return_inverse=True)
    else:
        codes, names = pd.factorize(values)
    codes = xp.where(codes < 0, len(names), codes).astype(np.int32)
    sizes = xp.bincount(codes, minlength=len(names) + 1)
    return Labels(codes, [str(name) for name in names.tolist()], sizes[:-1], int(sizes[-1]))


def as_labels(values: Any, like: Array = None, n_cells: int | None = None) -> Labels:
    """Labels of any type as codes, on the device of `like`. Unused categories are dropped."""
    labels = values if isinstance(values, Labels) else _encode(values)
    if n_cells is not None and len(labels.codes) != n_cells:
        raise InputError(f"There are {n_cells:,} cells but {len(labels.codes):,} labels.")
    if like is None:
        return labels
    return labels._replace(codes=beside(labels.codes, like), sizes=beside(labels.sizes, like))
