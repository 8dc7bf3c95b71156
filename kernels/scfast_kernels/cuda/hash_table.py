"""Hash tables in global memory, in which many threads add integer weights by label."""

import sys
from typing import Any, NamedTuple

import numpy as np

from scfast_kernels.cuda.cooperative import (
    MAX_WARP_ROW_LENGTH,
    ThreadGroup,
    get_block_count,
)
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.jit import Array, Int

SLOTS_PER_KEY = 2
_MAX_SLOTS = 1 << 26  # of all blocks' tables together; 12 bytes each


class Slots(NamedTuple):
    """The storage of many tables. A table is a range of slots, which are zero between uses."""

    tags: Array  # uint32: 1 + the label
    weights: Array  # int64


def allocate_slots(shape: Any) -> Slots:
    cupy = sys.modules["cupy"]
    return Slots(cupy.zeros(shape, np.uint32), cupy.zeros(shape, np.int64))


def allocate_group_tables(row_count: int, max_degree: int) -> tuple[int, Slots, int]:
    """Return the number of blocks to launch, their slots, and the number of slots of a warp."""
    slots_per_block = max(WARP_SIZE * min(max_degree, MAX_WARP_ROW_LENGTH), max_degree, 1)
    slots_per_warp = -(-SLOTS_PER_KEY * slots_per_block // WARP_SIZE)
    block_count = get_block_count(min(row_count, _MAX_SLOTS // (WARP_SIZE * slots_per_warp)))
    return block_count, allocate_slots(block_count * WARP_SIZE * slots_per_warp), slots_per_warp


@device_function
def get_table_start(group: ThreadGroup, slots_per_warp: Int) -> Int:
    """A block's table covers those of its warps."""
    return (cuda.grid(1) - group.rank) // WARP_SIZE * slots_per_warp


@device_function
def add_weight(slots: Slots, start: Int, capacity: Int, label: Int, weight: Int) -> None:
    tag = np.uint32(np.int64(label) + 1)
    offset = (np.int64(tag) * 0x61C88647 & 0xFFFFFFFF) * capacity >> 32
    while True:
        previous = cuda.atomic.cas(slots.tags, start + offset, np.uint32(0), tag)
        if previous == 0 or previous == tag:
            break
        offset = offset + 1 if offset + 1 < capacity else 0
    cuda.atomic.add(slots.weights, start + offset, weight)


@device_function
def pop_slot(slots: Slots, index: Int) -> tuple[Int, Int]:
    """Clear a slot. Return its label, which is -1 if it was empty, and its weight."""
    label = np.int64(slots.tags[index]) - 1
    weight = slots.weights[index]
    if label >= 0:
        slots.tags[index] = 0
        slots.weights[index] = 0
    return label, weight
