"""Check, cut and move the rows of CSR matrices."""

import numpy as np

from scfast_kernels.cpu.strip import address, prefetch
from scfast_kernels.jit import Array, compiled

EXACT_IN_FLOAT32 = 2**24
_AHEAD = 3


@compiled
def is_clean(indptr: Array, indices: Array, values: Array, n_genes: int) -> bool:
    """Whether each row's indices rise within the matrix, and its values are whole and positive."""
    faults = 0
    for i in range(values.size):
        value = values[i]
        good = (value >= 1) & (value < EXACT_IN_FLOAT32) & (np.rint(value) == value)
        faults += not (good & (indices[i] >= 0) & (indices[i] < n_genes))
    # One long loop vectorises. It also counts the steps between rows, which are then taken off.
    later = indices[1:]
    for i in range(later.size):
        faults += later[i] <= indices[i]
    for row in range(indptr.size - 1):
        first = indptr[row]
        if 0 < first < indptr[row + 1]:
            faults -= indices[first] <= indices[first - 1]
    return faults == 0


@compiled
def take_columns(
    indptr: Array, indices: Array, values: Array, places: Array, out: tuple[Array, Array, Array]
) -> None:
    """Move each column to its place, or drop it where that is -1. `out` has room for them all."""
    out_indptr, out_indices, out_values = out
    used = np.uint64(0)
    for row in range(indptr.size - 1):
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            place = places[np.uint32(indices[i])]
            out_indices[used], out_values[used] = place, values[i]  # a branch would mispredict
            used += np.uint64(place >= 0)
        out_indptr[row + 1] = used


@compiled
def copy_spans(source: Array, starts: Array, sizes: Array, out: Array, targets: Array) -> None:
    """Into the type of `out`. Targets are scattered, so they are fetched ahead."""
    for span in range(starts.size):
        later = min(span + _AHEAD, starts.size - 1)
        prefetch(address(out) + out.itemsize * targets[later], out.itemsize * sizes[later])
        start, target = np.uint64(starts[span]), np.uint64(targets[span])
        for i in range(np.uint64(sizes[span])):
            out[target + i] = source[start + i]
