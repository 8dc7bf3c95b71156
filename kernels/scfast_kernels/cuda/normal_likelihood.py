"""The normal likelihood and its gradients, with a block for each cell."""

from numba import types

from scfast_kernels.cuda.inputs import CSR_ROWS
from scfast_kernels.cuda.kernel import WARP_COUNT, cuda_kernel
from scfast_kernels.cuda.reduction import SCRATCH_SIZE, reduce_block
from scfast_kernels.cuda.toolkit import cuda
from scfast_kernels.elementary import ZERO, log1p
from scfast_kernels.jit import MATRIX, VECTOR, Array
from scfast_kernels.normal import N_FACTORS, normal, spread


@cuda_kernel(
    *CSR_ROWS, VECTOR, VECTOR, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR, VECTOR, MATRIX, MATRIX
)
def normal_likelihood(
    indptr: Array,
    indices: Array,
    values: Array,
    rows: Array,
    by_cell: Array,
    by_gene: Array,
    factors: Array,
    centres: Array,
    means: Array,
    log_std: Array,
    weights: Array,
    log_prob: Array,
    d_means: Array,
    d_log_std: Array,
    n_genes: int,
) -> None:
    scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
    cell, lane, lanes = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    base, weight, total = cell * n_genes, weights[cell], ZERO
    for g in range(lane, n_genes, lanes):
        error = means[base + g]
        for k in range(N_FACTORS):
            error += factors[cell * N_FACTORS + k] * centres[k * n_genes + g]
        d_means[base + g] = error
    cuda.syncthreads()
    for i in range(indptr[rows[cell]] + lane, indptr[rows[cell] + 1], lanes):
        d_means[base + indices[i]] -= log1p(values[i] * by_cell[cell]) * by_gene[indices[i]]
    cuda.syncthreads()
    for g in range(lane, n_genes, lanes):
        per_std, peak = spread(log_std[g])
        value, by_mean, by_std = normal(d_means[base + g], per_std, peak)
        total += value
        d_means[base + g], d_log_std[base + g] = weight * by_mean, weight * by_std
    total = reduce_block(scratch, total, False, WARP_COUNT)
    if lane == 0:
        log_prob[cell] = total
