"""The log-density of one value under a normal distribution."""

import numpy as np

from scfast_kernels.elementary import HALF, ONE, clip, exp
from scfast_kernels.jit import Float, scalar

LEAST_LOG_STD, MOST_LOG_STD = np.float32(np.log(0.1)), np.float32(10)
HALF_LOG_TWO_PI = np.float32(0.5 * np.log(2 * np.pi))
N_FACTORS = 3  # of a cell, on which each gene's centre depends: 1, library, mitochondrial share


@scalar
def spread(log_std: Float) -> tuple[Float, Float]:
    """1 / std, and the log-density at the mean. A gene of zeros would take std to 0 unbounded."""
    bounded = clip(log_std, LEAST_LOG_STD, MOST_LOG_STD)
    return exp(-bounded), -bounded - HALF_LOG_TWO_PI


@scalar
def normal(error: Float, per_std: Float, peak: Float) -> tuple[Float, Float, Float]:
    """For the mean less the value: the log-density, and its gradients by the mean and log std."""
    scaled = error * per_std
    return peak - HALF * scaled * scaled, -scaled * per_std, scaled * scaled - ONE
