"""The KL divergence from a diagonal normal posterior to a mixture prior, scored at a sample z.

    joint[k] = logits[k] - sum_d (log_std[k, d] + (z[d] - mean[k, d])^2 / std[k, d]^2 / 2)
    kl = logsumexp(logits) - logsumexp(joint) - sum_d (log posterior_std[d] + 1/2)

The prior's log_std is clipped from below. Arrays with a value for each cell have the cells last.
"""

import math

import numpy as np
from numba import types

from scfast_kernels.cuda.intrinsics import WARP_SIZE, bits_to_float
from scfast_kernels.cuda.kernel import THREAD_COUNT, WARP_COUNT, cuda_kernel
from scfast_kernels.cuda.reduction import (
    SCRATCH_SIZE,
    reduce_warp,
    sum_pair_over_block,
)
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.elementary import HALF, ONE, ZERO, fast_exp, log
from scfast_kernels.jit import MATRIX, VECTOR, Array, Float, Int, scalar

_LOWEST = np.float32(-1e38)  # finite, so that differences of it are not NaN
_PRIOR = MATRIX, MATRIX, VECTOR  # means and log stds, both (components, dimensions), and logits


@scalar
def _accumulate_logsumexp(largest: Float, total: Float, value: Float) -> tuple[Float, Float]:
    """Add exp(value) to the sum `total * exp(largest)`."""
    new_largest = max(largest, value)
    return new_largest, total * fast_exp(largest - new_largest) + fast_exp(value - new_largest)


@device_function
def _reduce_logsumexp(largest: Float, total: Float) -> Float:
    """The log of the sum of `total * exp(largest)` over the warp. NaN propagates."""
    warp_largest = reduce_warp(largest, True)
    total = reduce_warp(total * fast_exp(largest - warp_largest), False)
    return warp_largest + np.float32(math.log(total))


@device_function
def _compute_log_normalizer(logits: Array, component_count: Int) -> Float:
    largest = _LOWEST
    total = ZERO
    for component in range(cuda.threadIdx.x % WARP_SIZE, component_count, WARP_SIZE):
        largest, total = _accumulate_logsumexp(largest, total, logits[component])
    return _reduce_logsumexp(largest, total)


@cuda_kernel(MATRIX, MATRIX, *_PRIOR, VECTOR, MATRIX, VECTOR)
def mixture_kl(
    z: Array,  # (dimensions, cells)
    posterior_std: Array,
    means: Array,
    log_stds: Array,
    logits: Array,
    kl: Array,  # (cells,)
    joint: Array,  # (components, cells)
    log_density: Array,  # (cells,) logsumexp(joint)
    cell_count: int,
    component_count: int,
    dimension_count: int,
    min_log_std_bits: int,
) -> None:
    """A warp takes a cell, and its lanes take the components."""
    lane = cuda.threadIdx.x % WARP_SIZE
    cell = cuda.blockIdx.x * WARP_COUNT + cuda.threadIdx.x // WARP_SIZE
    if cell >= cell_count:
        return
    entropy = ZERO
    for dimension in range(lane, dimension_count, WARP_SIZE):
        entropy += log(posterior_std[dimension * cell_count + cell]) + HALF
    log_normalizer = _compute_log_normalizer(logits, component_count)
    largest = _LOWEST
    total = ZERO
    for component in range(lane, component_count, WARP_SIZE):
        value = logits[component]
        for dimension in range(dimension_count):
            index = component * dimension_count + dimension
            log_std = max(log_stds[index], bits_to_float(min_log_std_bits))
            residual = (z[dimension * cell_count + cell] - means[index]) * fast_exp(-log_std)
            value -= log_std + HALF * residual * residual
        joint[component * cell_count + cell] = value
        largest, total = _accumulate_logsumexp(largest, total, value)
    cell_log_density = _reduce_logsumexp(largest, total)
    entropy = reduce_warp(entropy, False)
    if lane == 0:
        log_density[cell] = cell_log_density
        kl[cell] = log_normalizer - cell_log_density - entropy


@cuda_kernel(VECTOR, MATRIX, MATRIX, *_PRIOR, MATRIX, VECTOR, MATRIX, MATRIX, *_PRIOR)
def mixture_kl_gradient(
    grad_kl: Array,
    z: Array,
    posterior_std: Array,
    means: Array,
    log_stds: Array,
    logits: Array,
    joint: Array,
    log_density: Array,
    grad_z: Array,
    grad_posterior_std: Array,
    grad_means: Array,
    grad_log_stds: Array,
    grad_logits: Array,
    cell_count: int,
    component_count: int,
    dimension_count: int,
    min_log_std_bits: int,
) -> None:
    """The first blocks take one (component, dimension) each, and sum over the cells.

    In the remaining blocks, a thread takes one (dimension, cell), and sums over the components.
    A component's responsibility for a cell is exp(joint - log_density).
    """
    first_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
    second_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
    min_log_std = bits_to_float(min_log_std_bits)
    parameter_count = component_count * dimension_count
    if cuda.blockIdx.x >= parameter_count:
        element = (cuda.blockIdx.x - parameter_count) * THREAD_COUNT + cuda.threadIdx.x
        if element < dimension_count * cell_count:
            dimension = element // cell_count
            cell = element - dimension * cell_count
            total = ZERO
            for component in range(component_count):
                index = component * dimension_count + dimension
                log_std = max(log_stds[index], min_log_std)
                log_responsibility = joint[component * cell_count + cell] - log_density[cell]
                weight = fast_exp(log_responsibility - log_std - log_std)
                total += weight * (z[element] - means[index])
            grad_z[element] = grad_kl[cell] * total
            grad_posterior_std[element] = -grad_kl[cell] / posterior_std[element]
        return

    index = cuda.blockIdx.x
    component = index // dimension_count
    dimension = index - component * dimension_count
    mean = means[index]
    inverse_std = fast_exp(-max(log_stds[index], min_log_std))
    log_weight = logits[component] - _compute_log_normalizer(logits, component_count)
    grad_total = ZERO
    mass = ZERO
    first_moment = ZERO
    second_moment = ZERO
    for cell in range(cuda.threadIdx.x, cell_count, THREAD_COUNT):
        weight = grad_kl[cell] * fast_exp(joint[component * cell_count + cell] - log_density[cell])
        residual = (z[dimension * cell_count + cell] - mean) * inverse_std
        grad_total += grad_kl[cell]
        mass += weight
        first_moment += weight * residual
        second_moment += weight * residual * residual
    grad_total, mass = sum_pair_over_block(first_scratch, grad_total, mass, WARP_COUNT)
    first_moment, second_moment = sum_pair_over_block(
        second_scratch, first_moment, second_moment, WARP_COUNT
    )
    if cuda.threadIdx.x == 0:
        is_unclipped = ONE if log_stds[index] > min_log_std else ZERO
        grad_means[index] = -first_moment * inverse_std
        grad_log_stds[index] = is_unclipped * (mass - second_moment)
        if dimension == 0:
            grad_logits[component] = grad_total * fast_exp(log_weight) - mass
