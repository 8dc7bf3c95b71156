"""The steps of Leiden and Louvain on a GPU, in one launch each, with the results of the CPU's."""

import sys
from typing import Any

import numpy as np

from scfast_kernels.cuda.cooperative import (
    SKIP_ROW,
    ThreadGroup,
    create_row_loop,
    find_maximum,
    find_minimum,
    find_nonzero,
    get_block_count,
    launch_cooperative,
    select_every_row,
    sum_integers,
    sync_grid,
    sync_group,
)
from scfast_kernels.cuda.hash_table import (
    SLOTS_PER_KEY,
    Slots,
    add_weight,
    allocate_group_tables,
    allocate_slots,
    get_table_start,
    pop_slot,
)
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.jit import Array, Float, Int
from scfast_kernels.portable.communities import (
    TURNS,
    Graph,
    Partition,
    Refinement,
    apply_join,
    apply_move,
    can_join,
    get_turn_index,
    is_better,
    is_moving_to,
    is_well_connected,
    record_part_choice,
)

_NO_LABEL = 0xFFFFFFFF


@device_function
def _tally_neighbors(
    group: ThreadGroup, graph: Graph, vertex: Int, labels: Array, slots: Slots, slots_per_warp: Int
) -> tuple[Int, Int, Int]:
    """Add the weight from `vertex` to each other label to the group's table.

    Return the table's start and stop, and this thread's part of the weight to the vertex's label.
    """
    start = get_table_start(group, slots_per_warp)
    end = graph.ends[vertex]
    capacity = SLOTS_PER_KEY * (end - graph.starts[vertex])
    own_label = labels[vertex]
    own_weight = 0
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        weight = graph.weights[edge]
        label = labels[graph.targets[edge]]
        if label == own_label:
            own_weight += weight
        else:
            add_weight(slots, start, capacity, label, weight)
        edge += group.size
    sync_group(group)
    return start, start + capacity, own_weight


@device_function
def _find_best(group: ThreadGroup, gain: Float, label: Int) -> tuple[Float, Int]:
    """Also orders the clearing of the group's table before its next use."""
    best_gain = find_maximum(group, gain)
    best_label = find_minimum(group, label if gain == best_gain else _NO_LABEL)
    sync_group(group)
    return best_gain, best_label


@device_function
def _get_row(graph: Graph, vertex: Int) -> tuple[Int, Int]:
    return np.int64(vertex), graph.ends[vertex] - graph.starts[vertex]


@device_function
def _select_queued(item: Int, arguments: Any) -> tuple[Int, Int]:
    graph, _, queue, queue_length, stale, turn = arguments[0]
    index = get_turn_index(item, turn)
    if index >= queue_length:
        return SKIP_ROW
    stale[queue[index]] = 0
    return _get_row(graph, queue[index])


@device_function
def _choose_move(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    state, price, slots, slots_per_warp = arguments
    graph = state[0]
    labels, volumes, choices = state[1]
    rate = price * graph.volumes[vertex]
    best = len(labels) + np.int64(vertex)  # an unused label, for a new community
    best_gain = -rate * volumes[best]
    other_volume = volumes[labels[vertex]] - graph.volumes[vertex]
    start, stop, own_weight = _tally_neighbors(group, graph, vertex, labels, slots, slots_per_warp)
    slot = start + group.rank
    while slot < stop:
        label, weight = pop_slot(slots, slot)
        if label >= 0:
            gain = weight - rate * volumes[label]
            if is_better(gain, label, best_gain, best):
                best = label
                best_gain = gain
        slot += group.size
    own_gain = sum_integers(group, own_weight) - rate * other_volume
    best_gain, best = _find_best(group, best_gain, best)
    if group.rank == 0 and best_gain > own_gain:
        choices[vertex] = best


@device_function
def _select_moved(item: Int, state: Any) -> tuple[Int, Int]:
    graph, partition, queue, queue_length, _, turn = state
    index = get_turn_index(item, turn)
    if index < queue_length and apply_move(graph, partition, queue[index]):
        return _get_row(graph, queue[index])
    return SKIP_ROW


@device_function
def _mark_neighbors(group: ThreadGroup, vertex: Int, state: Any) -> None:
    graph, partition, _, _, stale, _ = state
    choice = partition.choices[vertex]
    end = graph.ends[vertex]
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        other = graph.targets[edge]
        if partition.choices[other] != choice:
            stale[other] = 1
        edge += group.size


_choose_moves = create_row_loop(_select_queued, _choose_move)
_apply_moves = create_row_loop(_select_moved, _mark_neighbors)


def _move_vertices(
    barrier: Array,
    graph: Graph,
    partition: Partition,
    price: float,
    round_keys: Array,
    buffers: tuple[Array, Array, Array],
    slots: Slots,
    slots_per_warp: int,
) -> None:
    stale, warp_counts, queue = buffers
    for round_index in range(len(round_keys)):
        queue_length = find_nonzero(barrier, stale, warp_counts, queue)
        if queue_length == 0:
            break
        item_count = (queue_length + TURNS - 1) // TURNS
        for turn in range(TURNS):
            state = graph, partition, queue, queue_length, stale, (turn, round_keys[round_index])
            _choose_moves(item_count, (state, price, slots, slots_per_warp))
            sync_grid(barrier)
            _apply_moves(item_count, state)
            sync_grid(barrier)


def move_vertices(
    graph: Graph, max_degree: int, partition: Partition, price: float, round_keys: Array
) -> None:
    cupy = sys.modules["cupy"]
    vertex_count = len(graph.starts)
    block_count, *tables = allocate_group_tables(-(-vertex_count // TURNS), max_degree)
    buffers = (
        cupy.ones(vertex_count, np.uint8),
        cupy.empty(block_count * WARP_SIZE, np.int64),
        cupy.empty(vertex_count, np.uint32),
    )
    arguments = graph, partition, price, cupy.asarray(round_keys), buffers
    launch_cooperative(_move_vertices, block_count, *arguments, *tables)


@device_function
def _sum_row_weights(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    graph, labels, totals = arguments
    total = 0
    end = graph.ends[vertex]
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        total += graph.weights[edge] * (labels[graph.targets[edge]] == labels[vertex])
        edge += group.size
    total = sum_integers(group, total)
    if group.rank == 0:
        totals[vertex] = total


_sum_rows = create_row_loop(select_every_row, _sum_row_weights)


def _sum_internal_weights(_barrier: Array, graph: Graph, labels: Array, totals: Array) -> None:
    _sum_rows(len(labels), (graph, labels, totals))


def sum_internal_weights(graph: Graph, labels: Array, totals: Array) -> None:
    launch_cooperative(_sum_internal_weights, get_block_count(len(labels)), graph, labels, totals)


@device_function
def _select_singleton(item: Int, arguments: Any) -> tuple[Int, Int]:
    (graph, refinement, turn), partition, price, _, _ = arguments
    vertex = get_turn_index(item, turn)
    if vertex >= len(graph.starts) or refinement.joined[vertex]:
        return SKIP_ROW
    if not is_well_connected(partition, refinement, vertex, price):
        return SKIP_ROW
    return _get_row(graph, vertex)


@device_function
def _choose_part(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    (graph, refinement, turn), partition, price, slots, slots_per_warp = arguments
    parts, volumes, _ = refinement.parts
    rate = price * graph.volumes[vertex]
    start, stop, _ = _tally_neighbors(group, graph, vertex, parts, slots, slots_per_warp)
    best = _NO_LABEL
    best_gain = 0.0
    best_weight = 0
    slot = start + group.rank
    while slot < stop:
        part, weight = pop_slot(slots, slot)
        if part >= 0 and partition.labels[part] == partition.labels[vertex]:
            gain = weight - rate * volumes[part]
            if is_better(gain, part, best_gain, best) and is_well_connected(
                partition, refinement, part, price
            ):
                best = part
                best_gain = gain
                best_weight = weight
        slot += group.size
    # A part has one slot, so one thread has the best. With no candidate, nothing is recorded.
    if _find_best(group, best_gain, best)[1] == best and best != _NO_LABEL:
        record_part_choice(refinement, vertex, best, best_weight, turn)


@device_function
def _select_joining(item: Int, state: Any) -> tuple[Int, Int]:
    graph, refinement, turn = state
    vertex = get_turn_index(item, turn)
    if vertex < len(graph.starts) and can_join(refinement, vertex, turn):
        return _get_row(graph, vertex)
    return SKIP_ROW


@device_function
def _join_part(group: ThreadGroup, vertex: Int, state: Any) -> None:
    graph, refinement, turn = state
    part = refinement.parts.choices[vertex]
    shared_weight = 0
    end = 0 if is_moving_to(refinement, part, vertex, turn) else graph.ends[vertex]
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        is_joining = is_moving_to(refinement, graph.targets[edge], part, turn)
        shared_weight += graph.weights[edge] * is_joining
        edge += group.size
    shared_weight = sum_integers(group, shared_weight)
    if group.rank == 0:
        apply_join(graph, refinement, vertex, shared_weight)


_choose_parts = create_row_loop(_select_singleton, _choose_part)
_join_parts = create_row_loop(_select_joining, _join_part)


def _refine_communities(
    barrier: Array,
    graph: Graph,
    partition: Partition,
    refinement: Refinement,
    price: float,
    key: int,
    slots: Slots,
    slots_per_warp: int,
) -> None:
    item_count = (len(graph.starts) + TURNS - 1) // TURNS
    for turn in range(TURNS):
        state = graph, refinement, (turn, key)
        _choose_parts(item_count, (state, partition, price, slots, slots_per_warp))
        sync_grid(barrier)
        _join_parts(item_count, state)
        sync_grid(barrier)


def refine_communities(
    graph: Graph,
    max_degree: int,
    partition: Partition,
    refinement: Refinement,
    price: float,
    key: int,
) -> None:
    block_count, *tables = allocate_group_tables(-(-len(graph.starts) // TURNS), max_degree)
    arguments = graph, partition, refinement, price, key
    launch_cooperative(_refine_communities, block_count, *arguments, *tables)


@device_function
def _get_merged_table(merged: Graph, row: Int) -> tuple[Int, Int]:
    start = merged.starts[row]
    return SLOTS_PER_KEY * start, SLOTS_PER_KEY * (merged.ends[row] - start)


@device_function
def _insert_row(group: ThreadGroup, vertex: Int, arguments: Any) -> None:
    graph, codes, merged, slots = arguments
    start, capacity = _get_merged_table(merged, codes[vertex])
    end = graph.ends[vertex]
    edge = graph.starts[vertex] + group.rank
    while edge < end:
        code = codes[graph.targets[edge]]
        if code != codes[vertex]:
            add_weight(slots, start, capacity, code, graph.weights[edge])
        edge += group.size


@device_function
def _extract_row(group: ThreadGroup, row: Int, arguments: Any) -> None:
    merged, slots = arguments
    start, capacity = _get_merged_table(merged, row)
    sync_group(group)
    if group.rank == 0:
        merged.ends[row] = merged.starts[row]
    sync_group(group)
    slot = start + group.rank
    while slot < start + capacity:
        if slots.tags[slot]:
            edge = cuda.atomic.add(merged.ends, row, 1)
            merged.targets[edge] = slots.tags[slot] - 1
            merged.weights[edge] = slots.weights[slot]
        slot += group.size


_insert_rows = create_row_loop(select_every_row, _insert_row)
_extract_rows = create_row_loop(select_every_row, _extract_row)


def _merge_rows(barrier: Array, graph: Graph, codes: Array, merged: Graph, slots: Slots) -> None:
    _insert_rows(len(codes), (graph, codes, merged, slots))
    sync_grid(barrier)
    _extract_rows(len(merged.starts), (merged, slots))


def merge_rows(graph: Graph, codes: Array, merged: Graph, _max_degree: int) -> None:
    """Every merged row has a table of its own. The order of a row's edges is not fixed."""
    slots = allocate_slots(SLOTS_PER_KEY * len(merged.targets))
    launch_cooperative(_merge_rows, get_block_count(len(codes)), graph, codes, merged, slots)
