"""From rows of a CSR matrix to the encoder: one block for each cell."""

from numba import types

from scfast_kernels.cuda.kernel import THREAD_COUNT, WARP_COUNT, cuda_kernel
from scfast_kernels.cuda.reduction import SCRATCH_SIZE, sum_pair_over_block
from scfast_kernels.cuda.toolkit import cuda
from scfast_kernels.elementary import ONE, ZERO, log1p
from scfast_kernels.jit import INDEX, MATRIX, VECTOR, Array

CSR_ROWS = INDEX, INDEX, VECTOR, INDEX  # indptr, indices, values, and the rows of a minibatch


@cuda_kernel(*CSR_ROWS, VECTOR, MATRIX)
def totals(
    indptr: Array, indices: Array, values: Array, rows: Array, marks: Array, out: Array
) -> None:
    """As the CPU kernel."""
    scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
    cell, lane, lanes = cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x
    total, marked = ZERO, ZERO
    for i in range(indptr[rows[cell]] + lane, indptr[rows[cell] + 1], lanes):
        total += values[i]
        marked += values[i] * marks[indices[i]]
    total, marked = sum_pair_over_block(scratch, total, marked, WARP_COUNT)
    if lane == 0:
        out[2 * cell], out[2 * cell + 1] = total, marked


@cuda_kernel(*CSR_ROWS, VECTOR, MATRIX)
def gather(
    indptr: Array,
    indices: Array,
    values: Array,
    rows: Array,
    scales: Array,
    out: Array,
    gene_count: int,
    has_scales: int,
) -> None:
    """log1p(counts * scales), as a dense matrix. `scales` is not read unless `has_scales`."""
    cell = cuda.blockIdx.x
    thread = cuda.threadIdx.x
    start = indptr[rows[cell]]
    stop = indptr[rows[cell] + 1]
    scale = scales[cell] if has_scales else ONE
    row_offset = cell * gene_count
    for gene in range(thread, gene_count, THREAD_COUNT):
        out[row_offset + gene] = ZERO
    cuda.syncthreads()
    for entry in range(start + thread, stop, THREAD_COUNT):
        out[row_offset + indices[entry]] = log1p(values[entry] * scale)
