"""UMAP's fuzzy graph, as scanpy makes it from nearest neighbours."""

import math

import numpy as np

from scfast_kernels.elementary import HALF, ONE, ZERO, exp
from scfast_kernels.jit import Array, Float, inlined, scalar
from scfast_kernels.launch import Kernel, Span
from scfast_kernels.portable.integers import fetch_add

STATE_ROWS = 5
_STEPS, _TOLERANCE, _LEAST_SCALE = 64, np.float32(1e-5), np.float32(1e-3)
_FAR = np.float32(87)  # exp(-87) is about the least normal float32


@scalar
def _weight(gap: Float, rate: Float) -> Float:
    return exp(-min(gap * rate, _FAR))


@inlined
def _bisect(gaps: Array, state: Array, lanes: int, k: int) -> None:
    """Leave in the front of `state` the scale at which each lane's weights sum to log2(k)."""
    sigma, low, high, excess = state, state[lanes:], state[2 * lanes :], state[3 * lanes :]
    target, rate = np.float32(math.log2(k)), state[4 * lanes :]
    for i in range(lanes):
        sigma[i], low[i], high[i] = ONE, ZERO, ZERO
    for _ in range(_STEPS):
        for i in range(lanes):
            excess[i], rate[i] = -target, ONE / sigma[i]
        for j in range(1, k):
            row = gaps[j * lanes :]
            for i in range(lanes):
                excess[i] += _weight(row[i], rate[i])
        unsettled = 0
        for i in range(lanes):
            below, above = excess[i] <= -_TOLERANCE, excess[i] >= _TOLERANCE
            low[i], high[i] = sigma[i] if below else low[i], sigma[i] if above else high[i]
            guess = (low[i] + high[i]) * HALF if high[i] > ZERO else sigma[i] + sigma[i]
            sigma[i] = guess if below | above else sigma[i]
            unsettled += below | above
        if not unsettled:
            break


@Kernel
def directed_weights(
    span: Span, distances: Array, mean_of_all: Array, lanes: int, weights: Array, scratch: Array
) -> None:
    """An item is `lanes` cells, solved side by side. Column 0 is the cell, and has no weight."""
    n, k = distances.shape
    gaps = scratch[STATE_ROWS * lanes :]
    for item in range(*span):
        for i in range(lanes):
            cell, rho, total = min(item * lanes + i, n - 1), ZERO, ZERO
            for j in range(k - 1, 0, -1):
                total += distances[cell, j]
                rho = distances[cell, j] if distances[cell, j] > ZERO else rho
            for j in range(1, k):
                gaps[j * lanes + i] = max(distances[cell, j] - rho, ZERO)
            gaps[i] = _LEAST_SCALE * (total / np.float32(k) if rho > ZERO else mean_of_all[0])
        _bisect(gaps, scratch, lanes, k)
        for i in range(min(lanes, n - item * lanes)):
            sigma = max(scratch[i], gaps[i])
            for j in range(1, k):
                gap = gaps[j * lanes + i]
                weight = _weight(gap, ONE / sigma)
                weights[item * lanes + i, j] = weight if gap < _FAR * sigma else ZERO


@Kernel
def combine_directions(
    span: Span, indices: Array, weights: Array, both: Array, sizes: Array, extra: Array
) -> None:
    """a + b - ab for each edge, negated where only this end lists it and so must pass it on."""
    k = indices.shape[1]
    for cell in range(*span):
        size = 0
        for j in range(1, k):
            other, place = indices[cell, j], 0
            for i in range(1, k):
                place += i if indices[other, i] == cell else 0
            a, b = weights[cell, j], weights[other, min(place, k - 1)]
            union = a + b - a * b
            both[cell, j] = union if place else -union
            size += union > ZERO
        sizes[cell] = size
        for j in range(1, k):
            if both[cell, j] < ZERO:
                fetch_add(extra, indices[cell, j], 1)


@Kernel
def scatter_edges(
    span: Span, indices: Array, both: Array, cursors: Array, csr: tuple[Array, Array, Array]
) -> None:
    """A row holds the cell's own edges, and then those passed to it, in no fixed order."""
    indptr, columns, values = csr
    for cell in range(*span):
        own = indptr[cell]
        for j in range(1, indices.shape[1]):
            other, weight = indices[cell, j], both[cell, j]
            if weight != ZERO:
                columns[own], values[own] = other, abs(weight)
                own += 1
            if weight < ZERO:
                place = fetch_add(cursors, other, 1)
                columns[place], values[place] = cell, -weight
