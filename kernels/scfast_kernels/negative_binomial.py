"""The negative binomial log-probability of one count, with its gradients.

The usual sum of log-gamma terms cancels to nothing in float32 when counts or dispersions are
large. With n = x + theta, d = (x - mu) / (theta + mu), L(t) = log(1 + t) - t and Stirling's
remainder S, the same number is

    theta L(d) + x L(-theta d / x) + log(theta / (2 pi n x)) / 2 + S(n) - S(theta) - S(x)

whose large terms all have one sign. Gradients are with respect to log mu and log theta.
"""

import numpy as np

from scfast_kernels.elementary import (
    HALF,
    fast_log,
    log1pmx,
    reciprocal,
    stirling,
    stirling_from_one,
)
from scfast_kernels.jit import Float, scalar

PER_TWO_PI = np.float32(1 / (2 * np.pi))


@scalar
def zero(mu: Float, theta: Float) -> tuple[Float, Float, Float]:
    """The log-probability of a zero and its two gradients; all three are 0 where mu is 0."""
    inverse = reciprocal(theta + mu)
    d = -mu * inverse
    d_mu, d_theta = theta * d, theta * log1pmx(d, theta * inverse)
    return d_mu + d_theta, d_mu, d_theta


@scalar
def positive(x: Float, mu: Float, theta: Float, tiny: bool) -> tuple[Float, Float, Float]:
    """As `zero`, for a count above it, whole or not. Only if `tiny` may the count be under 1."""
    n, inverse, per_count = x + theta, reciprocal(theta + mu), reciprocal(x)
    d, ratio, per_n = (x - mu) * inverse, n * inverse, reciprocal(n)
    d_mu = theta * d
    spread = theta * log1pmx(d, ratio)
    deviance = spread + x * log1pmx(-d_mu * per_count, ratio * mu * per_count)
    rest_n, slope_n = stirling(n) if tiny else stirling_from_one(per_n)
    rest_theta, slope_theta = stirling(theta)
    rest_x, _ = stirling(x) if tiny else stirling_from_one(per_count)
    scale = HALF * fast_log(theta * per_n * per_count * PER_TWO_PI)
    d_theta = spread + HALF * x * per_n + theta * (slope_n - slope_theta)
    return deviance + scale + (rest_n - rest_theta - rest_x), d_mu, d_theta
