"""Distances among points in blocks, on either device."""

import numpy as np

from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.cpu import distances as cpu
from scfast_kernels.cuda import distances as cuda
from scfast_kernels.groups import group_by, offsets_of
from scfast_kernels.jit import Array
from scfast_kernels.launch import Kernel, Span, workspace
from scfast_kernels.portable.blocks import BLOCK, Blocks, Regions, fill_blocks, make_key

_nearest = Kernel(cpu.nearest, cuda.nearest)
_search = Kernel(cpu.search, cuda.search)
_mean_distances = Kernel(cpu.mean_distances, cuda.mean_distances)
_NS_PER_VALUE = 0.03  # one dimension of one pair


def make_blocks(x: Array, codes: Array, n_groups: int) -> Blocks:
    """Each group keeps its points in order."""
    xp, (members, bounds) = namespace(x), group_by(codes, n_groups)
    first = offsets_of((xp.diff(bounds) + BLOCK - 1) // BLOCK)
    n_blocks = int(first[-1]) if n_groups > 1 else -(-len(x) // BLOCK)
    d = x.shape[1]
    ids = xp.full(n_blocks * BLOCK, -1, np.int32)
    ids[xp.arange(len(x)) + (BLOCK * first - bounds)[codes[members]]] = members
    ids = ids.reshape(n_blocks, BLOCK)
    size = n_blocks * d * BLOCK
    memory = xp.empty(size + 16, np.float32)
    skip = 0 if on_gpu(x) else -memory.ctypes.data % 64 // 4  # to a cache line
    points = memory[skip : skip + size].reshape(n_blocks, d, BLOCK)
    fill_blocks(n_blocks, x, ids, points, cost=BLOCK * (d + 20))
    return Blocks(points, ids, codes[ids[:, 0]].astype(np.int32), first)


def nearest(x: Array, centres: Array) -> tuple[Array, Array]:
    """Each point's nearest centre, and the squared distance to it."""
    xp = namespace(x)
    blocks = make_blocks(centres, xp.zeros(len(centres), np.int32), 1)
    labels, squares = xp.empty(len(x), np.int32), xp.empty(len(x), np.float32)
    scratch, cost = workspace(x, len(x), BLOCK // 2, np.int64), blocks.points.size * _NS_PER_VALUE
    _nearest(len(x), x, blocks, labels, squares, cost=cost, scratch=scratch)
    return labels, squares


def _items(queries: Blocks) -> int:
    return int(queries.ids.size if on_gpu(queries.ids) else len(queries.ids))


def search(
    x: Array, queries: Blocks, points: Array, data: Blocks, regions: Regions, k: int, stretch: float
) -> tuple[Array, Array, Array]:
    """The k nearest points and their squared distances, and the blocks read for each of x's.

    `queries` and `data` are the blocks of `x` and `points`.
    """
    xp, items = namespace(x), _items(queries)
    work = xp.zeros(len(queries.ids), np.int64)
    results = xp.empty((len(x), k), np.int32), xp.empty((len(x), k), np.float32), work
    if on_gpu(x):
        from scfast_kernels.cuda import prefiltered_search  # imports numba-cuda

        if prefiltered_search.is_supported(x.shape[1]):
            prefiltered_search.find_neighbors(x, queries, points, data, regions, stretch, results)
            return results
    scratch = workspace(x, items, k if on_gpu(x) else cpu.scratch_words(k), np.int64)
    cost = BLOCK * (50 * k + data.points.size * _NS_PER_VALUE / 10)
    _search(items, x, queries, data, regions, float(stretch), results, cost=cost, scratch=scratch)
    return results


def mean_distances(
    x: Array, queries: Blocks, data: Blocks, centres: Array, variances: Array, sizes: Array
) -> tuple[Array, Array]:
    """Each query's mean distance to its own cluster, and to the nearest other.

    The mean distance to a cluster lies between the distance to its centre and the root mean
    square, which rules out most clusters unread.
    """
    xp, items = namespace(x), _items(queries)
    results = xp.empty(len(x)), xp.empty(len(x))
    clusters = centres.astype(np.float32), variances.astype(np.float32), sizes
    scratch = workspace(x, items, 1 if on_gpu(x) else 2 * BLOCK, np.int64)
    cost = BLOCK * data.points.size * _NS_PER_VALUE / 2
    _mean_distances(items, x, queries, data, clusters, results, cost=cost, scratch=scratch)
    return results


@Kernel
def _all_keys(span: Span, x: Array, keys: Array) -> None:
    for item in range(*span):
        a, b, square = item // len(x), item % len(x), 0.0
        for j in range(x.shape[1]):
            square += (x[a, j] - x[b, j]) ** 2
        keys[a, b] = make_key(np.float32(square), b)


def all_in_order(x: Array) -> tuple[Array, Array]:
    """For each of a few thousand points, all of them, nearest first, and their distances."""
    xp = namespace(x)
    keys = xp.empty((len(x), len(x)), np.int64)
    _all_keys(keys.size, x, keys, cost=x.shape[1])
    keys.sort(axis=1)
    squares = ((keys - make_key(np.float32(0), 0)) >> 32).astype(np.int32).view(np.float32)
    return keys.astype(np.int32), xp.sqrt(squares)
