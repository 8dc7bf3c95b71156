"""Rows by group, and their sums in a fixed order, so that every run rounds alike."""

from typing import NamedTuple

import numpy as np

from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.jit import Array, Int, inlined
from scfast_kernels.launch import Kernel, Span

_RUN = 512  # the rows that one thread adds
_GPU_STRIPS = 64  # of the columns of a sparse matrix, each with a thread


class Groups(NamedTuple):
    members: Array  # rows, by group and then in order
    bounds: Array  # (groups + 1,) where each group's members start


def offsets_of(sizes: Array) -> Array:
    xp = namespace(sizes)
    bounds = xp.zeros(len(sizes) + 1, np.int64)
    bounds[1:] = xp.cumsum(sizes)
    return bounds


def count_codes(codes: Array, code_count: int) -> Array:
    """`bincount` of codes under `code_count`. CuPy's synchronises twice to check its input."""
    if not on_gpu(codes):
        return np.bincount(codes, minlength=code_count)
    xp = namespace(codes)
    counts = xp.zeros(code_count, np.int32)
    xp.add.at(counts, codes, 1)
    return counts.astype(np.int64)


def group_by(codes: Array, n_groups: int) -> Groups:
    xp = namespace(codes)
    keys = codes.astype(np.int64) << 32 | xp.arange(len(codes))  # faster than a stable sort
    keys.sort()
    return Groups(keys & 0xFFFFFFFF, offsets_of(count_codes(codes, n_groups)))


@Kernel
def _add_dense(span: Span, x: Array, groups: Groups, strip: int, sums: Array) -> None:
    """An item is one group's sums over a strip of so many columns."""
    n_strips = -(-x.shape[1] // strip)
    for item in range(*span):
        group, left = item // n_strips, item % n_strips * strip
        right = min(left + strip, x.shape[1])
        for i in range(groups.bounds[group], groups.bounds[group + 1]):
            row = groups.members[i]
            for j in range(np.uint64(left), np.uint64(right)):
                sums[group, j] += x[row, j]


@inlined
def _first_from(indices: Array, start: Int, stop: Int, column: Int) -> Int:
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if indices[middle] < column else (start, middle)
    return start


@Kernel
def _add_sparse(
    span: Span, csr: tuple[Array, Array, Array], groups: Groups, strip: int, sums: Array
) -> None:
    (indptr, indices, values), n_strips = csr, -(-sums.shape[1] // strip)
    for item in range(*span):
        group, left = item // n_strips, item % n_strips * strip
        for i in range(groups.bounds[group], groups.bounds[group + 1]):
            start, stop = indptr[groups.members[i]], indptr[groups.members[i] + 1]
            if n_strips > 1:
                start = _first_from(indices, start, stop, left)
                stop = _first_from(indices, start, min(start + strip, stop), left + strip)
            for entry in range(start, stop):
                sums[group, indices[entry]] += values[entry]


def csr_arrays(matrix: Array) -> tuple[Array, Array, Array]:
    """In the one set of types for which kernels are compiled."""
    indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return matrix.indptr.astype(np.int64), indices, matrix.data.astype(np.float32, copy=False)


def group_sums(x: Array, codes: Array, n_groups: int) -> Array:
    """(groups, columns) in float64, of a dense matrix or a CSR one with sorted indices."""
    xp, (n_rows, width) = namespace(x), x.shape
    members, bounds = group_by(codes, n_groups)
    cuts = xp.sort(xp.concatenate([bounds, xp.arange(0, n_rows, _RUN)]))  # a run may be empty
    runs, n_runs = Groups(members, cuts), len(cuts) - 1
    parts, sums = xp.zeros((n_runs, width)), xp.zeros((n_groups, width))
    strip, n_strips = (1, width) if on_gpu(x) else (width, 1)
    if hasattr(x, "indptr"):
        wide = max(strip, -(-width // _GPU_STRIPS))
        items = n_runs * -(-width // wide)
        _add_sparse(items, csr_arrays(x), runs, wide, parts, cost=1.5 * x.nnz / n_runs)
    else:
        _add_dense(n_runs * n_strips, x, runs, strip, parts, cost=n_rows * (width + 10) / n_runs)
    by_group = Groups(xp.arange(n_runs), xp.searchsorted(cuts, bounds))
    _add_dense(n_groups * n_strips, parts, by_group, strip, sums)
    return sums


@Kernel
def _squares_to(span: Span, x: Array, centres: Array, codes: Array, out: Array) -> None:
    for row in range(*span):
        total, code = 0.0, np.uint32(codes[row])
        for j in range(x.shape[1]):
            total += (x[row, j] - centres[code, j]) ** 2
        out[row] = total


def squares_to(x: Array, centres: Array, codes: Array) -> Array:
    """Each dense row's squared distance to its group's centre, in float64."""
    out = namespace(x).empty(len(x))
    _squares_to(len(x), x, centres, codes, out, cost=x.shape[1] + 2)
    return out
