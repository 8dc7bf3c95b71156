"""Connected components within groups of vertices. Each is named by its least vertex."""

from collections.abc import Callable

import numpy as np

from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.jit import Array
from scfast_kernels.portable.components import Rows, lower, spread


def _settle(step: Callable[..., None], rows: Rows, among: Array, *arrays: Array) -> None:
    changed = namespace(among).ones(1, np.int32)
    while changed[0]:
        changed[0] = 0
        step(len(among), rows, among, *arrays, changed, cost=2 * len(rows[2]) / len(rows[0]))


def components(rows: Rows, groups: Array) -> Array:
    """Of a symmetric graph."""
    low = namespace(groups).arange(len(groups), dtype=np.uint32)
    if on_gpu(groups):
        from scfast_kernels.cuda.components import label_components  # imports numba-cuda

        label_components(rows, groups.astype(np.uint32), low)
    else:
        _settle(lower, rows, low.copy(), groups.astype(np.uint32), low)
    return low


def strong_components(rows: Rows, groups: Array) -> Array:
    """A vertex that can reach no lower one has for its component those that it also reaches."""
    xp, n = namespace(groups), len(groups)
    left, groups = xp.arange(n, dtype=np.uint32), groups.astype(np.uint32)
    low, state = left.copy(), xp.zeros(n, np.uint8)
    while len(left):
        low[left] = left
        _settle(lower, rows, left, groups, low)
        state[left] = low[left] == left
        _settle(spread, rows, left, low, state)
        groups[left] = xp.where(state[left] > 0, np.uint32(n), low[left])  # n is no group
        left = left[state[left] == 0]
    return low
