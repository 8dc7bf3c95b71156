"""How labels mix among each cell's neighbours: LISI's weights, and sums over labels."""

import numpy as np

from scfast_kernels.elementary import HALF, ONE, ZERO, exp, log
from scfast_kernels.jit import Array, Float, loop
from scfast_kernels.launch import Kernel, Span

_FAR, _TOLERANCE, _STEPS = np.float32(80), np.float32(1e-6), 40
_LONGEST_STEP, _WIDEST = np.float32(2), np.float32(40)  # in the logarithm of the rate


@loop
def _moments(gaps: Array, rate: Float, weights: Array) -> tuple[Float, Float, Float]:
    """Weigh the gaps. Gives the total weight, and the mean and variance of rate * gap."""
    total = first = second = ZERO
    for j in range(len(gaps)):
        x = min(gaps[j] * rate, _FAR)
        weights[j] = exp(-x)
        total += weights[j]
        first += weights[j] * x
        second += weights[j] * x * x
    return total, first / total, second / total - (first / total) * (first / total)


@Kernel
def perplexity_weights(
    span: Span, distances: Array, perplexity: Float, weights: Array, gaps: Array
) -> None:
    """Weights exp(-rate * distance) that sum to 1 and have the given perplexity.

    Column 0 is the cell itself, and gets none. Where all distances tie, the weights are NaN.
    """
    k, target = distances.shape[1], log(perplexity)
    for cell in range(*span):
        least, width = distances[cell, 1], distances[cell, k - 1] - distances[cell, 1]
        if not width > ZERO:
            weights[cell, 0] = np.nan
            continue
        for j in range(k):
            gaps[j] = (distances[cell, j] - least) / width if j else np.float32(np.inf)
        # Newton's method on the logarithm of the rate, kept within a bracket.
        low, high, at, total = -_WIDEST, _WIDEST, _LONGEST_STEP, ONE
        for _ in range(_STEPS):
            total, mean, variance = _moments(gaps[:k], exp(at), weights[cell])
            excess = log(total) + mean - target
            if abs(excess) < _TOLERANCE or high - low < _TOLERANCE:
                break
            low, high = (at, high) if excess > ZERO else (low, at)
            at += max(min(excess / max(variance, _TOLERANCE), _LONGEST_STEP), -_LONGEST_STEP)
            at = at if low < at < high else (low + high) * HALF
        for j in range(k):
            weights[cell, j] *= ONE / total


@Kernel
def squared_shares(
    span: Span, indices: Array, weights: Array, codes: Array, scales: Array, out: Array, sums: Array
) -> None:
    """Over labels, the sum of scale * (the weight of the neighbours that have it) squared."""
    for cell in range(*span):
        row, total = cell % len(weights), 0.0  # one row of weights may serve all cells
        for j in range(indices.shape[1]):
            sums[np.uint32(codes[np.uint32(indices[cell, j])])] += weights[row, j]
        for j in range(indices.shape[1]):
            code = np.uint32(codes[np.uint32(indices[cell, j])])
            total += scales[code] * sums[code] * sums[code]
            sums[code] = 0
        out[cell] = total
