"""Connected components on a GPU, by a lock-free union-find whose roots are the least vertices."""

from typing import Any

import numpy as np

from scfast_kernels.cuda.cooperative import (
    ThreadGroup,
    create_row_loop,
    get_block_count,
    launch_cooperative,
    select_every_row,
    sync_grid,
)
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.jit import Array, Int
from scfast_kernels.portable.components import Rows


@device_function
def _find_root(parents: Array, vertex: Int) -> Int:
    """With path splitting. A stale read gives an ancestor, which is still correct."""
    parent = parents[vertex]
    while parent != vertex:
        grandparent = parents[parent]
        if grandparent != parent:
            parents[vertex] = grandparent
        vertex = parent
        parent = grandparent
    return vertex


@device_function
def _unite_row(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    (starts, ends, targets), labels, parents = arguments
    edge = starts[vertex] + group.rank
    while edge < ends[vertex]:
        other = targets[edge]
        if other < vertex and labels[other] == labels[vertex]:
            first = _find_root(parents, vertex)
            second = _find_root(parents, other)
            while first != second:
                higher = np.uint32(max(first, second))
                second = np.uint32(min(first, second))
                first = cuda.atomic.cas(parents, higher, higher, second)
                if first == higher:
                    break
        edge += group.size


_unite_rows = create_row_loop(select_every_row, _unite_row)


def _label_components(barrier: Array, rows: Rows, labels: Array, parents: Array) -> None:
    _unite_rows(len(labels), (rows, labels, parents))
    sync_grid(barrier)
    for vertex in range(cuda.grid(1), len(labels), cuda.gridsize(1)):
        root = parents[vertex]
        while parents[root] != root:
            root = parents[root]
        parents[vertex] = root


def label_components(rows: Rows, labels: Array, parents: Array) -> None:
    """`parents` starts as each vertex's index, and ends as the least vertex of its component."""
    launch_cooperative(_label_components, get_block_count(len(labels)), rows, labels, parents)
