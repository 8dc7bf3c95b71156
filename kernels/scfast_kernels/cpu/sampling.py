"""Draw sparse negative binomial counts, for the simulator."""

import numpy as np

from scfast_kernels.jit import Array, compiled


@compiled
def sample_counts(
    rng: np.random.Generator, rates: Array, scales: Array, theta: Array
) -> tuple[Array, Array, Array]:
    """CSR arrays of counts whose means are each row of `rates`, times its scale."""
    indptr = np.zeros(scales.size + 1, np.int64)
    indices, values = np.empty(rates.size, np.int32), np.empty(rates.size, np.float32)
    used = 0
    for cell in range(scales.size):
        for gene in range(theta.size):
            mu, above = rates[cell, gene] * scales[cell], rng.random()
            if above > mu:  # P(x > 0) is at most mu, so most zeros need no logarithm
                continue
            # Walk up the distribution function.
            mass = np.exp(-theta[gene] * np.log1p(mu / theta[gene]))
            odds, left, count = mu / (mu + theta[gene]), 1 - above - mass, 0
            while left > 0 and mass > 0:
                mass *= odds * (count + theta[gene]) / (count + 1)
                left -= mass
                count += 1
            if count:
                indices[used], values[used] = gene, count
                used += 1
        indptr[cell + 1] = used
    return values[:used].copy(), indices[:used].copy(), indptr
