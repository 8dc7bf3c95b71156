"""Points sorted into groups, and the rules of a pruned search among them.

A *block* is BLOCK points of one group, stored by dimension. A *key* is an int64 that sorts by
squared distance and then by index, so that ties have one answer.
"""

import math
from typing import NamedTuple

import numpy as np

from scfast_kernels.elementary import from_order, order
from scfast_kernels.jit import Array, Float, Int, inlined, scalar
from scfast_kernels.launch import Kernel, Span

BLOCK = 64
_BIAS = 1 << 20  # makes every key a normal float64 too, which AVX2 can compare in bulk
FARTHEST = (0x7F800000 + _BIAS) << 32
SLACK = np.float32(1e-4)  # a bound is loosened by this share, which exceeds its rounding
_TWO = np.float32(2)


class Blocks(NamedTuple):
    points: Array  # (blocks, dimensions, BLOCK) float32; NaN fills a group's last block
    ids: Array  # (blocks, BLOCK) int32, each point's row; -1 for filler
    groups: Array  # (blocks,) int32
    first: Array  # (groups + 1,) int64, where each group's blocks start


class Regions(NamedTuple):
    """The groups of a search. Each holds the points that are nearest to its centre."""

    centres: Array  # (groups, dimensions) float32
    radii: Array  # (groups,) the distance to the farthest member
    others: Array  # (groups, groups) int32: for each, all of them, nearest first
    apart: Array  # (groups, groups) the distances to those


@inlined
def make_key(square: Float, index: Int) -> Int:
    return (np.int64(order(square)) + _BIAS) << 32 | np.int64(index)


@inlined
def key_square(key: Int) -> Float:
    return from_order(np.int32((key >> 32) - _BIAS))


@scalar
def root(square: Float) -> Float:
    return np.float32(math.sqrt(square))


@scalar
def lower_bound(own: Float, other: Float, apart: Float, radius: Float, stretch: Float) -> Float:
    """How near a region's points can be, from a query's squared distances to two centres.

    They lie within the region's radius, and beyond the plane halfway between the centres. A
    `stretch` above 1 takes the plane as farther than it is, which makes the search approximate.
    """
    slack = SLACK * (own + other + _TWO * (radius * radius + apart * apart))
    plane = (other - own - slack) * (stretch / (_TWO * apart + np.float32(1e-30)))
    ball = root(other) * (np.float32(1) - SLACK) - radius * (np.float32(1) + SLACK)
    return plane if plane > ball else ball


@inlined
def write_neighbours(keys: Array, last: Int, row: Int, indices: Array, squares: Array) -> None:
    """The keys are in falling order, and end at `last`."""
    for j in range(indices.shape[1]):
        key = keys[last - j]
        indices[row, j], squares[row, j] = key & 0xFFFFFFFF, key_square(key)


@inlined
def mean_to_others(total: Float, size: Int, own: bool) -> Float:
    """A point's mean distance to a group, in which it does not count itself."""
    return total / max(size - 1, 1) if own else total / size


@Kernel
def fill_blocks(span: Span, x: Array, ids: Array, points: Array) -> None:
    for block in range(*span):
        for lane in range(BLOCK):
            row = ids[block, lane]
            for j in range(x.shape[1]):
                points[block, j, lane] = x[row, j] if row >= 0 else np.float32(np.nan)


@Kernel
def put_self_first(span: Span, indices: Array, distances: Array) -> None:
    """Among duplicates a cell may be anywhere in its row, or crowded out of it."""
    for cell in range(*span):
        place = 0
        while place < indices.shape[1] - 1 and indices[cell, place] != cell:
            place += 1
        for j in range(place, 0, -1):
            indices[cell, j], distances[cell, j] = indices[cell, j - 1], distances[cell, j - 1]
        indices[cell, 0], distances[cell, 0] = cell, 0
