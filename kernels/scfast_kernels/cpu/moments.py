"""Sums over cells, for gene selection."""

import numpy as np

from scfast_kernels.jit import Array, compiled

SUM, SQUARES = range(2)
OUTLIER = 0.5  # a value is one if its square passes this share of its gene's sum


@compiled
def add_moments(
    csr: tuple[Array, Array, Array],
    groups: Array,
    table: Array,
    n_cells: Array,
    outliers: tuple[Array, Array],
) -> int:
    """Add a chunk to `table[group, gene]` and `n_cells[gene]`, less the rows of group -1.

    Lists the place in the table and the value of each outlier so far, and returns their number.
    """
    (indptr, indices, values), (places, found), used = csr, outliers, 0
    for row in range(groups.size):
        if groups[row] < 0:
            continue
        genes = table[groups[row]]
        for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene, value = np.uint32(indices[i]), np.float64(values[i])
            total = genes[gene, SUM] + value
            genes[gene, SUM] = total
            genes[gene, SQUARES] += value * value
            n_cells[gene] += 1
            if value * value > OUTLIER * total:
                places[used], found[used] = groups[row] * len(genes) + gene, value
                used += 1
    return used
