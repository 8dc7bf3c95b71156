"""AdamW for large arrays: one pass, in place, where XLA on a CPU makes three."""

import numpy as np

from scfast_kernels.adamw import update_element
from scfast_kernels.cpu.kernel import cpu_kernel, share
from scfast_kernels.elementary import ONE
from scfast_kernels.jit import INDEX, VECTOR, Array


@cpu_kernel(VECTOR, VECTOR)
def sum_of_squares(task: int, tasks: int, values: Array, out: Array) -> None:
    start, stop = share(values.size, task, tasks)
    part, total = values[start:stop], np.float32(0)
    for i in range(part.size):
        total += part[i] * part[i]
    out[task] = total


@cpu_kernel(*[VECTOR] * 5, INDEX, *[VECTOR] * 3)
def adam(
    task: int,
    tasks: int,
    _weights: Array,
    _mean: Array,
    _square: Array,
    gradient: Array,
    scalars: Array,
    decayed_size: Array,  # (1,): the leading elements that have weight decay
    weights: Array,
    mean: Array,
    square: Array,
) -> None:
    """The three results must share the memory of the first three operands."""
    coefficients = scalars[0], scalars[1], scalars[3], scalars[4], scalars[5]
    decay_factor = scalars[2]
    if not scalars[0] > 0:  # a skipped step
        return
    start, stop = share(weights.size, task, tasks)
    w, m, v, g = weights[start:stop], mean[start:stop], square[start:stop], gradient[start:stop]
    decayed_stop = np.int64(decayed_size[0]) - start
    for i in range(w.size):
        decayed = w[i] * (decay_factor if i < decayed_stop else ONE)
        w[i], m[i], v[i] = update_element(decayed, m[i], v[i], g[i], coefficients)
