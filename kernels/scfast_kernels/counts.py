"""The log-probability of one count, for the Poisson and negative binomial, with extra zeros.

Each function gives it with its gradients: by log mu, by log theta, and then by any gate.
"""

import numpy as np

from scfast_kernels import negative_binomial
from scfast_kernels.elementary import (
    HALF,
    ONE,
    ZERO,
    clip,
    fast_exp,
    fast_log,
    log1p,
    log1pmx,
    reciprocal,
    stirling,
    stirling_from_one,
)
from scfast_kernels.jit import Float, scalar

# Values past these bounds are taken at them, and keep their gradient. A share or mean of exp(-60)
# keeps every ratio a normal float32, and the dispersions are those that the tests cover.
LEAST_LOGIT, MOST_LOGIT = np.float32(-60), np.float32(25)
LEAST_LOG_THETA, MOST_LOG_THETA = np.float32(np.log(1e-4)), np.float32(np.log(1e8))
_LEAST_EXPONENT = np.float32(-80)


@scalar
def softmax_term(logit: Float, largest: Float) -> Float:
    shifted = logit - largest
    return fast_exp(LEAST_LOGIT if shifted < LEAST_LOGIT else shifted)


@scalar
def free_mean(logit: Float) -> Float:
    return fast_exp(clip(logit, LEAST_LOGIT, MOST_LOGIT))


@scalar
def dispersion(log_theta: Float) -> Float:
    return fast_exp(clip(log_theta, LEAST_LOG_THETA, MOST_LOG_THETA))


@scalar
def zero(poisson: bool, mu: Float, theta: Float) -> tuple[Float, Float, Float]:
    """All three are 0 where mu is 0."""
    return (-mu, -mu, ZERO) if poisson else negative_binomial.zero(mu, theta)


@scalar
def positive(
    poisson: bool, x: Float, mu: Float, theta: Float, tiny: bool
) -> tuple[Float, Float, Float]:
    """Only if `tiny` may the count be under 1. The Poisson has the limit of the other's form."""
    if not poisson:
        return negative_binomial.positive(x, mu, theta, tiny)
    per_count = reciprocal(x)
    rest, _ = stirling(x) if tiny else stirling_from_one(per_count)
    deviance = x * log1pmx((mu - x) * per_count, mu * per_count)
    return deviance + HALF * fast_log(per_count * negative_binomial.PER_TWO_PI) - rest, x - mu, ZERO


@scalar
def _softplus(t: Float) -> tuple[Float, Float, Float]:
    """log(1 + exp(-|t|)), sigmoid(t) and sigmoid(-t)."""
    exponent = -abs(t)
    small = fast_exp(_LEAST_EXPONENT if exponent < _LEAST_EXPONENT else exponent)
    high = reciprocal(ONE + small)
    low = small * high
    return log1p(small), high if t > ZERO else low, low if t > ZERO else high


@scalar
def gate_terms(gate: Float) -> tuple[Float, Float]:
    """For the logit of an extra zero: the log-probability of no such zero, and its gradient."""
    tail, extra, _ = _softplus(gate)
    return -(gate if gate > ZERO else ZERO) - tail, -extra


@scalar
def inflated_zero(
    poisson: bool, mu: Float, theta: Float, gate: Float
) -> tuple[Float, Float, Float, Float]:
    plain, d_mu, d_theta = zero(poisson, mu, theta)
    gate_tail, extra, _ = _softplus(gate)
    tail, from_gate, from_counts = _softplus(gate - plain)
    larger = (gate if gate > plain else plain) - (gate if gate > ZERO else ZERO)
    return larger + (tail - gate_tail), from_counts * d_mu, from_counts * d_theta, from_gate - extra
