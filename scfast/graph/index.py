"""Points in k-means regions, among which a search reads only those that can hold a neighbour."""

import math
from typing import NamedTuple

import numpy as np

from scfast_kernels import distances
from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.groups import count_codes, group_sums
from scfast_kernels.jit import Array
from scfast_kernels.portable.blocks import BLOCK, Regions

_MOST_REGIONS, _LEAST_REGION = 4096, 160
_GPU_REGION_FACTOR = 4  # a CUDA block shares its candidates among 256 queries of one region
_SAMPLE_PER_REGION, _LLOYD_STEPS = 24, 4


class Found(NamedTuple):
    indices: Array
    squares: Array
    work: Array  # a scalar on the device: the values read for each query


def _centres(x: Array, rng: np.random.Generator) -> Array:
    xp, n = namespace(x), len(x)
    region_size = max(_LEAST_REGION, math.sqrt(n) / 2) * (_GPU_REGION_FACTOR if on_gpu(x) else 1)
    count = min(max(int(n / region_size), 1), _MOST_REGIONS)
    sample = x[xp.asarray(rng.choice(n, min(_SAMPLE_PER_REGION * count, n), replace=False))]
    centres = sample[:count]
    for _ in range(_LLOYD_STEPS):
        labels = distances.nearest(sample, centres)[0]
        sizes = count_codes(labels, count)[:, None]
        # A centre with no points becomes NaN, and is then never the nearest.
        means = group_sums(sample, labels, count) / xp.where(sizes > 0, sizes, np.nan)
        centres = means.astype(np.float32)
    return centres[sizes[:, 0] > 0]


class Index:
    def __init__(self, x: Array, rng: np.random.Generator) -> None:
        xp, centres = namespace(x), _centres(x, rng)
        self.points, count = x, len(centres)
        self._labels, squares = distances.nearest(x, centres)
        self._blocks = distances.make_blocks(x, self._labels, count)
        ids = self._blocks.ids
        radii = xp.zeros(count, np.float32)
        xp.maximum.at(radii, self._blocks.groups, xp.where(ids < 0, 0, squares[ids]).max(axis=1))
        self._regions = Regions(centres, xp.sqrt(radii), *distances.all_in_order(centres))

    def search(self, k: int, stretch: float = 1, queries: Array = None) -> Found:
        """The neighbours of the queries, or else of the points. Exact if `stretch` is 1."""
        if queries is None:
            queries, blocks = self.points, self._blocks
        else:
            labels = distances.nearest(queries, self._regions.centres)[0]
            blocks = distances.make_blocks(queries, labels, len(self._regions.centres))
        indices, squares, block_counts = distances.search(
            queries, blocks, self.points, self._blocks, self._regions, k, stretch
        )
        work = block_counts.sum() * (BLOCK * queries.shape[1] / len(queries))
        return Found(indices, squares, work)
