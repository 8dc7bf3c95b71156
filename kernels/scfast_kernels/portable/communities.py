"""The data and rules of Leiden and Louvain, shared by the CPU and CUDA kernels.

Vertices go in *turns*. All those of a turn choose from the same state and then all move, so the
result does not depend on threads. Of equal gains, the lowest label wins.
"""

from typing import NamedTuple

from scfast_kernels.jit import Array, Float, Int, inlined
from scfast_kernels.launch import Kernel, Span
from scfast_kernels.portable.integers import fetch_add, mix

TURNS = 8
Turn = tuple[int, int]  # its number, and a key for the round


class Graph(NamedTuple):
    """Symmetric, with no loops. Rows may have gaps between them."""

    starts: Array  # int64
    ends: Array
    targets: Array  # uint32
    weights: Array  # int64, so that sums do not depend on their order
    volumes: Array  # int64: each vertex's weighted degree, loops included


class Partition(NamedTuple):
    labels: Array  # uint32
    volumes: Array  # int64, of each community
    choices: Array  # uint32: the label that each vertex will take


class Refinement(NamedTuple):
    """Each part is labelled by the vertex that founded it."""

    parts: Partition
    leaving: Array  # int64: the weight from each part to the rest of its community
    joined: Array  # uint8: whether a vertex is no longer alone
    moving: Array  # uint8: 1 + the turn in which a vertex chose to move
    changes: Array  # int64: what each vertex's choice would add to `leaving`


@inlined
def get_turn_index(item: Int, turn: Turn) -> Int:
    """Each run of TURNS indices is assigned to the turns, from a random start."""
    return item * TURNS + (mix(item, turn[1]) + turn[0]) % TURNS


@inlined
def is_better(gain: Float, label: Int, best_gain: Float, best_label: Int) -> bool:
    return (gain > best_gain) | ((gain == best_gain) & (label < best_label))  # type: ignore[no-any-return]


@inlined
def apply_move(graph: Graph, partition: Partition, vertex: Int) -> bool:
    """Give `vertex` its chosen label. Return whether the label changed."""
    labels, volumes, choices = partition
    if choices[vertex] == labels[vertex]:
        return False
    fetch_add(volumes, labels[vertex], -graph.volumes[vertex])
    fetch_add(volumes, choices[vertex], graph.volumes[vertex])
    labels[vertex] = choices[vertex]
    return True


@inlined
def is_well_connected(
    partition: Partition, refinement: Refinement, part: Int, price: Float
) -> bool:
    """Whether the weight from `part` to the rest of its community reaches the expected weight."""
    volume = refinement.parts.volumes[part]
    remaining_volume = partition.volumes[partition.labels[part]] - volume
    return refinement.leaving[part] >= price * volume * remaining_volume  # type: ignore[no-any-return]


@inlined
def record_part_choice(
    refinement: Refinement, vertex: Int, part: Int, weight: Int, turn: Turn
) -> None:
    """`weight` is that of the edges from `vertex` to `part`."""
    refinement.parts.choices[vertex] = part
    refinement.changes[vertex] = refinement.leaving[vertex] - 2 * weight
    refinement.moving[vertex] = turn[0] + 1 if part != vertex else 0


@inlined
def is_moving_to(refinement: Refinement, vertex: Int, part: Int, turn: Turn) -> bool:
    is_moving = refinement.moving[vertex] == turn[0] + 1
    return is_moving & (refinement.parts.choices[vertex] == part)  # type: ignore[no-any-return]


@inlined
def can_join(refinement: Refinement, vertex: Int, turn: Turn) -> bool:
    """No vertex joins a part whose first vertex may move, so parts stay connected.

    Of two vertices that chose each other, the one with the higher index moves.
    """
    choices = refinement.parts.choices
    part = choices[vertex]
    if refinement.moving[vertex] != turn[0] + 1:
        return False
    if refinement.moving[part] != turn[0] + 1:
        return True
    return (choices[part] == vertex) & (part < vertex)  # type: ignore[no-any-return]


@inlined
def apply_join(graph: Graph, refinement: Refinement, vertex: Int, shared_weight: Int) -> None:
    """`shared_weight` is from `vertex` to the others that join the same part in this turn."""
    labels, volumes, choices = refinement.parts
    part = choices[vertex]
    labels[vertex] = part
    refinement.joined[vertex] = 1
    refinement.joined[part] = 1
    fetch_add(volumes, part, graph.volumes[vertex])
    fetch_add(refinement.leaving, part, refinement.changes[vertex] - shared_weight)


@Kernel
def add_by_label(span: Span, values: Array, labels: Array, totals: Array) -> None:
    for index in range(*span):
        fetch_add(totals, labels[index], values[index])
