"""Whether a graph is symmetric, in one pass and with no transpose."""

import numpy as np

from scfast_kernels.elementary import order
from scfast_kernels.jit import Array, Int
from scfast_kernels.launch import Kernel, Span
from scfast_kernels.portable.integers import mix


@Kernel
def compare_directions(
    span: Span, csr: tuple[Array, Array, Array], skew: Array, loops: Array
) -> None:
    """Each edge adds its hash one way and subtracts it the other, so `skew` should sum to 0."""
    indptr, indices, values = csr
    for v in range(*span):
        total, looped = 0, False
        for edge in range(np.uint64(indptr[v]), np.uint64(indptr[v + 1])):
            other: Int = np.int64(indices[edge])
            mark = mix(min(v, other) * 0x3C6EF35F + max(v, other), order(values[edge]))
            total += mark if other > v else -mark
            looped |= other == v
        skew[v], loops[v] = total, looped
