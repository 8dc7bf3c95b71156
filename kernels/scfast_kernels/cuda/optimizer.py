"""Gradient clipping and AdamW for all of a model's arrays, in two launches.

The kernels take tuples of pointers, so the arrays need no copy into a flat buffer. Each array is
cut into chunks of `chunk_size` elements, and a block takes one chunk.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numba import types

from scfast_kernels.adamw import update_element
from scfast_kernels.cuda.kernel import (
    THREAD_COUNT,
    WARP_COUNT,
    CudaKernel,
    cuda_kernel,
)
from scfast_kernels.cuda.reduction import SCRATCH_SIZE, reduce_block
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.elementary import ONE, ZERO
from scfast_kernels.jit import VECTOR, Array, Int

MAX_ARRAY_COUNT = 54  # each takes 9 words of a kernel's 4 kB of parameters
_GROUP_SIZE = 4  # elements of a thread whose loads overlap
_GROUP_STRIDE = _GROUP_SIZE * THREAD_COUNT
_TARGET_BLOCK_COUNT = 1024


def choose_launch_shape(sizes: Sequence[int]) -> tuple[int, int]:
    """The number of blocks and the chunk size, for arrays with these numbers of elements."""
    chunk_size = -(-sum(sizes) // (_TARGET_BLOCK_COUNT * _GROUP_STRIDE)) * _GROUP_STRIDE
    return sum(-(-size // chunk_size) for size in sizes), chunk_size


@device_function
def _locate_chunk(sizes: tuple[Int, ...], chunk_size: Int) -> tuple[Int, Int, Int]:
    """The index of this block's array, and the start and stop of its chunk."""
    array_index = 0
    start = cuda.blockIdx.x * chunk_size
    while start >= sizes[array_index]:
        chunk_count = np.uint32(sizes[array_index] + chunk_size - 1) // np.uint32(chunk_size)
        start -= chunk_count * chunk_size
        array_index += 1
    return array_index, start, min(start + chunk_size, sizes[array_index])


@cache
def build_optimizer(array_count: int) -> tuple[CudaKernel, CudaKernel]:
    """The kernels that sum the squared gradients, and that update the weights."""
    arrays = types.UniTuple(VECTOR, array_count)
    size_types = types.UniTuple(types.int64, array_count), types.int64

    @cuda_kernel(arrays, VECTOR, size_types=size_types, variant=(array_count,))
    def sum_squared_gradients(
        gradients: tuple[Array, ...], partial_sums: Array, sizes: tuple[int, ...], chunk_size: int
    ) -> None:
        scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        array_index, start, stop = _locate_chunk(sizes, chunk_size)
        gradient = gradients[array_index]
        total = ZERO
        for first in range(start + cuda.threadIdx.x, stop, _GROUP_STRIDE):
            for step in range(_GROUP_SIZE):
                value = gradient[min(first + step * THREAD_COUNT, stop - 1)]
                total += value * value if first + step * THREAD_COUNT < stop else ZERO
        total = reduce_block(scratch, total, False, WARP_COUNT)
        if cuda.threadIdx.x == 0:
            partial_sums[cuda.blockIdx.x] = total

    buffer_types = *[arrays] * 4, VECTOR, VECTOR, *[arrays] * 3, VECTOR

    @cuda_kernel(*buffer_types, size_types=(*size_types, size_types[0]), variant=(array_count,))
    def update_weights(
        _old_weights: tuple[Array, ...],  # these three must share the memory of the results
        _old_means: tuple[Array, ...],
        _old_squares: tuple[Array, ...],
        gradients: tuple[Array, ...],
        partial_sums: Array,
        scalars: Array,  # clip norm, learning rate, decay factor, beta1, beta2, epsilon, loss
        weights: tuple[Array, ...],
        means: tuple[Array, ...],
        squares: tuple[Array, ...],
        is_applied: Array,  # 1, or 0 if the step was skipped
        sizes: tuple[int, ...],
        chunk_size: int,
        decayed_sizes: tuple[int, ...],  # the leading elements of each array that have weight decay
    ) -> None:
        scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        results = cuda.local.array((_GROUP_SIZE, 3), types.float32)
        total = ZERO
        for block in range(cuda.threadIdx.x, cuda.gridDim.x, THREAD_COUNT):
            total += partial_sums[block]
        array_index, start, stop = _locate_chunk(sizes, chunk_size)
        clip_norm = scalars[0]
        decayed_size = decayed_sizes[array_index]
        decay_factor = scalars[2]
        other_coefficients = scalars[1], scalars[3], scalars[4], scalars[5]
        loss = scalars[6]
        norm = np.float32(math.sqrt(reduce_block(scratch, total, False, WARP_COUNT)))
        is_valid = math.isfinite(loss + norm) and clip_norm > ZERO
        if cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0:
            is_applied[0] = ONE if is_valid else ZERO
        if not is_valid:
            return
        coefficients = (clip_norm / max(norm, clip_norm),) + other_coefficients  # noqa: RUF005
        weight = weights[array_index]
        mean = means[array_index]
        square = squares[array_index]
        gradient = gradients[array_index]
        for first in range(start + cuda.threadIdx.x, stop, _GROUP_STRIDE):
            for step in range(_GROUP_SIZE):
                index = first + step * THREAD_COUNT
                index = index if index < stop else first
                decayed = weight[index] * (decay_factor if index < decayed_size else ONE)
                results[step, 0], results[step, 1], results[step, 2] = update_element(
                    decayed, mean[index], square[index], gradient[index], coefficients
                )
            for step in range(_GROUP_SIZE):
                index = first + step * THREAD_COUNT
                if index < stop:
                    weight[index] = results[step, 0]
                    mean[index] = results[step, 1]
                    square[index] = results[step, 2]

    return sum_squared_gradients, update_weights
