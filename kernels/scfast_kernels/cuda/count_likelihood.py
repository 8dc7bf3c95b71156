"""The count likelihoods and their gradients, with one read and one write of the logits.

A block takes cells in turn. Thread t owns genes t, t + threads, ... and keeps their softmax terms,
gradients and sums over cells in registers. The formula for a positive count is several times
longer than that for a zero, so threads first take the cell's non-zeros, one each, and pass the
results to the genes' owners through shared memory. There are no atomics, so results repeat exactly.
"""

from functools import cache

import numpy as np
from numba import types

from scfast_kernels.counts import (
    dispersion,
    free_mean,
    gate_terms,
    inflated_zero,
    positive,
    softmax_term,
    zero,
)
from scfast_kernels.cuda.inputs import CSR_ROWS
from scfast_kernels.cuda.intrinsics import WARP_SIZE, prefetch_to_l2
from scfast_kernels.cuda.kernel import CudaKernel, cuda_kernel
from scfast_kernels.cuda.reduction import (
    MAX_WARP_COUNT,
    SCRATCH_SIZE,
    reduce_block,
    sum_pair_over_block,
)
from scfast_kernels.cuda.toolkit import cuda
from scfast_kernels.elementary import ONE, ZERO, reciprocal
from scfast_kernels.jit import MATRIX, VECTOR, Array, Float

_INFINITY = np.float32(np.inf)
_SLOTS_PER_THREAD = 8  # genes of a thread, until a block has its maximum of warps
_TILE_WARP_SLOTS = 128  # a tile is at most this times WARP_SIZE genes: 32 kB of shared memory
_MIN_WARP_COUNT = 8
_RESIDENT_WARP_COUNT = 32  # of a multiprocessor, which leaves a thread 64 registers
_MULTIPROCESSOR_COUNT = 128  # a constant, so that sums have the same order on every GPU
_FLOATS_PER_SECTOR = 8


def choose_launch_shape(cell_count: int, gene_count: int) -> tuple[int, int, int]:
    """The number of blocks, the warps of a block, and the genes of a thread."""
    warp_count = _MIN_WARP_COUNT
    while warp_count < MAX_WARP_COUNT and warp_count * WARP_SIZE * _SLOTS_PER_THREAD < gene_count:
        warp_count *= 2
    tile_size = _TILE_WARP_SLOTS * WARP_SIZE
    slot_count = -(-gene_count // tile_size) * (_TILE_WARP_SLOTS // MAX_WARP_COUNT)
    block_count = min(
        cell_count, _MULTIPROCESSOR_COUNT * max(_RESIDENT_WARP_COUNT // warp_count, 1)
    )
    return block_count, warp_count, max(slot_count, _SLOTS_PER_THREAD)


@cache
def build_count_likelihood(
    is_poisson: bool,
    is_inflated: bool,
    is_constrained: bool,
    has_cell_dispersion: bool,
    warp_count: int,
    slot_count: int,
) -> CudaKernel:
    """The kernel for one form of the likelihood, and one shape from `choose_launch_shape`."""
    variant = is_poisson, is_inflated, is_constrained, has_cell_dispersion, warp_count, slot_count
    thread_count = warp_count * WARP_SIZE
    slots_per_tile = min(slot_count, _TILE_WARP_SLOTS // warp_count)
    tile_count = slot_count // slots_per_tile
    tile_size = slots_per_tile * thread_count
    has_spare_shared_memory = tile_count == 1 and warp_count == _MIN_WARP_COUNT
    caches_theta = has_spare_shared_memory and not (is_poisson or has_cell_dispersion)
    theta_cache_size = tile_size if caches_theta else 1
    outputs_per_gene = 1 + is_inflated
    operands = *CSR_ROWS, MATRIX, MATRIX, VECTOR

    @cuda_kernel(
        *operands,
        *(VECTOR, MATRIX, MATRIX, MATRIX),
        threads=thread_count,
        min_resident_blocks=max(_RESIDENT_WARP_COUNT // warp_count, 1),
        variant=variant,
    )
    def count_likelihood(
        indptr: Array,
        indices: Array,
        values: Array,
        rows: Array,
        logits: Array,  # (cells, genes), followed in each row by the gates if inflated
        log_theta: Array,  # (1, genes), or (cells, genes)
        weights: Array,  # (cells,); the gradients are of -sum(weights * log_prob)
        log_prob: Array,  # (cells,)
        grad_logits: Array,  # may share the memory of `logits`
        grad_log_theta: Array,  # (blocks, genes) partial sums, or (cells, genes)
        grad_bias: Array,  # (blocks, genes) partial column sums of grad_logits, without the gates
        cell_count: int,
        gene_count: int,
    ) -> None:
        first_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        second_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        third_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        # An owner writes mu and infinity here. A positive count replaces them by its gradients.
        tile_mu = cuda.shared.array(tile_size, types.float32)
        tile_theta = cuda.shared.array(tile_size, types.float32)
        thetas = cuda.shared.array(theta_cache_size, types.float32)
        terms = cuda.local.array(slot_count, types.float32)
        grads_log_mu = cuda.local.array(slot_count, types.float32)
        theta_sums = cuda.local.array(slot_count, types.float32)
        bias_sums = cuda.local.array(slot_count, types.float32)
        thread = np.int64(np.uint32(cuda.threadIdx.x))
        row_width = gene_count * outputs_per_gene
        owned_count = np.int32((gene_count - thread + thread_count - 1) // thread_count)
        for slot in range(slot_count):
            theta_sums[slot] = ZERO
            bias_sums[slot] = ZERO
            if caches_theta:
                gene = thread + slot * thread_count
                thetas[gene] = dispersion(log_theta[gene] if slot < owned_count else ZERO)

        for cell in range(cuda.blockIdx.x, cell_count, cuda.gridDim.x):
            row_offset = cell * row_width
            gate_offset = row_offset + gene_count
            theta_offset = cell * gene_count if has_cell_dispersion else 0
            first_entry = np.int64(indptr[rows[cell]]) + thread
            stop = np.int64(indptr[rows[cell] + 1])
            weight = -weights[cell]
            for slot in range(slot_count):
                index = row_offset + thread + slot * thread_count
                terms[slot] = logits[index] if slot < owned_count else -_INFINITY
            # Most threads have at most one non-zero. Its loads overlap with the softmax.
            first_gene = np.int32(indices[first_entry] if first_entry < stop else 0)
            first_count = values[first_entry] if first_entry < stop else ZERO
            next_cell = cell + cuda.gridDim.x
            if next_cell < cell_count and thread * _FLOATS_PER_SECTOR < gene_count:
                prefetch_to_l2(logits, next_cell * row_width + thread * _FLOATS_PER_SECTOR)

            # mu = terms * scale: the library size times a softmax, or exp(logit).
            normalizer = ZERO
            scale = ONE
            if is_constrained:
                largest = terms[0]
                for slot in range(1, slot_count):
                    largest = max(largest, terms[slot])
                largest = reduce_block(first_scratch, largest, True, warp_count)
                for slot in range(slot_count):
                    term = softmax_term(terms[slot], largest)
                    terms[slot] = term if slot < owned_count else ZERO
                    normalizer += terms[slot]
                library_size = first_count
                if first_entry + thread_count < stop:
                    for later_entry in range(first_entry + thread_count, stop, thread_count):
                        library_size += values[later_entry]
                normalizer, library_size = sum_pair_over_block(
                    second_scratch, normalizer, library_size, warp_count
                )
                normalizer = reciprocal(normalizer)
                scale = library_size * normalizer
            else:
                for slot in range(slot_count):
                    terms[slot] = free_mean(terms[slot]) if slot < owned_count else ZERO

            total = ZERO
            sum_grad_log_mu = ZERO
            for tile in range(tile_count):
                first_slot = tile * slots_per_tile
                for step in range(slots_per_tile):
                    tile_mu[thread + step * thread_count] = terms[first_slot + step] * scale
                    tile_theta[thread + step * thread_count] = _INFINITY
                cuda.syncthreads()
                entry = first_entry
                count_gene = first_gene
                count: Float = first_count
                while entry < stop:
                    tile_index = np.int32(count_gene - tile * tile_size)
                    if tile_count == 1 or 0 <= tile_index < tile_size:
                        if caches_theta:
                            theta = thetas[np.uint32(tile_index)]
                        else:
                            theta = dispersion(log_theta[theta_offset + count_gene])
                        value, grad_mu, grad_theta = positive(
                            is_poisson, count, tile_mu[np.uint32(tile_index)], theta, count < ONE
                        )
                        if is_inflated:
                            gate_value, grad_gate = gate_terms(logits[gate_offset + count_gene])
                            value += gate_value
                            grad_logits[gate_offset + count_gene] = weight * grad_gate
                        total += value
                        tile_mu[np.uint32(tile_index)] = grad_mu
                        tile_theta[np.uint32(tile_index)] = grad_theta
                    entry += thread_count
                    if entry < stop:
                        count_gene = np.int32(indices[entry])
                        count = values[entry]
                cuda.syncthreads()
                for step in range(slots_per_tile):
                    slot = first_slot + step
                    gene = thread + slot * thread_count
                    is_owned = slot < owned_count
                    mu = tile_mu[thread + step * thread_count]
                    stored_grad_theta = tile_theta[thread + step * thread_count]
                    is_zero = stored_grad_theta == _INFINITY
                    if caches_theta:
                        theta = thetas[gene]
                    else:
                        theta = dispersion(log_theta[theta_offset + gene] if is_owned else ZERO)
                    # Every gene takes this formula, to avoid divergence. It is 0 where mu is 0.
                    zero_mu = mu if is_zero else ZERO
                    if is_inflated:
                        gate = logits[gate_offset + gene] if is_owned and is_zero else ZERO
                        value, grad_mu, grad_theta, grad_gate = inflated_zero(
                            is_poisson, zero_mu, theta, gate
                        )
                        if is_owned and is_zero:
                            grad_logits[gate_offset + gene] = weight * grad_gate
                    else:
                        value, grad_mu, grad_theta = zero(is_poisson, zero_mu, theta)
                    total += value
                    grads_log_mu[slot] = grad_mu if is_zero else mu
                    sum_grad_log_mu += grads_log_mu[slot]
                    grad_theta = weight * (grad_theta if is_zero else stored_grad_theta)
                    if not has_cell_dispersion:
                        theta_sums[slot] += grad_theta
                    elif is_owned:
                        grad_log_theta[theta_offset + gene] = grad_theta

            total, sum_grad_log_mu = sum_pair_over_block(
                third_scratch, total, sum_grad_log_mu, warp_count
            )
            # Softmax backward: grad_logit[g] = grad_log_mu[g] - softmax[g] * sum(grad_log_mu).
            correction = normalizer * sum_grad_log_mu
            for slot in range(slot_count):
                gradient = weight * (grads_log_mu[slot] - terms[slot] * correction)
                bias_sums[slot] += gradient
                if slot < owned_count:
                    grad_logits[row_offset + thread + slot * thread_count] = gradient
            if thread == 0:
                log_prob[cell] = total

        for slot in range(slot_count):
            index = cuda.blockIdx.x * gene_count + thread + slot * thread_count
            if slot < owned_count:
                grad_bias[index] = bias_sums[slot]
                if not has_cell_dispersion:
                    grad_log_theta[index] = theta_sums[slot]

    return count_likelihood


_SUM_ROW_STRIDE = MAX_WARP_COUNT + 1  # padded against bank conflicts
_SUM_SCRATCH_SIZE = WARP_SIZE * _SUM_ROW_STRIDE


@cuda_kernel(MATRIX, MATRIX, VECTOR, VECTOR, threads=MAX_WARP_COUNT * WARP_SIZE)
def sum_partial_rows(
    first: Array,
    second: Array,
    first_sums: Array,
    second_sums: Array,
    row_count: int,
    column_count: int,
) -> None:
    """The column sums of two (rows, columns) matrices.

    A block takes WARP_SIZE columns: of `first` if its index is even, and of `second` if it is odd.
    """
    scratch = cuda.shared.array(_SUM_SCRATCH_SIZE, types.float32)
    warp = cuda.threadIdx.x // WARP_SIZE
    lane = cuda.threadIdx.x % WARP_SIZE
    is_first = cuda.blockIdx.x % 2 == 0
    source = first if is_first else second
    target = first_sums if is_first else second_sums
    column = cuda.blockIdx.x // 2 * WARP_SIZE + lane
    total = ZERO
    if column < column_count:
        for row in range(warp, row_count, MAX_WARP_COUNT):
            total += source[row * column_count + column]
    scratch[lane * _SUM_ROW_STRIDE + warp] = total
    cuda.syncthreads()
    if warp == 0 and column < column_count:
        for other_warp in range(1, MAX_WARP_COUNT):
            total += scratch[lane * _SUM_ROW_STRIDE + other_warp]
        target[column] = total
