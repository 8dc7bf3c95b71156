"""Nearest centres, nearest neighbours and silhouettes, with a thread for each query.

The threads of a warp are queries of one block. They read their own values together, and all read
the same candidates, a tile at a time.
"""

import numpy as np

from scfast_kernels.cuda.tiles import TILE, add_square, any_within, tile_squares
from scfast_kernels.elementary import ONE, ZERO
from scfast_kernels.jit import Array, Float, Int, inlined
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
from scfast_kernels.portable.integers import fetch_add

_INFINITY = np.float32(np.inf)


@inlined
def compute_square(query: Array, point: Array) -> Float:
    total = ZERO
    for j in range(len(query)):
        total = add_square(total, query[j], point[j])
    return total


@inlined
def insert_key(keys: Array, k: Int, key: Int) -> None:
    """Put a key among k falling ones, and drop the largest."""
    if key < keys[0]:
        place = 0
        while place + 1 < k and keys[place + 1] > key:
            keys[place] = keys[place + 1]
            place += 1
        keys[place] = key


@inlined
def is_region_reachable(
    query: Array,
    regions: Regions,
    home: Int,
    rank: Int,
    home_square: Float,
    limit: Float,
    stretch: Float,
) -> bool:
    """Whether the region at `rank` from `home` can hold a point within the square `limit`."""
    region = regions.others[home, rank]
    separation = regions.apart[home, rank]
    radius = regions.radii[region]
    reach = root(limit)
    if separation * (ONE - SLACK) > (root(home_square) + reach + radius) * (ONE + SLACK):
        return False
    square = compute_square(query, regions.centres[region])
    return not lower_bound(home_square, square, separation, radius, stretch) > reach


def nearest(
    span: Span, x: Array, centres: Blocks, labels: Array, squares: Array, _scratch: Array
) -> None:
    for row in range(*span):
        best, label = _INFINITY, 0
        for first in range(0, centres.ids.size, TILE):
            found = tile_squares(x[row], centres.points, first // BLOCK, first % BLOCK)
            for i in range(TILE):
                if found[i] < best:
                    best, label = found[i], first + i
        labels[row], squares[row] = label, best


def search(
    span: Span,
    _x: Array,
    queries: Blocks,
    data: Blocks,
    regions: Regions,
    stretch: float,
    results: tuple[Array, Array, Array],
    keys: Array,
) -> None:
    indices, squares, work = results
    k = indices.shape[1]
    for item in range(*span):
        block, lane = item // BLOCK, item % BLOCK
        if queries.ids[block, lane] < 0:
            continue
        home, query = queries.groups[block], queries.points[block, :, lane]
        own, limit, n_scanned = compute_square(query, regions.centres[home]), _INFINITY, 0
        for j in range(k):
            keys[j] = FARTHEST
        for rank in range(len(regions.radii)):
            if not is_region_reachable(query, regions, home, rank, own, limit, np.float32(stretch)):
                continue
            region = regions.others[home, rank]
            for candidates in range(data.first[region], data.first[region + 1]):
                n_scanned += 1
                for first in range(0, BLOCK, TILE):
                    if data.ids[candidates, first] < 0:
                        break
                    found = tile_squares(query, data.points, candidates, first)
                    for i in range(TILE if any_within(found, limit) else 0):
                        if found[i] <= limit:
                            insert_key(keys, k, make_key(found[i], data.ids[candidates, first + i]))
                            limit = key_square(keys[0])
                if limit == ZERO:  # duplicates come in order of index, so no later one wins
                    break
        fetch_add(work, block, n_scanned)
        write_neighbours(keys, k - 1, queries.ids[block, lane], indices, squares)


def mean_distances(
    span: Span,
    _x: Array,
    queries: Blocks,
    data: Blocks,
    clusters: tuple[Array, Array, Array],
    results: tuple[Array, Array],
    _scratch: Array,
) -> None:
    centres, variances, sizes = clusters
    inside, outside = results
    for item in range(*span):
        block, lane = item // BLOCK, item % BLOCK
        row = queries.ids[block, lane]
        if row < 0:
            continue
        home, query = queries.groups[block], queries.points[block, :, lane]
        best, outside[row] = _INFINITY, np.inf
        for cluster in range(len(sizes)):
            if cluster != home:
                best = min(best, root(compute_square(query, centres[cluster]) + variances[cluster]))
        for cluster in range(len(sizes)):
            if cluster != home and root(compute_square(query, centres[cluster])) > best * (
                ONE + SLACK
            ):
                continue
            total = np.float64(0)
            for others in range(data.first[cluster], data.first[cluster + 1]):
                part = ZERO
                for first in range(0, BLOCK, TILE):
                    found = tile_squares(query, data.points, others, first)
                    for square in found:
                        part += root(square) if square > ZERO else ZERO
                total += part
            mean = mean_to_others(total, sizes[cluster], cluster == home)
            if cluster == home:
                inside[row] = mean
            else:
                outside[row], best = min(outside[row], mean), min(best, np.float32(mean))
