"""Batch norm, ReLU and dropout in training, where XLA on a CPU makes a dozen passes.

Each task takes some columns. `gain` is the dropout: 0, or what keeps the mean. `leak` is one
number, the slope under zero.
"""

import numpy as np

from scfast_kernels.cpu.kernel import cpu_kernel, share
from scfast_kernels.elementary import ONE, ZERO
from scfast_kernels.jit import MATRIX, VECTOR, Array

EPSILON = np.float32(1e-3)


@cpu_kernel(MATRIX, MATRIX, VECTOR, VECTOR, VECTOR, MATRIX, VECTOR, VECTOR)
def activate(
    task: int,
    tasks: int,
    x: Array,
    gain: Array,
    leak: Array,
    scale: Array,
    shift: Array,
    out: Array,
    mean: Array,
    variance: Array,
) -> None:
    (left, right), slope = share(x.shape[1], task, tasks), leak[0]
    columns, per_row = range(np.uint64(left), np.uint64(right)), ONE / np.float32(x.shape[0])
    # Sums are kept apart from the results, whose cache lines other tasks share.
    centre, spread = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    for row in range(x.shape[0]):
        for j in columns:
            centre[j] += x[row, j] * per_row
    for row in range(x.shape[0]):
        for j in columns:
            spread[j] += (x[row, j] - centre[j]) * (x[row, j] - centre[j])
    for j in columns:
        mean[j], variance[j] = centre[j], spread[j] * per_row
        spread[j] = scale[j] / np.sqrt(variance[j] + EPSILON)
    for row in range(x.shape[0]):
        for j in columns:
            value = (x[row, j] - centre[j]) * spread[j] + shift[j]
            out[row, j] = (slope * value if value < ZERO else value) * gain[row, j]


@cpu_kernel(MATRIX, MATRIX, VECTOR, VECTOR, MATRIX, VECTOR, VECTOR, MATRIX, MATRIX, VECTOR, VECTOR)
def activate_gradient(
    task: int,
    tasks: int,
    x: Array,
    gain: Array,
    leak: Array,
    scale: Array,
    out: Array,
    mean: Array,
    variance: Array,
    d_out: Array,
    d_x: Array,
    d_scale: Array,
    d_shift: Array,
) -> None:
    (left, right), slope = share(x.shape[1], task, tasks), leak[0]
    columns, per_row = range(np.uint64(left), np.uint64(right)), ONE / np.float32(x.shape[0])
    total, along = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    factor = np.empty(x.shape[1], np.float32)
    for row in range(x.shape[0]):
        for j in columns:
            passed = d_out[row, j] * gain[row, j]
            d_x[row, j] = passed if out[row, j] > ZERO else slope * passed
        for j in columns:
            total[j] += d_x[row, j]
            along[j] += d_x[row, j] * (x[row, j] - mean[j])
    for j in columns:
        inverse = ONE / np.sqrt(variance[j] + EPSILON)
        d_scale[j], d_shift[j], factor[j] = along[j] * inverse, total[j], scale[j] * inverse
        total[j] *= per_row
        along[j] *= inverse * inverse * per_row
    for row in range(x.shape[0]):
        for j in columns:
            d_x[row, j] = factor[j] * (d_x[row, j] - total[j] - (x[row, j] - mean[j]) * along[j])
