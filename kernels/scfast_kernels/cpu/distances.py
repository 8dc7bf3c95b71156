"""Nearest centres, nearest neighbours and silhouettes, a block of queries at a time.

A block of candidates stays in the first-level cache while every query that needs it passes by.
"""

import numpy as np

from scfast_kernels.cpu import lanes
from scfast_kernels.cpu.lanes import KEYS_AT_ONCE
from scfast_kernels.jit import Array, Int, inlined
from scfast_kernels.launch import Span
from scfast_kernels.portable.blocks import (
    BLOCK,
    FARTHEST,
    SLACK,
    Blocks,
    Regions,
    key_square,
    lower_bound,
    make_key,
    mean_to_others,
    root,
    write_neighbours,
)

_INFINITY, _ZERO = np.float32(np.inf), np.float32(0)
_FLOAT_WORDS = 2 * BLOCK  # four rows of float32


def scratch_words(k: int) -> int:
    """Rows of floats, then keys for each query, each followed by zeros."""
    return _FLOAT_WORDS + BLOCK * (-(-k // KEYS_AT_ONCE) + 1) * KEYS_AT_ONCE


@inlined
def _at(array: Array, row: Int) -> Int:
    return np.int64(array.ctypes.data) + row * array.strides[0]


def nearest(
    span: Span, x: Array, centres: Blocks, labels: Array, squares: Array, scratch: Array
) -> None:
    found, d = _at(scratch, 0), x.shape[1]
    for row in range(*span):
        labels[row], squares[row] = 0, _INFINITY
    for top in range(span[0], span[1], BLOCK):
        for block in range(len(centres.points)):
            points = _at(centres.points, block)
            for row in range(top, min(top + BLOCK, span[1])):
                if lanes.squares_within(found, squares[row], points, _at(x, row), d):
                    squares[row] = lanes.least(found)
                    lane = lanes.lowest_bit(lanes.within(found, squares[row]))
                    labels[row] = block * BLOCK + lane


def search(
    span: Span,
    x: Array,
    queries: Blocks,
    data: Blocks,
    regions: Regions,
    stretch: float,
    results: tuple[Array, Array, Array],
    scratch: Array,
) -> None:
    indices, squares, work = results
    k, d = indices.shape[1], x.shape[1]
    own, keys = scratch.view(np.float32), scratch[_FLOAT_WORDS:]
    other, reach, found = own[BLOCK:], own[2 * BLOCK :], own[3 * BLOCK :]
    n_vectors = (k + KEYS_AT_ONCE - 1) // KEYS_AT_ONCE
    stride = (n_vectors + 1) * KEYS_AT_ONCE
    for block in range(*span):
        home, mine = queries.groups[block], _at(queries.points, block)
        valid = lanes.squares_within(_at(own, 0), _INFINITY, mine, _at(regions.centres, home), d)
        for lane in range(BLOCK):
            reach[lane] = _INFINITY if valid >> lane & 1 else np.nan
            for j in range(k if valid >> lane & 1 else 0):
                keys[lane * stride + j] = FARTHEST
        widest, n_scanned = _INFINITY, 0  # no query reaches farther than this from its centre
        for rank in range(len(regions.radii)):
            region, apart = regions.others[home, rank], regions.apart[home, rank]
            radius = regions.radii[region]
            if apart * (1 - SLACK) > (widest + radius) * (1 + SLACK):
                continue
            lanes.squares_within(_at(other, 0), _ZERO, mine, _at(regions.centres, region), d)
            for lane in range(BLOCK):
                bound = lower_bound(own[lane], other[lane], apart, radius, np.float32(stretch))
                other[lane] = bound - reach[lane]
            wanted = lanes.within(_at(other, 0), _ZERO)
            if not wanted:
                continue
            for candidates in range(data.first[region], data.first[region + 1]):
                points, left = _at(data.points, candidates), wanted
                while left:
                    lane = lanes.lowest_bit(left)
                    left &= left - 1
                    query, limit = _at(x, queries.ids[block, lane]), key_square(keys[lane * stride])
                    near = lanes.squares_within(_at(found, 0), limit, points, query, d)
                    n_scanned += 1
                    while near:
                        place = lanes.lowest_bit(near)
                        near &= near - 1
                        key = make_key(found[place], data.ids[candidates, place])
                        lanes.insert(_at(keys, lane * stride), n_vectors, key)
                    if limit == 0:  # duplicates come in order of index, so no later one wins
                        wanted &= ~(1 << lane)
            widest = _ZERO
            for lane in range(BLOCK):
                if valid >> lane & 1:
                    reach[lane] = root(key_square(keys[lane * stride]))
                    widest = max(widest, reach[lane] + root(own[lane]))
        work[block] = n_scanned
        for lane in range(BLOCK):
            if valid >> lane & 1:
                last = lane * stride + k - 1
                write_neighbours(keys, last, queries.ids[block, lane], indices, squares)


def mean_distances(
    span: Span,
    x: Array,
    queries: Blocks,
    data: Blocks,
    clusters: tuple[Array, Array, Array],
    results: tuple[Array, Array],
    scratch: Array,
) -> None:
    centres, variances, sizes = clusters
    inside, outside = results
    gaps, totals = scratch.view(np.float32), scratch.view(np.float64)[BLOCK:]
    best, d = gaps[BLOCK:], x.shape[1]
    for block in range(*span):
        home, mine = queries.groups[block], _at(queries.points, block)
        for lane in range(BLOCK):
            best[lane] = _INFINITY
            if queries.ids[block, lane] >= 0:
                outside[queries.ids[block, lane]] = np.inf
        for cluster in range(len(sizes)):
            lanes.squares_within(_at(gaps, 0), _ZERO, mine, _at(centres, cluster), d)
            for lane in range(BLOCK if cluster != home else 0):
                best[lane] = min(best[lane], root(gaps[lane] + variances[cluster]))
        for cluster in range(len(sizes)):
            lanes.squares_within(_at(gaps, 0), _ZERO, mine, _at(centres, cluster), d)
            for lane in range(BLOCK):
                limit = _INFINITY if cluster == home else best[lane] * (np.float32(1) + SLACK)
                gaps[lane], totals[lane] = root(gaps[lane]) - limit, 0
            wanted = lanes.within(_at(gaps, 0), _ZERO)
            for others in range(data.first[cluster], data.first[cluster + 1] if wanted else 0):
                points, left = _at(data.points, others), wanted
                while left:
                    lane = lanes.lowest_bit(left)
                    left &= left - 1
                    totals[lane] += lanes.total_distance(
                        points, _at(x, queries.ids[block, lane]), d
                    )
            while wanted:
                lane = lanes.lowest_bit(wanted)
                wanted &= wanted - 1
                row = queries.ids[block, lane]
                mean = mean_to_others(totals[lane], sizes[cluster], cluster == home)
                if cluster == home:
                    inside[row] = mean
                else:
                    outside[row], best[lane] = min(outside[row], mean), min(best[lane], mean)
