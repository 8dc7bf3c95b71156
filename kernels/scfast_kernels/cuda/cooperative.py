"""Kernels whose blocks are all resident at once, and that give each row of a graph to a group.

A group is a warp, or a whole block for a long row. A grid barrier separates the phases of an
algorithm, so that its loops need neither a launch nor the host.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scfast_kernels.cuda import spreading
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.cuda.toolkit import Body, cuda, device_function
from scfast_kernels.jit import Array, Int

BLOCK_SIZE = WARP_SIZE * WARP_SIZE  # a warp reduces the partial results of all warps
FULL_MASK = 0xFFFFFFFF
MAX_WARP_ROW_LENGTH = 1024
_MIN_BLOCK_ROW_LENGTH = 64
SKIP_ROW = (-1, 0)
_MULTIPROCESSOR_COUNT_ATTRIBUTE = 16


class ThreadGroup(NamedTuple):
    rank: Int  # of this thread in the group
    size: Int
    partials: tuple[Array, Array]  # shared int64 and float64, with an entry for each warp


def get_block_count(row_count: int) -> int:
    """At most one block for each multiprocessor, so that every block is resident."""
    runtime = sys.modules["cupy"].cuda.runtime
    limit = runtime.deviceGetAttribute(_MULTIPROCESSOR_COUNT_ATTRIBUTE, runtime.getDevice())
    return max(min(int(limit), row_count), 1)


def launch_cooperative(kernel: Body, block_count: int, *arguments: Any) -> None:
    """Call `kernel(barrier, *arguments)`, where `barrier` is the counter of `sync_grid`."""
    barrier = sys.modules["cupy"].zeros(1, np.int64)
    spreading.launch_grid(kernel, block_count, (BLOCK_SIZE, 1), (barrier, *arguments), True)


@device_function
def sync_grid(barrier: Array) -> None:
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        target = (cuda.atomic.add(barrier, 0, 1) // cuda.gridDim.x + 1) * cuda.gridDim.x
        while cuda.atomic.add(barrier, 0, 0) < target:
            cuda.nanosleep(20)
        cuda.threadfence()
    cuda.syncthreads()


@device_function
def sync_group(group: ThreadGroup) -> None:
    if group.size == WARP_SIZE:
        cuda.syncwarp(FULL_MASK)
    else:
        cuda.syncthreads()


def _create_reduction(operation: Callable[[Any, Any], Any], dtype: Any) -> Any:
    """A device function that gives every thread of a group the result, in a fixed order."""
    combine = device_function(operation)
    partials_index = int(np.issubdtype(dtype, np.floating))

    @device_function
    def reduce_warp(value: Any) -> Any:
        distance = WARP_SIZE // 2
        while distance:
            value = combine(value, cuda.shfl_xor_sync(FULL_MASK, value, distance))
            distance >>= 1
        return value

    @device_function
    def reduce_group(group: ThreadGroup, value: Any) -> Any:
        partials = group.partials[partials_index]
        result = reduce_warp(dtype(value))
        if group.size > WARP_SIZE:
            if group.rank % WARP_SIZE == 0:
                partials[group.rank // WARP_SIZE] = result
            cuda.syncthreads()
            result = reduce_warp(dtype(partials[group.rank % WARP_SIZE]))
            cuda.syncthreads()
        return result

    return reduce_group


sum_integers = _create_reduction(lambda a, b: a + b, np.int64)
sum_floats = _create_reduction(lambda a, b: a + b, np.float32)
find_minimum = _create_reduction(lambda a, b: a if a < b else b, np.int64)
find_maximum = _create_reduction(lambda a, b: a if a > b else b, np.float64)


def create_row_loop(select_row: Any, visit_row: Any) -> Any:
    """A device function `loop(item_count, arguments)`, which every thread of the grid calls.

    One thread calls `select_row(item, arguments)`, which returns a row and its length, or
    SKIP_ROW. Every thread of one group then calls `visit_row(group, row, arguments)`. The size of
    that group depends only on the length and on `item_count`.
    """

    @device_function
    def loop(item_count: Int, arguments: Any) -> None:
        rows = cuda.shared.array(BLOCK_SIZE, np.uint32)  # short rows first, long rows from the end
        counts = cuda.shared.array(2, np.int32)
        # numba-cuda cannot link a function that declares shared memory and has two callers.
        partials = cuda.shared.array(WARP_SIZE, np.int64), cuda.shared.array(WARP_SIZE, np.float64)
        thread = np.int64(cuda.threadIdx.x)
        # With few items most warps would be idle, so blocks take shorter rows.
        max_length = min(max(item_count >> 1, _MIN_BLOCK_ROW_LENGTH), MAX_WARP_ROW_LENGTH)
        first_item = np.int64(cuda.blockIdx.x)
        while first_item < item_count:
            if thread < 2:
                counts[thread] = 0
            cuda.syncthreads()
            item = first_item + thread * cuda.gridDim.x
            if item < item_count:
                row, length = select_row(item, arguments)
                if row >= 0:
                    is_long = 1 if length > max_length else 0
                    index = cuda.atomic.add(counts, is_long, 1)
                    rows[BLOCK_SIZE - 1 - index if is_long else index] = row
            cuda.syncthreads()
            group = ThreadGroup(thread & (WARP_SIZE - 1), WARP_SIZE, partials)
            index = thread // WARP_SIZE
            stop: Int = np.int64(counts[0])
            while True:
                if index < stop:
                    visit_row(group, rows[index], arguments)
                    index += WARP_SIZE if group.size == WARP_SIZE else 1
                    continue
                index = BLOCK_SIZE - counts[1]
                stop = BLOCK_SIZE
                cuda.syncthreads()
                if group.size > WARP_SIZE:
                    break
                group = ThreadGroup(thread, BLOCK_SIZE, partials)
            first_item += BLOCK_SIZE * cuda.gridDim.x

    return loop


@device_function
def select_every_row(row: Int, arguments: Any) -> tuple[Int, Int]:
    """`arguments[0]` starts with the arrays of the rows' starts and ends."""
    return row, arguments[0][1][row] - arguments[0][0][row]


@device_function
def find_nonzero(barrier: Array, flags: Array, warp_counts: Array, indices: Array) -> Int:
    """Write the indices of the set `flags` in order, and return their number to every thread."""
    partials = cuda.shared.array(WARP_SIZE, np.int64), cuda.shared.array(WARP_SIZE, np.float64)
    lane = cuda.threadIdx.x & (WARP_SIZE - 1)
    warp = cuda.grid(1) // WARP_SIZE
    warp_count = cuda.gridDim.x * WARP_SIZE
    chunk_size = (len(flags) + warp_count - 1) // warp_count
    start = min(warp * chunk_size, len(flags))
    stop = min(start + chunk_size, len(flags))
    warp_group = ThreadGroup(lane, WARP_SIZE, partials)
    count = 0
    for index in range(start + lane, stop, WARP_SIZE):
        count += flags[index] != 0
    count = sum_integers(warp_group, count)
    if lane == 0:
        warp_counts[warp] = count
    sync_grid(barrier)
    first_warp = cuda.blockIdx.x * WARP_SIZE
    offset = 0
    total = 0
    for other in range(np.int64(cuda.threadIdx.x), warp_count, BLOCK_SIZE):
        offset += warp_counts[other] if other < first_warp else 0
        total += warp_counts[other]
    block_group = ThreadGroup(np.int64(cuda.threadIdx.x), BLOCK_SIZE, partials)
    total = sum_integers(block_group, total)
    offset = sum_integers(block_group, offset)
    preceding = warp_counts[first_warp + lane] if first_warp + lane < warp else 0
    offset += sum_integers(warp_group, preceding)
    for first in range(start, stop, WARP_SIZE):
        is_set = first + lane < stop and flags[first + lane] != 0
        ballot = np.int64(np.uint32(cuda.ballot_sync(FULL_MASK, is_set)))
        if is_set:
            indices[offset + cuda.popc(ballot & ((1 << lane) - 1))] = first + lane
        offset += cuda.popc(ballot)
    sync_grid(barrier)
    return total
