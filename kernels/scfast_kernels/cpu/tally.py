"""One CPU thread's hash table of a vertex's weight to each community.

The table is a row of int64: alternating keys and weights in its first two thirds, which are zero
between uses, and from its end backwards the list of slots in use.
"""

import numpy as np

from scfast_kernels.jit import Array, Int, inlined

_SPARSENESS = 16  # slots for each edge, where there is room: a collision is a mispredicted branch


def table_words(most_keys: int) -> int:
    return 3 << max((2 * most_keys).bit_length(), 9)


@inlined
def slot_mask(table: Array, n_edges: Int) -> Int:
    """A vertex of low degree keeps to the front of the table."""
    slots = 512
    while slots < _SPARSENESS * n_edges and 6 * slots <= len(table):
        slots *= 2
    return slots - 1


@inlined
def add(table: Array, mask: Int, used: Int, key: Int, weight: Int) -> Int:
    """Returns the new number of slots in use."""
    tag = np.int64(key) + 1
    slot = (tag * 0x9E3779B1 >> 16) & mask
    while min(table[2 * slot], table[2 * slot] ^ tag):  # neither empty nor ours
        slot = (slot + 1) & mask
    table[np.uint64(len(table) - 1 - used)] = slot
    used += table[2 * slot] == 0
    table[2 * slot] = tag
    table[2 * slot + 1] += weight
    return used


@inlined
def take(table: Array, mask: Int, i: Int) -> tuple[Int, Int]:
    """Remove the i-th key, and return it with its weight."""
    slot = table[np.uint64(len(table) - 1 - i)] & mask
    key, weight = table[2 * slot] - 1, table[2 * slot + 1]
    table[2 * slot] = table[2 * slot + 1] = 0
    return np.uint32(key), weight
