"""Sort the rows of a sparse matrix by column, on a GPU."""

from typing import Any

from scfast_kernels.cuda.cooperative import (
    ThreadGroup,
    create_row_loop,
    get_block_count,
    launch_cooperative,
    select_every_row,
    sync_group,
)
from scfast_kernels.cuda.toolkit import device_function
from scfast_kernels.jit import Array, Int


@device_function
def _sort_row(group: ThreadGroup, row: Int, arguments: Any) -> None:
    """Bitonic sort with every comparator ascending, which needs no padding."""
    (starts, ends), columns, values = arguments
    start = starts[row]
    length = ends[row] - start
    sorted_length = 1
    while sorted_length < length:
        stride = sorted_length
        partner_mask = 2 * sorted_length - 1
        while stride:
            index = group.rank
            while index < length:
                low = start + index
                high = start + (index ^ partner_mask)
                if low < high < start + length and columns[high] < columns[low]:
                    columns[low], columns[high] = columns[high], columns[low]
                    values[low], values[high] = values[high], values[low]
                index += group.size
            sync_group(group)
            stride >>= 1
            partner_mask = stride
        sorted_length *= 2


_sort_each_row = create_row_loop(select_every_row, _sort_row)


def _sort_rows(_barrier: Array, starts: Array, ends: Array, columns: Array, values: Array) -> None:
    _sort_each_row(len(starts), ((starts, ends), columns, values))


def sort_rows(starts: Array, ends: Array, columns: Array, values: Array) -> None:
    launch_cooperative(_sort_rows, get_block_count(len(starts)), starts, ends, columns, values)
