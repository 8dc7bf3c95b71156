"""The normal likelihood of values that are made from the sparse counts as it goes."""

import numpy as np

from scfast_kernels.cpu.inputs import PADDING, fetch_row, log_counts, row_range
from scfast_kernels.cpu.kernel import cpu_kernel, share
from scfast_kernels.elementary import ZERO
from scfast_kernels.jit import INDEX, MATRIX, VECTOR, Array
from scfast_kernels.normal import normal, spread

_OPERANDS = INDEX, INDEX, VECTOR, INDEX, VECTOR, VECTOR, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR


@cpu_kernel(*_OPERANDS, VECTOR, MATRIX, MATRIX)
def normal_likelihood(
    task: int,
    tasks: int,
    indptr: Array,
    indices: Array,
    values: Array,
    rows: Array,
    by_cell: Array,
    by_gene: Array,
    factors: Array,
    centres: Array,
    _means: Array,
    log_std: Array,
    weights: Array,
    log_prob: Array,
    d_means: Array,
    d_log_std: Array,
) -> None:
    """The values are log1p(counts * by_cell) * by_gene - factors @ centres.

    `d_means` must share the memory of the means. `d_log_std` has a term for each task.
    """
    n_genes, d_std = by_gene.size, d_log_std[task]
    work = np.empty((3, n_genes + PADDING), np.float32)
    logs, per_std, peak = work[0], work[1], work[2]
    for g in range(n_genes):
        per_std[g], peak[g] = spread(log_std[g])
    d_std.fill(0)
    for cell in range(*share(rows.size, task, tasks)):
        fetch_row(indptr, indices, values, rows, cell + 1)
        start, stop = row_range(indptr, rows[cell])
        genes, row, weight, total = indices[start:stop], d_means[cell], weights[cell], ZERO
        log_counts(values, start, stop, by_cell[cell], logs)
        for i in range(genes.size):
            row[genes[i]] -= logs[i] * by_gene[genes[i]]
        a, b, c = factors[cell, 0], factors[cell, 1], factors[cell, 2]
        for g in range(n_genes):
            row[g] += a * centres[0, g] + b * centres[1, g] + c * centres[2, g]
        for g in range(n_genes):
            value, by_mean, by_std = normal(row[g], per_std[g], peak[g])
            total += value
            row[g] = weight * by_mean
            d_std[g] += weight * by_std
        log_prob[cell] = total
