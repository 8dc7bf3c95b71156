"""UMAP's epochs on CPU threads. `cuda.layout` has the same function."""

import numpy as np

from scfast_kernels.elementary import ZERO
from scfast_kernels.jit import Array, Float, Int, loop
from scfast_kernels.launch import Kernel, Span, workspace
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


@loop
def _repel(x: Float, y: Float, z: Float, shuffled: Array, first: Int, forces: Forces) -> Array:
    push_x = push_y = push_z = ZERO
    for i in range(NEGATIVE_SAMPLES):
        at = np.uint64(first + i)
        dx, dy, dz = x - shuffled[0, at], y - shuffled[1, at], z - shuffled[2, at]
        strength = compute_repulsion(dx * dx + dy * dy + dz * dz, forces)
        push_x += clip_step(strength * dx)
        push_y += clip_step(strength * dy)
        push_z += clip_step(strength * dz)
    return push_x, push_y, push_z


@Kernel
def _update_positions(
    span: Span,
    graph: Graph,
    scales: Array,
    positions: tuple[Array, Array, Array],
    forces: Forces,
    epochs: Epochs,
    epoch: int,
    acting: Array,
) -> None:
    """`shuffled` is the positions by dimension in a random order, so a run of them is a sample."""
    old, shuffled, new = positions
    key = epochs.keys[epoch]
    rate = epochs.rates[epoch]
    for v in range(*span):
        count, scale = np.uint32(0), scales[v]
        for edge in range(np.uint64(graph.starts[v]), np.uint64(graph.ends[v])):
            other = graph.targets[edge]
            is_sampled = is_edge_sampled(v, other, graph.weights[edge], scale, epoch)
            acting[count] = other
            count = np.uint32(count + is_sampled)
        x, y, z = old[v, 0], old[v, 1], old[v, 2]
        pull_x = pull_y = pull_z = stiffness = ZERO
        for i in range(count):
            other = acting[i]
            dx, dy, dz = old[other, 0] - x, old[other, 1] - y, old[other, 2] - z
            strength = compute_attraction(dx * dx + dy * dy + dz * dz, forces)
            pull_x, pull_y = pull_x + strength * dx, pull_y + strength * dy
            pull_z, stiffness = pull_z + strength * dz, stiffness + strength
        first = get_sample_start(v, key, len(old))
        push_x, push_y, push_z = _repel(x, y, z, shuffled, first, forces)
        weight = compute_sample_weight(count, forces)
        step = compute_step_size(rate, stiffness)
        new[v, 0] = x + step * (pull_x + weight * push_x)
        new[v, 1] = y + step * (pull_y + weight * push_y)
        new[v, 2] = z + step * (pull_z + weight * push_z)


@Kernel
def _shuffle_positions(span: Span, positions: Array, order: Array, shuffled: Array) -> None:
    for i in range(*span):
        for j in range(3):
            shuffled[j, i] = positions[order[i], j]


def optimize_layout(
    graph: Graph, max_degree: int, scales: Array, old: Array, forces: Forces, epochs: Epochs
) -> Array:
    """Return the last epoch's positions. `old`, the first, is overwritten."""
    shuffled = np.empty((3, len(epochs.order)), np.float32)
    new = np.empty_like(old)
    acting = workspace(old, len(old), max_degree + 1, np.uint32)
    for epoch in range(len(epochs.keys)):
        _shuffle_positions(len(epochs.order), old, epochs.order, shuffled, cost=3)
        state = graph, scales, (old, shuffled, new), forces, epochs, epoch
        _update_positions(len(old), *state, cost=120, scratch=acting)
        old, new = new, old
    return old
