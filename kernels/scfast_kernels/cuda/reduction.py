"""Sums and maxima over a warp or a thread block, in a fixed order."""

from scfast_kernels.cuda.intrinsics import WARP_SIZE, shuffle_xor
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.jit import Array, Float, Int

MAX_WARP_COUNT = 32  # of a block
SCRATCH_SIZE = 2 * MAX_WARP_COUNT
_SHUFFLE_COUNT = WARP_SIZE.bit_length() - 1


@device_function
def reduce_warp(value: Float, use_maximum: bool) -> Float:
    """The sum or maximum of `value` over the warp, in every lane."""
    for step in range(_SHUFFLE_COUNT):
        other = shuffle_xor(value, 1 << step)
        value = max(value, other) if use_maximum else value + other
    return value


@device_function
def _store_warp_result(scratch: Array, offset: Int, value: Float, use_maximum: bool) -> None:
    value = reduce_warp(value, use_maximum)
    if cuda.threadIdx.x % WARP_SIZE == 0:
        scratch[offset + cuda.threadIdx.x // WARP_SIZE] = value


@device_function
def _combine_warp_results(scratch: Array, offset: Int, use_maximum: bool, warp_count: Int) -> Float:
    value = scratch[offset]
    for warp in range(1, warp_count):
        other = scratch[offset + warp]
        value = max(value, other) if use_maximum else value + other
    return value


@device_function
def reduce_block(scratch: Array, value: Float, use_maximum: bool, warp_count: Int) -> Float:
    """The sum or maximum of `value` over the block, in every thread.

    `scratch` is SCRATCH_SIZE floats of shared memory. This function has one barrier, after its
    writes, so another barrier must separate two calls that use the same `scratch`.
    """
    _store_warp_result(scratch, 0, value, use_maximum)
    cuda.syncthreads()
    return _combine_warp_results(scratch, 0, use_maximum, warp_count)


@device_function
def sum_pair_over_block(
    scratch: Array, first: Float, second: Float, warp_count: Int
) -> tuple[Float, Float]:
    """Two sums, as from `reduce_block`, with one barrier."""
    _store_warp_result(scratch, MAX_WARP_COUNT, second, False)
    first = reduce_block(scratch, first, False, warp_count)
    return first, _combine_warp_results(scratch, MAX_WARP_COUNT, False, warp_count)
