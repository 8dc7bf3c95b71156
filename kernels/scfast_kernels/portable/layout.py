"""The forces of UMAP (McInnes, Healy and Melville 2018), shared by the CPU and CUDA kernels.

Every vertex moves from the last epoch's positions, so threads do not change the result.
"""

from typing import NamedTuple

import numpy as np

from scfast_kernels.elementary import ONE, exp, log
from scfast_kernels.jit import Array, Float, Int, inlined, scalar
from scfast_kernels.portable.integers import mix

NEGATIVE_SAMPLES = 32  # the random vertices that repel each one in an epoch
CERTAIN = 1 << 16  # the scaled weight of an edge that acts in every epoch
_CLIP, _TINY, _SOFTEN = np.float32(4), np.float32(1e-12), np.float32(1e-3)


class Forces(NamedTuple):
    a: Float  # similarity is 1 / (1 + a distance^2b)
    b: Float
    repulsion: Float  # negative samples for each edge that acts


class Epochs(NamedTuple):
    keys: Array  # int64: a random key for each epoch
    rates: Array  # float32: the learning rate of each epoch
    order: Array  # uint32: a permutation of the vertices, repeated for NEGATIVE_SAMPLES entries


@scalar
def _power(square: Float, forces: Forces) -> Float:
    return forces.a * exp(forces.b * log(square + _TINY))


@scalar
def clip_step(step: Float) -> Float:
    return min(max(step, -_CLIP), _CLIP)


@inlined
def is_edge_sampled(vertex: Int, other: Int, weight: Int, scale: Float, epoch: Int) -> bool:
    share = np.int64(np.float32(weight) * scale)
    phase = (epoch * share + (np.int64(other) + vertex) * 40503) & (CERTAIN - 1)
    return phase < share  # type: ignore[no-any-return]


@inlined
def get_sample_start(vertex: Int, key: Int, vertex_count: Int) -> Int:
    """The index in `Epochs.order` of the first negative sample of `vertex`."""
    return mix(vertex, key) * vertex_count >> 32


@inlined
def compute_attraction(square: Float, forces: Forces) -> Float:
    power = _power(square, forces)
    return np.float32(4) * forces.b * power / ((square + _TINY) * (ONE + power))


@scalar
def compute_repulsion(square: Float, forces: Forces) -> Float:
    return (forces.b + forces.b) / ((_SOFTEN + square) * (ONE + _power(square, forces)))


@inlined
def compute_sample_weight(edge_count: Int, forces: Forces) -> Float:
    return forces.repulsion * np.float32(edge_count) / np.float32(NEGATIVE_SAMPLES)


@inlined
def compute_step_size(rate: Float, stiffness: Float) -> Float:
    """An implicit step, which cannot overshoot however many edges attract the vertex."""
    return rate / (ONE + rate * stiffness)
