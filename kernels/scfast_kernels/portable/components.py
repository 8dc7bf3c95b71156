"""Steps towards connected components. Threads race, but every order ends in the same state."""

import numpy as np

from scfast_kernels.jit import Array
from scfast_kernels.launch import Kernel, Span

Rows = tuple[Array, Array, Array]  # a graph's starts, ends and targets


@Kernel
def lower(span: Span, rows: Rows, among: Array, groups: Array, low: Array, changed: Array) -> None:
    """Lower `low` towards the least vertex that each can reach without leaving its group."""
    starts, ends, targets = rows
    for item in range(*span):
        v = among[item]
        least = low[v]
        for edge in range(np.uint64(starts[v]), np.uint64(ends[v])):
            other = targets[edge]
            least = min(least, low[other] if groups[other] == groups[v] else least)
        least = low[least]
        if least < low[v]:
            low[v], changed[0] = least, 1


@Kernel
def spread(span: Span, rows: Rows, among: Array, low: Array, state: Array, changed: Array) -> None:
    """Vertices in state 1 pass it to those they point at that have the same `low`, and become 2."""
    starts, ends, targets = rows
    for item in range(*span):
        v = among[item]
        if state[v] == 1:
            state[v] = 2
            for edge in range(np.uint64(starts[v]), np.uint64(ends[v])):
                other = targets[edge]
                if state[other] == 0 and low[other] == low[v]:
                    state[other], changed[0] = 1, 1
