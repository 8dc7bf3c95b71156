"""The steps of Leiden and Louvain on CPU threads. `cuda.communities` has the same functions."""

import numpy as np

from scfast_kernels.cpu.tally import add, slot_mask, table_words, take
from scfast_kernels.groups import Groups, group_by
from scfast_kernels.jit import Array
from scfast_kernels.launch import Kernel, Span, workspace
from scfast_kernels.portable.communities import (
    TURNS,
    Graph,
    Partition,
    Refinement,
    Turn,
    apply_join,
    apply_move,
    can_join,
    get_turn_index,
    is_better,
    is_moving_to,
    is_well_connected,
    record_part_choice,
)

_NS_PER_EDGE = 6


def _estimate_vertex_cost(graph: Graph) -> float:
    return 20 + _NS_PER_EDGE * float(graph.ends.sum() - graph.starts.sum()) / len(graph.starts)


def _allocate_tables(graph: Graph, max_degree: int) -> Array:
    return workspace(graph.starts, len(graph.starts), table_words(max_degree), np.int64)


@Kernel
def _choose_moves(
    span: Span,
    graph: Graph,
    partition: Partition,
    queue: Array,
    stale: Array,
    turn: Turn,
    price: float,
    table: Array,
) -> None:
    labels, volumes, choices = partition
    for item in range(*span):
        index = get_turn_index(item, turn)
        if index >= len(queue):
            continue
        v = np.uint32(queue[index])
        start, end, home = np.uint64(graph.starts[v]), np.uint64(graph.ends[v]), labels[v]
        rate, stale[v], at_home, total = price * graph.volumes[v], 0, 0, 0
        for edge in range(start, end):
            total += graph.weights[edge]
            at_home += graph.weights[edge] * (labels[graph.targets[edge]] == home)
        staying = at_home - rate * (volumes[home] - graph.volumes[v])
        if staying >= total - at_home:  # most vertices: all the rest together could not outbid home
            continue
        mask, used = slot_mask(table, np.int64(end - start)), 0
        for edge in range(start, end):
            used = add(table, mask, used, labels[graph.targets[edge]], graph.weights[edge])
        best = np.uint32(len(labels) + np.int64(v))  # a spare label, for leaving alone
        gain = -rate * volumes[best]
        for i in range(used):
            label, weight = take(table, mask, i)
            worth = weight - rate * volumes[label]
            if is_better(worth, label, gain, best):
                best, gain = label, worth
        choices[v] = best if gain > staying else home


@Kernel
def _apply_moves(
    span: Span, graph: Graph, partition: Partition, queue: Array, stale: Array, turn: Turn
) -> None:
    choices = partition.choices
    for item in range(*span):
        index = get_turn_index(item, turn)
        if index >= len(queue):
            continue
        v = np.uint32(queue[index])
        if apply_move(graph, partition, v):
            for edge in range(np.uint64(graph.starts[v]), np.uint64(graph.ends[v])):
                other = graph.targets[edge]  # the last entry of `stale` is spare, to save a branch
                stale[other if choices[other] != choices[v] else np.uint32(len(choices))] = 1


def move_vertices(
    graph: Graph, max_degree: int, partition: Partition, price: float, round_keys: Array
) -> None:
    stale = np.ones(len(graph.starts) + 1, np.uint8)  # the vertices to evaluate again
    tables = _allocate_tables(graph, max_degree)
    cost = _estimate_vertex_cost(graph)
    for key in round_keys.tolist():
        queue = np.flatnonzero(stale[:-1])
        if not len(queue):
            return
        item_count = -(-len(queue) // TURNS)
        state = graph, partition, queue, stale
        for turn in range(TURNS):
            _choose_moves(item_count, *state, (turn, key), price, cost=cost, scratch=tables)
            _apply_moves(item_count, *state, (turn, key))


@Kernel
def _sum_internal_weights(span: Span, graph: Graph, labels: Array, totals: Array) -> None:
    for v in range(*span):
        total = np.int64(0)
        for edge in range(np.uint64(graph.starts[v]), np.uint64(graph.ends[v])):
            total += np.int64(graph.weights[edge]) * (labels[graph.targets[edge]] == labels[v])
        totals[v] = total


def sum_internal_weights(graph: Graph, labels: Array, totals: Array) -> None:
    _sum_internal_weights(len(labels), graph, labels, totals, cost=_estimate_vertex_cost(graph) / 4)


@Kernel
def _choose_parts(
    span: Span,
    graph: Graph,
    partition: Partition,
    refinement: Refinement,
    turn: Turn,
    price: float,
    table: Array,
) -> None:
    """A lone vertex picks the best part of its community. Both must be well connected to it."""
    labels, (parts, volumes, _) = partition.labels, refinement.parts
    for item in range(*span):
        v = np.uint32(get_turn_index(item, turn))
        if v >= len(labels) or refinement.joined[v]:
            continue
        if not is_well_connected(partition, refinement, v, price):
            continue
        start, end = np.uint64(graph.starts[v]), np.uint64(graph.ends[v])
        mask, used = slot_mask(table, np.int64(end - start)), 0
        for edge in range(start, end):
            used = add(table, mask, used, parts[graph.targets[edge]], graph.weights[edge])
        rate = price * graph.volumes[v]
        best, gain, link = np.uint32(len(labels)), 0.0, 0
        for i in range(used):
            part, weight = take(table, mask, i)
            worth = weight - rate * volumes[part]
            if (
                is_better(worth, part, gain, best)
                and labels[part] == labels[v]
                and is_well_connected(partition, refinement, part, price)
            ):
                best, gain, link = part, worth, weight
        record_part_choice(refinement, v, best if best < len(labels) else v, link, turn)


@Kernel
def _join_parts(span: Span, graph: Graph, refinement: Refinement, turn: Turn) -> None:
    choices = refinement.parts.choices
    for item in range(*span):
        v = np.uint32(get_turn_index(item, turn))
        if v >= len(choices) or not can_join(refinement, v, turn):
            continue
        part = choices[v]
        shared_weight = 0
        if not is_moving_to(refinement, part, v, turn):
            for edge in range(np.uint64(graph.starts[v]), np.uint64(graph.ends[v])):
                is_joining = is_moving_to(refinement, graph.targets[edge], part, turn)
                shared_weight += graph.weights[edge] * is_joining
        apply_join(graph, refinement, v, shared_weight)


def refine_communities(
    graph: Graph,
    max_degree: int,
    partition: Partition,
    refinement: Refinement,
    price: float,
    key: int,
) -> None:
    item_count = -(-len(graph.starts) // TURNS)
    tables = _allocate_tables(graph, max_degree)
    cost = _estimate_vertex_cost(graph)
    for turn in range(TURNS):
        state = graph, partition, refinement, (turn, key), price
        _choose_parts(item_count, *state, cost=cost, scratch=tables)
        _join_parts(item_count, graph, refinement, (turn, key), cost=cost / 4)


@Kernel
def _merge_rows(
    span: Span, graph: Graph, codes: Array, groups: Groups, merged: Graph, table: Array
) -> None:
    for group in range(*span):
        at = merged.starts[group]
        mask, used = slot_mask(table, merged.ends[group] - at), 0
        for i in range(groups.bounds[group], groups.bounds[group + 1]):
            v = groups.members[i]
            for edge in range(np.uint64(graph.starts[v]), np.uint64(graph.ends[v])):
                used = add(table, mask, used, codes[graph.targets[edge]], graph.weights[edge])
        for i in range(used):
            other, weight = take(table, mask, i)
            if other != group:
                merged.targets[at], merged.weights[at] = other, weight
                at += 1
        merged.ends[group] = at


def merge_rows(graph: Graph, codes: Array, merged: Graph, max_degree: int) -> None:
    """On entry, `merged.ends` is the end of each row's capacity, of at most `max_degree`."""
    row_count = len(merged.starts)
    cost = _estimate_vertex_cost(graph) * len(codes) / row_count
    tables = _allocate_tables(merged, max_degree)
    groups = group_by(codes, row_count)
    _merge_rows(row_count, graph, codes, groups, merged, cost=cost, scratch=tables)
