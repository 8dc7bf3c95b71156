"""Sparse times dense, in blocks that fit the first-level cache.

A *panel* is up to BLOCK rows of a dense matrix, one strip wide, copied so that they lie together.
A *list* is one row of a sparse matrix within such a block: its values, and their places in it.
"""

import numpy as np

from scfast_kernels.cpu.strip import (
    STRIP_BYTES,
    WIDTH,
    add_scaled,
    address,
    filled,
    load,
    prefetch,
    read,
    store,
    write,
)
from scfast_kernels.elementary import ZERO
from scfast_kernels.jit import Array, loop

BLOCK = min((1 << 15) // STRIP_BYTES, 128)


@loop
def new_panel() -> Array:
    memory = np.empty(BLOCK * WIDTH + 16, np.float32)
    return memory[-address(memory) % 64 // 4 :]  # on a cache line


@loop
def pack(panel: Array, matrix: Array, top: int, left: int) -> None:
    target, stride, count = address(panel), matrix.strides[0], matrix.shape[1] - left
    source = address(matrix) + top * stride + 4 * left
    for row in range(min(BLOCK, matrix.shape[0] - top)):
        store(target + row * STRIP_BYTES, read(source + row * stride, count))


@loop
def add_products(
    out: Array,
    top: int,
    left: int,
    start: int,
    sizes: Array,
    places: Array,
    values: Array,
    panel: Array,
    upcoming: int,
    upcoming_stride: int,
) -> None:
    """One strip of `out`, from row `top` down, becomes lists @ panel plus what is at `start`.

    `start` is the address of a strip for every row, or KEEP, or NOTHING. The rows that the next
    `pack` will read, from `upcoming`, are fetched meanwhile: their stride defeats the hardware.
    """
    source, stride, count = address(panel), out.strides[0], out.shape[1] - left
    for row in range(sizes.size):
        if start == KEEP and sizes[row] == 0:
            continue
        at = address(out) + (top + row) * stride + 4 * left
        prefetch(at + 2 * stride, STRIP_BYTES)
        prefetch(upcoming + row * upcoming_stride, STRIP_BYTES)
        total = filled(ZERO) if start == NOTHING else read(at if start == KEEP else start, count)
        for i in range(np.int64(sizes[row])):
            total = add_scaled(total, values[row, i], load(source + STRIP_BYTES * places[row, i]))
        write(at, count, total)


KEEP, NOTHING = -1, 0
