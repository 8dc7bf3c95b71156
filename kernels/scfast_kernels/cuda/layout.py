"""UMAP's epochs on a GPU, in one launch. A group's threads share a vertex's edges and samples."""

import sys
from typing import Any

import numpy as np

from scfast_kernels.cuda.cooperative import (
    ThreadGroup,
    create_row_loop,
    get_block_count,
    launch_cooperative,
    select_every_row,
    sum_floats,
    sync_grid,
)
from scfast_kernels.cuda.sorting import sort_rows
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.elementary import ONE, ZERO
from scfast_kernels.jit import Array, Int
from scfast_kernels.portable.communities import Graph
from scfast_kernels.portable.layout import (
    NEGATIVE_SAMPLES,
    Epochs,
    Forces,
    clip_step,
    compute_attraction,
    compute_repulsion,
    compute_sample_weight,
    compute_step_size,
    get_sample_start,
    is_edge_sampled,
)


@device_function
def _update_position(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    graph, scales, (old, shuffled, new), forces, epochs, epoch = arguments
    x = old[vertex, 0]
    y = old[vertex, 1]
    z = old[vertex, 2]
    scale = scales[vertex]
    force_x = force_y = force_z = stiffness = edge_count = ZERO
    end = graph.ends[vertex]
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        other = graph.targets[edge]
        if is_edge_sampled(np.int64(vertex), other, graph.weights[edge], scale, epoch):
            dx = old[other, 0] - x
            dy = old[other, 1] - y
            dz = old[other, 2] - z
            strength = compute_attraction(dx * dx + dy * dy + dz * dz, forces)
            force_x += strength * dx
            force_y += strength * dy
            force_z += strength * dz
            stiffness += strength
            edge_count += ONE
        edge += group.size
    weight = compute_sample_weight(sum_floats(group, edge_count), forces)
    start = get_sample_start(np.int64(vertex), epochs.keys[epoch], len(old))
    sample = group.rank
    while sample < NEGATIVE_SAMPLES:
        index = np.uint64(start + sample)
        dx = x - shuffled[0, index]
        dy = y - shuffled[1, index]
        dz = z - shuffled[2, index]
        strength = compute_repulsion(dx * dx + dy * dy + dz * dz, forces)
        force_x += weight * clip_step(strength * dx)
        force_y += weight * clip_step(strength * dy)
        force_z += weight * clip_step(strength * dz)
        sample += group.size
    step = compute_step_size(epochs.rates[epoch], sum_floats(group, stiffness))
    x += step * sum_floats(group, force_x)
    y += step * sum_floats(group, force_y)
    z += step * sum_floats(group, force_z)
    if group.rank == 0:
        new[vertex, 0] = x
        new[vertex, 1] = y
        new[vertex, 2] = z


_update_positions = create_row_loop(select_every_row, _update_position)


def _optimize_layout(
    barrier: Array,
    graph: Graph,
    scales: Array,
    positions: Array,
    shuffled: Array,
    forces: Forces,
    epochs: Epochs,
) -> None:
    for epoch in range(len(epochs.keys)):
        old = positions[epoch & 1]
        for index in range(cuda.grid(1), len(epochs.order), cuda.gridsize(1)):
            for axis in range(3):
                shuffled[axis, index] = old[epochs.order[index], axis]
        sync_grid(barrier)
        buffers = old, shuffled, positions[1 - (epoch & 1)]
        _update_positions(len(old), (graph, scales, buffers, forces, epochs, epoch))
        sync_grid(barrier)


def optimize_layout(
    graph: Graph, _max_degree: int, scales: Array, initial: Array, forces: Forces, epochs: Epochs
) -> Array:
    """Sorts the rows of `graph` in place, as the order of their edges decides the rounding."""
    cupy = sys.modules["cupy"]
    sort_rows(*graph[:4])
    positions = cupy.empty((2, *initial.shape), np.float32)
    positions[0] = initial
    shuffled = cupy.empty((3, len(epochs.order)), np.float32)
    arguments = graph, scales, positions, shuffled, forces, epochs
    launch_cooperative(_optimize_layout, get_block_count(len(initial)), *arguments)
    return positions[len(epochs.keys) % 2]
