"""Sort the rows of a sparse matrix by column, on CPU threads."""

from scfast_kernels.jit import Array, inlined
from scfast_kernels.launch import Kernel, Span


@inlined
def _sort_with_gap(columns: Array, values: Array, start: int, end: int, gap: int) -> None:
    for i in range(start + gap, end):
        column, value, j = columns[i], values[i], i
        while j - gap >= start and columns[j - gap] > column:
            columns[j], values[j] = columns[j - gap], values[j - gap]
            j -= gap
        columns[j], values[j] = column, value


@Kernel
def _sort_rows(span: Span, starts: Array, ends: Array, columns: Array, values: Array) -> None:
    """Shell sort: most rows are short, but a hub's can be very long."""
    for row in range(*span):
        start, end = starts[row], ends[row]
        gap = (end - start) // 4
        while gap > 12:
            _sort_with_gap(columns, values, start, end, gap | 1)
            gap = gap * 2 // 5
        _sort_with_gap(columns, values, start, end, 1)


def sort_rows(starts: Array, ends: Array, columns: Array, values: Array) -> None:
    _sort_rows(len(starts), starts, ends, columns, values, cost=12 * len(columns) / len(starts))
